"""Refuses a restore for which a device has no room, before anything is read."""

import collections
import gc
import math
from collections.abc import Iterable
from typing import Any

import jax

from jaxckpt.arrays.dtypes import bits_of
from jaxckpt.devices import shardings
from jaxckpt.devices.placing import Assembly, AssemblyInParts
from jaxckpt.devices.platforms import platform_of
from jaxckpt.errors import UnsupportedError
from jaxckpt.text import size_text
from jaxckpt.wording import worded


def check_room(assemblies: Iterable[Assembly]) -> None:
    """Raises `UnsupportedError` if placing the arrays takes more than a device has free."""
    placed = [each for each in assemblies if each.target.kind == "jax"]
    if not placed or free_memory(jax.local_devices()[0]) is None:
        return
    needed = _peak_by_device(placed, platform_of(jax.local_devices()[0]).most_in_flight)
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


def _peak_by_device(assemblies: Iterable[Assembly], in_flight: int) -> dict[Any, int]:
    """Counts the results, the largest shard that is copied, and the parts that await pasting."""
    values: dict[tuple[Any, Any, Any], int] = collections.Counter()
    copies: dict[Any, int] = collections.Counter()
    parts: dict[Any, int] = collections.Counter()
    for each in assemblies:
        target = each.target
        count = math.prod(
            target.sharding.shard_shape(each.shape) if target.sharding else each.shape
        )
        values[target.sharding, target.device, target.dtype] += count
        size = count * target.dtype.itemsize  # Parts and carriers are not packed.
        if each.is_copied:
            for device in _devices_of(target.sharding, target.device):
                copies[device] = max(copies[device], size)
        if isinstance(each, AssemblyInParts):
            most = in_flight // max(1, each.fan_out)
            for device in _devices_of(target.sharding, target.device):
                parts[device] = max(parts[device], min(parts[device] + size, most))
    needed: dict[Any, int] = collections.Counter()
    for (sharding, only_device, dtype), count in values.items():
        for device in _devices_of(sharding, only_device):
            needed[device] += count * bits_of(dtype) // 8
    return {device: size + copies[device] + parts[device] for device, size in needed.items()}


def _devices_of(sharding: Any, only_device: Any) -> Iterable[Any]:
    if sharding is None:
        return [only_device or jax.local_devices()[0]]
    return () if shardings.is_offloaded(sharding) else sharding.addressable_devices


def _find_shortage(needed: dict[Any, int]) -> str | None:
    for device, size in needed.items():
        free = free_memory(device)
        if free is not None and size > free:
            return (
                f"The restore needs {size_text(size)} on {device}, which has "
                f"{size_text(free)} free."
            )
    return None
