"""Names and kinds of dtypes."""

import functools
from typing import Any

import jax
import numpy as np

_SHORT_NAMES = {
    "bf16": "bfloat16", "fp16": "float16", "f16": "float16", "half": "float16",
    "fp32": "float32", "f32": "float32", "fp64": "float64", "f64": "float64",
}  # fmt: skip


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


def is_real_float(dtype: np.dtype[Any]) -> bool:
    return is_float(dtype) and dtype.kind != "c"


def float_dtype(given: Any) -> np.dtype[Any]:
    """From a dtype, its name, or a short one such as "bf16". It raises for all but real floats."""
    name = given.lower() if isinstance(given, str) else np.dtype(given).name
    dtype = dtype_named(_SHORT_NAMES.get(name, name))
    if dtype is None or not is_real_float(dtype):
        raise ValueError(
            f"{given!r} is not a floating-point dtype such as bfloat16, float16 or float32"
        )
    return dtype


def in_native_order(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def can_cast(old: np.dtype[Any], new: np.dtype[Any]) -> bool:
    are_numbers = holds_numbers(old) and holds_numbers(new)
    loses_imaginary_part = old.kind == "c" and new.kind != "c"
    return (are_numbers and not loses_imaginary_part) or bool(np.can_cast(old, new))
