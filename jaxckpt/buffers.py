"""Host memory laid out for direct I/O and for handing to a device without a copy."""

import contextlib
import math
import mmap
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]
Bytes: TypeAlias = np.ndarray[Any, np.dtype[np.uint8]]
"""A flat, contiguous uint8 array."""

MIB = 1 << 20
PAGE = 4096
DEVICE_ALIGNMENT = 64
"""`jax.device_put` copies a host buffer that is aligned worse than this."""
_HUGE_PAGE = 2 * MIB
_MADV_WIPEONFORK = 18
"""Linux gives a forked child zeros in place of these pages. `mmap` has no name for it."""


def address(data: Array) -> int:
    return data.ctypes.data


def allocate(size: int, *, alignment: int = PAGE, phase: int = 0, inherit: bool = True) -> Bytes:
    """Returns `size` unset bytes whose address is `phase` modulo `alignment`.

    Without `inherit`, a forked child does not get the content of a large buffer. It would
    otherwise keep the old pages for itself as soon as this process wrote to them again.
    """
    phase %= alignment
    if size < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        raw = np.empty(size + alignment, np.uint8)
        start = (phase - address(raw)) % alignment
        return raw[start : start + size]
    try:
        mapping = mmap.mmap(-1, size + phase + _HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"Cannot allocate {size:,} bytes: {error.strerror}") from error
    if not inherit:
        # Not MADV_DONTFORK: the child would later unmap whatever had taken the buffer's address.
        with contextlib.suppress(OSError):
            mapping.madvise(_MADV_WIPEONFORK)
    raw = np.frombuffer(mapping, np.uint8)
    start = -address(raw) % _HUGE_PAGE
    # Huge pages fill several times as fast. A partly used one would waste memory, so not the last.
    with contextlib.suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE, start, (size + phase) // _HUGE_PAGE * _HUGE_PAGE)
    return raw[start + phase : start + phase + size]


def as_bytes(array: Array) -> Bytes:
    """The array's bytes in C order: a view if it is contiguous, else a copy."""
    if not array.nbytes:
        return np.empty(0, np.uint8)
    flat = array.ravel()
    return np.ndarray((flat.nbytes,), np.uint8, flat)


def as_array(data: Bytes, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    """The inverse of `as_bytes`, as a view."""
    return np.ndarray(shape, dtype, data) if data.size else np.zeros(shape, dtype)


def new_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Unset values, in memory that a CPU device takes without a copy."""
    size = math.prod(shape) * dtype.itemsize
    return as_array(allocate(size, alignment=DEVICE_ALIGNMENT), dtype, shape)
