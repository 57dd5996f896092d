"""Plans which device sends which part of an array to the host. Nothing is moved here."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax

from jaxckpt.arrays import boxes
from jaxckpt.arrays.boxes import Box, box_shape
from jaxckpt.buffers import MIB

MOST_CUT_AT_ONCE = 256 * MIB
"""A part of a shard is copied on its device before it moves, and there may be little room."""
_SMALLEST_CUT = 64 << 10
_LARGEST_TILE = MIB
_TOLERATED = 0.2
"""By how much of its share a device may send too much or too little."""

_streamed: collections.Counter[Any] = collections.Counter()
"""How many bytes of replicated arrays each device has been given, over all batches of streams."""


class Move(NamedTuple):
    """A part of one shard, which one device is to send."""

    box: Box
    """In the array."""
    shard_box: Box
    copies: Sequence[jax.Array]
    """The shard on each device that could send it. The first one does."""
    local_shards: Sequence[jax.Array]
    """The array's shards on the devices that run the program that cuts it, if there may be one."""
    request_indices: Sequence[int] = ()
    """The requests that need some of it."""

    @property
    def shard(self) -> jax.Array:
        return self.copies[0]

    @property
    def device(self) -> Any:
        return self.copies[0].device

    @property
    def nbytes(self) -> int:
        return boxes.volume(self.box) * self.shard.itemsize

    @property
    def in_shard(self) -> Box:
        """The shard may have `pmap`'s axis in front, of which the first row is meant."""
        front = ((0, 1),) * (self.shard.ndim - len(self.box))
        return front + boxes.relative(self.box, self.shard_box)

    @property
    def can_be_cut(self) -> bool:
        return bool(self.local_shards)

    @property
    def needs_a_cut(self) -> bool:
        return self.can_be_cut and boxes.volume(self.box) < self.shard.size


Divide: TypeAlias = Callable[[Move], list[Move]]
"""Makes smaller moves, which together cover the given one."""


def joined(moves: Sequence[Move], largest: float) -> list[Move]:
    """Sends a shard whole if all of it is wanted and fits `largest`, or if it cannot be cut."""
    by_shard: dict[int, list[Move]] = {}
    for move in moves:
        by_shard.setdefault(id(move.copies), []).append(move)
    result = []
    for parts in by_shard.values():
        whole = parts[0]._replace(box=parts[0].shard_box)
        is_all_wanted = sum(part.nbytes for part in parts) >= whole.nbytes
        if not whole.can_be_cut or (is_all_wanted and whole.nbytes <= largest):
            indices = [index for part in parts for index in part.request_indices]
            result.append(whole._replace(request_indices=indices))
        else:
            result += parts
    return result


def for_a_snapshot(moves: Sequence[Move], largest: float, wave_size: int) -> list[Move]:
    """For moves that are all made together, so that one program can cut exactly what is wanted.

    A move of more than `largest` bytes is cut, and no cut is larger than a wave.
    """
    shapes = {(move.shard.shape, move.shard.dtype) for move in moves}
    # A launch has an output for each pair of a shard's shape and a cut's shape. A shard usually has
    # cuts of two shapes: the full one, and the remainder.
    share_of_a_launch = max(_LARGEST_TILE, MOST_CUT_AT_ONCE // max(1, 2 * len(shapes)))
    largest_cut = int(min(largest, wave_size, share_of_a_launch))

    def divider(size: int) -> Divide:
        return functools.partial(_in_runs, size=min(size, largest_cut))

    return _spread(_divided(moves, divider(largest_cut), largest), divider, collections.Counter())


def for_a_stream(moves: Sequence[Move], largest: float) -> list[Move]:
    """For one of many batches. It cuts only tiles, so that no program depends on the batch."""
    return _spread(_divided(moves, _in_tiles, largest), lambda _: _in_tiles, _streamed)


def first_tile(move: Move) -> Move:
    """Returns the move of one of the equal tiles in which this shard is streamed."""
    size = boxes.volume(move.shard_box) * move.shard.itemsize
    tile_size = min(_LARGEST_TILE, max(_SMALLEST_CUT, size // 64))
    return move._replace(box=next(boxes.split(move.shard_box, tile_size // move.shard.itemsize)))


def _in_runs(move: Move, size: int) -> list[Move]:
    items = max(1, size // move.shard.itemsize)
    return [move._replace(box=box) for box in boxes.split(move.box, items)]


def _in_tiles(move: Move) -> list[Move]:
    """All tiles have one shape, so the last may overlap another, or cover unrequested values."""
    tile = box_shape(first_tile(move).box)
    ranges = []
    for (start, stop), (_, end), length in zip(move.box, move.shard_box, tile, strict=True):
        starts = [min(each, end - length) for each in range(start, stop, length)]
        ranges.append([(each, each + length) for each in starts])
    return [move._replace(box=box) for box in itertools.product(*ranges)]


def _divided(moves: Sequence[Move], divide: Divide, largest: float) -> list[Move]:
    result = []
    for move in moves:
        if move.can_be_cut and (move.needs_a_cut or move.nbytes > largest):
            result += divide(move)
        else:
            result.append(move)
    return result


def _spread(
    moves: Sequence[Move], divider: Callable[[int], Divide], sent: collections.Counter[Any]
) -> list[Move]:
    """Gives the devices that hold the same values equal shares of them to send.

    `divider` gets the size in bytes above which a move spoils the balance, and says how to cut it.
    What does not come out even goes to those that have `sent` least, to which this then adds.
    """
    by_devices: dict[frozenset[Any], list[Move]] = {}
    for move in moves:
        by_devices.setdefault(frozenset(copy.device for copy in move.copies), []).append(move)
    result = []
    for devices, alike in by_devices.items():
        if len(devices) == 1:
            result += alike
            continue
        order = sorted(devices, key=lambda device: (sent[device], device.id))
        dealt, loads = _dealt(alike, order)
        share = sum(loads) / len(loads)
        slack = int(share * _TOLERATED)
        if share >= _SMALLEST_CUT and any(abs(load - share) > slack for load in loads):
            # No device then ends further ahead of another than by one move.
            dealt, loads = _dealt(list(_larger_ones_divided(alike, slack, divider(slack))), order)
        sent.update(dict(zip(order, loads, strict=True)))
        result += dealt
    return result


def _larger_ones_divided(moves: Sequence[Move], size: int, divide: Divide) -> Iterator[Move]:
    for move in moves:
        if move.nbytes > size:
            yield from divide(move)
        else:
            yield move


def _dealt(moves: Sequence[Move], devices: Sequence[Any]) -> tuple[list[Move], list[int]]:
    """The largest go first, each to the device that has least so far. Also returns the loads."""
    loads, dealt = [0] * len(devices), []
    for move in sorted(moves, key=lambda each: -each.nbytes):
        least = loads.index(min(loads))
        loads[least] += move.nbytes
        copy = next(copy for copy in move.copies if copy.device == devices[least])
        dealt.append(move._replace(copies=[copy]))
    return dealt, loads
