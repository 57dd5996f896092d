"""Opens one file of any kind that we read."""

from typing import Any

from jaxckpt.errors import UnsupportedError
from jaxckpt.gc_pause import collection_paused
from jaxckpt.interop import sniffing
from jaxckpt.interop.checkpoint import ForeignCheckpoint
from jaxckpt.interop.flax_msgpack import parse_msgpack
from jaxckpt.interop.names import step_in
from jaxckpt.interop.npz import parse_npy, parse_npz
from jaxckpt.interop.pickles.rules import parse_pickle, to_tree
from jaxckpt.interop.pickles.torch_storages import parse_legacy
from jaxckpt.interop.problems import Refusal, explained
from jaxckpt.interop.safetensors import parse_safetensors
from jaxckpt.interop.spans import ClosedSource, Span, inside
from jaxckpt.interop.torch_files import archive_name, parse_torch_zip
from jaxckpt.interop.trees import nested, read_json
from jaxckpt.interop.zarr import zarr_array
from jaxckpt.interop.zarr_chunks import FolderStore
from jaxckpt.interop.zips import zip_members
from jaxckpt.storage import Location, Source

_DESCRIPTIONS = {
    "safetensors": "safetensors file",
    "zip": "zip file (PyTorch or .npz)",
    "npy": ".npy file",
    "torch-legacy": "PyTorch file",
    "pickle": "pickle",
    "msgpack": "msgpack file",
    "json": "index of a sharded checkpoint",
}
_GDA_PLACEHOLDER = "//GDAPlaceholder:"


class PickleCheckpoint(ForeignCheckpoint):
    """A pickle whose owner has allowed its code to run."""

    def real_objects(self) -> Any:
        from jaxckpt.interop.pickles.real import unpickle

        if self.source is None:
            raise ValueError(f"{self.location} is closed.")
        stream = self.source.stream()
        try:
            values = [unpickle(stream)]
            while stream.tell() < self.source.size:
                values.append(unpickle(stream))
        except Exception as error:
            raise UnsupportedError(
                f"The objects in {self.location} cannot be rebuilt here: "
                f"{type(error).__name__}: {error}"
            ) from error
        return values[0] if len(values) == 1 else values


def open_file(location: Location, *, allow_pickle: bool = False) -> ForeignCheckpoint:
    source = location.open()
    try:
        checkpoint = read_source(source, allow_pickle=allow_pickle)
    except BaseException:
        source.close()
        raise
    checkpoint.source = source
    return checkpoint


def read_source(
    source: Source, *, allow_pickle: bool = False, as_part: bool = False
) -> ForeignCheckpoint:
    """`as_part` is for a file that an index names, which must not be an index in its turn."""
    location, span = source.location, Span.of(source)
    head = span.head(sniffing.HEAD_SIZE)
    kind = sniffing.sniff(head)
    if kind is None or (kind == "json" and as_part):
        raise sniffing.not_a_checkpoint(location, head)
    step = step_in(location.name)

    def checkpoint(
        name: str, tree: Any, cls: type[ForeignCheckpoint] = ForeignCheckpoint
    ) -> ForeignCheckpoint:
        return cls(location, name, tree, source.size, step)

    with explained(location, _DESCRIPTIONS[kind]), collection_paused():
        match kind:
            case "safetensors":
                arrays, metadata = parse_safetensors(span)
                result = checkpoint("safetensors", arrays)
                result.metadata = metadata
                return result
            case "zip":
                members = zip_members(source)
                if (folder := archive_name(members)) is not None:
                    return checkpoint("torch", parse_torch_zip(location, members, folder))
                if members and not any(name.endswith(".npy") for name in members):
                    raise Refusal("is a zip archive, but not of PyTorch or NumPy. Unpack it first")
                return checkpoint("npz", parse_npz(location, members))
            case "npy":
                return checkpoint("npy", parse_npy(span))
            case "torch-legacy":
                return checkpoint("torch", to_tree(*parse_legacy(span)))
            case "pickle":
                cls = PickleCheckpoint if allow_pickle else ForeignCheckpoint
                return checkpoint("pickle", parse_pickle(span), cls)
            case "msgpack":
                return _read_msgpack(span, step)
            case "json":
                return _read_index(span, head)


def _read_msgpack(span: Span, step: int | None) -> ForeignCheckpoint:
    location = span.source.location
    # Flax wrote the arrays that spanned hosts to a folder beside the file.
    store = FolderStore(location.parent / f"{location.name}_gda")
    found = []

    def resolve(text: str) -> Any:
        if text.startswith("PLACEHOLDER://"):
            raise Refusal("is one file of an Orbax checkpoint. Give the folder that holds it")
        if not text.startswith(_GDA_PLACEHOLDER):
            return text
        found.append(zarr_array(store, text.removeprefix(_GDA_PLACEHOLDER), "jax"))
        return found[-1]

    tree = parse_msgpack(span, resolve)
    return ForeignCheckpoint(location, "msgpack", tree, None if found else span.size, step)


def _read_index(span: Span, head: bytes) -> ForeignCheckpoint:
    """A sharded set: a JSON file whose `weight_map` gives the file of each array."""
    location = span.source.location
    # The metadata before the map may be long, but a log of gigabytes is not worth parsing.
    if not location.name.endswith(".index.json") and b'"weight_map"' not in span.head(1 << 20):
        raise sniffing.not_a_checkpoint(location, head)
    match read_json(span):
        case {"weight_map": dict(file_of), **rest}:
            pass
        case _:
            raise sniffing.not_a_checkpoint(location, head)
    parts: dict[str, ForeignCheckpoint] = {}
    values, size = {}, 0
    for name, file_name in file_of.items():
        place = inside(location.parent, file_name)
        if file_name not in parts:
            source = ClosedSource(place)
            parts[file_name] = read_source(source, as_part=True)
            size += source.size
        values[name] = _entry(parts[file_name], name)
    format_name = next((part.format_name for part in parts.values()), "safetensors")
    tree = nested(values) if format_name == "msgpack" else values
    checkpoint = ForeignCheckpoint(location, format_name, tree, size, None)
    checkpoint.other_files = [part.location for part in parts.values()]
    if isinstance(metadata := rest.get("metadata"), dict):
        checkpoint.metadata = metadata
    return checkpoint


def _entry(part: ForeignCheckpoint, name: str) -> Any:
    node = part.tree
    # Each file of a sharded Flax model holds a part of the nested tree.
    for key in [name] if isinstance(node, dict) and name in node else name.split("/"):
        if not isinstance(node, dict) or key not in node:
            raise ValueError(f"{part.location.name} does not hold {name!r:.200}")
        node = node[key]
    return node
