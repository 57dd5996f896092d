"""Copies arrays within the host's memory, on all its cores."""

from collections.abc import Iterable

from jaxckpt.arrays import boxes
from jaxckpt.buffers import MIB, Array
from jaxckpt.threads import CORES, IO_THREADS, run_all

WORTH_A_THREAD = MIB // 4
_TASK_SIZE = 8 * MIB


def copy_all(pairs: Iterable[tuple[Array, Array]]) -> None:
    """Fills the first array of each pair with the values of the second."""
    tasks: list[tuple[Array, Array]] = []
    for target, source in pairs:
        if source.nbytes < WORTH_A_THREAD:
            target[...] = source
            continue
        parts = boxes.split(boxes.whole(source.shape), max(1, _TASK_SIZE // source.itemsize))
        tasks += [(target[at], source[at]) for at in map(boxes.box_index, parts)]
    run_all(lambda task: task[0].__setitem__(..., task[1]), tasks, min(CORES, IO_THREADS))
