"""Casts lazy arrays. No integer wraps around, and no finite value becomes infinite."""

import contextlib
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxckpt.arrays.boxes import Box
from jaxckpt.arrays.dtypes import in_native_order, is_float, is_real_float
from jaxckpt.arrays.joining import Joining
from jaxckpt.arrays.lazy import Arrivals, LazyArray, Request, read
from jaxckpt.arrays.streaming import BATCH_SIZE, in_parts, request_batches
from jaxckpt.buffers import Array
from jaxckpt.errors import MismatchError
from jaxckpt.text import shown
from jaxckpt.tree.flatten import map_leaves


@dataclasses.dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class _CastArray(LazyArray):
    inner: LazyArray
    name: str

    @property
    def reads_parts(self) -> bool:
        return self.inner.reads_parts

    def read_cost(self, wanted: Iterable[Box]) -> int:
        return self.inner.read_cost(wanted) * self.dtype.itemsize // self.inner.dtype.itemsize

    def read_many(self, requests: Sequence[Any], memory: int | None) -> Arrivals:
        """Only a batch of the values is ever held in their old dtype."""
        size = 4 * BATCH_SIZE if memory is None else min(4 * BATCH_SIZE, memory // 2)
        parts_of = [in_parts(Request(array.inner, box), size) for array, box in requests]
        owners = [(number, part) for number, parts in enumerate(parts_of) for part in parts]
        joining = Joining(requests, (number for number, _ in owners))
        for batch in request_batches(owners, [part for _, part in owners], size):
            with contextlib.closing(
                read([part for _, part in batch], memory and memory // 2)
            ) as arriving:
                for at, values in arriving:
                    number, part = batch[at]
                    name = requests[number].array.name
                    cast_into(joining.place_for(number, part.box), values, name)
                    yield from joining.finished()


def cast(array: LazyArray, dtype: np.dtype[Any], name: str) -> LazyArray:
    """`name` is for the error, which comes when the array is read."""
    if dtype == array.dtype:
        return array
    return _CastArray(array.shape, dtype, array.kind, inner=array, name=name)


def with_floats_as(tree: Any, dtype: np.dtype[Any] | None) -> Any:
    """The real floats of a stored tree in that dtype, and all arrays in native byte order."""

    def converted(name: str, leaf: Any) -> Any:
        if not isinstance(leaf, LazyArray):
            return leaf
        is_real = is_real_float(leaf.dtype)
        return cast(
            leaf, in_native_order(dtype if dtype is not None and is_real else leaf.dtype), name
        )

    return map_leaves(tree, converted)


def cast_into(target: Array, values: Array, name: str) -> None:
    dtype = target.dtype
    if values.size and jax.numpy.issubdtype(dtype, np.integer):
        limits = jax.numpy.iinfo(dtype)  # type: ignore[no-untyped-call]
        least, most = values.min().item(), values.max().item()
        if not (limits.min - 1 < least and most < limits.max + 1):
            raise MismatchError(
                f"{shown(name)} has values from {least} to {most}, which cannot be cast to {dtype}."
            )
    with np.errstate(all="ignore"):
        np.copyto(target, values, casting="unsafe")
        if is_float(dtype) and not np.can_cast(values.dtype, dtype):
            lost = ~np.isfinite(target)
            if lost.any() and np.isfinite(values[lost]).any():
                raise MismatchError(
                    f"{shown(name)} has values that are too large for {dtype}. "
                    "Choose a dtype with a wider range."
                )
