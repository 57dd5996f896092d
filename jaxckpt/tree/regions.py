"""Rectangular parts of arrays."""

import math
from collections.abc import Iterator, Sequence
from types import EllipsisType
from typing import TypeAlias

from jaxckpt.buffers import Array

Region: TypeAlias = tuple[tuple[int, int], ...]
"""A part of an array: a start and a stop for each axis."""


def whole(shape: tuple[int, ...]) -> Region:
    return tuple((0, size) for size in shape)


def region_shape(region: Region) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in region)


def region_index(region: Region, within: Region | None = None) -> tuple[slice | EllipsisType, ...]:
    """The NumPy index of `region`, in the whole array or in an array that holds `within`."""
    origins = [start for start, _ in within] if within else [0] * len(region)
    slices = (
        slice(start - at, stop - at) for (start, stop), at in zip(region, origins, strict=True)
    )
    return (*slices, ...)


def from_slices(index: Sequence[slice], shape: tuple[int, ...]) -> Region:
    return tuple(part.indices(size)[:2] for part, size in zip(index, shape, strict=True))


def volume(region: Region) -> int:
    return math.prod(region_shape(region))


def overlap(one: Region, other: Region) -> Region | None:
    common = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(one, other, strict=True))
    return common if all(start < stop for start, stop in common) else None


def copy_overlap(target: Array, target_at: Region, source: Array, source_at: Region) -> None:
    if (common := overlap(target_at, source_at)) is not None:
        target[region_index(common, target_at)] = source[region_index(common, source_at)]


def split(region: Region, most_items: int) -> Iterator[Region]:
    """Cuts a region into runs of its C order, each of at most `most_items` items, or of one."""
    if not region or volume(region) <= most_items:
        yield region
        return
    (start, stop), row = region[0], region[1:]
    rows = max(1, most_items // volume(row))
    for first in range(start, stop, rows):
        for part in split(row, most_items):
            yield ((first, min(first + rows, stop)), *part)


def covering(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Region]:
    """The few regions that, one after the other, are items `start` to `stop` in C order."""
    if len(shape) == 1:
        yield ((start, stop),)
        return
    row_size = math.prod(shape[1:])
    while start < stop:
        row, into = divmod(start, row_size)
        rows = 0 if into else (stop - start) // row_size
        if rows:
            yield ((row, row + rows), *whole(shape[1:]))
            start += rows * row_size
        else:
            count = min(stop - start, row_size - into)
            for part in covering(shape[1:], into, into + count):
                yield ((row, row + 1), *part)
            start += count
