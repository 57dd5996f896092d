"""Arrays whose bytes lie in a file as they do in memory, so that a part can be read alone."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jaxckpt.arrays import boxes
from jaxckpt.arrays.boxes import Box, box_index, box_shape, whole
from jaxckpt.arrays.lazy import Arrivals, ParsedArray
from jaxckpt.arrays.spec import ArrayKind
from jaxckpt.buffers import MIB, Array, as_array, as_bytes, new_array
from jaxckpt.interop.arrays import DType, packed_array
from jaxckpt.interop.spans import Span
from jaxckpt.threads import as_finished, threads_within

_LARGEST_READ = 8 * MIB
_ROW_WORTH_A_READ = MIB // 4


def array_in(span: Span, dtype: DType, shape: object, kind: ArrayKind = "numpy") -> ParsedArray:
    array = packed_array(span.read, span.size, dtype, shape, kind=kind)
    is_plain = array.dtype == dtype and dtype.kind != "U"  # Else its values need work or a check.
    return _SpanArray(*array.members(), span=span) if is_plain and array.nbytes else array


@dataclasses.dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class _SpanArray(ParsedArray):
    span: Span

    def read_cost(self, wanted: Iterable[Box]) -> int:
        return sum(boxes.volume(self._widened(box)[0]) for box in wanted) * self.dtype.itemsize

    def read_many(self, requests: Sequence[Any], memory: int | None) -> Arrivals:
        def read_one(number: int) -> tuple[int, Array]:
            array, box = requests[number]
            with array.explaining():
                return number, array._read(box or whole(array.shape))

        yield from as_finished(
            read_one, range(len(requests)), threads_within(memory, _LARGEST_READ)
        )

    def _read(self, box: Box) -> Array:
        values = new_array(box_shape(box), self.dtype)
        for run in self._runs(box) if values.size else ():
            first = sum(at * math.prod(self.shape[n + 1 :]) for n, (at, _) in enumerate(run))
            size = self.dtype.itemsize
            span = self.span.part(first * size, boxes.volume(run) * size)
            if boxes.overlap(run, box) == run:
                span.source.read_into(span.offset, as_bytes(values[box_index(run, box)]))
            else:
                boxes.copy_overlap(
                    values, box, as_array(span.read(), self.dtype, box_shape(run)), run
                )
        return values

    def _widened(self, box: Box) -> tuple[Box, int]:
        """With whole rows where they are short, and the number of axes before those rows'."""
        for axis in range(len(box)):
            row = whole(self.shape[axis + 1 :])
            if (
                box[axis + 1 :] == row
                or boxes.volume(row) * self.dtype.itemsize < _ROW_WORTH_A_READ
            ):
                return (*box[: axis + 1], *row), axis
        return box, 0

    def _runs(self, box: Box) -> Iterator[Box]:
        """Boxes that each lie in one piece in the file."""
        wide, outer = self._widened(box)
        for index in itertools.product(*itertools.starmap(range, wide[:outer])):
            run = (*((at, at + 1) for at in index), *wide[outer:])
            most = boxes.volume(run) if wide == box else _LARGEST_READ // self.dtype.itemsize
            yield from boxes.split(run, max(1, most))
