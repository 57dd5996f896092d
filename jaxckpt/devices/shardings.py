"""JAX's shardings as boxes and placements. Cached, as each answer looks at every device."""

import functools
import itertools
from typing import Any

import jax

from jaxckpt import jax_versions
from jaxckpt.arrays import boxes
from jaxckpt.arrays.boxes import Box
from jaxckpt.arrays.placement import Placement
from jaxckpt.devices import platforms


@functools.lru_cache(maxsize=4096)
def placement_of(sharding: Any, shape: tuple[int, ...]) -> Placement:
    """For an array that is not empty."""
    sizes = zip(shape, sharding.shard_shape(shape), strict=True)
    return _placement(sharding, tuple(size // shard for size, shard in sizes))


@functools.lru_cache(maxsize=4096)
def _placement(sharding: Any, shards: tuple[int, ...]) -> Placement:
    holders: dict[Box, set[int]] = {}
    for device, index in sharding.devices_indices_map(shards).items():
        holders.setdefault(boxes.from_slices(index, shards), set()).add(device.process_index)
    return Placement(shards, tuple(tuple(sorted(holders[at])) for at in sorted(holders)))


@functools.lru_cache(maxsize=4096)
def local_boxes(sharding: Any, shape: tuple[int, ...]) -> dict[Any, Box]:
    """What each of this host's devices holds."""
    indices = sharding.addressable_devices_indices_map(shape)
    return {device: boxes.from_slices(index or (), shape) for device, index in indices.items()}


@functools.lru_cache(maxsize=4096)
def boxes_on(sharding: Any, shape: tuple[int, ...], process: int) -> tuple[Box, ...]:
    """What the devices of any one host hold between them."""
    placement, size = placement_of(sharding, shape), sharding.shard_shape(shape)
    corners = itertools.product(*map(range, placement.shards))
    return tuple(
        tuple((at * length, (at + 1) * length) for at, length in zip(corner, size, strict=True))
        for corner, hosts in zip(corners, placement.holders, strict=True)
        if process in hosts
    )


@functools.lru_cache(maxsize=256)
def only_device(sharding: Any) -> Any:
    """None if there are several."""
    return next(iter(sharding.device_set)) if sharding.num_devices == 1 else None


def local_shards(array: jax.Array) -> dict[Box, jax.Array]:
    """Each box that this host holds, on one of its devices."""
    sharding = array.sharding
    held = local_boxes(sharding, array.shape)
    if len(held) == 1 == sharding.num_devices:
        return {boxes.whole(array.shape): array}
    count = min(1, len(held)) if array.is_fully_replicated else len(held)
    shards = [array.addressable_data(number) for number in reversed(range(count))]
    return {held[shard.device]: shard for shard in shards}


def shard_on_each_device(array: jax.Array) -> list[jax.Array]:
    """What each of this host's devices holds, in the order of `local_boxes`."""
    held = local_boxes(array.sharding, array.shape)
    if len(held) == 1 == array.sharding.num_devices:
        return [array]
    # Of a replicated array, `addressable_data` gives the first device's copy for every index.
    by_device = {shard.device: shard.data for shard in array.addressable_shards}
    return [by_device[device] for device in held]


@functools.lru_cache(maxsize=4096)
def local_shard_numbers(sharding: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Which shard, counted in C order, each of this host's devices holds of a non-empty array."""
    numbers = []
    for box in local_boxes(sharding, shape).values():
        number = 0
        for (start, stop), size in zip(box, shape, strict=True):
            number = (number * size + start) // (stop - start)
        numbers.append(number)
    return tuple(numbers)


def on_one_of(sharding: Any, device: Any) -> Any:
    """The sharding of one device's shard, which is in the same kind of memory."""
    return jax_versions.on_one_device(device, memory_kind=sharding.memory_kind)


@functools.lru_cache(maxsize=256)
def is_host_memory(sharding: Any) -> bool:
    """Whether the host can read and write such an array's memory where it lies."""
    return platforms.platform_of(next(iter(sharding.device_set))).is_host_memory or is_offloaded(
        sharding
    )


@functools.lru_cache(maxsize=256)
def is_offloaded(sharding: Any) -> bool:
    """Whether it is in host memory that is not the devices' own."""
    own = next(iter(sharding.addressable_devices), jax.local_devices()[0]).default_memory().kind
    return sharding.memory_kind in {"pinned_host", "unpinned_host"} - {own}


@functools.lru_cache(maxsize=256)
def is_unreduced(sharding: Any) -> bool:
    """Whether each device holds only a term of a sum."""
    return bool(getattr(getattr(sharding, "spec", None), "unreduced", None))
