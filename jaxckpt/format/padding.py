"""Zeroes the bytes of a value that mean nothing, as in a `longdouble` or an aligned record.

NumPy leaves them as the heap had them when it computes or copies values. So two passes over the
same values can give different bytes.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxckpt.arrays.lazy import Request
from jaxckpt.arrays.streaming import Content
from jaxckpt.buffers import Bytes
from jaxckpt.format.checksums import NumberedRuns

_X87_MANTISSA_BITS = 63
_X87_BYTES = 10


def with_zeroed_padding(runs: NumberedRuns, contents: Sequence[Content]) -> NumberedRuns:
    """Passes on the runs of those contents. Values that are written where they lie stay as is."""
    current, mask, offset = -1, None, 0
    with contextlib.closing(runs):
        for number, run in runs:
            if number != current:
                current, mask, offset = number, _mask_for(contents[number]), 0
            if mask is not None:
                repeats = -(-run.size // mask.size)
                run = run & np.tile(np.roll(mask, -offset), repeats)[: run.size]
                offset += run.size
            yield number, run


def _mask_for(content: Content) -> Bytes | None:
    """Returns None if the content's bytes are the same each time that they are read."""
    dtype = content.array.dtype if isinstance(content, Request) else content.dtype
    if not _has_padding(dtype):
        return None
    values = content.array.view(content.box) if isinstance(content, Request) else content
    if values is not None and values.flags.c_contiguous:
        return None
    return _meaningful_bytes(dtype)


@functools.lru_cache(maxsize=256)
def _has_padding(dtype: np.dtype[Any]) -> bool:
    return not _meaningful_bytes(dtype).all()


def _meaningful_bytes(dtype: np.dtype[Any]) -> Bytes:
    """Returns 0xFF for each byte of one value that holds data, and 0 for padding."""
    if dtype.subdtype is not None:
        return np.resize(_meaningful_bytes(dtype.base), dtype.itemsize)
    if dtype.fields is not None:
        mask = np.zeros(dtype.itemsize, np.uint8)
        for field, offset, *_ in dtype.fields.values():
            mask[offset : offset + field.itemsize] |= _meaningful_bytes(field)
        return mask
    mask = np.full(dtype.itemsize, 0xFF, np.uint8)
    is_long = dtype.type in (np.longdouble, np.clongdouble)
    if is_long and np.finfo(np.longdouble).nmant == _X87_MANTISSA_BITS:
        floats = mask.reshape(-1, np.dtype(np.longdouble).itemsize)
        if not dtype.isnative:
            floats = floats[:, ::-1]
        floats[:, _X87_BYTES:] = 0
    return mask
