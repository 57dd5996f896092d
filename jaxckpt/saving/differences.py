"""Finds the parts of a state that differ between hosts or replicas, at every save.

While all is equal this takes one round, in which a host sends a few digests whatever the number of
leaves. Each digest covers a group of parts. A second round names the parts in the groups that
differ, and a third says what storing them would take.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxckpt.arrays.dtypes import is_float
from jaxckpt.arrays.lazy import LazyArray
from jaxckpt.arrays.placement import Placement
from jaxckpt.cluster import Cluster
from jaxckpt.format.scopes import Between, Path
from jaxckpt.saving import checks
from jaxckpt.saving.describe import ArrayLeaf, Description
from jaxckpt.saving.parts import Part, Parts, digest_of
from jaxckpt.saving.scoping import Difference, Differences, size_of, stored_size
from jaxckpt.tree.flatten import leaves_of

_GROUPS = 32
"""Of the parts that every host holds. One iterator that differs then costs few other digests."""


class _Offer(NamedTuple):
    """What one host can store of a part that differs. It travels as JSON."""

    between: Between | None
    """None if this host cannot store the part by itself."""
    is_one_value: bool
    """This host holds the whole value, and all its replicas of it are equal."""
    can_share_first_value: bool
    size: int
    digest: str


class _Decision(NamedTuple):
    """The members of a `Difference` on which the hosts must agree. It travels as JSON."""

    between: Between | None
    can_share_first_value: bool
    size: int
    largest_share: int
    digest: str


def find_differences(cluster: Cluster, description: Description) -> Differences:
    """All hosts get the same answer. It raises if they have trees that no save can hold."""
    parts: Parts
    groups: dict[str, dict[str, str | None]] = {}

    def digest_groups() -> dict[str, str | None]:
        nonlocal parts
        parts = Parts(description, compares_hosts=cluster.count > 1)
        groups.update(_grouped(parts.all, cluster.count))
        return {group: _joined(digests) for group, digests in groups.items()}

    disputed = cluster.together("compare its values", digest_groups, _disputed)
    if not disputed:
        return Differences([], 0)

    def digest_parts() -> dict[str, str | None]:
        return {key: each for group in disputed for key, each in groups.get(group, {}).items()}

    def choose_parts(reports: list[dict[str, str | None]]) -> list[list[str]]:
        keys = {key.partition(" ")[0] for key in _disputed(reports)}
        chosen = _outermost([part for part in parts.all if part.key in keys])
        return [[part.key, parts.whole(part).first_digest] for part in chosen]

    firsts = dict(cluster.together("name the values that differ", digest_parts, choose_parts))
    return _weighed(cluster, description, parts, firsts)


def _grouped(parts: Sequence[Part], hosts: int) -> dict[str, dict[str, str | None]]:
    """The digest of each shard of each part, in groups that the same hosts hold."""
    # A group that is empty on one host must be reported too.
    groups: dict[str, dict[str, str | None]] = {str(number): {} for number in range(_GROUPS)}
    for part in parts:
        for shard, digest in part.shard_digests.items():
            if part.array is None or _is_on_every_host(part.array, hosts):
                group = str(int(part.key, 16) % _GROUPS)
            else:
                group = f"{part.array.placement.digest} {shard}"
            groups.setdefault(group, {})[f"{part.key} {shard}"] = digest
    return groups


def _is_on_every_host(leaf: ArrayLeaf, hosts: int) -> bool:
    return leaf.reach == "local" or _fewest_holders(leaf.placement) == hosts


@functools.lru_cache(maxsize=256)
def _fewest_holders(placement: Placement) -> int:
    return min(map(len, placement.holders))


def _joined(digests: dict[str, str | None]) -> str | None:
    if None in digests.values():
        return None
    return digest_of(repr(sorted(digests.items())))


def _disputed(reports: list[dict[str, str | None]]) -> list[str]:
    """The keys for which two hosts have different digests, or one has None."""
    first: dict[str, str] = {}
    disputed = set()
    for report in reports:
        for key, digest in report.items():
            if digest is None or first.setdefault(key, digest) != digest:
                disputed.add(key)
    return sorted(disputed)


def _outermost(parts: Sequence[Part]) -> list[Part]:
    """A container whose keys differ is stored whole, so what is in it needs no scope of its own."""
    chosen: dict[Path, Part] = {}
    for part in parts:
        path = part.path
        if not any(path[:length] in chosen for length in range(len(path))):
            chosen[part.path] = part
    return list(chosen.values())


def _weighed(
    cluster: Cluster, description: Description, parts: Parts, firsts: dict[str, str]
) -> Differences:
    """`firsts` has the key of each part that differs, and the digest of the first one's value."""
    by_key = {part.key: part for part in parts.all}
    own = [parts.whole(by_key[key]) for key in firsts]

    def offer() -> list[Any]:
        offers = [_offer(part, first) for part, first in zip(own, firsts.values(), strict=True)]
        return [offers, size_of(description.own)]

    def decide(reports: list[Any]) -> dict[str, Any]:
        decided = []
        for of_hosts in zip(*(offers for offers, _ in reports), strict=True):
            offers = [_Offer(*each) for each in of_hosts]
            odd_host = _odd_host(offers)
            if odd_host is not None:
                return {"odd_host": odd_host}
            decided.append(_decided(offers))
        return {"parts": decided, "per_host": max((size for _, size in reports[1:]), default=0)}

    answer = cluster.together("weigh the values that differ", offer, decide)
    if "odd_host" in answer:
        checks.explain_different_trees(cluster, description, answer["odd_host"])
    found = [
        Difference(part, first, **_Decision(*decided)._asdict())
        for part, first, decided in zip(own, firsts.values(), answer["parts"], strict=True)
    ]
    return Differences(found, answer["per_host"])


def _offer(part: Part, first_digest: str) -> _Offer:
    digest = digest_of(repr(part.replicas))
    if not part.can_be_stored:
        return _Offer(None, False, False, 0, digest)
    spans_hosts = part.array is not None and part.array.reach != "local"
    holds_it_whole = bool(part.replicas) and not (spans_hosts and part.is_in_shards)
    return _Offer(
        part.between,
        holds_it_whole and not part.differs_on_this_host,
        _can_share_first_value(part),
        stored_size(part, first_digest),
        digest,
    )


def _can_share_first_value(part: Part) -> bool:
    """Statistics and labels can be shared. A shared position or key would repeat data or noise."""
    if part.is_object:
        return False
    has_device_axis = part.between == "rows"
    for leaf in leaves_of(part.node):
        value = leaf.value
        if isinstance(value, LazyArray):
            is_on_devices = has_device_axis or value.kind in ("jax", "torch")
            if not (is_on_devices and is_float(value.dtype)):
                return False
        elif type(value) not in (float, str, type(None)):
            return False
    return True


def _odd_host(offers: Sequence[_Offer]) -> int | None:
    """Returns a host whose part cannot be stored beside host 0's."""
    if all(offer.is_one_value for offer in offers):
        return None
    first = offers[0]
    for host, offer in enumerate(offers):
        if offer.between != first.between:
            return host
        if first.between is None and offer.digest != first.digest:
            return host
    return None


def _decided(offers: Sequence[_Offer]) -> _Decision:
    return _Decision(
        between="hosts" if all(offer.is_one_value for offer in offers) else offers[0].between,
        can_share_first_value=all(offer.can_share_first_value for offer in offers),
        size=sum(offer.size for offer in offers),
        largest_share=max((offer.size for offer in offers[1:]), default=0),
        digest=digest_of(" ".join(offer.digest for offer in offers)),
    )
