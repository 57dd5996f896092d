"""Turns JAX's shardings into the records that a checkpoint stores, and back."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, PartitionSpec

from jaxckpt import jax_versions
from jaxckpt.arrays import boxes
from jaxckpt.devices import shardings
from jaxckpt.devices.targets import StandIn
from jaxckpt.tree.provenance import Provenance
from jaxckpt.tree.saved_shardings import FirstShardings, SavedMesh, SavedSharding


def shardings_of(arrays: Iterable[tuple[str, Any]]) -> Provenance:
    """Records where the committed ones among these named JAX arrays lie."""
    found, has_arrays = {}, False
    for name, array in arrays:
        has_arrays = True
        if not array.committed:
            continue
        sharding = array.sharding
        if type(sharding) is jax.NamedSharding or sharding.num_devices == 1:
            found[name] = _record_of(sharding)
        elif array.size:
            found[name] = _record_of(_with_a_mesh(sharding, array.shape))
    # Counting the devices would start a back end in a program that has only NumPy arrays.
    return Provenance(shardings=found, device_count=jax.device_count() if has_arrays else 0)


def first_shardings_of(leaves: Iterable[tuple[str, Any]]) -> FirstShardings:
    """Records the shardings of a template's named leaves, where they name real devices."""
    found: FirstShardings = {}
    for name, leaf in leaves:
        if not isinstance(leaf, jax.ShapeDtypeStruct | jax.Array):
            continue
        if isinstance(leaf, jax.ShapeDtypeStruct):
            is_uncommitted = isinstance(leaf, StandIn) and leaf.sharding is None
        elif isinstance(leaf, jax.core.Tracer):
            continue
        else:
            is_uncommitted = not leaf.committed
        sharding = leaf.sharding
        if is_uncommitted:
            found[name] = None
        elif isinstance(sharding, jax.NamedSharding):
            if isinstance(sharding.mesh, Mesh):
                found[name] = _record_of(sharding)
        elif isinstance(sharding, jax.sharding.Sharding) and sharding.num_devices == 1:
            found[name] = _record_of(sharding)
    return found


def pmap_axis_of(arrays: Iterable[Any]) -> str:
    """Returns the name of the device axis of the first of these arrays that has one, or ""."""
    for array in arrays:
        mesh = getattr(getattr(array, "sharding", None), "mesh", None)
        axes: Sequence[Any] = getattr(mesh, "axis_names", ())
        if len(axes) == 1 and isinstance(axes[0], str):
            return axes[0]
    return ""


@functools.lru_cache(maxsize=1024)
def _record_of(sharding: Any) -> SavedSharding:
    memory = sharding.memory_kind if shardings.is_offloaded(sharding) else None
    if not isinstance(sharding, jax.NamedSharding):
        return SavedSharding(_mesh_record(None, shardings.only_device(sharding)), (), memory)
    partition = []
    for entry in sharding.spec:
        axes = entry if isinstance(entry, tuple) else (entry,)
        partition.append(tuple(str(axis) for axis in axes if axis is not None))
    return SavedSharding(_mesh_record(sharding.mesh, None), tuple(partition), memory)


@functools.lru_cache(maxsize=64)
def _mesh_record(mesh: Any, only_device: Any) -> SavedMesh:
    devices = [only_device] if mesh is None else list(mesh.devices.flat)
    backend = None if devices[0].platform == jax.default_backend() else devices[0].platform
    is_own = all(device.process_index == jax.process_index() for device in devices)
    is_local = is_own and jax.process_count() > 1
    positions = {device: at for at, device in enumerate(_devices(backend, is_local))}
    places = tuple(positions[device] for device in devices), len(positions), is_local, backend
    if mesh is None:
        return SavedMesh((), (), (), *places)
    types = tuple(kind.name for kind in mesh.axis_types)
    return SavedMesh(tuple(map(str, mesh.axis_names)), mesh.devices.shape, types, *places)


def _devices(backend: str | None, is_local: bool) -> list[Any]:
    return jax.local_devices(backend=backend) if is_local else jax.devices(backend)


@functools.lru_cache(maxsize=1024)
def _with_a_mesh(sharding: Any, shape: tuple[int, ...]) -> jax.NamedSharding:
    """Returns an equivalent of a sharding that has no mesh, as earlier JAX gives at times."""
    indices = sharding.devices_indices_map(shape)
    held = {device: boxes.from_slices(index, shape) for device, index in indices.items()}
    counts = [len({box[axis] for box in held.values()}) for axis in range(len(shape))]
    devices = np.array(sorted(held, key=held.__getitem__)).reshape(*counts, -1)
    names = [f"axis_{axis}" for axis in range(len(shape))]
    mesh = Mesh(devices, (*names, "replicas"))
    return jax.NamedSharding(mesh, PartitionSpec(*names), memory_kind=sharding.memory_kind)


def candidates_for(saved: SavedSharding, in_use: Sequence[Mesh] = ()) -> list[Any]:
    """Returns the shardings that stand for the saved one in this job, the best first.

    `in_use` are meshes that the rest of the state is on. They come before the active one.
    """
    present = [*in_use, jax_versions.active_mesh()] if saved.mesh.axes else []
    present = [mesh for mesh in present if mesh is not None]
    # A mesh with the same axes is what the program now builds in place of the saved one.
    successors = [mesh for mesh in present if set(mesh.axis_names) == set(saved.mesh.axes)]
    own = _mesh_on_the_same_devices(saved.mesh)
    if own is not None and own in in_use:
        successors.insert(0, own)
    meshes = [mesh for mesh in (*successors, own, *present) if mesh is not None]
    candidates = (_sharding_on(mesh, saved) for mesh in meshes)
    return [sharding for sharding in candidates if sharding is not None]


def _mesh_on_the_same_devices(saved: SavedMesh) -> Mesh | None:
    """Returns None if this job has other devices. One that has more would leave some idle."""
    try:
        available = _devices(saved.backend, saved.is_local)
    except RuntimeError:  # This job lacks that back end.
        return None
    types = tuple(getattr(AxisType, name, None) for name in saved.types)
    if len(available) != saved.among or not all(isinstance(each, AxisType) for each in types):
        return None
    devices = np.array([available[position] for position in saved.devices])
    if not saved.axes:
        return Mesh(devices, ("only",))
    return Mesh(devices.reshape(saved.sizes), saved.axes, axis_types=types)  # type: ignore[arg-type]


def _sharding_on(mesh: Mesh, saved: SavedSharding) -> Any:
    """Returns None if the mesh lacks one of the axes, or its devices that kind of memory."""
    entries = (axes[0] if len(axes) == 1 else axes or None for axes in saved.partition)
    try:
        if not saved.mesh.axes:
            return jax_versions.on_one_device(mesh.devices[0], memory_kind=saved.memory)
        return jax.NamedSharding(mesh, PartitionSpec(*entries), memory_kind=saved.memory)
    except ValueError:
        return None


def divides(sharding: Any, shape: tuple[int, ...]) -> bool:
    """Whether an array of that shape can have the sharding."""
    if len(getattr(sharding, "spec", ())) > len(shape):
        return False
    try:
        sharding.shard_shape(shape)
    except ValueError:
        return False
    return True
