"""Writes the arrays that no single host holds, through Orbax."""

import contextlib
import functools
import importlib.util
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from orbax.checkpoint._src import asyncio_utils
from orbax.checkpoint._src.arrays import subchunking
from orbax.checkpoint._src.handlers import base_pytree_checkpoint_handler as handlers

from jaxckpt.devices.collectives import as_uint8
from jaxckpt.devices.fetch import Outgoing
from jaxckpt.errors import CheckpointError, HostError, StorageError, UnsupportedError
from jaxckpt.format import grids, names
from jaxckpt.format.checksums import BLOCK_SIZE, checksum
from jaxckpt.format.manifest import SHARDED_INDEX_FILES, FileRecord, Grid
from jaxckpt.format.sharded_path import ShardedPath
from jaxckpt.format.sharded_read import open_arrays
from jaxckpt.format.step_writer import Attempt
from jaxckpt.storage.local import sync_tree
from jaxckpt.threads import run_all
from jaxckpt.tree import regions
from jaxckpt.tree.dtypes import is_small
from jaxckpt.tree.regions import Region

_MARKER = "jaxckpt-shared"
_PATIENCE_SECS = 10.0  # A network file system may take a moment to show another host's file.


class _Crc32c:
    """A "compression" that only checks, so that stock Orbax too notices damage."""

    algorithm = "none"
    max_chunk_byte_size = None

    def resolved_level(self, *, use_zarr3: bool) -> None:
        return None

    def zarr3_codec(self) -> dict[str, str]:
        return {"name": "crc32c"}


def _chunking(array: Any) -> tuple[tuple[int, ...], Any]:
    """The shape of our checksummed blocks. It is that of Orbax's chunks, so each is read once."""
    shard = array.sharding.shard_shape(array.shape)
    chunk = subchunking.choose_chunk_shape(array.shape, shard, array.dtype, BLOCK_SIZE)
    if math.prod(chunk) * array.dtype.itemsize < BLOCK_SIZE // 64:  # A prime length leaves crumbs.
        return shard, ocp.SaveArgs()
    return chunk, ocp.SaveArgs(chunk_byte_size=BLOCK_SIZE)


class ShardedWrite:
    """Uses Orbax's handler alone: its checkpointers have barriers that hang beside collectives."""

    def __init__(self, attempt: Attempt, arrays: Sequence[Outgoing], timeout_secs: float) -> None:
        self._attempt = attempt
        self._name = names.sharded_folder(attempt.manifest.token)
        self._folder = attempt.folder / self._name
        self._patience_secs = min(_PATIENCE_SECS, timeout_secs / 2)
        # Flat, opaque keys: Orbax mixes up a key "a.b" with the path "a", "b".
        self._values = {
            # TensorStore lacks some of the small dtypes, and pads others differently.
            f"a{number}": as_uint8(each.value) if is_small(each.array.dtype) else each.value
            for number, each in enumerate(arrays)
        }
        self._arrays = [each.array for each in arrays]
        self._grids: list[Grid] = []
        self._save_args = {}
        for (key, value), each in zip(self._values.items(), arrays, strict=True):
            block, self._save_args[key] = _chunking(value)
            edges = [
                list(range(0, size + 1, step))
                for size, step in zip(value.shape, block, strict=True)
            ]
            each.array.source = Grid(key, edges, [])
            self._grids.append(each.array.source)
        self._futures: list[Any] = []
        self._shards: list[tuple[int, Region, Any]] = []

    def make_folder(self) -> None:
        if self._path.text.startswith("gs://") and not importlib.util.find_spec("tensorflow"):
            raise UnsupportedError("Sharded saves to gs:// need the extra 'gfile', or gather=True.")
        self._attempt.begin()
        self._folder.make_folder()
        (self._folder / _MARKER).write([b"\n"], 1)

    def check_shared(self) -> None:
        deadline = time.monotonic() + self._patience_secs
        while (self._folder / _MARKER).size() is None:
            if time.monotonic() > deadline:
                raise UnsupportedError(
                    f"Arrays are sharded across hosts, but this host does not see what host 0 "
                    f"writes to {self._attempt.folder.parent}. Use a folder that all hosts share, "
                    "or pass gather=True."
                )
            time.sleep(0.1)
            self._attempt.folder.parent.entries()  # Listing refreshes what NFS has cached.
            self._attempt.folder.entries()

    def start(self) -> None:
        """Once it returns, the arrays may be donated."""
        values, self._values = self._values, {}
        firsts = [
            (number, regions.from_slices(shard.index, value.shape), shard.data)
            for number, value in enumerate(values.values())
            for shard in value.addressable_shards
            if shard.replica_id == 0
        ]
        for _, _, data in firsts:
            data.copy_to_host_async()
        arguments = handlers.BasePyTreeSaveArgs(values, save_args=self._save_args)
        with self._as_storage_error():
            self._handler = handlers.BasePyTreeCheckpointHandler(
                use_zarr3=True, compression_spec=_Crc32c()
            )
            self._futures = asyncio_utils.run_sync(
                self._handler.async_save(epath.Path(self._path.text), arguments)
            )
        self._shards = [(number, at, np.asarray(data)) for number, at, data in firsts]

    def finish(self) -> list[tuple[int, int, str]]:
        """Waits for this host's writes. Returns the array, block and checksum of its blocks."""
        shards, self._shards = self._shards, []
        blocks = [
            (number, block, (values, at, place))
            for number, at, values in shards
            for block, place in grids.blocks_in(self._grids[number].edges, at)
        ]
        checksums = run_all(lambda each: (*each[:2], grids.block_checksum(*each[2])), blocks)
        with self._as_storage_error():
            for future in self._futures:
                future.result()
        return checksums

    def cancel(self) -> None:
        with contextlib.suppress(CheckpointError):
            self.finish()

    def merge(self, reports: list[Any]) -> None:
        """On host 0, once all have finished: completes Orbax's folder and records it."""
        reported = sorted(tuple(block) for report in reports for block in report)
        expected = [
            (number, block)
            for number, grid in enumerate(self._grids)
            for block in range(math.prod(len(cuts) - 1 for cuts in grid.edges))
        ]
        if [each[:2] for each in reported] != expected:
            raise HostError(
                "The hosts hold an array under different shardings, so nothing was saved."
            )
        for number, _, each in reported:
            self._grids[number].checksums.append(each)
        (self._folder / _MARKER).delete()
        with self._as_storage_error():
            self._handler.finalize(epath.Path(self._path.text))
            open_arrays(self._folder, self._path, self._arrays)  # Commit only what opens again.
        if self._folder.local_path:
            sync_tree(self._folder.local_path)
        manifest = self._attempt.manifest
        manifest.sharded = self._name
        for name in SHARDED_INDEX_FILES:
            data = (self._folder / name).read_bytes()
            manifest.files[f"{self._name}/{name}"] = FileRecord(
                len(data), len(data), checksum(data)
            )

    @functools.cached_property
    def _path(self) -> ShardedPath:
        return ShardedPath(self._folder)

    @contextlib.contextmanager
    def _as_storage_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise bare Exception and ValueError.
            reason = str(error).partition(" [")[0]
            raise StorageError(f"Cannot write {self._folder}: {reason}") from error
