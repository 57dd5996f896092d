"""xxh3-128, one checksum for each block of an array."""

from typing import Any

import xxhash

from jaxckpt.buffers import MIB, Bytes

BLOCK_SIZE = 4 * MIB
_WORTH_RELEASING_THE_GIL = 1 << 16


def checksum(data: Any) -> str:
    if len(data) < _WORTH_RELEASING_THE_GIL:
        return xxhash.xxh3_128_hexdigest(data)
    hasher = xxhash.xxh3_128()
    hasher.update(data)
    return hasher.hexdigest()


class BlockChecksums:
    """Hashes a stream of chunks, whatever their sizes."""

    def __init__(self, block_size: int = BLOCK_SIZE) -> None:
        self._block_size = block_size
        self._done: list[str] = []
        self._hasher = xxhash.xxh3_128()
        self._filled = 0

    def add(self, chunk: Bytes) -> None:
        while chunk.size:
            taken = min(chunk.size, self._block_size - self._filled)
            self._hasher.update(chunk[:taken].data)
            self._filled += taken
            chunk = chunk[taken:]
            if self._filled == self._block_size:
                self._end_block()

    def finish(self) -> list[str]:
        if self._filled:
            self._end_block()
        return self._done

    def _end_block(self) -> None:
        self._done.append(self._hasher.hexdigest())
        self._hasher.reset()
        self._filled = 0
