"""Runs a small function over any number of arrays on this host's devices, with one compilation.

A program for each shape would take dozens of compilations, perhaps out of a preemption's grace
period. One with an argument for each array would take minutes to compile for a large model. So a
program has a *slot* for each distinct shape and dtype, and is launched until every array has had
its turn. It runs on all the devices at once, and has no collective, as the other hosts may not be
saving.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from jaxckpt import jax_versions
from jaxckpt.devices.programs import apart_from_the_callers

Kernel: TypeAlias = Callable[[Sequence[jax.Array], jax.Array, Sequence[Any]], Any]
"""What one device runs. For each slot it gets a shard, a row of a table and a setting. A row
starts with 1 if the slot's result is wanted, and goes on with the task's arguments."""

_REMEMBERED_PROGRAMS = 256


class Task(NamedTuple):
    """One array's turn in a slot."""

    shards: Sequence[jax.Array]
    """One for each device that is to run the program, all of one shape."""
    setting: Any
    """Is compiled into the program."""
    arguments: Mapping[Any, Sequence[int]]
    """For each device whose result is wanted, at most one number for each axis."""


class Slot(NamedTuple):
    """What a program must know of a task."""

    shape: tuple[int, ...]
    dtype: str
    setting: Any


class Launch(NamedTuple):
    """One run of a program, which may not have finished."""

    slots: Sequence[Slot]
    task_indices: Sequence[int | None]
    """For each slot, the index of its task, or None if it had no task left."""
    outputs: Any
    """What the kernel returned. Use `on_each_device`, as each device has its own values."""


def launches(kernel: Kernel, tasks: Sequence[Task]) -> Iterator[Launch]:
    """Launches all the tasks. It compiles at most one program for each set of devices."""
    queues: dict[tuple[Any, ...], dict[Slot, list[int]]] = {}
    for number, task in enumerate(tasks):
        devices = tuple(shard.device for shard in _in_order(task.shards))
        slot = Slot(task.shards[0].shape, task.shards[0].dtype.name, task.setting)
        queues.setdefault(devices, {}).setdefault(slot, []).append(number)
    for devices, by_slot in queues.items():
        for slots in _grouped(set(by_slot), _compiled(kernel, devices)):
            idle = [tasks[by_slot[slot][0]]._replace(arguments={}) for slot in slots]
            for indices in itertools.zip_longest(*(by_slot[slot] for slot in slots)):
                turn = [idle[at] if n is None else tasks[n] for at, n in enumerate(indices)]
                yield Launch(slots, indices, _launch(kernel, devices, slots, turn))


def on_each_device(output: jax.Array) -> dict[int, jax.Array]:
    """Returns, by the id of each device, its own values of one of a launch's outputs."""
    return {shard.device.id: shard.data for shard in output.addressable_shards}


@functools.cache
def _compiled(kernel: Kernel, devices: tuple[Any, ...]) -> collections.deque[tuple[Slot, ...]]:
    """The slots of each program that has lately been compiled for these devices."""
    return collections.deque(maxlen=_REMEMBERED_PROGRAMS)


def _grouped(
    slots: set[Slot], compiled: collections.deque[tuple[Slot, ...]]
) -> list[tuple[Slot, ...]]:
    """Uses each known program whose slots can all be filled, and adds one for the rest."""
    groups = []
    for known in sorted(compiled.copy(), key=len, reverse=True):
        if slots.issuperset(known):
            groups.append(known)
            slots = slots.difference(known)
    if slots:
        groups.append(tuple(sorted(slots)))
        compiled.append(groups[-1])
    return groups


def _launch(
    kernel: Kernel, devices: tuple[Any, ...], slots: tuple[Slot, ...], tasks: Sequence[Task]
) -> Any:
    most_axes = max(len(slot.shape) for slot in slots)
    table = np.zeros((len(devices), len(slots), 1 + most_axes), np.uint32)
    for column, task in enumerate(tasks):
        for device, arguments in task.arguments.items():
            table[devices.index(device), column, : 1 + len(arguments)] = 1, *arguments
    everywhere, by_device = _shardings(devices)
    with apart_from_the_callers():
        # JAX takes the shards for replicas of one array, and does not look at their values.
        arrays = [
            jax.make_array_from_single_device_arrays(slot.shape, everywhere, _in_order(task.shards))
            for slot, task in zip(slots, tasks, strict=True)
        ]
        return _program(kernel, devices, slots)(arrays, jax.device_put(table, by_device))


def _in_order(shards: Sequence[Any]) -> list[jax.Array]:
    """Meshes that have the same devices in another order then share their programs."""
    return sorted(shards, key=lambda shard: shard.device.id)


@functools.cache
def _shardings(devices: tuple[Any, ...]) -> tuple[jax.NamedSharding, jax.NamedSharding]:
    mesh = Mesh(np.array(devices), ("device",))
    return jax.NamedSharding(mesh, PartitionSpec()), jax.NamedSharding(
        mesh, PartitionSpec("device")
    )


@functools.lru_cache(maxsize=4 * _REMEMBERED_PROGRAMS)
def _program(kernel: Kernel, devices: tuple[Any, ...], slots: tuple[Slot, ...]) -> Any:
    everywhere, by_device = _shardings(devices)
    settings = [slot.setting for slot in slots]

    def checkpoint_kernel(shards: list[jax.Array], table: jax.Array) -> Any:
        return kernel(shards, table[0], settings)

    on_each = jax_versions.shard_map(
        checkpoint_kernel,
        mesh=everywhere.mesh,
        in_specs=(everywhere.spec, by_device.spec),
        out_specs=everywhere.spec,
        is_checked=False,
    )
    return jax.jit(on_each)
