"""Recognises the array leaves of JAX, NumPy and PyTorch."""

import functools
import sys
from typing import Any

import jax
import numpy as np

from jaxckpt import jax_versions
from jaxckpt.arrays.dtypes import can_cast, dtype_named
from jaxckpt.arrays.spec import ArrayKind, ArraySpec
from jaxckpt.buffers import Array

_spec = functools.lru_cache(maxsize=4096)(ArraySpec)


def array_kind(value: Any) -> ArrayKind | None:
    """`jax.ShapeDtypeStruct` counts as a JAX array."""
    kind: Any = type(value)
    return _kind_of_class(kind)


def is_array_class(kind: Any) -> bool:
    return _kind_of_class(kind) is not None


def is_concrete_jax(value: Any) -> bool:
    """Whether it is a JAX array that has values, and is no `Ref`."""
    kind: Any = type(value)
    return _is_concrete_jax_class(kind)


@functools.lru_cache(maxsize=256)
def _is_concrete_jax_class(kind: type) -> bool:
    is_abstract = issubclass(kind, jax.ShapeDtypeStruct | jax.core.Tracer)
    return _kind_of_class(kind) == "jax" and not is_abstract and kind is not jax_versions.REF_CLASS


@functools.lru_cache(maxsize=256)
def _kind_of_class(kind: type) -> ArrayKind | None:
    if kind in (np.ndarray, np.memmap, np.recarray):  # Other subclasses hold more than values.
        return "numpy"
    if issubclass(kind, np.generic):
        return "scalar"
    if issubclass(kind, jax.Array | jax.ShapeDtypeStruct | jax.core.Tracer):
        return "jax"
    if kind.__module__.startswith("jax") and kind.__name__ in ("PRNGKeyArray", "ArrayImpl"):
        return "jax"
    if kind.__module__.startswith("jax") and issubclass(kind, np.ndarray):
        return "numpy"
    torch = sys.modules.get("torch")
    return "torch" if torch and issubclass(kind, torch.Tensor) else None


def describe(value: Any) -> ArraySpec | None:
    """What `value` would be stored as; None if it is no array that bytes can hold."""
    kind = array_kind(value)
    if kind is None:
        return None
    dtype = value.dtype
    if kind == "torch":
        named = dtype_named(str(dtype).removeprefix("torch."))
        if named is None or str(value.layout) != "torch.strided":
            return None
        return ArraySpec(tuple(value.shape), named, kind)
    if isinstance(dtype, np.dtype):
        weak = kind == "jax" and bool(value.weak_type)
        return None if dtype.hasobject else _spec(value.shape, dtype, kind, weak)
    if not jax.numpy.issubdtype(dtype, jax.dtypes.prng_key):
        return None
    impl = key_impl_of(dtype)
    shape = (*value.shape, *impl.key_shape)
    return ArraySpec(shape, np.dtype(np.uint32), kind, key_impl=impl.name)


def key_impl_of(dtype: Any) -> Any:
    """The implementation behind a dtype of typed keys, which has no public name."""
    return dtype._impl


def key_dtype(impl: str) -> Any:
    """The dtype of typed keys, or None if this JAX does not know the implementation."""
    try:
        return jax_versions.key_dtype(impl)
    except ValueError:
        return None


def seen_as(array: ArraySpec) -> tuple[tuple[int, ...], Any]:
    """The shape and dtype that the user sees, which for typed keys are not their data's."""
    dtype = key_dtype(array.key_impl) if array.key_impl else None
    if dtype is None:
        return array.shape, array.dtype
    return array.shape[: len(array.shape) - len(key_impl_of(dtype).key_shape)], dtype


def is_same_type(one: ArraySpec, other: ArraySpec) -> bool:
    return (one.shape, one.dtype, one.key_impl) == (other.shape, other.dtype, other.key_impl)


def takes_number(array: ArraySpec, number: Any) -> bool:
    """Whether it is a Python number that can be cast to the array's dtype, exactly or not."""
    is_number = type(number) in (bool, int, float, complex)
    return is_number and not array.key_impl and can_cast(np.asarray(number).dtype, array.dtype)


def number_like(number: Any, array: ArraySpec) -> Array | None:
    """A Python number in the array's dtype; None if that would change it."""
    if not takes_number(array, number):
        return None
    with np.errstate(all="ignore"):
        values = np.asarray(number).astype(array.dtype)
    is_exact = values.item() == number or (number != number and values != values)
    # JAX itself rounds a Python float to float32 when a step takes it.
    is_rounded = type(number) is float and array.kind == "jax" and array.dtype == np.float32
    return values if is_exact or (is_rounded and np.isfinite(values)) else None


def torch_to_numpy(tensor: Any, like: ArraySpec) -> Array:
    # As integers: NumPy's own bridge knows neither bfloat16 nor fp8.
    torch = sys.modules["torch"]
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if like.dtype.isbuiltin != 1:
        tensor = tensor.view(getattr(torch, f"int{8 * like.dtype.itemsize}"))
    values: Array = tensor.numpy().view(like.dtype)
    return values


def numpy_to_torch(values: Array) -> Any:
    torch = sys.modules["torch"]
    if values.dtype.isbuiltin == 1:
        return torch.from_numpy(values)
    integers = torch.from_numpy(values.view(f"int{8 * values.itemsize}"))
    return integers.view(getattr(torch, values.dtype.name))
