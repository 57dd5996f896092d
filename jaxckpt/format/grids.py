"""The checksummed blocks of an array that is sharded across hosts.

Orbax has no checksum that would notice two of its files being swapped, so we keep our own.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence

from jaxckpt.buffers import Array, as_bytes
from jaxckpt.format.checksums import checksum
from jaxckpt.tree.regions import Region, region_index

Edges = Sequence[Sequence[int]]


def blocks_in(edges: Edges, region: Region) -> Iterator[tuple[int, Region]]:
    """The number and the place of each block that meets the region."""
    ranges = [
        range(bisect.bisect_right(cuts, start) - 1, bisect.bisect_left(cuts, stop))
        for cuts, (start, stop) in zip(edges, region, strict=True)
    ]
    for position in itertools.product(*ranges):
        number = 0
        for cuts, at in zip(edges, position, strict=True):
            number = number * (len(cuts) - 1) + at
        yield (
            number,
            tuple((cuts[at], cuts[at + 1]) for cuts, at in zip(edges, position, strict=True)),
        )


def block_checksum(values: Array, values_at: Region, block: Region) -> str:
    return checksum(as_bytes(values[region_index(block, values_at)]))
