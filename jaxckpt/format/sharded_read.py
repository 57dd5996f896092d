"""Reads any part of the arrays in a checkpoint's Orbax folder, straight through TensorStore."""

import math
import re
from collections.abc import Generator, Sequence
from typing import Any

import tensorstore

from jaxckpt.buffers import DEVICE_ALIGNMENT, MIB, Array, allocate, as_array
from jaxckpt.errors import CheckpointError, CorruptError, StorageError
from jaxckpt.format import grids
from jaxckpt.format.reader import Request
from jaxckpt.format.sharded_path import ShardedPath
from jaxckpt.storage import Location
from jaxckpt.threads import as_finished
from jaxckpt.tree import regions
from jaxckpt.tree.dtypes import is_small
from jaxckpt.tree.regions import Region, region_index, region_shape, whole
from jaxckpt.tree.stored import StoredArray

_TAKEN_ON_TRUST = 64 * MIB
"""Memory is touched block by block, so only a block's own size needs checking against the files."""
_UNREACHABLE = (
    "UNAVAILABLE", "DEADLINE_EXCEEDED", "PERMISSION_DENIED", "UNAUTHENTICATED",
    "RESOURCE_EXHAUSTED", "ABORTED", "CANCELLED", "UNKNOWN", "INTERNAL",
)  # fmt: skip


def read_sharded(
    folder: Location, requests: Sequence[tuple[int, Request]]
) -> Generator[tuple[int, Array], None, None]:
    """Reads each block once, whichever requests share it, and checks it."""
    wanted: dict[StoredArray, list[tuple[int, Region]]] = {}
    for number, (array, region) in requests:
        wanted.setdefault(array, []).append((number, region or whole(array.shape)))
    # Not the sum of the arrays: the folder's index holds small chunks compressed.
    largest = max(
        math.prod(cuts[1] for cuts in array.source.edges) * array.dtype.itemsize for array in wanted
    )
    if largest > _TAKEN_ON_TRUST:
        _check_size(folder, largest)
    path = ShardedPath(folder)
    try:
        stores = open_arrays(folder, path, list(wanted))
        results: dict[int, Array] = {}
        blocks_left: dict[StoredArray, int] = {}
        tasks = []
        for array, parts in wanted.items():
            for number, at in parts:
                data = allocate(
                    regions.volume(at) * array.dtype.itemsize, alignment=DEVICE_ALIGNMENT
                )
                results[number] = as_array(data, array.dtype, region_shape(at))
            blocks = {
                n: place for _, at in parts for n, place in grids.blocks_in(array.source.edges, at)
            }
            blocks_left[array] = len(blocks)
            tasks += [(array, *block) for block in sorted(blocks.items())]

        def read(task: tuple[StoredArray, int, Region]) -> StoredArray:
            array, block, place = task
            values = stores[array][region_index(place)].read().result().view(array.dtype)
            if grids.block_checksum(values, place, place) != array.source.checksums[block]:
                raise CorruptError(
                    f"{folder} is damaged: a block of {array.source.key} fails its checksum."
                )
            for number, at in wanted[array]:
                regions.copy_overlap(results[number], at, values, place)
            return array

        for array in as_finished(read, tasks):
            blocks_left[array] -= 1
            if not blocks_left[array]:
                yield from ((number, results.pop(number)) for number, _ in wanted[array])
    except ValueError as error:
        raise _translated(folder, error) from error


def open_arrays(
    folder: Location, path: ShardedPath, arrays: list[StoredArray]
) -> dict[StoredArray, Any]:
    if path.text.startswith("gs://"):
        bucket, _, inner = path.text.removeprefix("gs://").partition("/")
        base = {"driver": "gcs", "bucket": bucket, "path": f"{inner}/"}
    else:
        base = {"driver": "file", "path": f"{path.text}/"}
    # A small cache, for the index of the folder. A large one would keep the blocks too.
    context = tensorstore.Context({"cache_pool#index": {"total_bytes_limit": 32 << 20}})
    opening = [
        tensorstore.open(
            {
                "driver": "zarr3",
                "kvstore": {
                    "driver": "ocdbt",
                    "base": base,
                    "path": array.source.key,
                    "cache_pool": "cache_pool#index",
                },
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
        chunk = (
            math.prod(size or 1 for size in store.chunk_layout.read_chunk.shape or ())
            * array.dtype.itemsize
        )
        if (
            store.shape != array.shape
            or store.dtype.name != ("uint8" if is_small(array.dtype) else array.dtype.name)
            or chunk > array.nbytes
        ):
            raise CorruptError(
                f"{folder} is damaged: {array.source.key} is not what the manifest says."
            )
    return stores


def _check_size(folder: Location, needed: int) -> None:
    """Before anything is allocated. It stops as soon as it has seen enough bytes."""
    found, folders = 0, [folder]
    while folders and found < needed:
        inside = folders.pop()
        for entry in inside.entries():
            if not entry.is_folder:
                found += (inside / entry.name).size() or 0
            elif not entry.is_link:
                folders.append(inside / entry.name)
    if found < needed:
        raise CorruptError(
            f"{folder} is damaged: its files have {found:,} bytes, and one block needs {needed:,}."
        )


def _translated(folder: Location, error: ValueError) -> CheckpointError:
    text = str(error)
    reason = text.partition(" [")[0]
    is_system_error = re.search(r"os_error_code='(?!2')", text) is not None
    is_our_request = 'object member "kvstore"' in text
    if is_system_error or is_our_request or text.startswith(_UNREACHABLE):
        return StorageError(f"Cannot read {folder}: {reason}")
    return CorruptError(f"{folder} is damaged: {reason}")
