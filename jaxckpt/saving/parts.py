"""Divides a described state into the parts that hosts and replicas compare, and digests each.

A part is one leaf, or one object as a whole, or the keys of one container.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import xxhash

from jaxckpt.arrays.lazy import LazyArray
from jaxckpt.arrays.naming import summary
from jaxckpt.devices import replicas
from jaxckpt.devices.replicas import Replica
from jaxckpt.format import values
from jaxckpt.format.checksums import checksum
from jaxckpt.format.host_values import PerHostSlot
from jaxckpt.format.scopes import Between, OwnPickle, Path
from jaxckpt.saving.describe import ArrayLeaf, Description, in_hand
from jaxckpt.tree import pickling
from jaxckpt.tree.constants import is_constant
from jaxckpt.tree.flatten import Branch, Flat, Leaf, Node, leaves_of, walk
from jaxckpt.tree.stored_types import SCALAR_TYPES, HostValues, Notes, Opaque, class_of

_LONGEST_LIST_OF_PARTS = 16
"""A longer list of Python values, such as a shuffled order, is one part."""


@dataclasses.dataclass
class Part:
    """This host's view of one node of the stored tree."""

    path: Path
    """As in `Scope`."""
    node: Node
    replicas: Sequence[Replica]
    """One for each local row or device that holds a copy, or else one for the host."""
    array: ArrayLeaf | None = None
    is_object: bool = False
    """It is the state of an iterator, a generator or another object that is restored in place."""
    is_only_keys: bool = False
    """It is a container whose children are parts of their own."""
    can_be_stored: bool = True
    """If not, hosts on which it differs have passed different trees."""

    @functools.cached_property
    def key(self) -> str:
        """Names the part in messages between hosts."""
        return digest_of(ascii(self.path))

    @property
    def between(self) -> Between:
        """What its replicas are."""
        return "hosts" if self.array is None else _between(self.array)

    @functools.cached_property
    def shard_digests(self) -> dict[int, str | None]:
        """By the number of each shard that this host holds. None if its replicas here differ."""
        return _shard_digests(self.replicas, self.between)

    @property
    def differs_on_this_host(self) -> bool:
        return None in self.shard_digests.values()

    @property
    def is_in_shards(self) -> bool:
        if self.array is None or self.between != "devices":
            return False
        return len(self.array.placement.holders) > 1

    @property
    def first_digest(self) -> str:
        """The digest of the value that this host would put into the tree."""
        if self.replicas and not self.is_in_shards:
            return self.replicas[0].digest
        return digest_of(repr(sorted(set(self.replicas))))


class Parts:
    """The parts of one state, as one host holds them."""

    def __init__(self, description: Description, *, compares_hosts: bool) -> None:
        self._description = description
        self._replicas = _replicas_of(
            [
                leaf
                for leaf in description.arrays
                if _has_replicas(leaf) or (compares_hosts and leaf.reach == "local")
            ]
        )
        self.all = list(self._walk() if compares_hosts else self._differing_arrays())
        """Each container comes before its content. With one host, only the arrays that differ."""

    def whole(self, part: Part) -> Part:
        """Returns a part that covers all under its node, or one that cannot be stored."""
        if part.array is not None:
            return part
        # A state with other keys at its top is another program's, and not one host's own value.
        is_top = part.is_only_keys and not part.path and isinstance(part.node.value, dict)
        if is_top or not self._is_only_on_this_host(part.node):
            return dataclasses.replace(part, can_be_stored=False)
        if not part.is_only_keys:
            return part
        digest = self._digest(part.node.value)
        return dataclasses.replace(part, replicas=[Replica(0, digest)], is_only_keys=False)

    @functools.cached_property
    def _arrays(self) -> dict[LazyArray, ArrayLeaf]:
        return {leaf.array: leaf for leaf in self._description.arrays}

    @functools.cached_property
    def _objects(self) -> set[str]:
        # A model's weights are compared one by one, so that one statistic does not copy them all.
        return {
            branch.name
            for branch in self._description.flats[None].branches
            if branch.level.is_held and branch.level.holder and branch.level.holder.fixed != "names"
        }

    def _differing_arrays(self) -> Iterator[Part]:
        differing = {
            array
            for array, found in self._replicas.items()
            if None in _shard_digests(found, _between(self._arrays[array])).values()
        }
        if not differing:
            return
        for steps, node in walk(Flat(self._description.tree).root):
            if isinstance(node.value, LazyArray) and node.value in differing:
                yield self._array_part(node, tuple(key for key, _ in steps))

    def _walk(self) -> Iterator[Part]:
        todo: list[tuple[Node, Path]] = [(Flat(self._description.tree).root, ())]
        while todo:
            node, path = todo.pop()
            is_object = node.name in self._objects
            if isinstance(node.value, LazyArray):
                if node.value in self._replicas:
                    yield self._array_part(node, path)
                elif self._arrays[node.value].reach != "sharded":  # `checks` has compared those.
                    yield Part(path, node, [Replica(0, summary(node.value))])
            elif self._is_pickled_state(node):
                yield self._pickled_part(node, path)
            elif isinstance(node, Leaf) or (
                (is_object or _is_one_value(node)) and self._is_only_on_this_host(node)
            ):
                yield Part(path, node, [Replica(0, self._digest(node.value))], is_object=is_object)
            else:
                replica = Replica(0, _digest_of_keys(node))
                yield Part(path, node, [replica], is_object=is_object, is_only_keys=True)
                children = zip(node.children, node.level.keys, strict=True)
                todo += reversed([(child, (*path, key)) for child, key in children])

    def _array_part(self, node: Node, path: Path) -> Part:
        array = node.value
        is_object = node.name in self._objects
        return Part(path, node, self._replicas[array], self._arrays[array], is_object)

    def _is_pickled_state(self, node: Node) -> bool:
        """Functions and classes are the program's, which is the same on every host."""
        if not isinstance(node.value, Opaque) or node.value.index is None:
            return False
        return not is_constant(self._live_leaf(node).value)

    def _live_leaf(self, node: Node) -> Leaf:
        leaf = self._description.flats[None].node(node.name)
        assert isinstance(leaf, Leaf)
        return leaf

    def _pickled_part(self, node: Node, path: Path) -> Part:
        leaf = self._live_leaf(node)
        data, inside = pickling.dumps(Flat(None), [leaf])
        arrays = in_hand(inside).tree
        if isinstance(leaf.value, set | frozenset):  # Each process has another order of strings.
            digest = digest_of(ascii(sorted(map(ascii, leaf.value))))
        else:
            digest = digest_of(f"{checksum(data)} {replicas.by_host(arrays)}")
        own = OwnPickle(node.value.description, data, arrays).encoded()
        return Part(path, Leaf(node.name, own, held=False), [Replica(0, digest)], is_object=True)

    def _digest(self, value: Any) -> str:
        # Each host stores its own share of these anyway, or only the template has the value.
        if isinstance(value, PerHostSlot | HostValues | Opaque):
            return type(value).__name__
        text = ascii(values.encode(value, lambda array: [sorted(set(self._replicas[array]))]))
        return digest_of(text)

    def _is_only_on_this_host(self, node: Node) -> bool:
        """Whether this host holds all that is under the node, and exactly one copy of it."""
        for leaf in leaves_of(node):
            value = leaf.value
            if isinstance(value, PerHostSlot | HostValues):
                return False
            if isinstance(value, Opaque) and value.index is not None:  # A part of its own.
                return False
            if isinstance(value, LazyArray):
                array = self._arrays[value]
                if array.reach != "local" or _has_replicas(array):
                    return False
        return True


def digest_of(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode())


def _digest_of_keys(branch: Branch) -> str:
    assert branch.level.kind is not None
    has_keys = issubclass(class_of(branch.level.kind), dict)
    return digest_of(f"{has_keys} {sorted(map(ascii, branch.level.keys))}")


def _is_one_value(branch: Branch) -> bool:
    """Whether the container's leaves mean nothing each by itself."""
    kind = branch.level.kind
    if isinstance(kind, Notes) and (kind.strings or kind.sparse):
        return True
    return (
        kind in (list, tuple)
        and len(branch.children) > _LONGEST_LIST_OF_PARTS
        and all(type(child.value) in SCALAR_TYPES for child in branch.children)
    )


def _has_replicas(leaf: ArrayLeaf) -> bool:
    """Whether `pmap`'s rows or JAX's devices hold several copies of the array, or of its shards."""
    if leaf.is_on_one_device:
        return False
    if leaf.has_device_axis:
        return leaf.array.nbytes > 0
    if leaf.reach == "own" or leaf.array.kind != "jax" or not isinstance(leaf.value, jax.Array):
        return False
    return leaf.value.sharding.num_devices > len(leaf.placement.holders) and leaf.array.nbytes > 0


def _between(leaf: ArrayLeaf) -> Between:
    if not leaf.array.nbytes:
        return "hosts"
    if leaf.has_device_axis:
        return "rows"
    return "devices" if isinstance(leaf.value, jax.Array) else "hosts"


def _replicas_of(leaves: Sequence[ArrayLeaf]) -> dict[LazyArray, list[Replica]]:
    groups: dict[Between, list[ArrayLeaf]] = {"rows": [], "devices": [], "hosts": []}
    for leaf in leaves:
        groups[_between(leaf)].append(leaf)
    found = {
        "rows": replicas.by_row([leaf.value for leaf in groups["rows"]]),
        "devices": replicas.by_device([leaf.value for leaf in groups["devices"]]),
        "hosts": replicas.by_host([leaf.array for leaf in groups["hosts"]]),
    }
    typed = {}
    for between, group in groups.items():
        for leaf, copies in zip(group, found[between], strict=True):
            spec = summary(leaf.array)  # The same bytes in another shape are another value.
            typed[leaf.array] = [Replica(at, digest_of(spec + digest)) for at, digest in copies]
    return typed


def _shard_digests(copies: Sequence[Replica], between: Between) -> dict[int, str | None]:
    found: dict[int, str | None] = {}
    for position, digest in copies:
        shard = position if between == "devices" else 0
        if found.setdefault(shard, digest) != digest:
            found[shard] = None
    return found
