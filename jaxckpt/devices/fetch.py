"""Device to host."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxckpt.buffers import MIB, Array, Bytes, as_bytes
from jaxckpt.tree import regions
from jaxckpt.tree.arrays import torch_to_numpy
from jaxckpt.tree.regions import Region, region_index, region_shape, whole
from jaxckpt.tree.stored import StoredArray

_CHUNK = 4 * MIB


class HostArray(NamedTuple):
    """An array in host memory, in the parts that its devices held."""

    array: StoredArray
    parts: Sequence[tuple[Region | None, Array]]
    """A region of None is the whole array."""
    borrowed: bool
    """The memory is still the caller's, who may change or donate it."""

    def copy_into(self, target: Array, region: Region) -> None:
        for at, values in self.parts:
            regions.copy_overlap(target, region, values, at or whole(self.array.shape))

    def chunks(self, region: Region | None = None) -> Iterator[Bytes]:
        """The bytes of a run of whole rows in C order, with no copy of more than a few MiB."""
        if not self.array.nbytes:
            return
        at, values = self.parts[0]
        if at is None and values.flags.c_contiguous:
            data = as_bytes(values if region is None else values[region_index(region)])
            for start in range(0, data.size, _CHUNK):
                yield data[start : start + _CHUNK]
        else:
            dtype = self.array.dtype
            for part in regions.split(region or whole(self.array.shape), _CHUNK // dtype.itemsize):
                gathered = np.zeros(region_shape(part), dtype)
                self.copy_into(gathered, part)
                yield as_bytes(gathered)

    def tobytes(self) -> bytes:
        return b"".join(chunk.data for chunk in self.chunks())


class Outgoing(NamedTuple):
    """An array that is about to be saved."""

    name: str
    array: StoredArray
    value: Any
    """A JAX, NumPy or PyTorch array. Typed keys are already their data."""
    replicated: bool = False
    """`value` has a device axis, which `array` lacks."""


def has_device_axis(value: Any) -> bool:
    if not value.shape or not value.shape[0]:
        return False
    return _has_one_row_per_device(value) or value.shape[0] == jax.local_device_count()


def is_held_by(value: Any, process: int) -> bool:
    """Whether the devices of that process have all of the array between them."""
    if not isinstance(value, jax.Array) or value.is_fully_addressable or not value.size:
        return True
    held = regions_held(value.sharding, value.shape, process)
    return sum(map(regions.volume, held)) == value.size


def is_replica_at_hand(value: Any) -> bool:
    return _has_one_row_per_device(value) or is_held_by(value, jax.process_index())


def fetch(arrays: Sequence[Outgoing]) -> list[HostArray]:
    """Brings this host's part of each array to its memory, each value from one device only."""
    shards = [_shards(each) if each.array.kind == "jax" else None for each in arrays]
    for parts in shards:
        for _, data in parts or ():
            data.copy_to_host_async()
    return [
        _from_host(each) if parts is None else _from_devices(each, parts)
        for each, parts in zip(arrays, shards, strict=True)
    ]


def replicas_differ(outgoing: Outgoing) -> bool:
    value = outgoing.value
    if isinstance(value, jax.Array) and _has_one_row_per_device(value):
        replicas: Iterator[Array] = (np.asarray(shard.data) for shard in value.addressable_shards)
    else:
        rows = (
            torch_to_numpy(value, outgoing.array)
            if outgoing.array.kind == "torch"
            else np.asarray(value)
        )
        replicas = (rows[index, ...] for index in range(len(rows)))
    first = as_bytes(next(replicas))
    return any(not _same_bytes(first, as_bytes(other)) for other in replicas)


def _same_bytes(one: Bytes, other: Bytes) -> bool:
    starts = range(0, one.size, MIB)
    return all(np.array_equal(one[at : at + MIB], other[at : at + MIB]) for at in starts)


def _has_one_row_per_device(value: Any) -> bool:
    if not isinstance(value, jax.Array):
        return False
    return bool(value.sharding.shard_shape(value.shape) == (1, *value.shape[1:]))


@functools.lru_cache(maxsize=1024)
def regions_held(sharding: Any, shape: tuple[int, ...], process: int) -> frozenset[Region]:
    return frozenset(
        regions.from_slices(index, shape)
        for device, index in sharding.devices_indices_map(shape).items()
        if device.process_index == process
    )


def _shards(outgoing: Outgoing) -> list[tuple[Region | None, jax.Array]] | None:
    """Single-device arrays that make up this host's part; None if it needs no device."""
    value = outgoing.value
    if not isinstance(value, jax.Array) or not outgoing.array.nbytes:
        return None
    if value.sharding.num_devices == 1:
        return [(None, value)]
    if value.is_fully_replicated or (outgoing.replicated and _has_one_row_per_device(value)):
        return [(None, value.addressable_data(0))]
    found = {regions.from_slices(s.index, value.shape): s.data for s in value.addressable_shards}
    if outgoing.replicated:
        return [(at[1:] or None, data) for at, data in found.items() if at[0][0] == 0]
    return list(found.items())


def _from_devices(outgoing: Outgoing, shards: list[tuple[Region | None, jax.Array]]) -> HostArray:
    parts = [(at, np.asarray(data)) for at, data in shards]
    if outgoing.replicated:
        parts = [(at, values[0, ...]) for at, values in parts]
    return HostArray(outgoing.array, parts, _is_in_host_memory(shards[0][1].sharding))


@functools.lru_cache(maxsize=256)
def _is_in_host_memory(sharding: Any) -> bool:
    on_cpu = next(iter(sharding.device_set)).platform == "cpu"
    return on_cpu or sharding.memory_kind not in (None, "device")


def _from_host(outgoing: Outgoing) -> HostArray:
    array, value = outgoing.array, outgoing.value
    if not array.nbytes:
        return HostArray(array, [], False)
    values = torch_to_numpy(value, array) if array.kind == "torch" else np.asarray(value)
    return HostArray(array, [(None, values[0, ...] if outgoing.replicated else values)], True)
