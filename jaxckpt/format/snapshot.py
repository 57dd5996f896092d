"""Copies what the caller still owns, so that training can go on during the write."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxckpt.buffers import MIB, PAGE, Array, Bytes, allocate, as_array
from jaxckpt.devices.fetch import HostArray
from jaxckpt.format.layout import ArrayFile, Tensor, plain_bytes
from jaxckpt.threads import CORES, IO_THREADS, run_all
from jaxckpt.tree import regions
from jaxckpt.tree.regions import Region, region_index, whole

_TASK_SIZE = 8 * MIB
_WORTH_A_THREAD = MIB // 4


class _Gather(NamedTuple):
    target: Array
    values: HostArray
    region: Region


class SnapshotBuffer:
    """One buffer for all the saves of a run.

    Fresh memory costs more to touch than to fill, and holding on to JAX's own CPU buffers would
    keep a donating step from reusing them. Each copy sits at the same place in its page as it will
    in its file, so direct I/O needs no second copy.
    """

    def __init__(self) -> None:
        self._memory = allocate(0)

    def take(self, files: Sequence[ArrayFile]) -> None:
        """Points each borrowed tensor at a copy. The copies of the last call are overwritten."""
        places, end = [], 0
        for file in files:
            for tensor in file.tensors:
                if isinstance(tensor.values, HostArray) and tensor.values.borrowed:
                    if tensor.size >= _WORTH_A_THREAD:
                        end += (tensor.start - end) % PAGE
                    places.append((tensor, end))
                    end += tensor.size
        if not end <= self._memory.size <= 2 * end + 64 * MIB:
            self.release()
            self._memory = allocate(end + end // 64)  # Room to grow is free until it is touched.
        # If this call is interrupted, threads may go on copying. Their memory is then given up.
        memory, self._memory = self._memory, allocate(0)
        tasks: list[tuple[Bytes, Bytes] | _Gather] = []
        for tensor, start in places:
            target = memory[start : start + tensor.size]
            tasks += _copy_or_plan(tensor, target)
            tensor.values = target
        run_all(_copy, tasks, min(CORES, IO_THREADS))
        self._memory = memory

    def release(self) -> None:
        self._memory = allocate(0)


def _copy_or_plan(tensor: Tensor, target: Bytes) -> Sequence[tuple[Bytes, Bytes] | _Gather]:
    source = plain_bytes(tensor)
    if source is None:
        assert isinstance(tensor.values, HostArray)
        at = tensor.rows or whole(tensor.shape)
        shaped = as_array(target, tensor.dtype, tensor.shape)
        parts = regions.split(at, _TASK_SIZE // tensor.dtype.itemsize)
        return [_Gather(shaped[region_index(part, at)], tensor.values, part) for part in parts]
    if tensor.size < _WORTH_A_THREAD:
        target[:] = source
        return ()
    starts = range(0, tensor.size, _TASK_SIZE)
    return [(target[at : at + _TASK_SIZE], source[at : at + _TASK_SIZE]) for at in starts]


def _copy(task: tuple[Bytes, Bytes] | _Gather) -> None:
    if isinstance(task, _Gather):
        task.values.copy_into(task.target, task.region)
    else:
        task[0][:] = task[1]
