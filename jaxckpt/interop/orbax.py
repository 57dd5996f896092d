"""Orbax checkpoints, read without Orbax.

A step is a folder of items. An item that holds a pytree describes it in `_METADATA`, in a msgpack
file named `checkpoint` (before 0.3), or in both.
"""

import dataclasses
import re
from collections.abc import Container, Sequence
from typing import Any, Literal, TypeAlias

from jaxckpt import limits
from jaxckpt.arrays.lazy import LazyArray
from jaxckpt.arrays.spec import ArrayKind
from jaxckpt.errors import CorruptError
from jaxckpt.interop.arrays import as_key
from jaxckpt.interop.checkpoint import ForeignCheckpoint
from jaxckpt.interop.flax_msgpack import parse_msgpack, starts_like_msgpack
from jaxckpt.interop.names import names_a_checkpoint, names_a_step, step_in
from jaxckpt.interop.problems import explained, is_lfs_pointer, too_deep, too_many
from jaxckpt.interop.spans import ClosedSource, Span, inside
from jaxckpt.interop.tensorstore_specs import resolve_names, resolve_specs
from jaxckpt.interop.trees import json_if_readable, read_json_file
from jaxckpt.interop.zarr import DESCRIPTIONS, zarr_array
from jaxckpt.interop.zarr_chunks import OCDBT_MANIFEST, FolderStore, OcdbtStore, Store
from jaxckpt.interop.zarr_trees import leads_to_an_array
from jaxckpt.storage import Entry, Location
from jaxckpt.threads import run_all
from jaxckpt.tree.stored_types import Opaque

STEP_METADATA = "_CHECKPOINT_METADATA"
STEP_MARKS = (STEP_METADATA, "orbax.checkpoint")
_DELETION = "_CHECKPOINT_DELETION"
COMMITTED = "commit_success.txt"
_PLACEHOLDER = re.compile(r"(PLACEHOLDER|AGGREGATED)://(.*)", re.DOTALL)
_EMPTY: dict[str, Any] = {"None": None, "NamedTuple": None, "Dict": {}, "List": [], "Tuple": ()}
_KEY_IMPL = re.compile(r"[a-z]\w*(?=\W*$)")
_OWN_HANDLER = re.compile(r"orbax\..*(PyTree|Standard|Array|Json|Metrics|Random|Composite)")
_PARTS_OF_ARRAYS = frozenset({*DESCRIPTIONS, "array_metadatas", "ocdbt.process_0"})
_SEQUENCE_KEY = 1
_MAX_ITEMS = 64

_Writer: TypeAlias = Literal["orbax", "user", "unknown"]
"""Whose handler wrote an item."""


def is_item(folder: Location, entries: Sequence[Entry]) -> bool:
    files = {entry.name for entry in entries if not entry.is_folder}
    if files & {"_METADATA", OCDBT_MANIFEST, "_sharding"}:
        return True
    inner = [entry.name for entry in entries if entry.is_folder]
    # An old item that has lost its description is damaged, and must not pass for no checkpoint.
    if folder.name == "default" and inner and (folder / inner[0] / ".zarray").size() is not None:
        return True
    if "checkpoint" not in files or not (folder / "checkpoint").size():
        return False
    with (folder / "checkpoint").open() as source:
        head = Span.of(source).head(64)
    return starts_like_msgpack(head[:8]) or (bool(inner) and is_lfs_pointer(head))


def is_step(folder: Location, entries: Sequence[Entry]) -> bool:
    if any(entry.name == STEP_METADATA for entry in entries):
        return True
    # Older steps have no mark. A run's folder differs from one in having numbered folders.
    inner = [entry.name for entry in entries if entry.is_folder]
    numbered = [name for name in inner if step_in(name) is not None]
    if _is_named_as_a_step(folder.name):  # A user may have added one such as `samples_64`.
        numbered = [name for name in numbered if _is_named_as_a_step(name)]
    if len(inner) > _MAX_ITEMS or numbered:
        return False
    if step_in(folder.name) is None and "default" not in inner:
        return False
    listings = [(folder / name, (folder / name).entries()) for name in inner]
    if any(entry.name == STEP_METADATA for _, listing in listings for entry in listing):
        return False
    return any(is_item(*listing) for listing in listings)


def _is_named_as_a_step(name: str) -> bool:
    return names_a_step(name) or names_a_checkpoint(name)


def is_unfinished(folder: Location, entries: Sequence[Entry]) -> bool:
    """In a bucket Orbax cannot rename, so it writes under the final name and marks the end."""
    names = {entry.name for entry in entries}
    if COMMITTED in names or STEP_METADATA not in names:
        return False
    metadata = json_if_readable(folder / STEP_METADATA)
    return isinstance(metadata, dict) and metadata.get("commit_timestamp_nsecs", 0) is None


def open_orbax(folder: Location, entries: Sequence[Entry]) -> ForeignCheckpoint:
    with explained(folder, "Orbax checkpoint"):
        about = _json(folder / STEP_METADATA)
        about = about if isinstance(about, dict) else {}
        if is_item(folder, entries):
            items = {"default": _Item(folder, entries).tree()}
        else:
            items = _items(folder, entries, about.get("item_handlers"))
        metrics = items.pop("metrics", None) if len(items) > 1 else None
        tree = next(iter(items.values())) if len(items) == 1 else items
        checkpoint = ForeignCheckpoint(folder, "orbax", tree, None, step_in(folder.name))
    for found in (about.get("metrics"), metrics):
        if isinstance(found, dict):
            checkpoint.metrics |= {k: float(v) for k, v in found.items() if _is_number(v)}
    if isinstance(about.get("custom_metadata"), dict):
        checkpoint.metadata = about["custom_metadata"]
    if (
        isinstance(nanoseconds := about.get("commit_timestamp_nsecs"), int)
        and 0 < nanoseconds < 1e20
    ):
        checkpoint.saved_at = nanoseconds / 1e9
    return checkpoint


def _items(folder: Location, entries: Sequence[Entry], handlers: Any) -> dict[str, Any]:
    """`handlers` has the class that wrote each item, unless the step is too old to record it."""
    handlers = handlers if isinstance(handlers, dict) else {}
    present = {entry.name for entry in entries if entry.is_folder and entry.name[:1] != "."}
    # Google's own builds add a descriptor, which is not published with a checkpoint.
    expected = handlers.keys() - {"descriptor"}
    if Entry(_DELETION, False) in entries:
        match _json(folder / _DELETION):
            case {"checkpointable_name": str(half_deleted)}:
                present, expected = present - {half_deleted}, expected - {half_deleted}
    # A copy to a bucket, or through Git, loses the folder of a custom item that wrote nothing.
    if missing := sorted(name for name in expected - present if _is_own(handlers[name])):
        raise ValueError(f"its items {missing} are missing")
    if not present:
        raise ValueError("its items are missing")
    items = {}
    are_all_known = bool(handlers) or "default" in present
    for name in sorted(present | expected):
        place = inside(folder, name)
        listing = place.entries()
        if name in handlers:
            writer: _Writer = "orbax" if _is_own(handlers[name]) else "user"
        elif name == "default" or is_item(place, listing):
            writer = "orbax"
        elif are_all_known and name != "metrics":
            continue  # It is no item, but a folder that was added to the step.
        else:
            writer = "unknown"
        items[name] = _item_value(place, listing, writer)
    return items


def _is_own(handler: Any) -> bool:
    """Whether one of Orbax's handlers wrote an item. The user's may write any files, or none."""
    return not isinstance(handler, str) or _OWN_HANDLER.match(handler) is not None


def _is_number(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and value.bit_length() <= 64)


def _json(file: Location) -> Any:
    return None if file.size() is None else read_json_file(file)


def _item_value(
    folder: Location, entries: Sequence[Entry], writer: _Writer, *, is_inner: bool = False
) -> Any:
    if is_item(folder, entries) or (_is_lone_array(entries) and writer != "user"):
        return _Item(folder, entries).tree()
    files = [entry.name for entry in entries if not entry.is_folder and entry.name != COMMITTED]
    inner = sorted(entry.name for entry in entries if entry.is_folder)
    if len(files) == 1 and (files[0] in ("metadata", "metrics") or files[0].endswith(".json")):
        file = folder / files[0]
        if writer != "user" or file.size():
            return _json(file)
    if inner and not files and not is_inner:  # An item may be made of items, as a PRNG key is.
        parts = {
            name: _item_value(folder / name, (folder / name).entries(), writer, is_inner=True)
            for name in inner
        }
        match parts:
            case {"jax_random_key": LazyArray() as key, "jax_random_key_metadata": about}:
                return as_key(key, "threefry2x32") if about == {"typed": True} else key
        return parts
    is_incomplete = writer == "orbax" and (inner or not files)
    if is_incomplete or (writer != "user" and _holds_arrays(folder, entries)):
        raise CorruptError(f"{folder} is a damaged Orbax item: nothing in it describes its tree.")
    return Opaque(f"Orbax item of the files {', '.join(sorted(files + inner)[:5]) or '(none)'}")


def _holds_arrays(folder: Location, entries: Sequence[Entry]) -> bool:
    if any(entry.name in ("checkpoint", *_PARTS_OF_ARRAYS) for entry in entries):
        return True
    return leads_to_an_array(folder, entries)


def _is_lone_array(entries: Sequence[Entry]) -> bool:
    """As Orbax 0.11 writes `ArraySave` and a PRNG key: a folder of chunks, and no tree."""
    others = {"_sharding", "array_metadatas", COMMITTED}
    return [(e.name, e.is_folder) for e in entries if e.name not in others] == [
        ("checkpoint", True)
    ]


class _Item:
    def __init__(self, folder: Location, entries: Sequence[Entry]) -> None:
        self._folder = folder
        self._names = {entry.name for entry in entries}
        self._is_lone_array = _is_lone_array(entries)
        has_database = OCDBT_MANIFEST in self._names
        self._store: Store = OcdbtStore(folder) if has_database else FolderStore(folder)
        self._strings = _json(folder / "_strings.json") if "_strings.json" in self._names else None
        self._key_impls = self._read_key_impls()
        self._dense = False

    def tree(self) -> Any:
        match self._written_tree():
            case {"checkpoint": LazyArray() as array, **rest} if not rest:  # From `ArraySave`.
                return array
            case tree:
                return tree

    def _written_tree(self) -> Any:
        match _json(self._folder / "_METADATA"):
            case None if self._is_lone_array:
                return self._leaf(
                    "checkpoint", "jax.Array" if "_sharding" in self._names else "np.ndarray"
                )
            case None if "checkpoint" in self._names and "_METADATA" not in self._names:
                tree = self._aggregate(self._resolve)
                if not resolve_specs(tree, self._store, is_orbax=True):
                    resolve_names(tree, self._store)
                return tree
            case {"tree_metadata": dict(entries), **options}:
                self._dense = options.get("store_array_data_equal_to_fill_value") is True
                return self._described(list(entries.values()))
        raise ValueError(f"the _METADATA of {self._folder.name} is missing or unreadable")

    def _aggregate(self, resolve: Any) -> Any:
        return parse_msgpack(Span.of(ClosedSource(self._folder / "checkpoint")), resolve)

    def _resolve(self, text: str) -> Any:
        found = _PLACEHOLDER.fullmatch(text)
        if not found:
            return text
        is_text = isinstance(self._strings, dict) and found[2] in self._strings
        return self._leaf(found[2], "string" if is_text else "np.ndarray")

    def _described(self, entries: list[Any]) -> Any:
        if len(entries) > limits.MAX_LEAVES:
            raise too_many()
        described = [_parse_entry(entry) for entry in entries]
        # Small values could be kept in the msgpack file instead.
        uses_aggregate = any(skip and kind not in _EMPTY for _, kind, skip in described)
        aggregate = self._aggregate(str) if uses_aggregate else None

        def value_of(entry: tuple[list[tuple[str, bool]], str, bool]) -> Any:
            path, kind, skip = entry
            if kind in _EMPTY:
                return _EMPTY[kind]
            keys = [key for key, _ in path]
            return _look_up(aggregate, keys) if skip else self._leaf(".".join(keys), kind)

        # Only a folder of arrays has a file to fetch for each.
        threads = {} if isinstance(self._store, FolderStore) else {"threads": 1}
        values = run_all(value_of, described, **threads)
        return _assemble(
            [(entry[0], value) for entry, value in zip(described, values, strict=True)]
        )

    def _leaf(self, name: str, kind: str) -> Any:
        if kind == "string":
            return _look_up(self._strings, name.split("/"))
        array_kind: ArrayKind = "jax" if kind == "jax.Array" else "numpy"
        array = zarr_array(self._store, name, array_kind, dense=self._dense)
        if kind == "scalar" and not array.shape:
            if array.dtype.name in ("bool", "int64", "float64", "complex128"):
                return array.read().item()
            array = dataclasses.replace(array, kind="scalar")
        return as_key(array, self._key_impls[name]) if name in self._key_impls else array

    def _read_key_impls(self) -> dict[str, str]:
        impls = {}
        has_details = "array_metadatas" in self._names
        details = _json(self._folder / "array_metadatas" / "process_0") if has_details else None
        listed = details.get("array_metadatas") if isinstance(details, dict) else None
        for entry in listed if isinstance(listed, list) else ():
            match entry.get("array_metadata") if isinstance(entry, dict) else None:
                case {"param_name": str(name), "ext_metadata": {"random_key_impl": str(impl)}}:
                    if found := _KEY_IMPL.search(impl[:100]):
                        impls[name] = found[0]
        return impls


def _parse_entry(entry: Any) -> tuple[list[tuple[str, bool]], str, bool]:
    """Each key with whether it is an index, the kind of value, and whether it has no array."""
    match entry:
        case {"key_metadata": list(keys), "value_metadata": {"value_type": str(kind), **rest}}:
            if len(keys) > limits.MAX_DEPTH:
                raise too_deep()
            if all(isinstance(key, dict) and isinstance(key.get("key"), str | int) for key in keys):
                path = [(str(key["key"]), key.get("key_type") == _SEQUENCE_KEY) for key in keys]
                return path, kind, rest.get("skip_deserialize") is True
    raise ValueError("an entry of its _METADATA is unreadable")


def _look_up(node: Any, keys: list[str]) -> Any:
    for key in keys:
        if isinstance(node, dict) and key in node:
            node = node[key]
        elif key.isdecimal() and int(key) in _keys(node):
            node = node[int(key)]
        else:
            raise ValueError(f"its value {'.'.join(keys)!r:.200} is missing")
    return node


def _keys(node: Any) -> Container[Any]:
    if isinstance(node, list | tuple):
        return range(len(node))
    return node if isinstance(node, dict) else ()


class _Branch(dict[str, Any]):
    is_sequence = False


def _assemble(leaves: list[tuple[list[tuple[str, bool]], Any]]) -> Any:
    top = _Branch()
    array_names = set()
    for path, value in leaves:
        node, key = top, ""
        for next_key, is_index in path:
            node = node.setdefault(key, _Branch())
            if not isinstance(node, _Branch):
                raise ValueError("its _METADATA puts a value inside a leaf")
            node.is_sequence, key = is_index, next_key
        if key in node:
            raise ValueError("its _METADATA gives two values for one place")
        node[key] = value
        if isinstance(value, LazyArray):
            name = ".".join(key for key, _ in path)
            if name in array_names:
                raise ValueError(f"two leaves were both written as {name!r:.200}, so one is lost")
            array_names.add(name)
    return _finished(top.get("", {}))


def _finished(node: Any) -> Any:
    if not isinstance(node, _Branch):
        return node
    if node.is_sequence and all(str(index) in node for index in range(len(node))):
        return [_finished(node[str(index)]) for index in range(len(node))]
    return {key: _finished(value) for key, value in node.items()}
