"""Which bytes of a chunk to read for some boxes, as a pure function."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxckpt.arrays import boxes
from jaxckpt.arrays.boxes import Box, box_shape
from jaxckpt.format.checksums import LARGEST_BLOCK


class BlockRun(NamedTuple):
    """Whole blocks of a chunk that one read takes."""

    start: int
    stop: int
    wanted_by: list[int]
    """The numbers of the boxes that need some of these bytes."""
    place: int | None
    """Where they go in the one box that wants them, if they all go there as they are."""


def block_runs(chunk: Box, itemsize: int, block: int, wanted: Sequence[Box]) -> list[BlockRun]:
    size = boxes.volume(chunk) * itemsize
    boxes_of: dict[int, list[int]] = {}
    runs: dict[int, tuple[int, int, int]] = {}
    for number, box in enumerate(wanted):
        if (common := boxes.overlap(chunk, box)) is None:
            continue
        for each in _blocks_under(common, chunk, itemsize, block):
            boxes_of.setdefault(each, []).append(number)
        if _is_one_run(common, chunk) and _is_one_run(common, box):
            start = _offset(common, chunk) * itemsize
            stop = start + boxes.volume(common) * itemsize
            runs[number] = start, stop, _offset(common, box) * itemsize - start
    found: list[BlockRun] = []
    for each, numbers in sorted(boxes_of.items()):
        start, stop = each * block, min(size, (each + 1) * block)
        first, last, shift = runs.get(numbers[0], (0, 0, 0))
        place = start + shift if len(numbers) == 1 and first <= start and stop <= last else None
        if (
            found
            and (found[-1].stop, found[-1].wanted_by) == (start, numbers)
            and (found[-1].place is None) == (place is None)
            and stop - found[-1].start <= LARGEST_BLOCK
        ):
            found[-1] = found[-1]._replace(stop=stop)
        else:
            found.append(BlockRun(start, stop, numbers, place))
    return found


def _blocks_under(box: Box, chunk: Box, itemsize: int, block: int) -> set[int]:
    # No block fits between two steps along an axis whose stride is a block or less.
    outer = sum(stride * itemsize > block for stride in _strides(chunk))
    last = tuple((stop - 1, stop) for _, stop in box[outer:])
    found: set[int] = set()
    for index in itertools.product(*itertools.starmap(range, box[:outer])):
        at = tuple((each, each + 1) for each in index)
        start = _offset(at + box[outer:], chunk) * itemsize
        stop = (_offset(at + last, chunk) + 1) * itemsize
        found.update(range(start // block, -(-stop // block)))
    return found


def _strides(box: Box) -> Iterator[int]:
    return (boxes.volume(box[axis + 1 :]) for axis in range(len(box)))


def _offset(box: Box, within: Box) -> int:
    """Of the box's first item, in the C order of the box that holds it."""
    axes = zip(box, within, _strides(within), strict=True)
    return sum((start - origin) * stride for (start, _), (origin, _), stride in axes)


def _is_one_run(box: Box, within: Box) -> bool:
    first = next((axis for axis, size in enumerate(box_shape(box)) if size > 1), len(box))
    return box[first + 1 :] == within[first + 1 :]
