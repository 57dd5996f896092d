"""Checks a state and describes it, before any of it leaves a device."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxckpt.arrays.facade import Lazy, heritage_in, unwrapped
from jaxckpt.arrays.kinds import describe
from jaxckpt.arrays.lazy import LazyArray, MemoryArray
from jaxckpt.arrays.naming import summary
from jaxckpt.arrays.placement import Placement, is_whole_on, on_host
from jaxckpt.arrays.spec import ArraySpec, SpecMembers
from jaxckpt.cluster import job_size
from jaxckpt.devices import meshes, shardings
from jaxckpt.devices.programs import apart_from_the_callers
from jaxckpt.devices.torch_tensors import TorchArray
from jaxckpt.devices.transfers import DeviceArray
from jaxckpt.errors import MismatchError, UnsupportedError
from jaxckpt.format.checkpoint import TreeInHand
from jaxckpt.format.host_values import Blob, PerHostSlot
from jaxckpt.format.scopes import Scope
from jaxckpt.format.text_limit import Text, check_text_fits, is_text
from jaxckpt.saving.one_device import on_one_device
from jaxckpt.text import kind_text, shown
from jaxckpt.tree import (
    containers,  # noqa: F401  Or the first save would import it.
    pickling,
    strings,
)
from jaxckpt.tree.constants import Constants, description_of
from jaxckpt.tree.flatten import Branch, Flat, Leaf, fold
from jaxckpt.tree.heritage import Heritage
from jaxckpt.tree.keys import join, key_text, plain_key
from jaxckpt.tree.levels import assemble
from jaxckpt.tree.patterns import Replicated, Subtrees
from jaxckpt.tree.per_host import PerHost
from jaxckpt.tree.recording import provenance_of
from jaxckpt.tree.stored_types import SCALAR_TYPES, HostValues, Kind, Notes, Opaque
from jaxckpt.wording import worded

_ABSTRACT = (jax.ShapeDtypeStruct, jax.core.Tracer)
_REGISTER = "call jaxckpt.register(cls, get_state, set_state)"

Reach = Literal["sharded", "replicated", "local", "own"]
"""Host 0 holds a part of it; all of it, as do others; all of it, and JAX knows of no other copy;
or it is inside a `PerHost`."""


class ArrayLeaf(NamedTuple):
    name: str
    array: LazyArray
    reach: Reach
    placement: Placement
    value: Any = None
    """The caller's array. Typed keys are already their data."""
    has_device_axis: bool = False
    """`value` has `pmap`'s axis in front, which `array` lacks."""
    is_on_one_device: bool = False
    """If so, it has no replicas. False may also mean that this is not known."""

    def with_device_axis(self) -> LazyArray:
        """Returns all the rows of `value`, of which `array` is the first."""
        spec = describe(self.value)
        assert spec is not None
        return _lazy(self.value, spec, has_device_axis=False)


@dataclasses.dataclass(frozen=True)
class Description:
    tree: Any
    """A stored tree, whose lazy arrays are the caller's own."""
    arrays: Sequence[ArrayLeaf]
    """By their numbers. Those that span hosts come first, in one order on every host."""
    leaves: dict[str, Any]
    """By name, the stored leaves outside any `PerHost`."""
    own: dict[str, Any]
    """By name, this host's value of each `PerHost`, as a stored tree."""
    object_arrays: list[LazyArray]
    pickled: bytes | None
    flats: dict[str | None, Flat]
    """The caller's own trees: each `PerHost`'s value by name, and under None the state."""
    is_keyed: bool
    """False if some of it comes from a checkpoint that is not."""
    provenance: dict[str, Any] = dataclasses.field(default_factory=dict)
    """As in `Manifest`."""
    scopes: Sequence[Scope] = ()
    """The nodes of the tree that differ between hosts or replicas."""
    scoped: dict[str, Any] = dataclasses.field(default_factory=dict)
    """This host's values of those, by the names of the scopes' slots."""

    @property
    def size(self) -> int:
        return sum(each.array.nbytes for each in self.arrays)

    def with_reach(self, reach: Reach) -> list[ArrayLeaf]:
        return [each for each in self.arrays if each.reach == reach]


class Viewpoint(NamedTuple):
    host: int
    """This host's place among those that save together."""
    first_process: int
    """The process that is host 0 of them."""


def describe_state(
    state: Any, replicated: Replicated, allow_pickle: bool, viewpoint: Viewpoint
) -> Description:
    flat, walk = Flat(state), _Walk(Subtrees("replicated", replicated), allow_pickle, viewpoint)
    tree = walk.stored(flat, walk.common_leaf)
    walk.check_all_replicated_are_in(flat)
    pickled, values = pickling.dumps(flat, walk.unknown) if allow_pickle else (None, [])
    return walk.description(tree, values, pickled)


def check_savable(
    state: Any, root: str, skip: str | Sequence[str], replicated: Replicated, allow_pickle: bool
) -> None:
    """Raises what a save would, except for skipped leaves and arrays that have no values yet.

    `state` is the subtree at `root`.
    """
    flat = Flat(state, root)
    skipped = Subtrees("skip", skip, root).learn_positions(flat)
    viewpoint = Viewpoint(*[job_size()[0]] * 2)
    walk = _Walk(Subtrees("replicated", replicated, root), allow_pickle, viewpoint, is_trial=True)
    for leaf in flat.leaves:
        if leaf.name in skipped:
            leaf.value = None
    walk.stored(flat, walk.common_leaf, skipped=skipped)
    if not root:
        walk.check_all_replicated_are_in(flat)
    check_text_fits(walk.texts)
    if walk.unknown:
        pickling.dumps(flat, walk.unknown)


def describe_stored(
    tree: Any,
    object_arrays: Sequence[LazyArray],
    pickled: bytes | None,
    is_keyed: bool,
    scopes: Sequence[Scope] = (),
) -> Description:
    """For a tree that comes from another checkpoint, with what that had pickled."""
    walk = _Walk(
        Subtrees("replicated", False),
        False,
        Viewpoint(0, 0),
        keeps_objects=bool(pickled),
        is_keyed=is_keyed,
    )
    stored = walk.stored(Flat(tree), walk.common_leaf)
    copied = []
    for scope in scopes:
        values = scope.values and walk.common_leaf(Leaf(f"{scope.name}@", scope.values, held=True))
        copied.append(dataclasses.replace(scope, values=values))
    return dataclasses.replace(walk.description(stored, object_arrays, pickled), scopes=copied)


def in_hand(tree: Any) -> TreeInHand:
    """A tree of lazy or real arrays, as if it had been saved by this host alone, and opened."""
    viewpoint = Viewpoint(0, job_size()[0])
    walk = _Walk(Subtrees("replicated", False), False, viewpoint, keeps_objects=True)

    def on_leaf(leaf: Leaf) -> Any:
        if isinstance(leaf.value, PerHost):
            return HostValues([walk.stored(Flat(leaf.value.value), on_leaf)] * job_size()[1])
        return walk.common_leaf(leaf)

    flat = Flat(tree)
    stored = walk.stored(flat, on_leaf)
    return TreeInHand(stored, walk.is_keyed, provenance_of([flat]).to_plain())


@dataclasses.dataclass
class _Walk:
    """Turns leaves into stored ones, and notes the arrays among them."""

    replicated: Subtrees
    allow_pickle: bool
    viewpoint: Viewpoint
    keeps_objects: bool = False
    is_trial: bool = False
    is_keyed: bool = True

    def __post_init__(self) -> None:
        self.unknown: list[Leaf] = []
        self.texts: list[tuple[str, Text]] = []
        self._arrays: list[ArrayLeaf] = []
        self._leaves: dict[str, Any] = {}
        self._own: dict[str, Any] = {}
        self._flats: dict[str | None, Flat] = {}
        self._constants: list[Constants] = []
        self._inherited: dict[str, Notes] = {}

    def stored(
        self,
        flat: Flat,
        on_leaf: Callable[[Leaf], Any],
        per_host: str | None = None,
        skipped: Subtrees | None = None,
    ) -> Any:
        self._flats.setdefault(per_host, flat)
        self.replicated.learn_positions(flat)
        has_caches = any(branch.level.is_cache for branch in flat.branches)

        def on_branch(branch: Branch, children: list[Any]) -> Any:
            if skipped and branch.name in skipped:
                return None
            kind = _noting_caches(branch) if has_caches else branch.level.kind
            if self._inherited and (notes := self._inherited.pop(branch.name, None)):
                kind = notes if notes.base is kind else kind
            return children[0] if kind is None else _stored_branch(branch, kind, children)

        self._constants.append(Constants(flat))
        tree = fold(flat.root, on_leaf, on_branch)
        self._constants.pop()
        return tree

    def description(
        self, tree: Any, in_objects: Sequence[Any], pickled: bytes | None
    ) -> Description:
        check_text_fits(self.texts)
        placed = meshes.shardings_of(
            (each.name, each.value)
            for each in self._arrays
            if each.array.kind == "jax"
            and not (each.has_device_axis or isinstance(each.value, LazyArray))
        )
        if self.replicated:
            with_axis = (each.value for each in self._arrays if each.has_device_axis)
            placed.pmap_axis = meshes.pmap_axis_of(with_axis)
        object_arrays = []
        for number, value in enumerate(in_objects):
            object_arrays.append(self._array(f"__objects__/{number}", value))
            if self._arrays[-1].reach == "sharded":
                raise UnsupportedError(
                    "A pickled object holds an array that is sharded across hosts."
                )
        spanning = [each for each in self._arrays if each.reach in ("sharded", "replicated")]
        spanning.sort(key=lambda each: (each.reach != "sharded", each.name))
        others = [each for each in self._arrays if each.reach in ("local", "own")]
        return Description(
            tree,
            spanning + others,
            self._leaves,
            self._own,
            object_arrays,
            pickled,
            self._flats,
            self.is_keyed,
            (provenance_of(self._flats.values()) | placed).to_plain(),
        )

    def check_all_replicated_are_in(self, flat: Flat) -> None:
        for branch in flat.branches if self.replicated.unused else ():
            _ = branch.name in self.replicated  # An empty subtree is a match too.
        if self.replicated.unused:
            raise MismatchError(
                f"replicated names {min(self.replicated.unused)!r}, which is not in the state."
            )

    def common_leaf(self, leaf: Leaf) -> Any:
        name, value = leaf.name, leaf.value
        has_device_axis = name in self.replicated and not leaf.held
        if not (has_device_axis or self.is_trial) and (found := on_one_device(value)):
            array, placement = found
            self._arrays.append(ArrayLeaf(name, array, "local", placement, value, False, True))
            self._leaves[name] = array
            return array
        if isinstance(value, PerHost):
            own = Flat(value.value, join(name, self.viewpoint.host))
            self._own[name] = self.stored(own, self._own_leaf, name)
            return PerHostSlot(name)
        if isinstance(value, HostValues):
            # A state that was loaded without a template is saved again with each host's value.
            parts = (Flat(part, join(name, host)) for host, part in enumerate(value))
            return HostValues(self.stored(part, self._leaf) for part in parts)
        stored = self._leaves[name] = self._leaf(leaf, has_device_axis)
        return stored

    def _leaf(self, leaf: Leaf, has_device_axis: bool = False) -> Any:
        if type(leaf.value) in SCALAR_TYPES:
            if is_text(leaf.value):
                self.texts.append((leaf.name, leaf.value))
            return leaf.value
        return self._array(leaf.name, leaf.value, has_device_axis) or self._unknown_leaf(leaf)

    def _own_leaf(self, leaf: Leaf) -> Any:
        name, value = leaf.name, leaf.value
        if blob := Blob.of(value):
            return Blob(blob.tag, self._array(name, blob.array, is_own=True))
        if type(value) in SCALAR_TYPES:
            return self._leaf(leaf)
        if array := self._array(name, value, is_own=True):
            return array
        if strings.can_pack(value):
            return self._strings(leaf, is_own=True)
        if self._constants[-1].has(name, value) or (type(value) is Opaque and value.index is None):
            return value if type(value) is Opaque else Opaque(description_of(value))
        raise UnsupportedError(
            f"Cannot save {shown(name)}: a PerHost holds no {type(value).__name__}. Store plain "
            f"values, or {_REGISTER}."
        )

    def _strings(self, leaf: Leaf, is_own: bool) -> Any:
        return strings.notes_of(leaf.value)(
            (key, self._array(join(leaf.name, key), part, is_own=is_own))
            for key, part in strings.packed(leaf.value).items()
        )

    def _unknown_leaf(self, leaf: Leaf) -> Any:
        kind = type(leaf.value)
        if kind is Opaque:
            return Opaque(leaf.value.description, leaf.value.index if self.keeps_objects else None)
        if strings.can_pack(leaf.value):
            return self._strings(leaf, is_own=False)
        if not self.allow_pickle:
            if self._constants[-1].has(leaf.name, leaf.value):
                return Opaque(description_of(leaf.value))
            what = kind_text(leaf.value, with_module=True)
            dtype = f" of dtype {leaf.value.dtype}" if hasattr(kind, "dtype") else ""
            raise UnsupportedError(
                f"Cannot save {shown(leaf.name)}: it is {what}{dtype}. Store plain values, "
                "register its class as a pytree, "
                + worded(f"{_REGISTER}, or pass allow_pickle=True.", runner=f"or {_REGISTER}.")
            )
        self.unknown.append(leaf)
        return Opaque(description_of(leaf.value), len(self.unknown) - 1)

    def _array(
        self, name: str, value: Any, has_device_axis: bool = False, is_own: bool = False
    ) -> Any:
        """The lazy array that stands for the value; None if it is no array."""
        if isinstance(value, Lazy):
            if isinstance(heritage := heritage_in(value), Heritage):
                self.is_keyed &= heritage.is_keyed
                self._inherited.update(heritage.notes_around(name))
            value = unwrapped(value[0] if has_device_axis else value)
            has_device_axis = False
        spec, sharding = describe(value), None
        if spec is not None and self.is_trial:
            return spec  # A template's array may be abstract, donated, or on other devices.
        if spec is not None:
            has_device_axis = has_device_axis and spec.kind != "scalar"
            value = _checked(name, value, spec, has_device_axis)
            array = _lazy(value, spec, has_device_axis)
            if type(array) is DeviceArray and not has_device_axis:
                sharding = value.sharding
        elif isinstance(value, LazyArray):
            array = dataclasses.replace(value)  # Arrays are told apart by identity.
        else:
            return None
        process = jax.process_index() if is_own and sharding else self.viewpoint.first_process
        reach, placement = _held_as(sharding, array.shape, process)
        if is_own and reach == "sharded":
            raise UnsupportedError(
                f"{shown(name)} is in a PerHost, but sharded across hosts. Move it out of the "
                "PerHost: each host saves its own shards anyway."
            )
        reach = "own" if is_own else reach
        self._arrays.append(ArrayLeaf(name, array, reach, placement, value, has_device_axis))
        return array


@functools.lru_cache(maxsize=4096)
def _held_as(sharding: Any, shape: tuple[int, ...], process: int) -> tuple[Reach, Placement]:
    """With no sharding, the array is whole on this host."""
    if sharding is None:
        return "local", on_host(0, (1,) * len(shape))
    placement = shardings.placement_of(sharding, shape)
    if sharding.is_fully_addressable:
        return "local", on_host(0, placement.shards)
    return "replicated" if is_whole_on(placement, process) else "sharded", placement


def _noting_caches(branch: Branch) -> Kind | None:
    kind, pairs = branch.level.kind, zip(branch.level.keys, branch.children, strict=True)
    caches = [key_text(k) for k, each in pairs if isinstance(each, Branch) and each.level.is_cache]
    notes = Notes(kind) if kind is dict or kind is list else kind
    return (
        dataclasses.replace(notes, caches=(*caches,))
        if caches and isinstance(notes, Notes)
        else kind
    )


def _stored_branch(branch: Branch, kind: Kind, children: list[Any]) -> Any:
    keys = branch.level.keys
    try:
        stored = assemble(
            kind, [key if type(key) is str else plain_key(key) for key in keys], children
        )
    except TypeError as error:
        raise UnsupportedError(f"Cannot save {shown(branch.name)}: it has {error}.") from None
    if len(stored) < len(children):
        raise UnsupportedError(f"Cannot save {shown(branch.name)}: two of its keys are the same.")
    return stored


def _checked(name: str, value: Any, spec: ArraySpec, has_device_axis: bool) -> Any:
    """The array whose bytes are stored. It raises if those would not be the value, exactly."""
    is_jax, has_row_on_each_device = spec.kind == "jax", False
    if is_jax:
        if isinstance(value, _ABSTRACT):
            raise UnsupportedError(f"Cannot save {shown(name)}: it is abstract, and has no values.")
        if value.is_deleted():
            raise UnsupportedError(
                f"Cannot save {shown(name)}: it was deleted, or donated to a step. "
                "Save the state that the step returned."
            )
        if shardings.is_unreduced(value.sharding):
            raise UnsupportedError(
                f"Cannot save {shown(name)}: it has unreduced axes ({value.sharding.spec}), so "
                "each device holds only a term of it. Reduce it first, with jax.sharding.reshard."
            )
        has_row_on_each_device = has_device_axis and value.sharding.shard_shape(value.shape) == (
            1,
            *value.shape[1:],
        )
    if has_device_axis and not has_row_on_each_device:
        if value.shape[:1] != (jax.local_device_count(),):
            how = worded("Pass replicated=[...]", runner="Give the experiment a `replicated`")
            raise MismatchError(
                f"{shown(name)} is {summary(spec)}, with no leading axis for the "
                f"{jax.local_device_count()} local devices. {how} with only the "
                "subtrees that have one."
            )
        if (
            is_jax
            and value.size
            and not is_whole_on(
                shardings.placement_of(value.sharding, value.shape), jax.process_index()
            )
        ):
            raise UnsupportedError(
                f"{shown(name)} is replicated, but no replica is whole on this host."
            )
    if not spec.key_impl:
        return value
    with apart_from_the_callers():
        return jax.random.key_data(value)


def _lazy(value: Any, spec: ArraySpec, has_device_axis: bool) -> LazyArray:
    members: SpecMembers = (
        (spec.shape[1:], *spec.members()[1:]) if has_device_axis else spec.members()
    )
    if not spec.nbytes:
        return MemoryArray(*members, values=np.empty(0, np.uint8), is_snapshot=True)
    if spec.kind == "jax":
        shards = shardings.local_shards(value)
        if has_device_axis:
            first = min(box[0] for box in shards)
            shards = {box[1:]: shard for box, shard in shards.items() if box[0] == first}
        return DeviceArray.of(members, shards)
    if spec.kind == "torch":
        return TorchArray(*members, tensor=value[0] if has_device_axis else value)
    values = np.asarray(value)
    if values.dtype.names:  # NumPy would not copy the padding between the fields.
        values = values.view(_void(values.itemsize))
    return MemoryArray(*members, values=values[0, ...] if has_device_axis else values)


@functools.cache
def _void(size: int) -> np.dtype[Any]:
    return np.dtype((np.void, size))
