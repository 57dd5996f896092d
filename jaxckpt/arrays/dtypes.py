"""Names and kinds of dtypes."""

import functools
from typing import Any

import jax
import numpy as np


@functools.lru_cache(maxsize=256)
def dtype_named(name: str) -> np.dtype[Any] | None:
    """The dtype of plain numbers, such as "float32" or "bfloat16", that has exactly this name."""
    if not name.isidentifier() or not name.startswith(
        ("bool", "int", "uint", "float", "bfloat", "complex")
    ):
        return None
    try:
        dtype = np.dtype(name)
    except TypeError:
        return None
    return dtype if dtype.name == name else None


def is_float(dtype: np.dtype[Any]) -> bool:
    return bool(jax.numpy.issubdtype(dtype, np.inexact))


def holds_numbers(dtype: np.dtype[Any]) -> bool:
    return dtype_named(dtype.name) is not None


def is_small(dtype: np.dtype[Any]) -> bool:
    """Whether it is one of the extra dtypes of a byte or less, such as int4 and the fp8 family."""
    return dtype.itemsize == 1 and dtype.isbuiltin == 2


@functools.lru_cache(maxsize=256)
def is_packed(dtype: np.dtype[Any]) -> bool:
    """Whether a device holds several values in a byte, where NumPy holds one."""
    return is_small(dtype) and jax.dtypes.itemsize_bits(dtype) < 8


def in_native_order(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def can_cast(old: np.dtype[Any], new: np.dtype[Any]) -> bool:
    are_numbers = holds_numbers(old) and holds_numbers(new)
    loses_imaginary_part = old.kind == "c" and new.kind != "c"
    return (are_numbers and not loses_imaginary_part) or bool(np.can_cast(old, new))
