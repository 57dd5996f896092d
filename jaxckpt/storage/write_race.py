"""Picks between direct and buffered writes, by timing them."""

import functools
import statistics
from collections import deque

from jaxckpt.buffers import MIB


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
        leader = statistics.median(direct) * self._HANDICAP >= statistics.median(buffered)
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
