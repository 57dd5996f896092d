"""xxh3-128, one checksum for each block of a chunk."""

import collections
import contextlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import xxhash

from jaxckpt.arrays.streaming import BATCH_SIZE, Content, bytes_in_order
from jaxckpt.buffers import MIB, Bytes

LARGEST_BLOCK = 4 * MIB
_SMALLEST_BLOCK = 128 << 10
_MOST_LAYERS = 256
_WORTH_RELEASING_THE_GIL = 1 << 16

NumberedRuns: TypeAlias = Generator[tuple[int, Bytes], None, None]
"""The bytes of some chunks in order, as `bytes_in_order` yields them."""


def block_size_for(chunk_size: int, rows: int) -> int:
    """About a sixteenth, so that a host which needs a part of a chunk reads little more.

    Where the chunk looks like a stack of layers, no more than one of them.
    """
    size = min(LARGEST_BLOCK, 1 << chunk_size.bit_length() >> 5)
    return max(_SMALLEST_BLOCK, min(size, chunk_size // rows) if 0 < rows <= _MOST_LAYERS else size)


def checksum(data: Any) -> str:
    if len(data) < _WORTH_RELEASING_THE_GIL:
        return xxhash.xxh3_128_hexdigest(data)
    hasher = xxhash.xxh3_128()
    hasher.update(data)
    return hasher.hexdigest()


class _BlockChecksums:
    """Hashes `size` bytes as they go by, in runs of any length."""

    __slots__ = ("_block", "_filled", "_hasher", "_left", "done")

    def __init__(self, block: int, size: int) -> None:
        self.done: list[str] = []
        self._block = block
        self._left = size
        self._filled = 0
        self._hasher: Any = None

    def add(self, run: Bytes) -> None:
        while run.size:
            wanted = min(self._block - self._filled, self._left)
            part, run = run[:wanted], run[wanted:]
            self._left -= part.size
            if not self._filled and part.size == wanted:
                self.done.append(checksum(part))
                continue
            self._hasher = self._hasher if self._filled else xxhash.xxh3_128()
            self._hasher.update(part)
            self._filled += part.size
            if part.size == wanted:
                self.done.append(self._hasher.hexdigest())
                self._filled = 0


class ChunkChecksums:
    """Hashes chunks whose bytes come in order, and adds each chunk's checksums to `found`.

    `chunks` has the size of each chunk, and that of its blocks.
    """

    def __init__(self, chunks: Sequence[tuple[int, int]], found: list[list[str]]) -> None:
        self._chunks = chunks
        self._found = found
        self._current = _BlockChecksums(LARGEST_BLOCK, 0)

    def add(self, number: int, run: Bytes) -> None:
        size, block = self._chunks[number]
        if number < len(self._found):
            self._current.add(run)
        elif 0 < size == run.size <= block:
            self._found.append([checksum(run)])  # The usual case, for the many small arrays.
        else:
            self._current = _BlockChecksums(block, size)
            self._found.append(self._current.done)
            self._current.add(run)


def hashed(
    runs: NumberedRuns, chunks: Sequence[tuple[int, int]], found: list[list[str]]
) -> NumberedRuns:
    """Passes the runs on, and hashes them as `ChunkChecksums` does."""
    hasher = ChunkChecksums(chunks, found)
    with contextlib.closing(runs):
        for number, run in runs:
            hasher.add(number, run)
            yield number, run


def checksums_in(runs: Iterator[Bytes], chunks: Iterable[tuple[int, int]]) -> list[list[str]]:
    """Of chunks that follow each other in those runs, each given by its size and its block's."""
    found, run = [], np.empty(0, np.uint8)
    for size, block in chunks:
        hasher = _BlockChecksums(block, size)
        while size:
            run = run if run.size else next(runs)
            part, run = run[:size], run[size:]
            hasher.add(part)
            size -= part.size
        found.append(hasher.done)
    return found


def checksums_of(
    contents: Sequence[Content], blocks: Sequence[int] = (), batch_size: int = BATCH_SIZE
) -> list[list[str]]:
    found: list[list[str]] = []
    sizes = [content.nbytes for content in contents]
    chunks = list(zip(sizes, blocks or [LARGEST_BLOCK] * len(contents), strict=True))
    collections.deque(hashed(bytes_in_order(contents, batch_size), chunks, found), 0)
    return found
