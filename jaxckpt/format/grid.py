"""How an array is cut into chunks, and which host writes each."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxckpt.arrays.boxes import Box
from jaxckpt.arrays.placement import Placement, shards_on


class Grid(NamedTuple):
    """Each shard is cut into the same pieces, and a piece of a shard is a chunk.

    Chunks are numbered shard by shard, both in C order. A shard's holders take its pieces in turn.
    """

    shape: tuple[int, ...]
    placement: Placement
    cuts: tuple[int, ...]
    """Into how many pieces each axis of a shard is cut."""
    block: int
    """The bytes of a chunk under one checksum."""
    turn: int = 0
    """Which of a shard's holders takes its first piece."""

    @property
    def chunk_count(self) -> int:
        return math.prod(self.placement.shards) * math.prod(self.cuts)

    def has_same_blocks(self, other: "Grid") -> bool:
        """Whether equal arrays on the two grids have equal checksums, whoever writes them."""
        return (
            self.shape == other.shape
            and self.placement.shards == other.placement.shards
            and self.cuts == other.cuts
            and self.block == other.block
        )

    def writer(self, chunk: int) -> int:
        shard, piece = divmod(chunk, math.prod(self.cuts))
        hosts = self.placement.holders[shard]
        return hosts[(self.turn + piece) % len(hosts)]

    def box(self, chunk: int) -> Box:
        shard, piece = divmod(chunk, math.prod(self.cuts))
        spans = []
        for size, shards, cuts in reversed(list(self._axes())):
            (shard, outer), (piece, inner) = divmod(shard, shards), divmod(piece, cuts)
            start = outer * size
            spans.append((start + size * inner // cuts, start + size * (inner + 1) // cuts))
        return tuple(reversed(spans))

    def chunks_of(self, host: int) -> Iterator[int]:
        pieces = math.prod(self.cuts)
        for shard in shards_on(self.placement, host):
            hosts = self.placement.holders[shard]
            first = (hosts.index(host) - self.turn) % len(hosts)
            yield from range(shard * pieces + first, (shard + 1) * pieces, len(hosts))

    def chunks_in(self, box: Box) -> Iterator[int]:
        """Those that meet a box that is not empty."""
        cells = [
            [
                divmod(cell, cuts)
                for cell in range(_cell(start, size, cuts), _cell(stop - 1, size, cuts) + 1)
            ]
            for (start, stop), (size, _, cuts) in zip(box, self._axes(), strict=True)
        ]
        pieces = math.prod(self.cuts)
        for cell in itertools.product(*cells):
            shard = _number([outer for outer, _ in cell], self.placement.shards)
            yield shard * pieces + _number([inner for _, inner in cell], self.cuts)

    def writers_near(self, box: Box) -> set[int]:
        """Those of all the shards that meet the box. It takes no longer than the placement is."""
        pieces = math.prod(self.cuts)
        shards = self._replace(cuts=(1,) * len(self.cuts)).chunks_in(box)
        turns = range(min(pieces, self.placement.most_holders))
        return {self.writer(shard * pieces + piece) for shard in shards for piece in turns}

    def _axes(self) -> Iterator[tuple[int, int, int]]:
        """For each axis: a shard's length, the number of shards, and of pieces in each."""
        for size, shards, cuts in zip(self.shape, self.placement.shards, self.cuts, strict=True):
            yield size // shards, shards, cuts


def _cell(index: int, shard_size: int, cuts: int) -> int:
    """Which piece holds that index, counting on through the shards of its axis."""
    shard, within = divmod(index, shard_size)
    return shard * cuts + ((within + 1) * cuts - 1) // shard_size


def _number(position: Sequence[int], counts: Sequence[int]) -> int:
    number = 0
    for at, count in zip(position, counts, strict=True):
        number = number * count + at
    return number
