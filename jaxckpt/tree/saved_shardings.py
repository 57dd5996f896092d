"""How each array lay on the devices when it was saved. docs/format.md specifies the records."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias


class SavedMesh(NamedTuple):
    """A mesh, in terms that hold for another job and are the same on every host."""

    axes: tuple[str, ...]
    """Empty for an array that was committed to one device, and had no mesh."""
    sizes: tuple[int, ...]
    types: tuple[str, ...]
    """The names of JAX's `AxisType`s."""
    devices: tuple[int, ...]
    """In C order, each device's position in `jax.devices`, or in `jax.local_devices` if local."""
    among: int
    """How long that list was."""
    is_local: bool
    """The job had several hosts, and the mesh had only one host's devices."""
    backend: str | None
    """None is the default one."""


class SavedSharding(NamedTuple):
    """One distinct sharding. All the arrays that had it share one of these."""

    mesh: SavedMesh
    partition: tuple[tuple[str, ...], ...]
    """For each axis of the array, the mesh axes that divide it. The last may be left out."""
    memory: str | None
    """None is the devices' own."""

    @property
    def is_split(self) -> bool:
        """Whether a device held less than the whole array."""
        sizes = dict(zip(self.mesh.axes, self.mesh.sizes, strict=True))
        return any(sizes[axis] > 1 for axes in self.partition for axis in axes)

    def is_equivalent(self, other: "SavedSharding | None") -> bool:
        """Whether only the spelling differs. `jit` gives `P("a")` back for `P("a", None)`."""
        if other is None or (self.mesh, self.memory) != (other.mesh, other.memory):
            return False
        return self._splits() == other._splits()

    def _splits(self) -> set[tuple[int, tuple[str, ...]]]:
        sizes = dict(zip(self.mesh.axes, self.mesh.sizes, strict=True))
        splits = (tuple(axis for axis in axes if sizes[axis] > 1) for axes in self.partition)
        return {(position, axes) for position, axes in enumerate(splits) if axes}


FirstShardings: TypeAlias = dict[str, SavedSharding | None]
"""By name, the shardings with which a run began. None is for an array that was not committed."""


def resharded(first: FirstShardings, now: Mapping[str, SavedSharding]) -> FirstShardings:
    """Returns the first shardings of the arrays that now have other ones."""
    is_same = equivalence()
    return {
        name: first[name]
        for name, sharding in now.items()
        if name in first
        and not is_same(sharding, first[name])
        # An array that was only committed to one device has not moved.
        and (first[name] or sharding.mesh.axes or sharding.memory)
    }


def equivalence() -> Callable[[SavedSharding | None, SavedSharding | None], bool]:
    """Returns a comparison for records that outlive it, which compares each pair only once."""
    known: dict[tuple[int, int], bool] = {}

    def is_same(one: SavedSharding | None, other: SavedSharding | None) -> bool:
        key = id(one), id(other)
        if key not in known:
            known[key] = other is None if one is None else one.is_equivalent(other)
        return known[key]

    return is_same


def to_plain(shardings: Mapping[str, SavedSharding]) -> list[dict[str, Any]]:
    """Returns a record for each mesh, with its partitions and the names of their leaves."""
    # By identity first: hashing a pod's list of devices for every leaf would be slow.
    groups: dict[int, tuple[SavedSharding, list[str]]] = {}
    for name, sharding in shardings.items():
        if id(sharding) not in groups:
            groups[id(sharding)] = (sharding, [])
        groups[id(sharding)][1].append(name)
    meshes: dict[SavedMesh, dict[tuple[Any, Any], list[str]]] = {}
    for (mesh, partition, memory), names in groups.values():
        meshes.setdefault(mesh, {}).setdefault((partition, memory), []).extend(names)
    records = []
    for mesh, partitions in meshes.items():
        members = [
            {"partition": partition, "memory": memory, "leaves": names}
            for (partition, memory), names in partitions.items()
        ]
        records.append(mesh._asdict() | {"shardings": members})
    return records


def from_plain(records: Any) -> dict[str, SavedSharding]:
    """Returns the shardings by the names of their leaves.

    Raises:
        ValueError, TypeError, LookupError: The records are malformed.
    """
    shardings: dict[str, SavedSharding] = {}
    for record in records:
        mesh = _checked_mesh(SavedMesh(*(record[field] for field in SavedMesh._fields)))
        for member in record["shardings"]:
            partition = tuple(_tuple_of(str, axes) for axes in member["partition"])
            used = [axis for axes in partition for axis in axes]
            if len(set(used)) < len(used) or not set(used) <= set(mesh.axes):
                raise ValueError("a partition does not fit its mesh")
            if not isinstance(member["memory"], str | None):
                raise TypeError("a kind of memory is no text")
            sharding = SavedSharding(mesh, partition, member["memory"])
            shardings |= dict.fromkeys(_tuple_of(str, member["leaves"]), sharding)
    return shardings


def _checked_mesh(mesh: SavedMesh) -> SavedMesh:
    axes, types = _tuple_of(str, mesh.axes), _tuple_of(str, mesh.types)
    sizes, devices = _tuple_of(int, mesh.sizes), _tuple_of(int, mesh.devices)
    if not (
        len(set(axes)) == len(axes) == len(sizes) == len(types)
        and min(sizes, default=1) > 0
        and math.prod(sizes) == len(set(devices)) == len(devices)
        and 0 <= min(devices) <= max(devices) < mesh.among
        and isinstance(mesh.backend, str | None)
    ):
        raise ValueError("a mesh does not fit its devices")
    return SavedMesh(axes, sizes, types, devices, mesh.among, bool(mesh.is_local), mesh.backend)


def _tuple_of(kind: type, items: Any) -> tuple[Any, ...]:
    if not (isinstance(items, list | tuple) and set(map(type, items)) <= {kind}):
        raise TypeError(f"a member is no list of {kind.__name__}")
    return tuple(items)
