"""Finds NaN and infinity in the bytes that a save hashes, while they are still in the cache.

NumPy's `min`, `max` and `isfinite` are slow for float16, bfloat16 and the 8-bit floats. But as
integers, the floats of one sign are in the order of their magnitude, with infinity and then NaN at
the top. So the largest signed and the largest unsigned integer of a block tell what it holds.
"""

import collections
import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, cast

import numpy as np

from jaxckpt.arrays.dtypes import is_float
from jaxckpt.buffers import MIB, Bytes
from jaxckpt.health import NonFinite

PIECE_SIZE = MIB
_SMALL_RUN = 128 << 10
_BATCH_SIZE = 256 << 10
_is_float = functools.cache(is_float)

_Worst: TypeAlias = Literal["finite", "infinity", "nan"]


class _Limit(NamedTuple):
    """Where the floats of one sign stop being finite, when they are read as integers."""

    integers: np.dtype[Any]
    first_nonfinite: int
    first_nan: int


def pieces_of(run: Bytes) -> Sequence[Bytes]:
    """Cuts a long run, so that each piece stays in one core's cache from its hash to its write.

    The scan reads a piece twice. From that cache, it adds little to the time of a save.
    """
    if run.size <= PIECE_SIZE:
        return (run,)
    return [run[start : start + PIECE_SIZE] for start in range(0, run.size, PIECE_SIZE)]


class _Batch:
    """Small runs of one dtype, to be scanned as one. A call of NumPy for each would be slow."""

    def __init__(self) -> None:
        self.size = 0
        self.runs: list[Bytes] = []
        self.places: list[tuple[int, int]] = []
        """The tensor of each run, and its offset in that."""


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
        self._found: dict[tuple[int, int], _Worst] = {}
        """For each tensor and block that is not finite."""

    def add(self, tensor: int, data: Bytes) -> None:
        """Takes the next run of the file's bytes, which holds whole values of that tensor."""
        size, dtype = data.size, self._dtypes[tensor]
        offset = self._offset if tensor == self._tensor else 0
        self._tensor, self._offset = tensor, offset + size
        if not size or not _is_float(dtype):
            return
        if size >= _SMALL_RUN:
            self._scan(tensor, offset, data)
            return
        batch = self._batches[dtype]
        batch.runs.append(data)
        batch.places.append((tensor, offset))
        batch.size += size
        if batch.size >= _BATCH_SIZE:
            self._scan_batch(dtype)

    def finish(self) -> dict[int, NonFinite]:
        """Returns what was found, by the number of the tensor. Finite tensors are left out."""
        for dtype in list(self._batches):
            self._scan_batch(dtype)
        counts = collections.Counter((tensor, worst) for (tensor, _), worst in self._found.items())
        return {
            tensor: NonFinite(counts[tensor, "nan"], counts[tensor, "infinity"])
            for tensor, _ in counts
        }

    def _scan_batch(self, dtype: np.dtype[Any]) -> None:
        batch = self._batches.pop(dtype)
        # Unlike `np.concatenate`, this does not give up the GIL for each run.
        joined = b"".join(cast(list[bytes], batch.runs))
        if not is_finite(np.frombuffer(joined, np.uint8), dtype):
            for (tensor, offset), run in zip(batch.places, batch.runs, strict=True):
                self._scan(tensor, offset, run)

    def _scan(self, tensor: int, offset: int, data: Bytes) -> None:
        dtype, block = self._dtypes[tensor], self._blocks[tensor]
        if is_finite(data, dtype):
            return
        for number in range(offset // block, -(-(offset + data.size) // block)):
            start = number * block - offset
            worst = _worst_in(data[max(start, 0) : start + block], dtype)
            if worst != "finite" and self._found.get((tensor, number)) != "nan":
                self._found[tensor, number] = worst


def is_finite(data: Bytes, dtype: np.dtype[Any]) -> bool:
    """Whether all the floats of that dtype in `data`, which is not empty, are finite."""
    return _worst_in(data, dtype) == "finite"


def _worst_in(data: Bytes, dtype: np.dtype[Any]) -> _Worst:
    limits = _limits_of(dtype)
    if limits is None:
        return _worst_of_unusual(data, dtype)
    worst: _Worst = "finite"
    for integers, first_nonfinite, first_nan in limits:
        largest = int(np.maximum.reduce(data.view(integers)))
        if largest >= first_nan:
            return "nan"
        if largest >= first_nonfinite:
            worst = "infinity"
    return worst


def _worst_of_unusual(data: Bytes, dtype: np.dtype[Any]) -> _Worst:
    if dtype.itemsize == 1:  # One of the `fnuz` floats.
        return "nan" if data.view(np.int8).min() == -128 else "finite"
    values = data.view(dtype)
    with np.errstate(invalid="ignore"):  # A signalling NaN.
        if np.isfinite(values).all():
            return "finite"
        return "nan" if np.isnan(values).any() else "infinity"


@functools.cache
def _limits_of(dtype: np.dtype[Any]) -> list[_Limit] | None:
    """Returns a limit for each sign that has NaN, or None if integers cannot tell.

    That is so for long doubles, for the other byte order, and for the `fnuz` floats, whose one NaN
    has the bits of a negative zero.
    """
    if dtype.kind == "c" and dtype.isnative:
        dtype = np.finfo(dtype).dtype
    if not dtype.isnative or dtype.itemsize > 8 or dtype.name.endswith("fnuz"):
        return None
    signed, unsigned = np.dtype(f"i{dtype.itemsize}"), np.dtype(f"u{dtype.itemsize}")
    if dtype.itemsize == 1:  # Some of these have no infinity, no NaN or no sign.
        candidates = np.arange(256, dtype=unsigned)
    else:
        infinities = np.array([np.inf, -np.inf], dtype).view(unsigned)
        candidates = np.concatenate([infinities, infinities + 1])
    is_negative = candidates.view(signed) < 0
    limits = []
    for integers, bits in (signed, candidates[~is_negative]), (unsigned, candidates[is_negative]):
        with np.errstate(invalid="ignore"):
            nonfinite, nans = bits[~np.isfinite(bits.view(dtype))], bits[np.isnan(bits.view(dtype))]
        if nans.size:
            limits.append(_Limit(integers, int(nonfinite.min()), int(nans.min())))
    return limits
