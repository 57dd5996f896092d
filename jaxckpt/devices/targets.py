"""What a stored array is to become."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AxisType, PartitionSpec

from jaxckpt import jax_versions
from jaxckpt.arrays.dtypes import holds_numbers
from jaxckpt.arrays.spec import ArrayKind
from jaxckpt.devices import shardings

# What `pmap` calls its axis when it is given no name. Any other name compiles the step again.
_PMAP_AXIS = "_internal_pmap_axis_name"


class CannotPlace(Exception):
    """Its text finishes a sentence that starts with the name of a template's leaf."""


class Target(NamedTuple):
    kind: ArrayKind
    dtype: np.dtype[Any]
    copies: int | None = None
    """The length of a device axis to put in front."""
    weak: bool = False
    key_impl: Any = None
    sharding: Any = None
    """None leaves a JAX array uncommitted."""
    device: Any = None
    """Of a PyTorch tensor or an uncommitted JAX array. None is the default one."""
    layout: Any = None


class StandIn(jax.ShapeDtypeStruct):
    """An abstract array that asks for exactly the place of a live one, and does not hold that."""

    def __init__(self, name: str, array: Any) -> None:
        sharding = array.sharding if array.committed else None
        is_weak = isinstance(array.dtype, np.dtype) and array.weak_type
        super().__init__(array.shape, array.dtype, sharding=sharding, weak_type=is_weak)  # type: ignore[no-untyped-call]
        self.name = name
        can_be_placed = not shardings.is_unreduced(array.sharding)
        self.place: tuple[Any, Any, Any] | None = place_of(array) if can_be_placed else None


def lacks_sharding(template: Any) -> bool:
    """Whether a leaf is abstract, and does not say where its values are to go."""
    if not isinstance(template, jax.ShapeDtypeStruct) or isinstance(template, StandIn):
        return False
    sharding = template.sharding
    mesh = getattr(sharding, "mesh", None)
    if not isinstance(mesh, jax.sharding.AbstractMesh):
        return sharding is None
    # Under an active mesh, `jax.eval_shape` gives every leaf an empty partition of its Auto axes.
    is_explicit = set(mesh.axis_types) == {AxisType.Explicit}
    return not (jax_versions.active_mesh() and (any(sharding.spec) or is_explicit))


def partition_of(template: Any) -> Any:
    """Returns the partition of a leaf that `lacks_sharding` only for want of an active mesh."""
    spec = getattr(template.sharding, "spec", ())
    return spec if any(spec) else None


def fits_jax(dtype: np.dtype[Any]) -> bool:
    """Whether JAX would keep this dtype as it is. With x64 off it cuts 64-bit values short."""
    return _is_jax_dtype(dtype) and jax.dtypes.canonicalize_dtype(dtype) == dtype


@functools.lru_cache(maxsize=256)
def _is_jax_dtype(dtype: np.dtype[Any]) -> bool:
    is_too_wide = dtype.type in (np.longdouble, np.clongdouble)
    return dtype.isnative and holds_numbers(dtype) and not is_too_wide


def place_of(template: Any) -> tuple[Any, Any, Any]:
    """The sharding, device and layout in which a JAX template wants its values."""
    if isinstance(template, StandIn) and template.place:
        return template.place
    is_abstract, sharding = isinstance(template, jax.ShapeDtypeStruct), template.sharding
    if not is_abstract and not template.committed:
        return None, shardings.only_device(sharding), None
    if shardings.is_unreduced(sharding):
        raise CannotPlace(f"has unreduced axes ({sharding.spec}). Restore into one that has none")
    sharding = _on_real_devices(sharding) if is_abstract else sharding
    if not isinstance(template.dtype, np.dtype):
        return jax_versions.sharding_of_key_data(template, sharding), None, None
    has_layout = sharding is not None and template.ndim > 1
    layout = jax_versions.layout_of(template) if has_layout else None
    return sharding, None, layout if isinstance(layout, jax_versions.Layout) else None


def _on_real_devices(sharding: Any) -> Any:
    """An abstract mesh means the active one."""
    if not isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        return sharding if isinstance(sharding, jax.sharding.Sharding) else None
    if (mesh := jax_versions.active_mesh()) is not None:
        return jax.NamedSharding(mesh, sharding.spec, memory_kind=sharding.memory_kind)
    return None


def pmap_sharding(shape: tuple[int, ...], axis: str = "") -> jax.sharding.Sharding:
    """For one array of that shape on each device."""
    own = jax_versions.own_sharding_of_pmap((jax.local_device_count(), *shape))
    return own or _along_devices(tuple(jax.local_devices()), axis or _PMAP_AXIS)


@functools.lru_cache(maxsize=4)
def _along_devices(devices: tuple[Any, ...], axis: str) -> jax.sharding.Sharding:
    return jax.NamedSharding(jax.sharding.Mesh(np.array(devices), (axis,)), PartitionSpec(axis))
