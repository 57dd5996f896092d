"""Host to device."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxckpt.buffers import Array
from jaxckpt.devices import internals
from jaxckpt.errors import MismatchError, UnsupportedError
from jaxckpt.tree import regions
from jaxckpt.tree.arrays import numpy_to_torch
from jaxckpt.tree.dtypes import holds_numbers
from jaxckpt.tree.regions import Region, region_index
from jaxckpt.tree.stored import ArrayKind

# What `pmap` calls its axis when it is given no name. Any other name compiles the step again.
_PMAP_AXIS = "_internal_pmap_axis_name"


@dataclasses.dataclass(slots=True)
class Target:
    """What a stored array is to become."""

    kind: ArrayKind
    dtype: np.dtype[Any]
    sharding: jax.sharding.Sharding | None = None
    """None leaves a JAX array uncommitted."""
    copies: int | None = None
    """The length of a device axis to put in front."""
    weak: bool = False
    key_impl: Any = None
    torch_device: Any = None


def fits_jax(dtype: np.dtype[Any]) -> bool:
    """Whether JAX would keep this dtype as it is. With x64 off it cuts 64-bit values short."""
    return _is_jax_dtype(dtype) and jax.dtypes.canonicalize_dtype(dtype) == dtype


@functools.lru_cache(maxsize=256)
def _is_jax_dtype(dtype: np.dtype[Any]) -> bool:
    is_too_wide = dtype.type in (np.longdouble, np.clongdouble)
    return dtype.isnative and holds_numbers(dtype) and not is_too_wide


def sharding_of(template: Any) -> jax.sharding.Sharding | None:
    """Where a JAX template wants its values. An abstract mesh means the active one."""
    if not isinstance(template, jax.ShapeDtypeStruct):
        return template.sharding if template.committed else None
    sharding = template.sharding
    if isinstance(sharding, jax.NamedSharding) and isinstance(
        sharding.mesh, jax.sharding.AbstractMesh
    ):
        mesh = jax.sharding.get_mesh()
        if not mesh.empty:
            return jax.NamedSharding(mesh, sharding.spec, memory_kind=sharding.memory_kind)
        if any(sharding.spec):
            raise UnsupportedError(
                f"The template is sharded as {sharding.spec} on an abstract mesh, and no mesh is "
                "active. Restore inside `with jax.set_mesh(mesh):`."
            )
        return None
    return sharding if isinstance(sharding, jax.sharding.Sharding) else None


def pmap_sharding() -> jax.sharding.Sharding:
    return _along_devices(tuple(jax.local_devices()))


@functools.lru_cache(maxsize=4)
def _along_devices(devices: tuple[Any, ...]) -> jax.sharding.Sharding:
    return jax.NamedSharding(jax.sharding.Mesh(np.array(devices), (_PMAP_AXIS,)), jax.P(_PMAP_AXIS))


def needed_regions(shape: tuple[int, ...], target: Target) -> list[Region | None]:
    """The parts of a stored array that this host's devices need. None is all of it."""
    sharding = target.sharding
    if sharding is None or target.copies or sharding.is_fully_replicated or 0 in shape:
        return [None]
    indices = sharding.addressable_devices_indices_map(shape).values()
    return list({regions.from_slices(index or (), shape): None for index in indices})


class Placer:
    """Turns values that were read into what their targets ask for."""

    def __init__(self) -> None:
        self._put_uncommitted = internals.UncommittedPut()

    def place(
        self, shape: tuple[int, ...], parts: Mapping[Region | None, Array], target: Target
    ) -> Any:
        """`parts` holds the `needed_regions`. Their memory may become the result's."""
        parts = {
            at: values if values.dtype == target.dtype else _cast(values, target.dtype)
            for at, values in parts.items()
        }
        if target.sharding is not None:
            return _dressed(_committed(shape, parts, target.sharding, target), target)
        values = parts[None]
        if target.copies:
            values = np.repeat(values[None], target.copies, axis=0)
        if target.kind == "jax":
            return _dressed(self._put_uncommitted(values), target)
        if target.kind == "torch":
            return numpy_to_torch(values).to(target.torch_device or "cpu")
        return values[()] if target.kind == "scalar" else values


def _cast(values: Array, dtype: np.dtype[Any]) -> Array:
    if values.size and jax.numpy.issubdtype(dtype, np.integer):
        limits = jax.numpy.iinfo(dtype)  # type: ignore[no-untyped-call]
        least, most = values.min().item(), values.max().item()
        if not (limits.min - 1 < least and most < limits.max + 1):
            raise MismatchError(f"Values from {least} to {most} cannot be cast to {dtype}.")
    return values.astype(dtype)


def _committed(
    shape: tuple[int, ...],
    parts: Mapping[Region | None, Array],
    sharding: jax.sharding.Sharding,
    target: Target,
) -> jax.Array:
    if target.copies:
        shape = (target.copies, *shape)

    def shard(index: Any) -> Array:
        at = regions.from_slices(index, shape)
        if None not in parts:
            return parts[at]
        if not target.copies:
            return parts[None][region_index(at)]
        replica = parts[None][region_index(at[1:])][None]
        count = at[0][1] - at[0][0]
        return replica if count == 1 else np.repeat(replica, count, axis=0)

    return jax.make_array_from_callback(shape, sharding, shard, dtype=target.dtype)


def _dressed(array: jax.Array, target: Target) -> jax.Array:
    if target.key_impl is not None:
        keys: jax.Array = jax.random.wrap_key_data(array, impl=target.key_impl)
        return keys
    return internals.weakly_typed(array) if target.weak else array
