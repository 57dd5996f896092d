"""Tells whether copies of an array are equal, from digests that are made where the copies lie."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import xxhash

from jaxckpt.arrays.boxes import Box, whole
from jaxckpt.arrays.kinds import describe, torch_to_numpy
from jaxckpt.arrays.lazy import LazyArray, Request
from jaxckpt.arrays.streaming import Content, bytes_in_order
from jaxckpt.buffers import Array, as_bytes
from jaxckpt.devices import launching, programs, shardings
from jaxckpt.devices.host_copies import WORTH_A_THREAD
from jaxckpt.devices.sending import REFUSALS, warn_once
from jaxckpt.devices.transfers import host_values, lies_as_in_numpy
from jaxckpt.threads import CORES, run_all


class Replica(NamedTuple):
    """One copy of an array, or of one of its shards."""

    position: int
    """The number of its row along `pmap`'s axis, or of its shard in C order."""
    digest: str


def by_device(arrays: Sequence[jax.Array]) -> list[list[Replica]]:
    """For each array, digests what each local device holds."""
    shards = [shardings.shard_on_each_device(array) for array in arrays]
    replicas = []
    for array, found in zip(arrays, _digests(shards, by_rows=False), strict=True):
        numbers = shardings.local_shard_numbers(array.sharding, array.shape)
        replicas.append([Replica(n, rows[0]) for n, rows in zip(numbers, found, strict=True)])
    return replicas


def by_row(arrays: Sequence[Any]) -> list[list[Replica]]:
    """For each JAX, NumPy or PyTorch array, digests this host's rows along `pmap`'s axis."""
    shards = [_shards_of(array) for array in arrays]
    found = _digests([list(each.values()) for each in shards], by_rows=True)
    replicas = []
    for boxes, digests in zip(shards, found, strict=True):
        # A row that is itself sharded has a digest for each of its pieces.
        pieces: dict[int, list[str]] = {}
        for box, of_rows in sorted(zip(boxes, digests, strict=True)):
            for row, digest in enumerate(of_rows, box[0][0]):
                pieces.setdefault(row, []).append(digest)
        replicas.append([Replica(row, "".join(each)) for row, each in pieces.items()])
    return replicas


def by_host(arrays: Sequence[LazyArray]) -> list[list[Replica]]:
    """Digests arrays that are on none of JAX's devices, so that the host has the one replica."""
    found = _on_threads(lambda array: _hashed([Request(array)]), arrays)
    return [[Replica(0, digests[0])] for digests in found]


def _shards_of(array: Any) -> dict[Box, Any]:
    if isinstance(array, jax.Array):
        return shardings.local_shards(array)
    spec = describe(array)
    if spec is not None and spec.kind == "torch":
        array = torch_to_numpy(array, spec)
    if array.dtype.names:  # NumPy would not copy the padding between the fields.
        array = array.view((np.void, array.itemsize))
    return {whole(array.shape): array}


def _digests(shards: list[list[Any]], by_rows: bool) -> list[list[list[str]]]:
    """For each array and each of its shards: one digest, or one for each row."""
    away = {n: own for n, own in enumerate(shards) if own and not _is_on_the_host(own[0])}
    try:
        found = _digested_on_devices(list(away.values()), by_rows)
    except REFUSALS as error:
        warn_once("The devices cannot compare their replicas, so those go to the host", error)
        # One shard at a time, as each is a whole copy on the host.
        found = [[_digested_in_numpy(shard, by_rows) for shard in own] for own in away.values()]
    on_devices = dict(zip(away, found, strict=True))
    rest = [shard for number, own in enumerate(shards) if number not in on_devices for shard in own]
    hashed = iter(_on_threads(lambda shard: _hashed_on_the_host(shard, by_rows), rest))
    return [
        on_devices.get(number) or [next(hashed) for _ in own] for number, own in enumerate(shards)
    ]


def _is_on_the_host(shard: Any) -> bool:
    return (
        not isinstance(shard, jax.Array)
        or shardings.is_offloaded(shard.sharding)
        or lies_as_in_numpy(shard)
    )


def _digested_on_devices(shards: list[list[Any]], by_rows: bool) -> list[list[list[str]]]:
    tasks = [
        launching.Task(own, len(own[0]) if by_rows else 1, {shard.device: () for shard in own})
        for own in shards
    ]
    launches = list(launching.launches(programs.digest_each, tasks))
    outputs = jax.device_get([launching.on_each_device(each.outputs) for each in launches])
    digests: list[list[list[str]]] = [[] for _ in tasks]
    for launch, by_device in zip(launches, outputs, strict=True):
        stop = 0
        for slot, number in zip(launch.slots, launch.task_indices, strict=True):
            start, stop = stop, stop + slot.setting
            if number is not None:
                rows = [by_device[shard.device.id][start:stop] for shard in shards[number]]
                digests[number] = [[row.tobytes().hex() for row in each] for each in rows]
    return digests


def _digested_in_numpy(shard: jax.Array, by_rows: bool) -> list[str]:
    rows = programs.digests_in_numpy(host_values(shard), len(shard) if by_rows else 1)
    return [row.tobytes().hex() for row in rows]


def _hashed_on_the_host(shard: Any, by_rows: bool) -> list[str]:
    values: Array = host_values(shard) if isinstance(shard, jax.Array) else np.asarray(shard)
    rows = [values[row, ...] for row in range(len(values))] if by_rows else [values]
    if values.flags.c_contiguous:
        return [xxhash.xxh3_64_hexdigest(as_bytes(row).data) for row in rows]
    return _hashed(rows)


def _hashed(contents: Sequence[Content]) -> list[str]:
    hashers = [xxhash.xxh3_64() for _ in contents]
    for number, run in bytes_in_order(contents):
        hashers[number].update(run.data)
    return [hasher.hexdigest() for hasher in hashers]


def _on_threads(work: Callable[[Any], list[str]], arrays: Sequence[Any]) -> list[list[str]]:
    """Small arrays are sooner hashed here than handed to a thread."""
    large = [array for array in arrays if array.nbytes >= WORTH_A_THREAD]
    of_large = iter(run_all(work, large, CORES))
    return [next(of_large) if each.nbytes >= WORTH_A_THREAD else work(each) for each in arrays]
