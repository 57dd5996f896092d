"""Reads the Orbax folder in which format 1 kept sharded arrays, straight through TensorStore."""

import contextlib
import dataclasses
import math
import os
import re
import tempfile
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

from jaxckpt.arrays import boxes
from jaxckpt.arrays.boxes import Box, box_index, box_shape, whole
from jaxckpt.arrays.dtypes import is_small
from jaxckpt.arrays.lazy import Arrivals, LazyArray
from jaxckpt.buffers import MIB, as_bytes, new_array
from jaxckpt.errors import CheckpointError, CorruptError, StorageError, UnsupportedError
from jaxckpt.format.checksums import checksum
from jaxckpt.format.grid import Grid
from jaxckpt.format.payload import Payload
from jaxckpt.storage import Location
from jaxckpt.threads import as_finished, threads_within

_TAKEN_ON_TRUST = 64 * MIB
"""Memory is touched block by block, so only a block's own size is checked against the files."""
_UNREACHABLE = (
    "UNAVAILABLE", "DEADLINE_EXCEEDED", "PERMISSION_DENIED", "UNAUTHENTICATED",
    "RESOURCE_EXHAUSTED", "ABORTED", "CANCELLED", "UNKNOWN", "INTERNAL",
)  # fmt: skip


@dataclasses.dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class OrbaxShardsArray(LazyArray):
    payload: Payload
    folder: str
    key: str
    grid: Grid
    """Its chunks are all of one size, and each has one checksum."""
    checksums: list[str]

    @property
    def origin(self) -> Hashable:
        return self.payload, self.folder

    def read_cost(self, wanted: Iterable[Box]) -> int:
        return len(self._chunks_in(wanted)) * self.nbytes // len(self.checksums)

    def read_many(self, requests: Sequence[Any], memory: int | None) -> Arrivals:
        folder = self.payload.location / self.folder
        for file in self.payload.index(0).files:
            if file.name.startswith(self.folder):
                self.payload.read_head(file)
        with self.payload.telling_change_from_damage(), _literal_path(folder) as path:
            try:
                yield from _read(folder, path, requests, memory)
            except ValueError as error:
                raise _translated(folder, error) from error

    def _chunks_in(self, wanted: Iterable[Box]) -> set[int]:
        return {chunk for box in wanted if boxes.volume(box) for chunk in self.grid.chunks_in(box)}


def _read(folder: Location, path: str, requests: Sequence[Any], memory: int | None) -> Arrivals:
    """Reads each chunk once, whichever requests share it, and checks it."""
    wanted: dict[OrbaxShardsArray, dict[int, Box]] = {}
    for number, (array, box) in enumerate(requests):
        wanted.setdefault(array, {})[number] = box or whole(array.shape)
    # Not the sum of the arrays: the folder's index holds small chunks compressed.
    largest = max(array.nbytes // len(array.checksums) for array in wanted)
    if largest > _TAKEN_ON_TRUST and largest > folder.stored_size():
        raise CorruptError(f"{folder} is damaged: it is smaller than one of its chunks.")
    stores = _open_arrays(folder, path, list(wanted))
    results = {
        number: new_array(box_shape(box), array.dtype)
        for array, parts in wanted.items()
        for number, box in parts.items()
    }
    chunks_left = {
        array: array._chunks_in(parts.values()) or {0} for array, parts in wanted.items()
    }

    def read(task: tuple[OrbaxShardsArray, int]) -> tuple[OrbaxShardsArray, int]:
        array, chunk = task
        place = array.grid.box(chunk)
        values = stores[array][box_index(place)].read().result().view(array.dtype)
        if checksum(as_bytes(values)) != array.checksums[chunk]:
            raise CorruptError(f"{folder} is damaged: a block of {array.key} fails its checksum.")
        for number, box in wanted[array].items():
            boxes.copy_overlap(results[number], box, values, place)
        return task

    tasks = [(array, chunk) for array, chunks in chunks_left.items() for chunk in sorted(chunks)]
    for array, chunk in as_finished(read, tasks, threads_within(memory, 2 * largest)):
        chunks_left[array].remove(chunk)
        if not chunks_left[array]:
            yield from ((number, results.pop(number)) for number in wanted[array])


@contextlib.contextmanager
def _literal_path(folder: Location) -> Iterator[str]:
    """TensorStore refuses "..", and takes a backslash for a slash."""
    if folder.local_path and "\\" in (path := os.path.realpath(folder.local_path)):
        with tempfile.TemporaryDirectory(prefix="jaxckpt-") as links:
            os.symlink(path, f"{links}/shards")
            yield f"{links}/shards"
    elif folder.local_path or str(folder).startswith("gs://"):
        yield path if folder.local_path else str(folder)
    else:
        raise UnsupportedError(
            f"{folder.parent} has sharded arrays in format 1, which open only from a mounted "
            "folder or from gs://. Copy it to one."
        )


def _open_arrays(
    folder: Location, path: str, arrays: list[OrbaxShardsArray]
) -> dict[OrbaxShardsArray, Any]:
    import tensorstore

    if path.startswith("gs://"):
        bucket, _, inner = path.removeprefix("gs://").partition("/")
        base = {"driver": "gcs", "bucket": bucket, "path": f"{inner}/"}
    else:
        base = {"driver": "file", "path": f"{path}/"}
    # A small cache, for the index of the folder. A large one would keep the chunks too.
    context = tensorstore.Context({"cache_pool#index": {"total_bytes_limit": 32 << 20}})
    database = {"driver": "ocdbt", "base": base, "cache_pool": "cache_pool#index"}
    opening = [
        tensorstore.open(
            {
                "driver": "zarr3",
                "kvstore": database | {"path": array.key},
                "recheck_cached_data": False,
                "recheck_cached_metadata": False,
                "fill_missing_data_reads": False,
            },
            read=True,
            context=context,
        )
        for array in arrays
    ]
    stores = {array: each.result() for array, each in zip(arrays, opening, strict=True)}
    for array, store in stores.items():
        chunk = math.prod(size or 1 for size in store.chunk_layout.read_chunk.shape or ())
        if (
            store.shape != array.shape
            or store.dtype.name != ("uint8" if is_small(array.dtype) else array.dtype.name)
            or chunk > math.prod(array.shape)
        ):
            raise CorruptError(f"{folder} is damaged: {array.key} is not what the manifest says.")
    return stores


def _translated(folder: Location, error: ValueError) -> CheckpointError:
    text = str(error)
    reason = text.partition(" [")[0]
    is_system_error = re.search(r"os_error_code='(?!2')", text) is not None
    is_our_request = 'object member "kvstore"' in text
    if is_system_error or is_our_request or text.startswith(_UNREACHABLE):
        return StorageError(f"Cannot read {folder}: {reason}")
    return CorruptError(f"{folder} is damaged: {reason}")
