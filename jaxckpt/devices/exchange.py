"""Where a template cuts across the stored chunks, hosts read what lies together, and then swap."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxckpt.arrays import boxes
from jaxckpt.arrays.lazy import LazyArray
from jaxckpt.devices import shardings

_SMALLEST = 256 << 10
"""A smaller array is sooner read by every host than exchanged."""
_TOLERATED = 1.15


class Detour(NamedTuple):
    """How an array is placed before the exchange."""

    sharding: jax.NamedSharding
    shape: tuple[int, ...]
    """The array's own, padded so that the sharding divides it."""


def detour_for(array: LazyArray, sharding: Any) -> Detour | None:
    """None if the hosts do as well to read their own shards. It is the same on every host."""
    if (
        array.nbytes < _SMALLEST
        or not isinstance(sharding, jax.NamedSharding)
        or sharding.is_fully_addressable
        or shardings.is_offloaded(sharding)
    ):
        return None
    direct = Detour(sharding, array.shape)
    hosts = sorted(shardings.placement_of(sharding, array.shape).hosts)

    def wanted(detour: Detour, host: int) -> list[boxes.Box]:
        held = shardings.boxes_on(detour.sharding, detour.shape, host)
        return list(filter(None, (boxes.overlap(box, boxes.whole(array.shape)) for box in held)))

    def cost(detour: Detour) -> int:
        # These two stand for all: the first has no padding, and the middle one two ragged ends.
        return max(array.read_cost(wanted(detour, h)) for h in (hosts[0], hosts[len(hosts) // 2]))

    share = sum(map(boxes.volume, wanted(direct, hosts[0]))) * array.nbytes / math.prod(array.shape)
    if cost(direct) <= _TOLERATED * share:
        return None
    best = min(_detours(sharding.mesh, array.shape, array.stored_shards), key=cost, default=direct)
    return best if _TOLERATED * cost(best) < cost(direct) else None


def _detours(mesh: Any, shape: tuple[int, ...], stored: tuple[int, ...]) -> Iterator[Detour]:
    """By rows, and along the lines of the stored shards."""
    for lines in ((1,) * len(shape), stored):
        counts, left = [], mesh.size
        for shards in lines:
            counts.append(math.gcd(shards, left))
            left //= counts[-1]
        roomy = [axis for axis, size in enumerate(shape) if size >= counts[axis] * left]
        for axis in roomy[:2]:
            divided = (*counts[:axis], counts[axis] * left, *counts[axis + 1 :])
            padded = tuple(
                -(-size // count) * count for size, count in zip(shape, divided, strict=True)
            )
            yield Detour(_sharded_by(mesh, divided), padded)


@functools.lru_cache(maxsize=256)
def _sharded_by(mesh: Any, counts: tuple[int, ...]) -> jax.NamedSharding:
    names = tuple(f"axis{axis}" for axis in range(len(counts)))
    return jax.NamedSharding(
        jax.sharding.Mesh(np.reshape(mesh.devices, counts), names), jax.P(*names)
    )
