"""Bounds the transfers that a restore has started, and that have not reached their devices."""

import collections
import math
from typing import Any

import jax


class InFlight:
    """A queue of transfers, which holds at most `limit` bytes over all of the host's devices.

    Storage can be faster than the link, and every waiting transfer holds pinned host memory.
    """

    def __init__(self, limit: int) -> None:
        self.largest = limit // 2
        """The most bytes that the caller may send between two calls of `make_room`."""
        self._queue: collections.deque[tuple[jax.Array, int]] = collections.deque()
        self._size = 0
        self._size_of_this_wave = 0

    def make_room(self) -> None:
        self._wait_until(self.largest)

    def add(self, sent: Any) -> None:
        """Takes the array, or the list of arrays, whose transfers have just started. Or None."""
        for array in jax.tree.leaves(sent):
            shard = math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
            size = shard * len(array.sharding.addressable_devices)
            self._queue.append((array, size))
            self._size += size
            self._size_of_this_wave += size

    def end_wave(self) -> None:
        """Waits for the transfers of earlier waves. Those of this wave may continue."""
        self._wait_until(self._size_of_this_wave)
        self._size_of_this_wave = 0

    def _wait_until(self, size: int) -> None:
        while self._size > size:
            array, freed = self._queue.popleft()
            jax.block_until_ready(array)
            self._size -= freed
