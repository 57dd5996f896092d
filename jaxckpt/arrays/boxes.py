"""Rectangular parts of arrays."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from types import EllipsisType
from typing import TypeAlias

from jaxckpt.buffers import Array

Box: TypeAlias = tuple[tuple[int, int], ...]
"""A part of an array: a start and a stop for each axis."""


@functools.lru_cache(maxsize=4096)
def whole(shape: tuple[int, ...]) -> Box:
    return tuple((0, size) for size in shape)


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def box_index(box: Box, within: Box | None = None) -> tuple[slice | EllipsisType, ...]:
    """The NumPy index of `box`, in the whole array or in an array that holds `within`."""
    origins = [start for start, _ in within] if within else [0] * len(box)
    slices = (slice(start - at, stop - at) for (start, stop), at in zip(box, origins, strict=True))
    return (*slices, ...)


def along(box: Box, axis: int, start: int, stop: int) -> Box:
    """The same box, with another range on that axis."""
    return (*box[:axis], (start, stop), *box[axis + 1 :])


def relative(box: Box, within: Box) -> Box:
    """The same box, counted from the corner of one that holds it."""
    return tuple((a - at, b - at) for (a, b), (at, _) in zip(box, within, strict=True))


def from_slices(index: Sequence[slice], shape: tuple[int, ...]) -> Box:
    return tuple(part.indices(size)[:2] for part, size in zip(index, shape, strict=True))


def volume(box: Box) -> int:
    return math.prod(box_shape(box))


def overlap(one: Box, other: Box) -> Box | None:
    common = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(one, other, strict=True))
    return common if all(start < stop for start, stop in common) else None


def hull(parts: Iterable[Box]) -> Box:
    """The smallest box that holds them all."""
    axes = zip(*parts, strict=True)
    return tuple((min(start for start, _ in axis), max(stop for _, stop in axis)) for axis in axes)


def copy_overlap(target: Array, target_at: Box, source: Array, source_at: Box) -> None:
    if (common := overlap(target_at, source_at)) is not None:
        target[box_index(common, target_at)] = source[box_index(common, source_at)]


def split(box: Box, most_items: int) -> Iterator[Box]:
    """Cuts a box into runs of its C order, each of at most `most_items` items, or of one."""
    if not box or volume(box) <= most_items:
        yield box
        return
    (start, stop), row = box[0], box[1:]
    rows = max(1, most_items // volume(row))
    for first in range(start, stop, rows):
        for part in split(row, most_items):
            yield ((first, min(first + rows, stop)), *part)


def covering(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Box]:
    """The few boxes that, one after the other, are items `start` to `stop` in C order."""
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
