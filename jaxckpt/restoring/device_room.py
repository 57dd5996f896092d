"""Refuses a restore for which a device has no room, before anything is read."""

import collections
import gc
import math
from collections.abc import Iterable
from typing import Any

import jax

from jaxckpt.devices import shardings
from jaxckpt.devices.placing import Assembly
from jaxckpt.errors import UnsupportedError
from jaxckpt.text import size_text
from jaxckpt.wording import worded


def check_room(assemblies: Iterable[Assembly]) -> None:
    """Raises `UnsupportedError` if the arrays are more than a device has free."""
    placed = [each for each in assemblies if each.target.kind == "jax"]
    if not placed or free_memory(jax.local_devices()[0]) is None:
        return
    needed = _bytes_by_device(placed)
    if _find_shortage(needed) is None:
        return
    # Memory may be about to come free: that of garbage, and of steps that are still running.
    gc.collect()
    jax.block_until_ready(jax.live_arrays())
    if shortage := _find_shortage(needed):
        raise UnsupportedError(
            f"{shortage} A live template stays on the devices beside the result. "
            + worded(
                "To hold the state once, call resume(init=new_state) with no template, or pass an "
                "abstract one. If it is too large by itself, shard it further, or load it with "
                'arrays="host".',
                runner="In the experiment's warm_start, load the state part by part, or into "
                "jax.ShapeDtypeStructs. If it is too large by itself, shard it further.",
            )
        )


def free_memory(device: Any) -> int | None:
    """Returns None for a device that does not tell, as CPU devices do not."""
    stats = device.memory_stats() or {}
    if not stats.get("bytes_limit"):
        return None
    return int(stats["bytes_limit"] - stats.get("bytes_in_use", 0))


def _bytes_by_device(assemblies: Iterable[Assembly]) -> dict[Any, int]:
    by_place: dict[tuple[Any, Any], int] = collections.Counter()
    for each in assemblies:
        target = each.target
        shape = target.sharding.shard_shape(each.shape) if target.sharding else each.shape
        by_place[target.sharding, target.device] += math.prod(shape) * target.dtype.itemsize
    needed: dict[Any, int] = collections.Counter()
    for (sharding, only_device), size in by_place.items():
        if sharding is None:
            needed[only_device or jax.local_devices()[0]] += size
        elif not shardings.is_offloaded(sharding):
            for device in sharding.addressable_devices:
                needed[device] += size
    return needed


def _find_shortage(needed: dict[Any, int]) -> str | None:
    for device, size in needed.items():
        free = free_memory(device)
        if free is not None and size > free:
            return (
                f"The restored state needs {size_text(size)} on {device}, which has "
                f"{size_text(free)} free."
            )
    return None
