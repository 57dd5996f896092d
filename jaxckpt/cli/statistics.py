"""Ranges and differences of arrays, worked out a little at a time."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxckpt.arrays.dtypes import holds_numbers, is_float
from jaxckpt.buffers import Array, as_bytes

_ITEMS_IN_CACHE = 1 << 16


def _widened(values: Array) -> Iterator[Array]:
    """In dtypes that NumPy can calculate with. Integers stay exact."""
    dtype = values.dtype
    wide: Any = np.uint64 if dtype.name == "uint64" else np.int64
    if is_float(dtype):
        wide = np.promote_types(dtype if dtype.itemsize > 2 else np.float64, np.float64)
    flat = values.reshape(-1)
    for start in range(0, flat.size, _ITEMS_IN_CACHE):
        yield flat[start : start + _ITEMS_IN_CACHE].astype(wide)


def _python(number: Any) -> float:
    return int(number) if isinstance(number, np.integer) else float(number)


@dataclasses.dataclass
class Stats:
    """The range is that of the finite values, and for complex numbers of their magnitudes."""

    min: float | None = None
    max: float | None = None
    nan: int = 0
    inf: int = 0

    def add(self, values: Array) -> None:
        for part in _widened(values):
            finite = np.isfinite(part)
            if not finite.all():
                nan = int(np.isnan(part).sum())
                self.nan += nan
                self.inf += part.size - int(finite.sum()) - nan
                part = part[finite]
            if part.size:
                part = np.abs(part) if part.dtype.kind == "c" else part
                low, high = _python(part.min()), _python(part.max())
                self.min = low if self.min is None else min(low, self.min)
                self.max = high if self.max is None else max(high, self.max)


@dataclasses.dataclass
class Gap:
    """How two arrays of one shape differ. NaN equals NaN, and is infinitely far from all else."""

    differing: int = 0
    largest: float | None = 0
    """None for values that are no numbers."""

    def add(self, one: Array, other: Array) -> None:
        if not (holds_numbers(one.dtype) and holds_numbers(other.dtype)):
            self.largest = None
            if one.dtype != other.dtype:
                self.differing += one.size
            elif one.nbytes:
                unequal = (as_bytes(one) != as_bytes(other)).reshape(one.size, -1)
                self.differing += int(unequal.any(axis=1).sum())
            return
        for a, b in zip(_widened(one), _widened(other), strict=True):
            unequal = (a != b) & ~(np.isnan(a) & np.isnan(b))
            if unequal.any():
                self.differing += int(unequal.sum())
                self.largest = max(self.largest or 0, _largest_distance(a[unequal], b[unequal]))


def _largest_distance(a: Array, b: Array) -> float:
    if a.dtype == b.dtype and a.dtype.kind in "iu":
        # Unsigned, as the distance between two 64-bit integers may not fit a signed one.
        return int((np.maximum(a, b).view(np.uint64) - np.minimum(a, b).view(np.uint64)).max())
    with np.errstate(all="ignore"):
        largest = float(np.abs(a - b).max())
    return math.inf if math.isnan(largest) else largest
