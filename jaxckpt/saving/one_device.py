"""Describes the commonest leaf quickly: a JAX array of numbers, in one device's own memory.

JAX hashes and compares shardings in Python, so each question about one is slow. Here all are
answered by one look-up, for all the arrays that have the same sharding, shape and dtype.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from jaxckpt.arrays.boxes import Box, whole
from jaxckpt.arrays.kinds import is_concrete_jax
from jaxckpt.arrays.placement import Placement, on_host
from jaxckpt.arrays.spec import SpecMembers
from jaxckpt.devices import shardings
from jaxckpt.devices.transfers import DeviceArray, lies_as_in_numpy


class _Form(NamedTuple):
    """What arrays with the same sharding, shape and dtype have in common."""

    members: SpecMembers
    box: Box
    placement: Placement


def on_one_device(value: Any) -> tuple[DeviceArray, Placement] | None:
    """Returns None for any other value, and for an array that cannot be saved as it is."""
    if not is_concrete_jax(value) or value.is_deleted():
        return None
    dtype = value.dtype
    if not isinstance(dtype, np.dtype):  # Typed keys.
        return None
    form = _form_of(value.sharding, value.shape, dtype, value.weak_type)
    if form is None:
        return None
    members, box, placement = form
    array = DeviceArray(*members, shards={box: value}, is_in_place=lies_as_in_numpy(value))
    return array, placement


@functools.lru_cache(maxsize=4096)
def _form_of(
    sharding: Any, shape: tuple[int, ...], dtype: np.dtype[Any], is_weak: bool
) -> _Form | None:
    if sharding.num_devices > 1 or not sharding.is_fully_addressable:
        return None
    if shardings.is_offloaded(sharding) or shardings.is_unreduced(sharding):
        return None
    if math.prod(shape) * dtype.itemsize == 0:
        return None
    members: SpecMembers = (shape, dtype, "jax", bool(is_weak), None)
    return _Form(members, whole(shape), on_host(0, (1,) * len(shape)))
