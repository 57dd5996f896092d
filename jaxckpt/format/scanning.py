"""Finds NaN and infinity in the bytes that a save hashes, while they are still in the cache.

NumPy's `min`, `max` and `isfinite` are slow for float16, bfloat16 and the 8-bit floats. But as
integers, the floats of one sign are in the order of their magnitude, with infinity and then NaN at
the top. So the largest signed and the largest unsigned integer of a block tell what it holds.
"""

import collections
import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxckpt.arrays.dtypes import is_float
from jaxckpt.buffers import DEVICE_ALIGNMENT, MIB, PAGE, Array, Bytes, address
from jaxckpt.format.checksums import NumberedRuns
from jaxckpt.health import NonFinite

_PIECE_SIZE = MIB
_SMALL_RUN = 128 << 10
_BATCH_SIZE = 512 << 10
_is_float = functools.cache(is_float)


def in_pieces(runs: NumberedRuns) -> NumberedRuns:
    """Cuts long runs, so that each piece stays in one core's cache until it has been written.

    The scan reads a piece twice. From that cache, it adds next to nothing to the time of a save.
    """
    with contextlib.closing(runs):
        for number, run in runs:
            start = 0
            if run.size > _PIECE_SIZE:
                # Direct I/O wants the cuts between pages, and the scan wants them between values.
                skew = address(run) % PAGE // DEVICE_ALIGNMENT * DEVICE_ALIGNMENT
                for stop in range(_PIECE_SIZE - skew, run.size - _PIECE_SIZE // 2, _PIECE_SIZE):
                    yield number, run[start:stop]
                    start = stop
            yield number, run[start:] if start else run


class _Batch:
    """Copies of small runs of one dtype. A call of NumPy for each would slow the save."""

    def __init__(self) -> None:
        self.buffer: Bytes = np.empty(_BATCH_SIZE + _SMALL_RUN, np.uint8)
        self.size = 0
        self.runs: list[tuple[int, int, int, int]] = []
        """The tensor of each run, its offset in that, and its start and stop in the buffer."""
        # Unlike NumPy, a memoryview does not give up the GIL for each copy.
        self._view = self.buffer.data

    def add(self, tensor: int, offset: int, data: Bytes) -> None:
        start, self.size = self.size, self.size + data.size
        self._view[start : self.size] = data.data
        self.runs.append((tensor, offset, start, self.size))


class Scan:
    """Scans one file. It is given the dtype and the block size of each tensor."""

    def __init__(self, dtypes: Sequence[np.dtype[Any]], blocks: Sequence[int]) -> None:
        self._dtypes = dtypes
        self._blocks = blocks
        self.restart()

    def restart(self) -> None:
        """Forgets all runs, for a storage that takes the file again from its start."""
        self._tensor, self._offset = -1, 0
        self._batches: dict[np.dtype[Any], _Batch] = collections.defaultdict(_Batch)
        self._has_nan: dict[tuple[int, int], bool] = {}
        """For each tensor and block that is not finite."""

    def add(self, tensor: int, data: Bytes) -> None:
        """Takes the next run of the file's bytes, which holds whole values of that tensor."""
        offset = self._offset if tensor == self._tensor else 0
        self._tensor, self._offset = tensor, offset + data.size
        dtype = self._dtypes[tensor]
        if not data.size or not _is_float(dtype):
            return
        if data.size >= _SMALL_RUN:
            self._scan(tensor, offset, data)
            return
        batch = self._batches[dtype]
        batch.add(tensor, offset, data)
        if batch.size >= _BATCH_SIZE:
            self._scan_batch(batch, dtype)

    def finish(self) -> dict[int, NonFinite]:
        """Returns what was found, by the number of the tensor. Finite tensors are left out."""
        while self._batches:
            dtype, batch = self._batches.popitem()
            self._scan_batch(batch, dtype)
        found: dict[int, NonFinite] = {}
        for (tensor, _), has_nan in self._has_nan.items():
            nan_blocks, infinite_blocks, _ = found.get(tensor, NonFinite(0, 0))
            if has_nan:
                found[tensor] = NonFinite(nan_blocks + 1, infinite_blocks)
            else:
                found[tensor] = NonFinite(nan_blocks, infinite_blocks + 1)
        return found

    def _scan_batch(self, batch: _Batch, dtype: np.dtype[Any]) -> None:
        if batch.size and not is_finite(batch.buffer[: batch.size], dtype):
            for tensor, offset, start, stop in batch.runs:
                self._scan(tensor, offset, batch.buffer[start:stop])
        batch.size, batch.runs = 0, []

    def _scan(self, tensor: int, offset: int, data: Bytes) -> None:
        dtype, block = self._dtypes[tensor], self._blocks[tensor]
        if is_finite(data, dtype):
            return
        for number in range(offset // block, -(-(offset + data.size) // block)):
            start = number * block - offset
            telltales = _telltales(data[max(start, 0) : start + block], dtype)
            with np.errstate(invalid="ignore"):  # A signalling NaN.
                if np.isnan(telltales).any():
                    self._has_nan[tensor, number] = True
                elif np.isinf(telltales).any():
                    self._has_nan.setdefault((tensor, number), False)


def is_finite(data: Bytes, dtype: np.dtype[Any]) -> bool:
    """Whether all the floats of that dtype in `data`, which is not empty, are finite."""
    with np.errstate(invalid="ignore"):
        return bool(np.isfinite(_telltales(data, dtype)).all())


def _telltales(data: Bytes, dtype: np.dtype[Any]) -> Array:
    """Returns a few of the values, among which is a NaN, or else an infinity, if `data` has one."""
    if dtype.kind == "c":
        dtype = np.empty(0, dtype).real.dtype
    if not dtype.isnative or dtype.itemsize > 8:
        return data.view(dtype)
    signed, unsigned = data.view(f"i{dtype.itemsize}"), data.view(f"u{dtype.itemsize}")
    extremes = np.empty(3, signed.dtype)
    extremes[:] = signed.max()
    extremes.view(unsigned.dtype)[1] = unsigned.max()
    if dtype.itemsize == 1 and dtype.name.endswith("fnuz"):
        extremes[2] = signed.min()  # Their one NaN has the bits of a negative zero.
    return extremes.view(dtype)
