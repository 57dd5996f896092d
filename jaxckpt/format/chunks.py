"""Reads boxes of arrays from their chunks, and checks each block on the way."""

import contextlib
import dataclasses
import functools
import itertools
import operator
import threading
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxckpt.arrays import boxes
from jaxckpt.arrays.boxes import Box, box_shape, whole
from jaxckpt.arrays.lazy import Arrivals, LazyArray
from jaxckpt.buffers import DEVICE_ALIGNMENT, MIB, PAGE, Bytes, address, allocate
from jaxckpt.errors import CheckpointError, CorruptError
from jaxckpt.format.block_runs import BlockRun, block_runs
from jaxckpt.format.checksums import LARGEST_BLOCK, checksum
from jaxckpt.format.grid import Grid
from jaxckpt.format.index import FileRecord
from jaxckpt.format.payload import Payload, WantedBlock
from jaxckpt.storage import Source
from jaxckpt.threads import as_finished, threads_within

_READ_IN_PLACE = MIB // 4
_LARGEST_GAP = 16 << 10


class StoredBlock(NamedTuple):
    """Where the bytes under one checksum start."""

    file: FileRecord
    offset: int
    checksum: str


@dataclasses.dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class ChunkedArray(LazyArray):
    """An array in one of our own checkpoints."""

    payload: Payload
    number: int
    grid: Grid

    @property
    def origin(self) -> Hashable:
        return self.payload

    def read_cost(self, wanted: Iterable[Box]) -> int:
        return _cost(self.grid, self.dtype.itemsize, tuple(wanted))

    def checksums_of(self, chunk: int, size: int) -> list[str]:
        writer, block = self.grid.writer(chunk), self.grid.block
        return self.payload.chunk(writer, self.number, chunk, size, block)[3]

    def blocks(self) -> Iterator[StoredBlock]:
        """Yields its blocks, chunk by chunk. It reads only the indexes."""
        grid = self.grid
        for chunk in range(grid.chunk_count if self.nbytes else 0):
            size = boxes.volume(grid.box(chunk)) * self.dtype.itemsize
            stored = self.payload.chunk(grid.writer(chunk), self.number, chunk, size, grid.block)
            file, offset, _, checksums = stored
            for number, block_checksum in enumerate(checksums):
                yield StoredBlock(file, offset + number * grid.block, block_checksum)

    def read_many(self, requests: Sequence[Any], memory: int | None) -> Arrivals:
        """Yields each result as soon as its last block is in and checked."""
        payload, location = self.payload, self.payload.location
        with payload.telling_change_from_damage():
            results = [_Result(number, *request) for number, request in enumerate(requests)]
            reads = _reads(payload, [result for result in results if result.size])
            payload.check_sizes({read.file.name: read.file for read in reads}.values())
            for read in reads:
                _make_room(read)
            yield from (result.finished() for result in results if not result.size)
            runs, staging = _runs(reads), threading.local()
            if location.read_ahead:  # A file is then read by one thread, from front to back.
                tasks = [list(each) for _, each in itertools.groupby(runs, lambda run: run[0].file)]
            else:
                tasks = [[run] for run in runs]

            def do(task: list[list[_Read]]) -> list[list[_Read]]:
                with payload.open(task[0][0].file) as source:
                    for run in task:
                        _read_run(source, run, staging)
                return task

            held = location.read_ahead + 2 * LARGEST_BLOCK
            threads = threads_within(memory, held, location.reads_at_once)
            with contextlib.closing(as_finished(do, tasks, threads)) as finished:
                for result in (
                    r for task in finished for run in task for e in run for r in e.results
                ):
                    result.reads_left -= 1
                    if not result.reads_left:
                        yield result.finished()


class _Result:
    """The answer to one request. It is filled as an array of bytes, so any dtype is alike."""

    __slots__ = ("array", "box", "buffer", "number", "reads_left", "shape", "size")

    def __init__(self, number: int, array: ChunkedArray, box: Box | None) -> None:
        self.number = number
        self.array = array
        self.box = box or whole(array.shape)
        self.shape = array.shape if box is None else box_shape(box)
        self.size = array.nbytes if box is None else boxes.volume(box) * array.dtype.itemsize
        self.buffer: Bytes | None = None
        self.reads_left = 0

    def fill(self, chunk: Box, start: int, data: Bytes) -> None:
        """Takes what it needs of that chunk's bytes from `start` on."""
        assert self.buffer is not None
        chunk, box = self._in_bytes(chunk), self._in_bytes(self.box)
        target = self.buffer.reshape(box_shape(box))
        for part in boxes.covering(box_shape(chunk), start, start + data.size):
            size = boxes.volume(part)
            values, data = data[:size].reshape(box_shape(part)), data[size:]
            at = tuple((a + by, b + by) for (a, b), (by, _) in zip(part, chunk, strict=True))
            boxes.copy_overlap(target, box, values, at)

    def finished(self) -> tuple[int, Any]:
        buffer, self.buffer = self.buffer, None
        return self.number, np.ndarray(self.shape, self.array.dtype, buffer)

    def _in_bytes(self, box: Box) -> Box:
        *outer, (start, stop) = box or ((0, 1),)
        return (*outer, (start * self.array.dtype.itemsize, stop * self.array.dtype.itemsize))


@dataclasses.dataclass(slots=True)
class _Read:
    file: FileRecord
    offset: int
    size: int
    checksums: list[str]
    """Those of the whole chunk."""
    chunk: Box
    blocks: BlockRun
    results: list[_Result]


def _chunks_for(
    grid: Grid, itemsize: int, wanted: Sequence[Box]
) -> list[tuple[int, int, Box, int]]:
    """The number, writer, box and size of each chunk that any of the boxes meets."""
    numbers = sorted({chunk for box in wanted for chunk in grid.chunks_in(box)})
    return [
        (chunk, grid.writer(chunk), box := grid.box(chunk), boxes.volume(box) * itemsize)
        for chunk in numbers
    ]


@functools.lru_cache(maxsize=1024)
def _cost(grid: Grid, itemsize: int, wanted: tuple[Box, ...]) -> int:
    return sum(
        blocks.stop - blocks.start
        for _, _, box, _ in _chunks_for(grid, itemsize, wanted)
        for blocks in block_runs(box, itemsize, grid.block, wanted)
    )


def _reads(payload: Payload, results: list[_Result]) -> list[_Read]:
    """In the order of the files. A block is read once, whichever requests share it."""
    results_of: dict[ChunkedArray, list[_Result]] = {}
    for result in results:
        results_of.setdefault(result.array, []).append(result)
    if len(payload.hosts) > 1:
        needs = {(result.array.grid, result.box) for result in results}
        payload.indexes({host for grid, box in needs for host in grid.writers_near(box)})
    # Most models have many arrays of each shape.
    chunks_for, spans = functools.cache(_chunks_for), functools.cache(block_runs)
    reads = []
    for array, sharing in results_of.items():
        wanted, itemsize = tuple([result.box for result in sharing]), array.dtype.itemsize
        block = array.grid.block
        for chunk, writer, box, size in chunks_for(array.grid, itemsize, wanted):
            file, offset, _, checksums = payload.chunk(writer, array.number, chunk, size, block)
            for blocks in spans(box, itemsize, block, wanted):
                takers = [sharing[number] for number in blocks.wanted_by]
                for result in takers:
                    result.reads_left += 1
                size = blocks.stop - blocks.start
                reads.append(
                    _Read(file, offset + blocks.start, size, checksums, box, blocks, takers)
                )
    reads.sort(key=operator.attrgetter("file.name", "offset"))
    return reads


def _make_room(read: _Read) -> None:
    place = read.blocks.place
    for result in read.results:
        # A small result of one read gets its memory when it is read.
        is_small = place is not None and read.size == result.size < _READ_IN_PLACE
        if result.buffer is None and not is_small:
            result.buffer = _final_buffer(result.size, 0 if place is None else read.offset - place)


def _final_buffer(size: int, file_offset: int) -> Bytes:
    if size < _READ_IN_PLACE:
        return allocate(size, alignment=DEVICE_ALIGNMENT)
    return allocate(size, phase=0 if file_offset % DEVICE_ALIGNMENT else file_offset)


def _runs(reads: list[_Read]) -> list[list[_Read]]:
    """Joins small neighbours, so that each request to the storage is large."""
    runs: list[list[_Read]] = []
    for read in reads:
        run = runs[-1] if runs else None
        if (
            run
            and max(read.size, run[0].size) < MIB
            and read.file is run[0].file
            and 0 <= read.offset - run[-1].offset - run[-1].size <= _LARGEST_GAP
            and read.offset + read.size - run[0].offset < 2 * MIB
        ):
            run.append(read)
        else:
            runs.append([read])
    return runs


def _read_run(source: Source, run: list[_Read], staging: threading.local) -> None:
    first, (place, buffer) = run[0], (run[0].blocks.place, run[0].results[0].buffer)
    if len(run) == 1 and place is not None and buffer is not None:
        final = buffer[place : place + first.size]
        if not source.wants_alignment or (address(final) - first.offset) % PAGE == 0:
            _fetch(source, run, final)
            return
    size = run[-1].offset + run[-1].size - first.offset
    # Small arrays that lie aligned and close together stay where they are read, each in its part.
    stay = size == sum(read.size for read in run) and all(
        read.results[0].buffer is None and not read.offset % DEVICE_ALIGNMENT for read in run
    )
    if stay:
        data = _final_buffer(size, first.offset)
    else:
        if len(getattr(staging, "buffer", ())) < size + PAGE:
            staging.buffer = allocate(max(size, LARGEST_BLOCK) + PAGE)
        data = staging.buffer[first.offset % PAGE :][:size]
    _fetch(source, run, data)
    for read in run:
        start = read.offset - first.offset
        part, place = data[start : start + read.size], read.blocks.place
        for result in read.results:
            if stay:
                result.buffer = part
            elif place is None:
                result.fill(read.chunk, read.blocks.start, part)
            else:
                if result.buffer is None:
                    result.buffer = _final_buffer(read.size, 0)
                result.buffer[place : place + read.size] = part


def _fetch(source: Source, run: list[_Read], data: Bytes) -> None:
    """Fills `data` with the run's bytes, and checks them. Damaged blocks come from the spares."""
    first = run[0]
    try:
        source.read_into(first.offset, data)
        for read in run:
            start = read.offset - first.offset
            _check(source, read, data[start : start + read.size])
    except CheckpointError as error:
        for read in run:
            start = read.offset - first.offset
            _fetch_block_by_block(source, read, data[start : start + read.size], error)


def _fetch_block_by_block(source: Source, read: _Read, data: Bytes, error: CheckpointError) -> None:
    """Raises `error`, from the first try, if some block has no good copy anywhere."""
    array = read.results[0].array
    spares = array.payload.spares_for(read.file, error)
    block = array.grid.block
    for start in range(0, read.size, block):
        into = data[start : start + block]
        in_chunk = read.blocks.start + start
        expected = read.checksums[in_chunk // block]
        with contextlib.suppress(CheckpointError):
            source.read_into(read.offset + start, into)
            if checksum(into) == expected:
                continue
        wanted = WantedBlock(read.file, array, read.chunk, in_chunk, expected)
        if not spares.read_block(wanted, into):
            raise error


def _check(source: Source, read: _Read, data: Bytes) -> None:
    block = read.results[0].array.grid.block
    if len(read.checksums) == 1 and checksum(data) == read.checksums[0]:
        return
    for start in range(0, read.size, block):
        if (
            checksum(data[start : start + block])
            != read.checksums[(read.blocks.start + start) // block]
        ):
            raise CorruptError(
                f"{source.location} is damaged: the {min(block, read.size - start):,} bytes at "
                f"offset {read.offset + start:,} do not match their checksum."
            )
