"""Reads arrays, or parts of them, from their pieces, and checks each block on the way."""

import contextlib
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

from jaxckpt.buffers import DEVICE_ALIGNMENT, MIB, PAGE, Array, Bytes, address, allocate, as_array
from jaxckpt.errors import CorruptError
from jaxckpt.format.checksums import BLOCK_SIZE, checksum
from jaxckpt.format.reader import Request
from jaxckpt.storage import Source
from jaxckpt.threads import as_finished
from jaxckpt.tree import regions
from jaxckpt.tree.regions import Region, region_shape
from jaxckpt.tree.stored import StoredArray

_READ_IN_PLACE = MIB // 4
_LARGEST_GAP = 16 << 10

OpenFile = Callable[[str], contextlib.AbstractContextManager[Source]]


class _Job:
    """The requests for one array. Parts are filled as arrays of bytes, so any dtype is alike."""

    __slots__ = ("array", "blocks_left", "buffers", "byte_regions", "requests")

    def __init__(self, array: StoredArray, requests: list[tuple[int, Region | None]]) -> None:
        self.array = array
        self.requests = requests
        self.blocks_left = 0
        self.byte_regions: list[Region] | None = None
        self.buffers: list[Bytes] = []
        if len(requests) == 1 and requests[0][1] is None:
            if (
                not 0 < array.nbytes < _READ_IN_PLACE
                or sum(len(p.checksums) for p in array.source) > 1
            ):
                self.buffers = [
                    _final_buffer(array.nbytes, array.source[0].offset if array.source else 0)
                ]
            return  # A small array of one block gets its memory when it is read.
        everything = tuple((0, size) for size in array.shape or (1,))
        self.byte_regions = [self._in_bytes(region or everything) for _, region in requests]
        self.buffers = [_final_buffer(regions.volume(at), 0) for at in self.byte_regions]

    def wants(self, start: int, size: int) -> bool:
        return self.byte_regions is None or any(
            regions.overlap(part, at) is not None
            for part in self._covering(start, size)
            for at in self.byte_regions
        )

    def fill(self, start: int, data: Bytes) -> None:
        if self.byte_regions is None:
            self.buffers = self.buffers or [_final_buffer(data.size, 0)]
            self.buffers[0][start : start + data.size] = data
            return
        for part in self._covering(start, data.size):
            size = regions.volume(part)
            values, data = data[:size].reshape(region_shape(part)), data[size:]
            for at, buffer in zip(self.byte_regions, self.buffers, strict=True):
                regions.copy_overlap(buffer.reshape(region_shape(at)), at, values, part)

    def results(self) -> Iterator[tuple[int, Array]]:
        buffers, self.buffers = self.buffers, []
        for (number, region), buffer in zip(self.requests, buffers, strict=True):
            shape = self.array.shape if region is None else region_shape(region)
            yield number, as_array(buffer, self.array.dtype, shape)

    def _in_bytes(self, region: Region) -> Region:
        start, stop = region[-1]
        return (*region[:-1], (start * self.array.dtype.itemsize, stop * self.array.dtype.itemsize))

    def _covering(self, start: int, size: int) -> Iterator[Region]:
        *outer, last = self.array.shape or (1,)
        return regions.covering((*outer, last * self.array.dtype.itemsize), start, start + size)


class _Block(NamedTuple):
    file: str
    offset: int
    size: int
    start: int
    """In the array."""
    checksum: str
    job: _Job


def read_blocks(
    requests: Sequence[tuple[int, Request]], block_size: int, open_file: OpenFile
) -> Generator[tuple[int, Array], None, None]:
    """Yields each request's result as soon as its last block is in and checked."""
    wanted: dict[StoredArray, list[tuple[int, Region | None]]] = {}
    for number, (array, region) in requests:
        wanted.setdefault(array, []).append((number, region))
    jobs = [_Job(array, parts) for array, parts in wanted.items()]
    blocks = [block for job in jobs for block in _blocks(job, block_size)]
    blocks.sort(key=lambda block: block[:2])
    for job in jobs:
        if not job.blocks_left:
            yield from job.results()
    staging = threading.local()

    def read(run: list[_Block]) -> list[_Block]:
        with open_file(run[0].file) as source:
            _read_run(source, run, staging)
        return run

    with contextlib.closing(as_finished(read, _runs(blocks))) as finished:
        for run in finished:
            for block in run:
                block.job.blocks_left -= 1
                if not block.job.blocks_left:
                    yield from block.job.results()


def _final_buffer(size: int, file_offset: int) -> Bytes:
    if size < _READ_IN_PLACE:
        return allocate(size, alignment=DEVICE_ALIGNMENT)
    return allocate(size, phase=0 if file_offset % DEVICE_ALIGNMENT else file_offset)


def _blocks(job: _Job, block_size: int) -> Iterator[_Block]:
    start = 0
    for file, offset, piece_size, checksums in job.array.source:
        for at, expected in zip(range(0, piece_size, block_size), checksums, strict=True):
            size = min(block_size, piece_size - at)
            if job.wants(start + at, size):
                job.blocks_left += 1
                yield _Block(file, offset + at, size, start + at, expected, job)
        start += piece_size


def _runs(blocks: list[_Block]) -> list[list[_Block]]:
    """Joins small neighbours, so that each read is large."""
    runs: list[list[_Block]] = []
    for block in blocks:
        run = runs[-1] if runs else None
        if (
            run
            and max(block.size, run[0].size) < MIB
            and block.file == run[0].file
            and 0 <= block.offset - run[-1].offset - run[-1].size <= _LARGEST_GAP
            and block.offset + block.size - run[0].offset < 2 * MIB
        ):
            run.append(block)
        else:
            runs.append([block])
    return runs


def _read_run(source: Source, run: list[_Block], staging: threading.local) -> None:
    first = run[0]
    if len(run) == 1 and first.job.byte_regions is None and first.job.buffers:
        final = first.job.buffers[0][first.start : first.start + first.size]
        if first.size < _READ_IN_PLACE or (address(final) - first.offset) % PAGE == 0:
            source.read_into(first.offset, final)
            _check(source, first, final)
            return
    size = run[-1].offset + run[-1].size - first.offset
    # Small arrays that lie aligned and close together stay where they are read, each in its part.
    stay = size == sum(block.size for block in run) and not any(
        block.job.buffers or block.offset % DEVICE_ALIGNMENT for block in run
    )
    if stay:
        data = _final_buffer(size, first.offset)
    else:
        if len(getattr(staging, "buffer", ())) < size + PAGE:
            staging.buffer = allocate(max(size, BLOCK_SIZE) + PAGE)
        data = staging.buffer[first.offset % PAGE :][:size]
    source.read_into(first.offset, data)
    for block in run:
        start = block.offset - first.offset
        part = data[start : start + block.size]
        _check(source, block, part)
        if stay:
            block.job.buffers = [part]
        else:
            block.job.fill(block.start, part)


def _check(source: Source, block: _Block, data: Bytes) -> None:
    if checksum(data) != block.checksum:
        raise CorruptError(
            f"{source.location} is damaged: the {block.size:,} bytes at offset {block.offset:,} "
            "do not match their checksum."
        )
