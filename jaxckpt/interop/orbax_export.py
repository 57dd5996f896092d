"""Streams a checkpoint into Orbax's format, through Orbax."""

import asyncio
import collections
import dataclasses
import errno
import functools
import inspect
import json
import os
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxckpt.arrays.dtypes import holds_numbers
from jaxckpt.arrays.kinds import key_dtype
from jaxckpt.arrays.lazy import LazyArray, Request, read_all
from jaxckpt.arrays.naming import summary
from jaxckpt.arrays.streaming import Progress, batches
from jaxckpt.errors import ConflictError, StorageError, UnsupportedError
from jaxckpt.interop.orbax import COMMITTED, STEP_METADATA
from jaxckpt.storage import Location, locate
from jaxckpt.storage.local import sync_tree
from jaxckpt.storage.permissions import give_permissions, permissions_of
from jaxckpt.text import listing, shown
from jaxckpt.tree.keys import join, key_text
from jaxckpt.wording import option

_UPLOAD_CHUNK = 8 << 20
_LEFT_OUT = object()


def is_taken(target: Location) -> bool:
    """Whether an export would replace one. It raises if none can be written there."""
    entries = {entry.name for entry in target.entries()}
    if target.size() is not None:
        raise ConflictError(f"{target} is a file, and an Orbax checkpoint is a folder.")
    if entries and "_METADATA" not in entries:
        raise ConflictError(
            f"{target} holds other things than one Orbax checkpoint. Name a new folder."
        )
    if entries and target.local_path is None:
        raise ConflictError(
            f"{target} already exists, and in a bucket it cannot be replaced safely."
        )
    return bool(entries)


def write(
    source_format: str,
    tree: Any,
    target: Location,
    progress: Progress,
    note: Callable[[str], None],
    *,
    replace: bool,
) -> None:
    """Orbax writes to a temporary folder, which takes the target's place once it is whole."""
    os.environ.setdefault("EPATH_USE_TF", "0")
    item = _Item(source_format)
    state = item.of(tree, "", ())
    item.check(note)
    final = None if target.local_path is None else Path(target.local_path).resolve()
    if final is not None:
        locate(final).parent.make_folder()
    with tempfile.TemporaryDirectory(
        ".tmp", ".jaxckpt-", final and final.parent, ignore_cleanup_errors=True
    ) as scratch:
        new = Path(scratch, "new")
        _save(state, new, progress)
        if final is None:
            _upload(new, target)
        else:
            _move_into_place(new, final, replace)


def finish_step(step: Location, metrics: Mapping[str, float]) -> None:
    """Adds to a folder with the item "default" what Orbax's manager keeps beside it."""
    if metrics:
        (step / "metrics").make_folder()
        (step / "metrics/metrics").publish_bytes(json.dumps(metrics).encode(), replace=True)
    about = dict.fromkeys(("init_timestamp_nsecs", "commit_timestamp_nsecs"), time.time_ns())
    (step / STEP_METADATA).publish_bytes(json.dumps(about).encode(), replace=True)
    if step.local_path is None:
        (step / COMMITTED).publish_bytes(b"", replace=True)


def _move_into_place(new: Path, final: Path, replace: bool) -> None:
    _pass_on_permissions(final, new)
    sync_tree(str(new))
    old = new.with_name("old")
    try:
        if replace and final.exists():
            final.rename(old)
        # This takes the place of an empty folder, but fails on another writer's export.
        new.rename(final)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            raise locate(final).taken() from None
        raise
    finally:
        if old.exists() and not final.exists():
            old.rename(final)
    locate(final).parent.sync_folder()


def _pass_on_permissions(old: Path, new: Path) -> None:
    """Orbax names its files at random, so they all follow one that every export has."""
    of_files = permissions_of(locate(old / "_METADATA"))
    of_folders = permissions_of(locate(old))
    for path in [*new.rglob("*"), new]:
        give_permissions(locate(path), of_folders if path.is_dir() else of_files)


@dataclasses.dataclass
class _Unread:
    """A leaf that Orbax hands back to us when it is time to write it."""

    array: LazyArray


class _Item:
    """Turns a stored tree into one that Orbax takes."""

    def __init__(self, source_format: str) -> None:
        self._source_format = source_format
        self._left_out: list[str] = []
        self._names: dict[str, list[str]] = collections.defaultdict(list)

    def of(self, node: Any, name: str, keys: tuple[str, ...]) -> Any:
        if isinstance(node, dict | list | tuple):
            pairs = node.items() if isinstance(node, dict) else enumerate(node)
            children = {
                key_text(key): self.of(child, join(name, key), (*keys, key_text(key)))
                for key, child in pairs
            }
            if len(children) < len(node):
                raise UnsupportedError(
                    f"Orbax would mix up two keys of {shown(name)} that read the same as text."
                )
            is_numbered = list(children) == [str(number) for number in range(len(children))]
            # Flax's msgpack stores a tuple, such as an optimizer's state, as a numbered dict.
            was_tuple = children and is_numbered and "msgpack" in self._source_format
            if was_tuple or not isinstance(node, dict):
                return [None if child is _LEFT_OUT else child for child in children.values()]
            kept = {key: child for key, child in children.items() if child is not _LEFT_OUT}
            return kept if kept or not children or not keys else _LEFT_OUT
        if node is None:
            return None
        self._names[".".join(keys)].append(name)
        if isinstance(node, LazyArray):
            return self._array(node, name)
        if isinstance(node, str | float) or (isinstance(node, int) and node.bit_length() < 64):
            return node
        self._left_out.append(name)
        return _LEFT_OUT if keys else None

    def check(self, note: Callable[[str], None]) -> None:
        for names in self._names.values():
            if len(names) > 1:
                raise UnsupportedError(
                    f"Orbax would mix up {listing(names)}. Change one with {option('rename')}."
                )
        if self._left_out:
            note(f"Left out, as Orbax cannot hold them: {listing(self._left_out)}.")

    def _array(self, array: LazyArray, name: str) -> Any:
        if not array.nbytes or not holds_numbers(array.dtype):
            raise UnsupportedError(
                f"{shown(name)} is {summary(array)}, which Orbax cannot hold. Leave it out with "
                f"{option('skip')}."
            )
        if array.key_impl and key_dtype(array.key_impl) is not None:
            (data,) = read_all([Request(array)])
            return jax.random.wrap_key_data(jax.numpy.asarray(data), impl=array.key_impl)
        return _Unread(array)


def _save(state: Any, folder: Path, progress: Progress) -> None:
    import orbax.checkpoint as ocp

    handlers = ocp.type_handlers
    # Raised only at the end: an error inside Orbax would leave its other writes running.
    failures: list[Exception] = []

    class BatchHandler(handlers.NumpyHandler):  # type: ignore[misc,name-defined]
        def memory_size(self, values: Sequence[_Unread]) -> list[tuple[int, int]]:
            return [(each.array.nbytes,) * 2 for each in values]

        async def serialize(
            self, values: Sequence[_Unread], infos: Sequence[Any], args: Any = None
        ) -> list[Any]:
            done = 0
            for batch in batches([Request(each.array) for each in values]):
                try:
                    arrays = await asyncio.to_thread(read_all, batch)
                except Exception as error:
                    failures.append(error)
                    break
                part = slice(done, done := done + len(batch))
                for write in await super().serialize(arrays, infos[part], args and args[part]):
                    await asyncio.to_thread(write.result)
                progress(sum(array.nbytes for array in arrays))
                del arrays
            return []

    # Earlier Orbax always copies a batch once more.
    can_spare_copy = "deepcopy_host_arrays" in inspect.signature(handlers.NumpyHandler).parameters
    options = {"deepcopy_host_arrays": False} if can_spare_copy else {}
    registry = handlers.create_type_handler_registry(
        (_Unread, BatchHandler(**options)),
        *((kind, handlers.get_type_handler(kind)) for kind in (int, float, str, jax.Array)),
    )
    try:
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(type_handler_registry=registry)) as orbax:
            orbax.save(folder, state)
    except Exception as error:  # Orbax has no class of errors of its own.
        if not failures:
            raise StorageError(f"Orbax could not write the checkpoint: {error}") from error
    if failures:
        raise failures[0]


def _upload(folder: Path, target: Location) -> None:
    # In a bucket, Orbax takes a folder for finished once it has the last of these.
    last = [STEP_METADATA, "_METADATA", COMMITTED]
    (folder / last[-1]).touch()
    files = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    for file in sorted(files, key=lambda each: last.index(str(each)) if str(each) in last else -1):
        place = target / file.as_posix()
        place.parent.make_folder()
        with open(folder / file, "rb") as source:
            chunks = iter(functools.partial(source.read, _UPLOAD_CHUNK), b"")
            place.publish(chunks, (folder / file).stat().st_size, replace=False)
