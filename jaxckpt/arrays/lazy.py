"""Arrays whose values are still elsewhere: in a checkpoint, in the caller's memory, on a device."""

import contextlib
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from jaxckpt.arrays import boxes
from jaxckpt.arrays.boxes import Box, box_index, box_shape, whole
from jaxckpt.arrays.spec import ArraySpec
from jaxckpt.buffers import Array, new_array
from jaxckpt.threads import as_finished, threads_within

Arrivals: TypeAlias = Generator[tuple[int, Array], None, None]
"""The number of each request and its values, in any order."""
Explaining: TypeAlias = Callable[[], contextlib.AbstractContextManager[None]]
"""Turns what a parser raises into errors that name the file."""


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class LazyArray(ArraySpec, ABC):
    """A shape, a dtype, and a way to read a box. Each kind of place has a subclass."""

    is_snapshot: bool = dataclasses.field(default=False, kw_only=True)
    """Its values are ours alone, and stay as they are for as long as it lives."""

    @abstractmethod
    def read_many(self, requests: Sequence[Any], memory: int | None) -> Arrivals:
        """Takes requests for arrays of this one's `origin`, with about `memory` beside the results.

        No result shares its memory with anything that can change.
        """

    @property
    def origin(self) -> Hashable:
        """Arrays of one origin are read together, so that their reads can be ordered and joined."""
        return type(self)

    @property
    def reads_parts(self) -> bool:
        """Whether a run of rows costs less to read than the whole."""
        return True

    def read_cost(self, wanted: Iterable[Box]) -> int:
        """How many bytes reading those boxes fetches."""
        return self.nbytes

    def view(self, box: Box | None) -> Array | None:
        """The values where they lie, if that is in host memory. They may still change."""
        return None


class Request(NamedTuple):
    array: LazyArray
    box: Box | None = None
    """None is the whole array."""

    @property
    def nbytes(self) -> int:
        array, box = self
        return array.nbytes if box is None else boxes.volume(box) * array.dtype.itemsize


def read(requests: Sequence[Request], memory: int | None = None) -> Arrivals:
    """Reads any lazy arrays. Close it before the checkpoints that they come from."""
    origins = [array.origin for array, _ in requests]
    if len(set(origins)) == 1:
        yield from requests[0].array.read_many(requests, memory)
        return
    numbers_of: dict[Hashable, list[int]] = {}
    for number, origin in enumerate(origins):
        numbers_of.setdefault(origin, []).append(number)
    for numbers in numbers_of.values():
        alike = [requests[number] for number in numbers]
        with contextlib.closing(alike[0].array.read_many(alike, memory)) as arriving:
            for number, values in arriving:
                yield numbers[number], values


def read_all(requests: Sequence[Request], memory: int | None = None) -> list[Array]:
    """The values of each request, in order."""
    arrived = dict(read(requests, memory))
    return [arrived[number] for number in range(len(requests))]


@dataclasses.dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class MemoryArray(LazyArray):
    values: Array

    @classmethod
    def of(cls, values: Array) -> "MemoryArray":
        """For values that will not change."""
        return cls(values.shape, values.dtype, values=values, is_snapshot=True)

    def view(self, box: Box | None) -> Array:
        return self.values if box is None else self.values[box_index(box)]

    def read_many(self, requests: Sequence[Any], memory: int | None) -> Arrivals:
        for number, (array, box) in enumerate(requests):
            if array.nbytes:
                yield number, part_of(array.values.view(array.dtype), box)
            else:
                yield number, new_array(box_shape(box) if box else array.shape, array.dtype)


@dataclasses.dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class ParsedArray(LazyArray):
    """In another tool's file."""

    explaining: Explaining = contextlib.nullcontext


@dataclasses.dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class WholeArray(ParsedArray):
    """In a format that gives only a whole array at a time."""

    load: Callable[[], Array]
    """Returns a new array. Several threads may call it."""

    @property
    def reads_parts(self) -> bool:
        return False

    def read_many(self, requests: Sequence[Any], memory: int | None) -> Arrivals:
        numbers_of: dict[WholeArray, list[int]] = {}
        for number, request in enumerate(requests):
            numbers_of.setdefault(request.array, []).append(number)

        def read_parts(array: WholeArray) -> list[tuple[int, Array]]:
            with array.explaining():
                values, numbers = array.load(), numbers_of[array]
            if len(numbers) == 1 and requests[numbers[0]].box is None:
                return [(numbers[0], values)]
            return [(number, part_of(values, requests[number].box)) for number in numbers]

        threads = threads_within(memory, max(array.nbytes for array in numbers_of))
        with contextlib.closing(as_finished(read_parts, list(numbers_of), threads)) as finished:
            for parts in finished:
                yield from parts


def part_of(values: Array, box: Box | None) -> Array:
    """A copy of that box."""
    box = box or whole(values.shape)
    copy = new_array(box_shape(box), values.dtype)
    copy[...] = values[box_index(box)]
    return copy
