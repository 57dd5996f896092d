"""Adds the values that differ between hosts or replicas to a save, as far as the limits allow."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jaxckpt.arrays import operations
from jaxckpt.arrays.boxes import whole
from jaxckpt.arrays.lazy import LazyArray
from jaxckpt.arrays.placement import on_host
from jaxckpt.cluster import Cluster
from jaxckpt.devices import shardings
from jaxckpt.devices.transfers import DeviceArray
from jaxckpt.format import values
from jaxckpt.format.host_values import Blob, PerHostSlot
from jaxckpt.format.scopes import Between, Copies, Scope
from jaxckpt.limits import MAX_FORWARDED_BYTES
from jaxckpt.saving.describe import ArrayLeaf, Description
from jaxckpt.saving.parts import Part
from jaxckpt.text import listing, shown, size_text
from jaxckpt.tree.flatten import map_leaves

logger = logging.getLogger("jaxckpt")

MAX_DIFFERING_BYTES = 1 << 30
"""What the other hosts' and replicas' values may add to one checkpoint, all together."""
_INDEX_ENTRY = 512
"""No fewer bytes than an index takes to describe one array or one scope."""
_HOLDER_ENTRY = 32
"""The same, for one row or device."""


class Difference(NamedTuple):
    """A part that differs. All but `part` is the same on every host."""

    part: Part
    first_digest: str
    """Of the value that goes into the tree. An equal value is not stored again."""
    between: Between
    can_share_first_value: bool
    """After a resize, all may take the first one's value. It is a scope's `first_will_do`."""
    size: int
    """How many bytes storing it adds to the checkpoint."""
    largest_share: int
    """The most of those on any host but host 0."""
    digest: str


class Differences(NamedTuple):
    """All that differs in one state."""

    found: Sequence[Difference]
    per_host_size: int
    """The most that the `PerHost` values take on any host but host 0."""

    @property
    def arrays(self) -> set[LazyArray]:
        return {each.part.array.array for each in self.found if each.part.array}


def size_of(tree: Any) -> int:
    """Returns no fewer bytes than a stored tree takes in a host's files and its index."""
    sizes = []

    def count(array: LazyArray | Blob) -> list[Any]:
        sizes.append((array.array if isinstance(array, Blob) else array).nbytes + _INDEX_ENTRY)
        return []

    def as_array(_: str, leaf: Any) -> Any:
        return Blob.of(leaf) or leaf

    return len(values.text_of(values.encode(map_leaves(tree, as_array), count))) + sum(sizes)


def stored_size(part: Part, first_digest: str) -> int:
    """Returns what this host would store of a part that differs."""
    size = size_of(part.node.value)
    if part.array is not None and part.is_in_shards:
        size = part.array.array.nbytes // len(part.array.placement.holders) + _INDEX_ENTRY
    distinct = {
        replica if part.is_in_shards else replica.digest
        for replica in part.replicas
        if part.is_in_shards or replica.digest != first_digest
    }
    return size * len(distinct) + _HOLDER_ENTRY * len(part.replicas) + _INDEX_ENTRY


def with_scopes(
    description: Description, differences: Differences, cluster: Cluster, *, is_shared: bool
) -> Description:
    """Returns the description with a scope for each difference, and this host's values of those.

    `is_shared` says that every host writes to the folder. If not, their values travel as messages.
    """
    if not differences.found:
        return description
    room_on_a_host = math.inf if is_shared else MAX_FORWARDED_BYTES - differences.per_host_size
    fitting = _fitting(differences.found, room_on_a_host)
    host = cluster.index
    arrays, scopes, scoped = list(description.arrays), [], {}
    for number, difference in enumerate(differences.found):
        part, slot = difference.part, None
        if number in fitting:
            slot = PerHostSlot(f"{part.node.name}@{number}")
            copies = _copies(difference)
            own = [
                _with_own_arrays(value, part.node.name, f"@{host}.{index}", host, arrays)
                for index, value in enumerate(copies.values)
            ]
            scoped[slot.name] = copies._replace(values=own).encoded()
        shards = part.array.placement.shards if part.array else ()
        scopes.append(
            Scope(
                part.path,
                difference.between,
                cluster.count,
                jax.local_device_count(),
                shards if difference.between == "devices" else (),
                difference.can_share_first_value,
                difference.digest,
                slot,
            )
        )
    return dataclasses.replace(description, arrays=arrays, scopes=scopes, scoped=scoped)


def warn_of_those_left_out(description: Description, warned: set[str]) -> None:
    """Names each value once that was too large to store for all. It adds the names to `warned`."""
    left_out = [scope.name for scope in description.scopes if scope.values is None]
    new = [name for name in left_out if name not in warned]
    if new:
        warned.update(new)
        logger.warning(
            "These values differ between hosts or replicas, and only the first one's are saved: "
            "%s. The others may take %s in all, and %s on a host that cannot write to the folder. "
            "If they are weights, check that the gradients are averaged over all devices. If they "
            "are meant to differ, wrap them in jaxckpt.PerHost.",
            listing(list(map(shown, new))),
            size_text(MAX_DIFFERING_BYTES),
            size_text(MAX_FORWARDED_BYTES),
        )


def _fitting(found: Sequence[Difference], room_on_a_host: float) -> set[int]:
    """What a resume cannot do without comes first, and then the small before the large."""
    fitting, room = set(), MAX_DIFFERING_BYTES
    ranks = [(each.can_share_first_value, each.size) for each in found]
    for number in sorted(range(len(found)), key=ranks.__getitem__):
        difference = found[number]
        if difference.size <= room and difference.largest_share <= room_on_a_host:
            fitting.add(number)
            room -= difference.size
            room_on_a_host -= difference.largest_share
    return fitting


def _copies(difference: Difference) -> Copies:
    part = difference.part
    if difference.between == "hosts":
        if part.first_digest == difference.first_digest:
            return Copies(values=[], holders=[(0, None)])  # None stands for the value in the tree.
        return Copies(values=[part.node.value], holders=[(0, 0)])
    assert part.array is not None
    held = _rows(part.array, part) if difference.between == "rows" else _shards(part.array)
    copies = Copies(values=[], holders=[])
    indices: dict[tuple[int, str], int] = {}
    for (position, digest), value in zip(part.replicas, held, strict=True):
        if digest == difference.first_digest:
            copies.holders.append((position, None))
            continue
        key = (position if part.is_in_shards else 0, digest)
        if key not in indices:
            indices[key] = len(copies.values)
            copies.values.append(value)
        copies.holders.append((position, indices[key]))
    return copies


def _rows(leaf: ArrayLeaf, part: Part) -> list[LazyArray]:
    rows, first = leaf.with_device_axis(), leaf.array
    return [
        dataclasses.replace(
            operations.indexed(rows, (replica.position,)),
            kind=first.kind,
            weak=first.weak,
            key_impl=first.key_impl,
        )
        for replica in part.replicas
    ]


def _shards(leaf: ArrayLeaf) -> list[LazyArray]:
    return [
        DeviceArray.of((shard.shape, *leaf.array.members()[1:]), {whole(shard.shape): shard})
        for shard in shardings.shard_on_each_device(leaf.value)
    ]


def _with_own_arrays(tree: Any, name: str, suffix: str, host: int, arrays: list[ArrayLeaf]) -> Any:
    """Returns a copy of the tree whose arrays this host writes. They are added to `arrays`."""

    def own_array(name: str, array: LazyArray) -> LazyArray:
        array = dataclasses.replace(array)  # Arrays are told apart by identity.
        arrays.append(
            ArrayLeaf(name + suffix, array, "own", on_host(host, (1,) * len(array.shape)))
        )
        return array

    def own_leaf(name: str, leaf: Any) -> Any:
        if blob := Blob.of(leaf):
            return Blob(blob.tag, own_array(name, blob.array))
        return own_array(name, leaf) if isinstance(leaf, LazyArray) else leaf

    return map_leaves(tree, own_leaf, name)
