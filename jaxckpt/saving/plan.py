"""Which host writes which chunk to which file. Pure, and no slower for more hosts."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxckpt.arrays import boxes
from jaxckpt.arrays.placement import Placement, on_first_holders, on_host
from jaxckpt.arrays.streaming import batches
from jaxckpt.buffers import MIB
from jaxckpt.format.array_file import LARGEST_HEADER, ArrayFile, Keys, Tensor
from jaxckpt.format.checksums import block_size_for
from jaxckpt.format.grid import Grid
from jaxckpt.saving.describe import ArrayLeaf
from jaxckpt.saving.steadiness import NONE_STEADY, Steady
from jaxckpt.threads import IO_THREADS

LARGEST_CHUNK = 256 * MIB
_SMALLEST_CHUNK = 64 << 10
"""A smaller array is not cut up to share it out."""
_CHUNKS_PER_WRITER = 8
_SMALLEST_FILE = 8 * MIB
_LARGEST_FILE = 512 * MIB
_GATHERED_AT_ONCE = 256 * MIB


class Item(NamedTuple):
    """What the plan needs to know of one array."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    writers: Placement
    reads_parts: bool = True
    is_on_device: bool = True
    is_gathered: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Batch(NamedTuple):
    """Files of this host whose values are at hand together."""

    gathered: Sequence[int]
    """The arrays that all hosts first bring to host 0."""
    fitting: Sequence[ArrayFile]
    """What the snapshot has room for."""
    overflow: Sequence[ArrayFile]


class Plan(NamedTuple):
    grids: Sequence[Grid]
    """For each array. Those of arrays that span hosts are the same on every host."""
    batches: Sequence[Batch]


class Planner:
    """Keeps the last plan, which holds for as long as the tree and its shardings do."""

    def __init__(self, host: int, *, gather: bool) -> None:
        self._host = host
        self._gather = gather
        self._last: tuple[list[Item], float, Steady, Plan] | None = None

    def plan(
        self,
        leaves: Sequence[ArrayLeaf],
        writers: Sequence[Placement],
        room: float,
        steady: Steady = NONE_STEADY,
    ) -> Plan:
        items = [
            Item(
                name,
                array.shape,
                array.dtype,
                each,
                array.reads_parts,
                array.kind == "jax",
                self._gather and reach == "sharded",
            )
            for (name, array, reach, *_), each in zip(leaves, writers, strict=True)
        ]
        if self._last is None or self._last[:3] != (items, room, steady):
            self._last = items, room, steady, plan_save(items, self._host, room, steady)
        return self._last[3]


def fewer_writers(leaves: Mapping[int, ArrayLeaf]) -> dict[int, Placement]:
    """Of the hosts that hold each array, those that are worth a share.

    Each further writer costs every reader a request, so their number grows with the root of the
    size: 4 for 1 MiB, 128 for 1 GiB.
    """
    totals: dict[str, int] = collections.Counter()
    holders = {number: leaf.placement for number, leaf in leaves.items()}
    for number, placement in holders.items():
        totals[placement.digest] += leaves[number].array.nbytes // len(placement.holders)
    counts = {key: max(1, math.isqrt(total // _SMALLEST_CHUNK)) for key, total in totals.items()}
    return {
        number: on_first_holders(placement, min(placement.most_holders, counts[placement.digest]))
        for number, placement in holders.items()
    }


def plan_save(items: Sequence[Item], host: int, room: float, steady: Steady = NONE_STEADY) -> Plan:
    """`room` is how many bytes the snapshot may take."""
    grids, keys = _grids(items), Keys()
    gathered = [number for number, item in enumerate(items) if item.is_gathered]
    sizes = [items[number].nbytes for number in gathered]
    at_hand = [number for number, item in enumerate(items) if not item.is_gathered]
    planned, file_numbers = [], itertools.count()

    def numbered(files: list[ArrayFile]) -> list[ArrayFile]:
        return [dataclasses.replace(file, number=next(file_numbers)) for file in files]

    for numbers in (at_hand, *batches(gathered, _GATHERED_AT_ONCE, sizes)):
        tensors = [
            Tensor(
                keys.new(item.name, item.shape, box),
                item.dtype,
                shape,
                size,
                number,
                chunk,
                box,
                grid.block,
            )
            for number in numbers
            for item, grid in [(items[number], grids[number])]
            for chunk, box, shape, size in _chunks_of(grid, item.dtype.itemsize, host)
        ]
        steady_files, tensors = _set_apart(tensors, steady)
        fitting: list[Tensor] = []
        overflow: list[Tensor] = []
        # What lies on a device comes last, as it may find room there.
        for tensor in sorted(tensors, key=lambda each: items[each.array].is_on_device):
            fits = tensor.size <= room
            room -= tensor.size * fits
            (fitting if fits else overflow).append(tensor)
        files = {True: _spread(fitting), False: _spread(overflow)}
        for file in steady_files:  # Last, as they may not need their room.
            fits = file.data_size <= room
            room -= file.data_size * fits
            files[fits].append(file)
        planned.append(
            Batch(
                () if numbers is at_hand else numbers, numbered(files[True]), numbered(files[False])
            )
        )
    return Plan(grids, planned)


def plan_one_file(leaves: Sequence[ArrayLeaf]) -> Plan:
    """Each array is one chunk, so that its key is its name."""
    arrays = ((leaf.name, leaf.array.shape, leaf.array.dtype) for leaf in leaves)
    items = [Item(*each, on_host(0, (1,) * len(each[1])), reads_parts=False) for each in arrays]
    plan = plan_save(items, 0, math.inf)
    tensors = (tensor for file in plan.batches[0].fitting for tensor in file.tensors)
    return plan._replace(batches=[Batch((), (), [ArrayFile.of(tensors)])])


def _set_apart(tensors: list[Tensor], steady: Steady) -> tuple[list[ArrayFile], list[Tensor]]:
    """The steady files, and the other tensors."""
    rest = {tensor.key: tensor for tensor in tensors}
    groups = [[rest.pop(key) for key in keys if key in rest] for keys in steady.files]
    files = list(map(ArrayFile.of, filter(None, groups)))
    for loose in steady.loose:
        files += _spread([rest.pop(key) for key in list(rest) if key in loose])
    return [dataclasses.replace(file, is_steady=True) for file in files], list(rest.values())


def _grids(items: Sequence[Item]) -> list[Grid]:
    sharing: dict[str, list[int]] = {}
    grids = []
    for number, item in enumerate(items):
        largest = LARGEST_CHUNK if item.reads_parts else item.nbytes
        grids.append(_grid(item.shape, item.dtype.itemsize, item.writers, largest))
        if item.writers.most_holders > 1:
            sharing.setdefault(item.writers.digest, []).append(number)
    for numbers in sharing.values():
        shared = _shared_out([items[number] for number in numbers])
        for number, grid in zip(numbers, shared, strict=True):
            grids[number] = grid
    return grids


def _shared_out(items: list[Item]) -> list[Grid]:
    """For arrays with the same holders. The largest go first, each to whoever has least so far."""
    shards, loads = len(items[0].writers.holders), [0] * items[0].writers.most_holders
    share = sum(item.nbytes for item in items) // shards // len(loads)
    largest = min(LARGEST_CHUNK, max(_SMALLEST_CHUNK, share // _CHUNKS_PER_WRITER))
    grids = [_grid(item.shape, item.dtype.itemsize, item.writers, largest) for item in items]
    for number in sorted(range(len(items)), key=lambda each: -items[each].nbytes):
        grid = grids[number]
        pieces = math.prod(grid.cuts)
        # The last piece is one of the longest.
        turn = (loads.index(min(loads)) - pieces + 1) % len(loads)
        for piece in range(pieces):
            loads[(turn + piece) % len(loads)] += (
                boxes.volume(grid.box(piece)) * items[number].dtype.itemsize
            )
        grids[number] = grid._replace(turn=turn)
    return grids


@functools.lru_cache(maxsize=4096)
def _grid(shape: tuple[int, ...], itemsize: int, writers: Placement, largest: int) -> Grid:
    """Each piece is a run of its shard's C order, of at most `largest` bytes or one value."""
    shard = [size // shards for size, shards in zip(shape, writers.shards, strict=True)]
    cuts, size = [1] * len(shard), math.prod(shard) * itemsize
    for axis, length in enumerate(shard):
        if size > largest:
            row = size // length
            cuts[axis] = -(-length // max(1, largest // row))
            size = row * -(-length // cuts[axis])
    rows = -(-shard[0] // cuts[0]) if shard else 0
    return Grid(shape, writers, tuple(cuts), block_size_for(size, rows))


@functools.lru_cache(maxsize=4096)
def _chunks_of(
    grid: Grid, itemsize: int, host: int
) -> list[tuple[int, boxes.Box | None, tuple[int, ...], int]]:
    """The number, box, shape and size of each."""
    found = [(chunk, grid.box(chunk)) for chunk in grid.chunks_of(host)]
    return [
        (chunk, None if shape == grid.shape else box, shape, math.prod(shape) * itemsize)
        for chunk, box in found
        for shape in [boxes.box_shape(box)]
    ]


def _spread(tensors: list[Tensor]) -> list[ArrayFile]:
    """Groups neighbours into files of about equal size: one for each thread that writes."""
    total = sum(tensor.size for tensor in tensors)
    files = max(1, min(IO_THREADS, total // _SMALLEST_FILE))
    if total > files * _LARGEST_FILE:
        files *= -(-total // (files * _LARGEST_FILE))
    groups: list[list[Tensor]] = []
    filled, header_size, current = 0, 0, -1
    for tensor in tensors:
        share = min(files - 1, (filled + tensor.size // 2) * files // max(total, 1))
        header_size += 12 * len(tensor.key) + 24 * len(tensor.shape) + 100
        if share != current or header_size > LARGEST_HEADER // 2:
            groups.append([])
            current, header_size = share, 0
        groups[-1].append(tensor)
        filled += tensor.size
    return [ArrayFile.of(group) for group in groups]
