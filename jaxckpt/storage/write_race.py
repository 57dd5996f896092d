"""Picks between direct and buffered writes, by timing them."""

import functools
from collections import deque

from jaxckpt.buffers import MIB
from jaxckpt.storage import direct_io


class WriteRace:
    """Finds the faster way to write to one disk, by timing the large saves that happen anyway."""

    SMALLEST = 64 * MIB
    _REMATCH_EVERY = 32
    # Direct writes take far less processor time from the training loop, so they win a near tie.
    _HANDICAP = 1.15

    def __init__(self) -> None:
        self._speeds: dict[bool, deque[float]] = {True: deque(maxlen=3), False: deque(maxlen=3)}
        self._count = 0

    def go_direct(self) -> bool:
        direct, buffered = self._speeds[True], self._speeds[False]
        if not direct or not buffered:
            return not direct
        # By the best of the last few: whatever else the machine does only ever slows a write.
        leader = max(direct) * self._HANDICAP >= max(buffered)
        # The first write of a program is often slow for other reasons, hence the early rematch.
        rematch = self._count % self._REMATCH_EVERY == 2 and not (leader and self._count == 2)
        return leader != rematch

    def record(self, direct: bool, size: int, secs: float) -> None:
        if size >= self.SMALLEST:
            self._speeds[direct].append(size / max(secs, 1e-9))
            self._count += 1


@functools.cache
def race_on(device: int) -> WriteRace:
    return WriteRace()


def goes_direct(device: int) -> bool:
    """Whether the next write to the file system with this `st_dev` bypasses the page cache."""
    return direct_io.is_possible(device) and race_on(device).go_direct()
