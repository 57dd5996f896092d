"""Carries out moves: cuts them from their shards, and sends them to the host in waves."""

import collections
import contextlib
import functools
import itertools
import logging
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxckpt import jax_versions
from jaxckpt.arrays.boxes import box_index, box_shape
from jaxckpt.buffers import MIB, Array
from jaxckpt.devices import launching, platforms, programs, shardings
from jaxckpt.devices.moves import Move

logger = logging.getLogger("jaxckpt")

REFUSALS = (RuntimeError, ValueError, MemoryError)

_CUT_BETWEEN_WAITS = 64 * MIB
"""On each device."""

_window = threading.Lock()
"""The threads that stream a save's files share one window of pinned memory."""
_refused_pinned_memory = threading.Event()
"""A GPU takes 10 s to refuse, so it is not asked again."""


class Parcel(NamedTuple):
    """An array on one device that is ready to leave, and the moves that it makes."""

    array: jax.Array
    moves: Sequence[Move]
    is_cut: bool


class Arrival(NamedTuple):
    """The values of a move on the host."""

    move: Move
    values: Array
    """They may have `pmap`'s axis in front, or be their dtype's carrier."""
    can_be_kept: bool
    """If not, they lie in the caller's memory, or in the window."""


def largest_parcel(device: Any) -> float:
    """Two waves are under way at a time, and both must fit the window."""
    window = platforms.platform_of(device).pinned_window
    return math.inf if window is None else window // 2


def to_the_host(
    moves: Sequence[Move],
    take: Callable[[list[Arrival]], None],
    wave_size: int,
    *,
    is_streaming: bool,
) -> None:
    """Calls `take` with each wave, in which a device sends about `wave_size` bytes at most.

    Where there is no window, whole shards do not count, and all leave in the first wave.
    """
    has_window = any(platforms.platform_of(move.device).has_window for move in moves)
    parcels = itertools.chain(
        _whole_shards([move for move in moves if not move.needs_a_cut]),
        _cut_or_whole([move for move in moves if move.needs_a_cut], is_streaming),
    )
    with _window if has_window else contextlib.nullcontext(), programs.apart_from_the_callers():
        under_way = None
        for parcels_of_wave in _in_waves(parcels, wave_size):
            earlier, under_way = under_way, _Wave(parcels_of_wave)
            if earlier:
                take(earlier.arrivals())
            del earlier  # Its half of the window is for the next wave.
        if under_way:
            take(under_way.arrivals())


def cut_out(moves: Sequence[Move]) -> Iterator[tuple[int, jax.Array]]:
    """Yields the number of each move, and a copy of its values on its device, as their carrier."""
    queues: dict[tuple[int, tuple[int, ...]], dict[Any, list[int]]] = {}
    for number, move in enumerate(moves):
        by_device = queues.setdefault((id(move.local_shards), box_shape(move.in_shard)), {})
        by_device.setdefault(move.device, []).append(number)
    tasks, numbers_of_tasks = [], []
    for (_, shape), by_device in queues.items():
        for turn in itertools.zip_longest(*by_device.values()):
            numbers = [number for number in turn if number is not None]
            starts = {
                moves[number].device: [start for start, _ in moves[number].in_shard]
                for number in numbers
            }
            tasks.append(launching.Task(moves[numbers[0]].local_shards, shape, starts))
            numbers_of_tasks.append(numbers)
    for launch in _finished(launching.launches(programs.cut_each, tasks)):
        for task, output in zip(launch.task_indices, launch.outputs, strict=True):
            if task is not None:
                cuts = launching.on_each_device(output)
                yield from ((n, cuts[moves[n].device.id]) for n in numbers_of_tasks[task])


def _finished(launches: Iterable[launching.Launch]) -> Iterator[launching.Launch]:
    """Waits for the launches in groups, so that a small tile does not cost a round trip.

    Waiting shows a refusal here, and bounds the memory of the cuts that are not wanted.
    """
    started: list[launching.Launch] = []
    size = 0
    for launch in launches:
        started.append(launch)
        size += sum(output.nbytes for output in launch.outputs)
        if size >= _CUT_BETWEEN_WAITS:
            jax.block_until_ready([each.outputs for each in started])
            yield from started
            started, size = [], 0
    jax.block_until_ready([each.outputs for each in started])
    yield from started


def alias(shard: jax.Array) -> jax.Array:
    """Returns a new array on the same buffer. The host copy that JAX caches dies with it."""
    return jax.make_array_from_single_device_arrays(shard.shape, shard.sharding, [shard])


@functools.cache
def pinned_memory_of(device: Any) -> Any:
    """Returns the sharding of an array that lies in this device's pinned host memory."""
    return jax_versions.on_one_device(device, memory_kind=jax_versions.pinned_memory_kind(device))


_warned: set[str] = set()


def warn_once(message: str, error: Exception) -> None:
    if message not in _warned:
        _warned.add(message)
        logger.warning("%s. %s", message, str(error).partition("\n")[0])


def _whole_shards(moves: Sequence[Move]) -> list[Parcel]:
    """In an order that keeps all the devices busy."""
    queued: dict[Any, int] = collections.Counter()
    places = []
    for move in moves:
        places.append(queued[move.device])
        queued[move.device] += move.shard.nbytes
    order = sorted(range(len(moves)), key=places.__getitem__)
    return [Parcel(moves[number].shard, [moves[number]], is_cut=False) for number in order]


def _cut_or_whole(moves: Sequence[Move], is_streaming: bool) -> Iterator[Parcel]:
    groups: dict[Any, list[Move]] = {}
    for move in moves:
        # A stream has a program for each shape, as no two of its batches have the same shapes.
        key = (move.shard.shape, move.shard.dtype) if is_streaming else None
        groups.setdefault(key, []).append(move)
    for group in groups.values():
        left = dict(enumerate(group))
        try:
            for number, cut in cut_out(group):
                yield Parcel(cut, [left.pop(number)], is_cut=True)
        except REFUSALS as error:
            warn_once("A device cannot cut a shard, so all of it goes to the host", error)
            by_shard: dict[int, list[Move]] = {}
            for move in left.values():
                by_shard.setdefault(id(move.shard), []).append(move)
            yield from (Parcel(each[0].shard, each, is_cut=False) for each in by_shard.values())


def _in_waves(parcels: Iterable[Parcel], wave_size: int) -> Iterator[list[Parcel]]:
    """Limits what each device has in the window, and what it holds of cuts."""
    wave: list[Parcel] = []
    sizes: dict[Any, int] = collections.Counter()
    for parcel in parcels:
        device, size = parcel.array.device, parcel.array.nbytes
        largest = largest_parcel(device)
        if largest == math.inf and not parcel.is_cut:
            size = 0
        if sizes[device] and sizes[device] + size > min(largest, wave_size):
            yield wave
            wave = []
            sizes.clear()
        wave.append(parcel)
        sizes[device] += size
    if wave:
        yield wave


class _Wave:
    """Parcels whose copies to the host have all been started."""

    def __init__(self, parcels: Sequence[Parcel]) -> None:
        self._parcels = parcels
        self._pinned: dict[int, jax.Array] = {}
        """By the number of the parcel, as is `_direct`."""
        self._direct: dict[int, jax.Array] = {}
        to_pin = {n: each.array for n, each in enumerate(parcels) if _is_worth_pinning(each.array)}
        if to_pin:
            try:
                places = [pinned_memory_of(array.device) for array in to_pin.values()]
                copies = jax.device_put(list(to_pin.values()), places, may_alias=False)
                self._pinned = dict(zip(to_pin, copies, strict=True))
            except REFUSALS as error:
                self._stop_pinning(error)
        self._start_the_rest()

    def arrivals(self) -> list[Arrival]:
        """Waits for the copies."""
        try:
            jax.block_until_ready(self._pinned)
        except REFUSALS as error:
            self._stop_pinning(error)
            self._start_the_rest()
        arrivals = []
        for number, parcel in enumerate(self._parcels):
            is_pinned = number in self._pinned
            array = (self._pinned if is_pinned else self._direct)[number]
            values = np.asarray(array)
            can_be_kept = not is_pinned and (parcel.is_cut or platforms.is_copy_of(array, values))
            for move in parcel.moves:
                if parcel.is_cut or not move.needs_a_cut:
                    arrivals.append(Arrival(move, values, can_be_kept))
                else:
                    part = values[box_index(move.in_shard)]
                    arrivals.append(Arrival(move, part, can_be_kept=False))
        return arrivals

    def _start_the_rest(self) -> None:
        for number, parcel in enumerate(self._parcels):
            if number not in self._pinned and number not in self._direct:
                self._direct[number] = alias(parcel.array)
                self._direct[number].copy_to_host_async()

    def _stop_pinning(self, error: Exception) -> None:
        self._pinned = {}
        _refused_pinned_memory.set()
        warn_once("There is no pinned host memory to be had, so saves will be slower", error)


def _is_worth_pinning(array: jax.Array) -> bool:
    return (
        platforms.platform_of(array.device).has_window
        and array.nbytes <= largest_parcel(array.device)
        and not _refused_pinned_memory.is_set()
        and not shardings.is_offloaded(array.sharding)
        and jax_versions.can_be_put_elsewhere(array)
    )
