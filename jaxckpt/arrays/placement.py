"""Which hosts hold which shard of an array."""

import dataclasses
import functools
import math

import xxhash


@dataclasses.dataclass(frozen=True, eq=False)
class Placement:
    """It says nothing of a shape, so all arrays of one sharding share one, whatever the hosts.

    Placements compare by identity, and whatever makes one is cached.
    """

    shards: tuple[int, ...]
    """Into how many equal parts each axis is divided."""
    holders: tuple[tuple[int, ...], ...]
    """The hosts of each shard, in C order of the shards."""

    @functools.cached_property
    def most_holders(self) -> int:
        return max(map(len, self.holders))

    @functools.cached_property
    def digest(self) -> str:
        """The same on every host, for placements with the same holders."""
        return xxhash.xxh3_64_hexdigest(repr(self.holders).encode())

    @functools.cached_property
    def hosts(self) -> frozenset[int]:
        return frozenset(host for hosts in self.holders for host in hosts)


@functools.lru_cache(maxsize=4096)
def on_host(host: int, shards: tuple[int, ...]) -> Placement:
    return Placement(shards, ((host,),) * math.prod(shards))


@functools.lru_cache(maxsize=4096)
def on_first_holders(placement: Placement, count: int) -> Placement:
    return Placement(placement.shards, tuple(hosts[:count] for hosts in placement.holders))


@functools.lru_cache(maxsize=4096)
def shards_on(placement: Placement, host: int) -> tuple[int, ...]:
    return tuple(shard for shard, hosts in enumerate(placement.holders) if host in hosts)


def is_whole_on(placement: Placement, host: int) -> bool:
    return len(shards_on(placement, host)) == len(placement.holders)
