"""What a stored array is to become."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.layout import Layout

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
    layout: Layout | None = None


def fits_jax(dtype: np.dtype[Any]) -> bool:
    """Whether JAX would keep this dtype as it is. With x64 off it cuts 64-bit values short."""
    return _is_jax_dtype(dtype) and jax.dtypes.canonicalize_dtype(dtype) == dtype


@functools.lru_cache(maxsize=256)
def _is_jax_dtype(dtype: np.dtype[Any]) -> bool:
    is_too_wide = dtype.type in (np.longdouble, np.clongdouble)
    return dtype.isnative and holds_numbers(dtype) and not is_too_wide


def place_of(template: Any) -> tuple[Any, Any, Layout | None]:
    """The sharding, device and layout in which a JAX template wants its values."""
    is_abstract, sharding = isinstance(template, jax.ShapeDtypeStruct), template.sharding
    if not is_abstract and not template.committed:
        return None, shardings.only_device(sharding), None
    if shardings.is_unreduced(sharding):
        raise CannotPlace(f"has unreduced axes ({sharding.spec}). Restore into one that has none")
    sharding = _on_real_devices(sharding) if is_abstract else sharding
    has_layout = sharding is not None and template.ndim > 1 and isinstance(template.dtype, np.dtype)
    layout = template.format.layout if has_layout else None
    return sharding, None, layout if isinstance(layout, Layout) else None


def _on_real_devices(sharding: Any) -> Any:
    """An abstract mesh means the active one."""
    if not isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        return sharding if isinstance(sharding, jax.sharding.Sharding) else None
    mesh = jax.sharding.get_mesh()
    if not mesh.empty:
        return jax.NamedSharding(mesh, sharding.spec, memory_kind=sharding.memory_kind)
    if any(sharding.spec):
        raise CannotPlace(
            f"is sharded as {sharding.spec} on an abstract mesh, and no mesh is active. "
            "Restore inside `with jax.set_mesh(mesh):`"
        )
    return None


def pmap_sharding() -> jax.sharding.Sharding:
    return _along_devices(tuple(jax.local_devices()))


@functools.lru_cache(maxsize=4)
def _along_devices(devices: tuple[Any, ...]) -> jax.sharding.Sharding:
    return jax.NamedSharding(jax.sharding.Mesh(np.array(devices), (_PMAP_AXIS,)), jax.P(_PMAP_AXIS))
