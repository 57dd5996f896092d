"""From the devices to the host, or to a copy on the devices. Nothing stays cached on the source.

Requests become moves (`moves`), which spread the work over the devices, and `sending` makes them.
"""

import collections
import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxckpt import jax_versions
from jaxckpt.arrays import boxes
from jaxckpt.arrays.boxes import Box, box_index, box_shape, whole
from jaxckpt.arrays.dtypes import is_packed
from jaxckpt.arrays.lazy import Arrivals, LazyArray, Request
from jaxckpt.arrays.spec import SpecMembers
from jaxckpt.arrays.streaming import in_parts
from jaxckpt.buffers import Array, new_array
from jaxckpt.devices import moves, programs, sending, shardings
from jaxckpt.devices.host_copies import copy_all
from jaxckpt.devices.moves import MOST_CUT_AT_ONCE, Move
from jaxckpt.devices.sending import REFUSALS, Arrival, alias, warn_once
from jaxckpt.errors import UnsupportedError


@dataclasses.dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class DeviceArray(LazyArray):
    """This host's part of a JAX array."""

    shards: Mapping[Box, jax.Array]
    """Each is on one device. It may have `pmap`'s axis in front, or be its dtype's carrier."""
    is_in_place: bool
    """NumPy can look at the shards without a copy."""
    local_shards: Sequence[jax.Array] = ()
    """If known, what each local device holds of the JAX array."""
    copies: Mapping[Box, Sequence[jax.Array]] | None = None
    """If the replicas are known to be equal, each shard on all the devices that hold it."""
    leaves_whole: bool = False
    """Its shards go to the host uncut, however large, so that no program is compiled for them."""

    @classmethod
    def of(
        cls, members: SpecMembers, shards: Mapping[Box, jax.Array], is_snapshot: bool = False
    ) -> "DeviceArray":
        first = next(iter(shards.values()), None)
        is_in_place = first is not None and lies_as_in_numpy(first)
        if first is not None and is_in_place and shardings.is_offloaded(first.sharding):
            shards = {box: alias(shard) for box, shard in shards.items()}
        return cls(*members, shards=shards, is_in_place=is_in_place, is_snapshot=is_snapshot)

    def on_all_devices_of(self, source: jax.Array, *, has_equal_replicas: bool) -> "DeviceArray":
        """Returns the same values, which can then leave through any device that holds them."""
        local_shards = shardings.shard_on_each_device(source)
        if not has_equal_replicas:
            return dataclasses.replace(self, local_shards=local_shards)
        copies: dict[Box, list[jax.Array]] = {}
        held = shardings.local_boxes(source.sharding, source.shape).values()
        for box, shard in zip(held, local_shards, strict=True):
            copies.setdefault(box[source.ndim - len(self.shape) :], []).append(shard)
        return dataclasses.replace(self, local_shards=local_shards, copies=copies)

    def view(self, box: Box | None) -> Array | None:
        if not self.is_in_place:
            return None
        box = box or whole(self.shape)
        if (shard := self.shards.get(box)) is not None:
            return self.as_values(_looked_at(shard))
        under = self.shard_boxes_under(box)
        if len(under) > 1:
            return None
        return self.as_values(_looked_at(self.shards[under[0]]))[box_index(box, under[0])]

    def read_many(self, requests: Sequence[Any], memory: int | None) -> Arrivals:
        largest = _largest_parcel(requests)
        planned = moves.for_a_stream(moves.joined(_moves_for(requests), largest), largest)
        targets = [None] * len(requests)
        yield from enumerate(
            _fetched(requests, planned, targets, MOST_CUT_AT_ONCE, is_streaming=True)
        )

    def shard_boxes_under(self, box: Box) -> list[Box]:
        """Returns the boxes of the shards that hold some of `box`."""
        if box in self.shards:
            return [box]
        overlaps = {at: boxes.overlap(at, box) for at in self.shards}
        # Else unset memory would be saved in place of the rest.
        if sum(map(boxes.volume, filter(None, overlaps.values()))) != boxes.volume(box):
            raise UnsupportedError("This host needs a part of an array that only other hosts hold.")
        return [at for at, common in overlaps.items() if common]

    def as_values(self, stored: Array) -> Array:
        """Returns the values of a shard or a cut in this array's dtype, without `pmap`'s axis."""
        values = stored if stored.dtype == self.dtype else stored.view(self.dtype)
        return values if values.ndim == len(self.shape) else values[0, ...]


def lies_as_in_numpy(shard: Any) -> bool:
    if not shardings.is_host_memory(shard.sharding) or is_packed(shard.dtype):
        return False
    axes = len(shard.shape)
    return axes < 2 or bool(jax_versions.layout_of(shard).major_to_minor == tuple(range(axes)))


def host_values(shard: jax.Array) -> Array:
    """Returns a view of a shard or else a copy, which JAX does not cache on the caller's array."""
    if lies_as_in_numpy(shard) and not shardings.is_offloaded(shard.sharding):
        return np.asarray(shard)
    with programs.allowing_transfers():
        return np.asarray(alias(shard))


def passes_through_a_window(request: Request) -> bool:
    """Whether its values are copied once more on the host, and so can land in a reused buffer."""
    return isinstance(request.array, DeviceArray) and _largest_parcel([request]) < math.inf


def copied_to_the_host(
    requests: Sequence[Any], targets: Sequence[Array | None], wave_size: int
) -> list[Array]:
    """Returns the values of each request, in its target if it has one.

    Beside those, the host holds at most two waves of `wave_size` bytes for each device.
    """
    wave_size = min(wave_size, MOST_CUT_AT_ONCE)
    largest = _largest_parcel(requests)
    if largest < math.inf:
        largest = min(largest, wave_size)
    planned = moves.for_a_snapshot(moves.joined(_moves_for(requests), largest), largest, wave_size)
    return _fetched(requests, planned, targets, wave_size, is_streaming=False)


def prepare_to_stream(array: DeviceArray) -> None:
    """Compiles the program that cuts the tiles of arrays like this one."""
    if array.shards:
        (move,) = _moves_for([Request(array, next(iter(array.shards)))])
        tile = moves.first_tile(move)
        if tile.needs_a_cut:
            collections.deque(sending.cut_out([tile]), 0)


def can_copy_on_devices(request: Request) -> bool:
    array = request.array
    return isinstance(array, DeviceArray) and not shardings.is_offloaded(
        next(iter(array.shards.values())).sharding
    )


def device_bytes(requests: Iterable[Any], part_size: int) -> dict[Any, int]:
    """How much room `copied_on_devices` takes on each device."""
    sizes: dict[Any, int] = collections.Counter()
    for move in _moves_within_devices(list(requests), part_size):
        sizes[move.device] += move.nbytes
    return sizes


def room_on(device: Any) -> int:
    """What was free when the device was at its fullest, less a margin for gaps. Unknown is none."""
    stats = device.memory_stats() or {}
    limit = int(stats.get("bytes_limit", 0))
    return limit - int(stats.get("peak_bytes_in_use", limit)) - limit // 20


def copied_on_devices(requests: Sequence[Any], part_size: int) -> list[Request] | None:
    """Requests for the same values, from copies that no one else has. None if there is no room.

    The copies are already cut into the parts that a stream of `part_size` will ask for. A program
    that the background launched would wait behind the training steps.
    """
    plain: list[Move] = []
    cut: list[Move] = []
    for move in _moves_within_devices(requests, part_size):
        if _needs_no_program(move):
            plain.append(move)
        else:
            cut.append(move)
    try:
        with programs.apart_from_the_callers():
            copies = jax.device_put([move.shard for move in plain], may_alias=False)
        made = list(zip(plain, copies, strict=True))
        made += [(cut[number], copy) for number, copy in sending.cut_out(cut)]
        jax.block_until_ready(copies)
    except REFUSALS as error:
        warn_once("The devices have no room for a copy of the state, so it goes to the host", error)
        return None
    shards: list[dict[Box, jax.Array]] = [{} for _ in requests]
    for move, copy in made:
        shards[move.request_indices[0]][move.box] = copy
    return [
        Request(DeviceArray.of(array.members(), own, is_snapshot=True), box)
        for (array, box), own in zip(requests, shards, strict=True)
    ]


def _moves_within_devices(requests: Sequence[Any], part_size: int) -> list[Move]:
    parts, numbers = [], []
    for number, request in enumerate(requests):
        for part in [request] if request.array.is_in_place else in_parts(request, part_size):
            parts.append(part)
            numbers.append(number)
    wanted = [
        move._replace(request_indices=[numbers[move.request_indices[0]]])
        for move in _moves_for(parts)
    ]
    return moves.for_a_snapshot(wanted, _largest_parcel(requests), part_size)


def _needs_no_program(move: Move) -> bool:
    return (
        not move.needs_a_cut
        and jax_versions.CAN_COPY_WITHIN_A_MEMORY
        and jax_versions.can_be_put_elsewhere(move.shard)
    )


def _looked_at(shard: jax.Array) -> Array:
    sharding = shard.sharding
    # A TPU's offloaded array is tiled, so this is a transfer after all. The first test is cheaper.
    if sharding.memory_kind != "device" and shardings.is_offloaded(sharding):
        with programs.allowing_transfers():
            return np.asarray(shard)
    return np.asarray(shard)


def _largest_parcel(requests: Sequence[Any]) -> float:
    shards = (next(iter(array.shards.values())) for array, _ in requests if array.shards)
    return min(map(sending.largest_parcel, {shard.device for shard in shards}), default=math.inf)


def _moves_for(requests: Sequence[Any]) -> list[Move]:
    """One for each shard under each request. Moves from one shard share their `copies`."""
    wholes: dict[tuple[DeviceArray, Box], Move] = {}
    result = []
    for number, (array, box) in enumerate(requests):
        box = box or whole(array.shape)
        for at in array.shard_boxes_under(box):
            if (array, at) not in wholes:
                wholes[array, at] = _move_of_shard(array, at)
            common = boxes.overlap(at, box) or ()
            result.append(wholes[array, at]._replace(box=common, request_indices=[number]))
    return result


def _move_of_shard(array: DeviceArray, at: Box) -> Move:
    shard = array.shards[at]
    # A snapshot is read in the background, which must launch no program.
    if array.is_snapshot or array.leaves_whole or shardings.is_offloaded(shard.sharding):
        return Move(at, at, [shard], local_shards=())
    copies = array.copies[at] if array.copies else [shard]
    return Move(at, at, copies, array.local_shards or [shard])


def _fetched(
    requests: Sequence[Any],
    planned: Sequence[Move],
    targets: Sequence[Array | None],
    wave_size: int,
    *,
    is_streaming: bool,
) -> list[Array]:
    results: list[Any] = list(targets)

    def take(arrivals: list[Arrival]) -> None:
        pairs = []
        for move, stored, can_be_kept in arrivals:
            for number in move.request_indices:
                array, box = requests[number]
                box = box or whole(array.shape)
                common = boxes.overlap(box, move.box)
                if common is None:
                    continue
                values = array.as_values(stored)[box_index(common, move.box)]
                if results[number] is None and common == box and can_be_kept:
                    results[number] = values
                    continue
                if results[number] is None:
                    results[number] = new_array(box_shape(box), array.dtype)
                pairs.append((results[number][box_index(common, box)], values))
        copy_all(pairs)

    sending.to_the_host(planned, take, wave_size, is_streaming=is_streaming)
    return results
