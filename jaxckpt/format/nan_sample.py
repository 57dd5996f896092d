"""Looks for NaN in a sample of the bytes that a save writes, while they are in the cache."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxckpt.arrays.dtypes import is_float
from jaxckpt.buffers import Bytes

_HEAD = 4096
"""Of a run up to `_LONG`, the bytes that are looked at. So a small array is looked at whole."""
_LONG = 64 * 1024
_ITEMS_OF_A_LONG_RUN = 256
_RUNS_PER_LOOK = 128
"""One call of NumPy for each small array would cost a tenth of its save."""
_is_float = functools.cache(is_float)


class NanSample:
    """For one file, whose tensors have these dtypes."""

    def __init__(self, dtypes: Sequence[np.dtype[Any]]) -> None:
        self._dtypes = dtypes
        self._dtype: np.dtype[Any] | None = None
        self._is_float = False
        self._taken: dict[np.dtype[Any], list[tuple[int, bytes]]] = {}
        self._pieces: list[tuple[int, bytes]] = []
        self._found: int | None = None

    def add(self, tensor: int, run: Bytes) -> None:
        if (dtype := self._dtypes[tensor]) is not self._dtype:
            self._dtype, self._is_float = dtype, _is_float(dtype)
            self._pieces = self._taken.setdefault(dtype, [])
        if not self._is_float:
            return
        if (size := run.size) > _LONG:
            items = run.view(dtype)
            # An odd stride does not stay in one column.
            run = items[:: items.size // _ITEMS_OF_A_LONG_RUN | 1]
        elif size > _HEAD:
            run = run[:_HEAD]
        self._pieces.append((tensor, run.tobytes()))
        if len(self._pieces) >= _RUNS_PER_LOOK:
            self._look(dtype, self._pieces)

    def tensor_with_nan(self) -> int | None:
        for dtype, pieces in self._taken.items():
            self._look(dtype, pieces)
        return self._found

    def _look(self, dtype: np.dtype[Any], pieces: list[tuple[int, bytes]]) -> None:
        if pieces and self._found is None and _has_nan(b"".join([p for _, p in pieces]), dtype):
            self._found = next(tensor for tensor, piece in pieces if _has_nan(piece, dtype))
        pieces.clear()


def _has_nan(data: bytes, dtype: np.dtype[Any]) -> bool:
    with np.errstate(invalid="ignore"):  # A signalling NaN.
        return bool(np.isnan(np.frombuffer(data, dtype)).any())
