"""All that differs between the supported versions of JAX. Each part tries the newest way first."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.experimental.layout

# Not `getattr`: a name that is on its way out warns.
_IN_SHARDING: dict[str, Any] = vars(jax.sharding)
_IN_LAYOUT: dict[str, Any] = vars(jax.experimental.layout)
_HAS_FORMAT = "Format" in _IN_LAYOUT

Layout: Any = _IN_LAYOUT["Layout" if _HAS_FORMAT else "DeviceLocalLayout"]
Format: Any = _IN_LAYOUT["Format" if _HAS_FORMAT else "Layout"]
on_one_device: Callable[..., Any] = (
    _IN_SHARDING.get("make_single_device_sharding") or _IN_SHARDING["SingleDeviceSharding"]
)
MESH_SETTER = "jax.set_mesh" if hasattr(jax, "set_mesh") else "jax.sharding.use_mesh"
REF_CLASS: type | None = getattr(jax, "Ref", None)
"""None in a JAX that has no mutable arrays."""
CAN_COPY_WITHIN_A_MEMORY = jax.__version_info__ >= (0, 7, 2)
"""In 0.5.3, `device_put(may_alias=False)` returns the same buffer unless it has to move it."""


def layout_of(array: Any) -> Any:
    return array.format.layout if _HAS_FORMAT else array.layout.device_local_layout


def can_be_put_elsewhere(array: Any) -> bool:
    """In 0.7.2, `device_put` copies the bytes of another layout, and calls them row-major."""
    if jax.__version_info__ >= (0, 10, 2) or array.ndim < 2:
        return True
    return bool(layout_of(array).major_to_minor == tuple(range(array.ndim)))


def pytree_from(kind: type, static: Any, children: list[Any]) -> Any:
    """Rebuilds one node from what the registry's `flatten_one_level` returned for it."""
    structures: Any = jax.tree_util.PyTreeDef
    make = getattr(structures, "from_node_data_and_children", None)
    make = make or structures.make_from_node_data_and_children
    leaves = [jax.tree.structure(0)] * len(children)
    return make(jax.tree_util.default_registry, (kind, static), leaves).unflatten(children)


def shard_map(function: Any, *, is_checked: bool = True, **specs: Any) -> Any:
    if hasattr(jax, "shard_map"):
        return jax.shard_map(function, check_vma=is_checked, **specs)
    from jax.experimental import shard_map as earlier

    return earlier.shard_map(function, check_rep=is_checked, **specs)


def active_mesh() -> Any:
    """None if there is none."""
    if "get_mesh" in _IN_SHARDING:
        mesh = _IN_SHARDING["get_mesh"]()
    else:
        from jax._src.mesh import get_concrete_mesh

        mesh = get_concrete_mesh()
    return None if mesh is None or mesh.empty else mesh


def no_active_mesh() -> contextlib.AbstractContextManager[Any]:
    if hasattr(jax, "set_mesh"):
        with contextlib.suppress(ValueError):  # At first it refused None.
            return jax.set_mesh(None)
    return _no_mesh_in_this_thread()


@contextlib.contextmanager
def _no_mesh_in_this_thread() -> Iterator[None]:
    from jax._src import config as private_config
    from jax._src import mesh as private_mesh

    settings = private_config.abstract_mesh_context_manager, private_config.device_context
    abstract = settings[0].swap_local(private_mesh.empty_abstract_mesh)
    concrete = settings[1].swap_local(None)
    try:
        yield
    finally:
        settings[0].set_local(abstract)
        settings[1].set_local(concrete)


def own_sharding_of_pmap(shape: tuple[int, ...]) -> Any:
    """None where `pmap` gives a `NamedSharding`, as it does from JAX 0.8 on."""
    if "PmapSharding" not in _IN_SHARDING or jax.config.values.get("jax_pmap_shmap_merge"):
        return None
    return _IN_SHARDING["PmapSharding"].default(shape)


def sharding_of_key_data(keys: Any, sharding: Any) -> Any:
    """The data has more axes than the keys, and earlier kinds of sharding fit only one number."""
    if sharding is None or isinstance(
        sharding, jax.NamedSharding | jax.sharding.SingleDeviceSharding
    ):
        return sharding
    from jax._src import sharding_impls

    return sharding_impls.physical_sharding(jax.core.ShapedArray(keys.shape, keys.dtype), sharding)


@functools.lru_cache(maxsize=32)
def key_dtype(impl: str) -> Any:
    if hasattr(jax.random, "key_dtype"):
        return jax.random.key_dtype(impl)
    return jax.eval_shape(lambda: jax.random.key(0, impl=impl)).dtype


def dict_key(key: Any) -> Any:
    try:
        return jax.tree_util.DictKey(key)
    except TypeError:  # In 0.5.3, only JAX itself can make one for None.
        return jax.tree_util.tree_flatten_with_path({key: 0})[0][0][0][0]


def pinned_memory_kind(device: Any) -> str | None:
    """None for a CPU device that has only its one memory, as before JAX 0.7."""
    return None if len(device.addressable_memories()) == 1 else "pinned_host"


def has_started_a_back_end() -> bool:
    """Every public way to ask would start one."""
    from jax._src import xla_bridge

    return xla_bridge.backends_are_initialized()


def turn_off_preemption_service() -> None:
    """Before `jax.distributed.initialize`, which would install its own handler of SIGTERM."""
    if "jax_enable_preemption_service" in jax.config.values:
        jax.config.update("jax_enable_preemption_service", False)
    else:
        from jax._src import distributed

        vars(distributed.global_state)["initialize_preemption_sync_manager"] = lambda: None
