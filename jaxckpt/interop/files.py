"""Opens one file of any kind that we read."""

import contextlib
import functools
from typing import Any

from jaxckpt.errors import UnsupportedError
from jaxckpt.format.checkpoint import Checkpoint
from jaxckpt.format.one_file import data_in
from jaxckpt.format.opening import NativeCheckpoint
from jaxckpt.gc_pause import collection_paused
from jaxckpt.interop import sniffing
from jaxckpt.interop.checkpoint import ForeignCheckpoint
from jaxckpt.interop.compressed import Compression, Decompressed, compression_of, start_of_content
from jaxckpt.interop.flax_msgpack import parse_msgpack
from jaxckpt.interop.names import step_in
from jaxckpt.interop.npz import after_json_line, parse_npy, parse_npz
from jaxckpt.interop.pickles.rules import parse_pickle, to_tree
from jaxckpt.interop.pickles.torch_storages import parse_legacy
from jaxckpt.interop.problems import Refusal, explained
from jaxckpt.interop.refusals import is_only_a_part, kind_of_zip, not_a_checkpoint
from jaxckpt.interop.safetensors import parse_safetensors
from jaxckpt.interop.shard_sets import read_index
from jaxckpt.interop.spans import MemorySource, Span
from jaxckpt.interop.tensorstore_specs import resolve_specs
from jaxckpt.interop.torch_files import archive_name, parse_torch_zip
from jaxckpt.interop.zarr import zarr_array
from jaxckpt.interop.zarr_chunks import FolderStore
from jaxckpt.interop.zips import check_expansion, zip_members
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
_START_SIZE = 1 << 16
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


class _CompressedNative(NativeCheckpoint):
    def was_replaced(self) -> bool:
        return True  # Comparing tokens would mean decompressing it again.


def open_file(location: Location, *, allow_pickle: bool = False) -> Checkpoint:
    with contextlib.ExitStack() as cleanup:
        source = cleanup.enter_context(location.open())
        stored_size = source.size
        if compression := compression_of(Span.of(source).head(8)):
            content = _decompressed(source, compression)
            cleanup.close()
            source = cleanup.enter_context(content)
        checkpoint: Checkpoint
        if compression and (ours := data_in(source)):
            checkpoint = _CompressedNative(location, *ours)
        else:
            checkpoint = read_source(source, allow_pickle=allow_pickle, stored_size=stored_size)
            checkpoint.source = source
        cleanup.pop_all()
    return checkpoint


def _decompressed(source: Source, compression: Compression) -> Source:
    # What is no checkpoint, such as a large tar archive, is refused by its start.
    start = start_of_content(source, compression, _START_SIZE)
    if sniffing.sniff(start[: sniffing.HEAD_SIZE]) is None:
        raise not_a_checkpoint(Span.of(MemorySource(source.location, start)))
    return Decompressed(source, compression)


def read_source(
    source: Source,
    *,
    allow_pickle: bool = False,
    as_part: bool = False,
    stored_size: int | None = None,
) -> ForeignCheckpoint:
    """`as_part` is for a file that an index names, which must not be an index in its turn.

    `stored_size` is that before decompression, so that two expansions do not multiply.
    """
    location, span = source.location, Span.of(source)
    head = span.head(sniffing.HEAD_SIZE)
    kind = sniffing.sniff(head)
    if kind is None or (kind == "json" and as_part) or is_only_a_part(location.name):
        raise not_a_checkpoint(span)
    step, size = step_in(location.name), stored_size or source.size

    def checkpoint(
        name: str, tree: Any, cls: type[ForeignCheckpoint] = ForeignCheckpoint
    ) -> ForeignCheckpoint:
        return cls(location, name, tree, size, step)

    with explained(location, _DESCRIPTIONS[kind]), collection_paused():
        match kind:
            case "safetensors":
                arrays, metadata = parse_safetensors(span)
                result = checkpoint("safetensors", arrays)
                result.metadata = metadata
                return result
            case "zip":
                members = zip_members(source)
                check_expansion(members, size)
                if (folder := archive_name(members)) is not None:
                    return checkpoint("torch", parse_torch_zip(location, members, folder))
                if members and not any(name.endswith(".npy") for name in members):
                    raise Refusal(kind_of_zip(members))
                return checkpoint("npz", parse_npz(location, members))
            case "npy":
                return checkpoint("npy", parse_npy(span))
            case "torch-legacy":
                return checkpoint("torch", to_tree(*parse_legacy(span)))
            case "pickle":
                cls = PickleCheckpoint if allow_pickle else ForeignCheckpoint
                return checkpoint("pickle", parse_pickle(span), cls)
            case "msgpack":
                return _read_msgpack(span, size, step)
            case "json":
                with explained(location, "Equinox file"):
                    if found := after_json_line(span):
                        result = checkpoint("npy", parse_npy(found[1]))
                        result.metadata = found[0]
                        return result
                return read_index(span, functools.partial(read_source, as_part=True))


def _read_msgpack(span: Span, size: int, step: int | None) -> ForeignCheckpoint:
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
    is_orbax = location.name == "checkpoint"
    has_specs = resolve_specs(tree, FolderStore(location.parent), is_orbax=is_orbax)
    is_alone = not has_specs and not found
    return ForeignCheckpoint(location, "msgpack", tree, size if is_alone else None, step)
