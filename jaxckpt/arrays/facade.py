"""A lazy array as users get it: it takes NumPy's operations, and reads only when it must."""

import functools
import math
import numbers
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxckpt.arrays import operations
from jaxckpt.arrays.lazy import LazyArray, Request, read_all
from jaxckpt.arrays.naming import summary
from jaxckpt.buffers import Array

_ARITHMETIC = {
    *(np.add, np.subtract, np.multiply, np.true_divide, np.floor_divide, np.remainder, np.power),
    *(np.negative, np.positive, np.absolute),
}
_IMMUTABLE = "A lazy array cannot be changed. Read it first, with np.array."
_REPEATING_MODES = ("edge", "reflect", "symmetric", "wrap")
_IN_PLACE_METHODS = ("fill", "partition", "put", "resize", "setfield", "setflags", "sort")


def _augmented(ufunc: np.ufunc) -> Any:
    """`x += y` makes a new array, as in JAX, with the values that NumPy would leave in `x`.

    So it keeps the dtype and shape of `x`, and refuses what NumPy refuses, such as `ints /= 2`.
    """

    def in_place(target: Array, other: Any) -> Any:
        return ufunc(target, other, out=np.empty(np.shape(target), target.dtype))

    def apply(array: "Lazy", other: Any) -> "Lazy":
        if array._array.kind == "scalar":  # NumPy's scalars have no in-place operators.
            return _elementwise(ufunc, (array, other), array._heritage)
        result = _elementwise(in_place, (array, other), array._heritage)
        if result.shape != array.shape:
            raise ValueError(
                f"An in-place operator cannot broadcast the shape {array.shape} to {result.shape}."
            )
        return result

    return apply


class Lazy(np.lib.mixins.NDArrayOperatorsMixin):
    """An array that is still in its checkpoint. `np.asarray` reads it."""

    __slots__ = ("_array", "_heritage")

    def __init__(self, array: LazyArray, heritage: object) -> None:
        """`heritage` is for the load or save that takes it, or an array that is made of it."""
        self._array = array
        self._heritage = heritage

    @property
    def shape(self) -> tuple[int, ...]:
        return self._array.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._array.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self._array.nbytes

    @property
    def T(self) -> "Lazy":
        return self.transpose()

    def transpose(self, *axes: Any) -> "Lazy":
        order = axes[0] if len(axes) == 1 and not _is_int(axes[0]) else axes or None
        return Lazy(operations.transposed(self._array, order), self._heritage)

    def reshape(self, *shape: Any, order: Any = "C") -> Any:
        if order != "C":
            return np.asarray(self).reshape(*shape, order=order)
        return Lazy(
            operations.reshaped(self._array, shape[0] if len(shape) == 1 else shape), self._heritage
        )

    def astype(self, dtype: Any, *, copy: bool = True) -> Any:
        if np.dtype(dtype).kind in "OSU":  # The values decide its size.
            return np.asarray(self).astype(dtype)
        return Lazy(operations.as_dtype(self._array, np.dtype(dtype)), self._heritage)

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        if all(e is None or e is ... or isinstance(e, slice) or _is_int(e) for e in parts):
            return Lazy(operations.indexed(self._array, parts), self._heritage)
        return np.asarray(self)[_read(key)]

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TypeError(_IMMUTABLE)

    __iadd__, __isub__, __imul__ = map(_augmented, (np.add, np.subtract, np.multiply))
    __itruediv__, __ifloordiv__ = map(_augmented, (np.true_divide, np.floor_divide))
    __imod__, __ipow__ = map(_augmented, (np.remainder, np.power))
    __iand__, __ior__, __ixor__ = map(_augmented, (np.bitwise_and, np.bitwise_or, np.bitwise_xor))
    __ilshift__, __irshift__ = map(_augmented, (np.left_shift, np.right_shift))

    def __imatmul__(self, other: Any) -> Any:
        product = np.array(self)
        product @= _read(other)
        return product

    def __len__(self) -> int:
        return len(operations.empty_twin(self._array))

    def __iter__(self) -> Iterator["Lazy"]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __int__(self) -> int:
        return int(np.asarray(self))

    def __float__(self) -> float:
        return float(np.asarray(self))

    def __index__(self) -> int:
        return operator.index(
            operations.empty_twin(self._array) if self.shape else np.asarray(self)
        )

    def __format__(self, spec: str) -> str:
        return format(np.asarray(self), spec) if spec else repr(self)

    def __repr__(self) -> str:
        return f"<lazy {summary(self._array)}>"

    def __deepcopy__(self, memo: Any) -> "Lazy":
        return self

    def __copy__(self) -> "Lazy":
        return self

    def __reduce__(self) -> Any:
        return np.asarray, (np.asarray(self),)

    def __getattr__(self, name: str) -> Any:
        """NumPy's other methods, such as `mean`, read the array when they are called."""
        is_method = callable(getattr(np.ndarray, name, None)) and name not in _IN_PLACE_METHODS
        if name.startswith("_") or not is_method:
            raise AttributeError(f"A lazy array has no {name!r}. Read it first, with np.asarray.")
        return lambda *values, **options: getattr(np.asarray(self), name)(*values, **options)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(read_all([Request(self._array)])[0], dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *values: Any, **options: Any) -> Any:
        targets = (*options.get("out", ()), *values[: method == "at"])
        if any(isinstance(each, Lazy) for each in targets):
            raise TypeError(_IMMUTABLE)
        if ufunc not in _ARITHMETIC or method != "__call__" or options:
            return getattr(ufunc, method)(*_read(values), **_read(options))
        return _elementwise(ufunc, values, self._heritage)

    def __array_function__(self, function: Any, _: Any, values: Any, options: Any) -> Any:
        if function in _WRITING and isinstance(values[0], Lazy):
            raise TypeError(_IMMUTABLE)
        own = _FUNCTIONS.get(function)
        result = own(*values, **options) if own else None
        return function(*_read(values), **_read(options)) if result is None else result


def unwrapped(value: Lazy) -> LazyArray:
    return value._array


def heritage_in(*values: Any) -> object:
    return next((each._heritage for each in values if isinstance(each, Lazy)), None)


def _elementwise(operation: Callable[..., Any], values: Sequence[Any], heritage: object) -> Lazy:
    # Python's numbers stay as they are, so that they do not widen the dtype.
    scalars = [each if type(each) in (bool, int, float, complex) else None for each in values]

    def function(*arrays: Array) -> Any:
        rest = iter(arrays)
        return operation(*(next(rest) if each is None else each for each in scalars))

    arrays = [_lazy(each) for each, n in zip(values, scalars, strict=True) if n is None]
    return Lazy(operations.applied(function, *arrays), heritage)


def _is_int(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _lazy(value: Any) -> LazyArray:
    return value._array if isinstance(value, Lazy) else operations.constant(value)


def _read(values: Any) -> Any:
    return jax.tree.map(lambda each: np.asarray(each) if isinstance(each, Lazy) else each, values)


def _joining(
    join: Callable[..., LazyArray], arrays: Any, axis: Any = 0, *more: Any, **options: Any
) -> Any:
    if more or options or axis is None:
        return None
    return Lazy(join([_lazy(each) for each in arrays], axis), heritage_in(*arrays))


def _split(function: Any, ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    parts = function(operations.empty_twin(_lazy(ary)), _read(indices_or_sections), axis)
    if np.ndim(indices_or_sections):
        ends = [*map(int, indices_or_sections), None]
    else:
        ends = np.cumsum([each.shape[axis] for each in parts]).tolist()
    front = (slice(None),) * (axis % ary.ndim)
    return [ary[(*front, slice(*each))] for each in zip([0, *ends], ends, strict=False)]


def _pad(array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Any:
    fill = options.pop("constant_values", 0) if mode == "constant" else 0
    if options or mode not in ("constant", *_REPEATING_MODES) or isinstance(pad_width, dict):
        return None
    result = _lazy(array)
    widths, fills = (np.broadcast_to(e, (len(result.shape), 2)) for e in (pad_width, fill))
    if widths.dtype.kind != "i" or (widths < 0).any():
        return None  # NumPy has the words for it.
    for axis in np.flatnonzero(widths.any(axis=1)).tolist():
        result = operations.padded(result, axis, widths[axis], mode, fills[axis])
    return Lazy(result, heritage_in(array))


_WRITING = (np.copyto, np.put, np.place, np.putmask, np.fill_diagonal, np.put_along_axis)
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.stack: functools.partial(_joining, operations.stacked),
    np.concatenate: functools.partial(_joining, operations.concatenated),
    np.split: functools.partial(_split, np.split),
    np.array_split: functools.partial(_split, np.array_split),
    np.pad: _pad,
    np.transpose: lambda a, axes=None: a.transpose(axes),
    np.reshape: lambda a, shape=None, order="C", newshape=None, copy=None: a.reshape(
        newshape if shape is None else shape, order=order
    ),
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
}
"""Each returns None for arguments with which it cannot stay lazy."""
