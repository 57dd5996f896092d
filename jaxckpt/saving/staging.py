"""Takes a snapshot: values that the caller can no longer change, within the memory allowed."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from jaxckpt.arrays import boxes
from jaxckpt.arrays.lazy import Request, read_all
from jaxckpt.arrays.streaming import Content
from jaxckpt.buffers import MIB, PAGE, Array, Bytes, allocate
from jaxckpt.devices import transfers
from jaxckpt.format.array_file import FilledFile
from jaxckpt.threads import CORES, IO_THREADS, run_all

Staging: TypeAlias = Literal["auto", "host", "device"]

_MOST_WORKING_MEMORY = 512 * MIB
_TASK_SIZE = 8 * MIB
_WORTH_A_THREAD = MIB // 4


class Budget(NamedTuple):
    """How a host's memory is divided."""

    snapshot: float
    working: int | None
    """For bytes on their way from a device or a file to the storage."""

    @classmethod
    def within(cls, host_memory: int | None) -> "Budget":
        if host_memory is None:
            return cls(math.inf, None)
        working = min(host_memory // 2, _MOST_WORKING_MEMORY)
        return cls(host_memory - working, working)


class Staged(NamedTuple):
    borrowed: list[FilledFile]
    """Still the caller's values, which must be written before the call returns."""
    safe: list[FilledFile]
    buffer: list[Bytes]
    """The memory under `safe` that is for `Stager.reuse`, once that is written."""


class Stager:
    """It keeps one buffer for all the saves of a run.

    Fresh memory costs more to touch than to fill, and holding on to JAX's own CPU buffers would
    keep a donating step from reusing them. The buffer leaves with each snapshot and comes back only
    after a write, so no interrupt can let two saves share it.
    """

    def __init__(self, staging: Staging) -> None:
        self._staging = staging
        self._spare: list[Bytes] = []
        self._room: dict[Any, tuple[float, int]] | None = None
        """On each device: what is free beside a step, and our last copy. None before any save."""

    def stage(
        self, fitting: list[FilledFile], overflow: list[FilledFile], *, is_gathered: bool
    ) -> Staged:
        """Gathered arrays take no room on the devices, and each batch of them memory of its own."""
        buffer: list[Bytes] = []
        staging = "host" if is_gathered else self._staging
        if staging == "device":
            copied = _on_devices(fitting + overflow)
            fitting, overflow = copied[: len(fitting)], copied[len(fitting) :]
        elif staging == "auto" and overflow and self._has_room(overflow):
            overflow = _on_devices(overflow)
        if not is_gathered:
            fitting, buffer = self._in_buffer(fitting)
        fitting = _replaced(fitting, _is_borrowed, read_all)
        borrowed: list[FilledFile] = []
        safe: list[FilledFile] = []
        for file in overflow:
            (borrowed if any(map(_is_borrowed, file.contents)) else safe).append(file)
        return Staged(borrowed, fitting + safe, buffer)

    def reuse(self, buffer: list[Bytes]) -> None:
        self._spare = buffer

    def _has_room(self, files: list[FilledFile]) -> bool:
        if self._room is None:  # No step may have run yet, so its peak is not known.
            self._room = {}
            return False
        needed = transfers.device_bytes(filter(_can_stay_on_devices, _contents(files)))
        for device in needed:
            # The peak may include our last copy, but it never shows more room than it did before.
            free, copied = self._room.get(device, (math.inf, 0))
            self._room[device] = min(free, transfers.room_on(device) + copied), copied
        if fits := all(size <= self._room[device][0] for device, size in needed.items()):
            self._room |= {device: (self._room[device][0], size) for device, size in needed.items()}
        return fits

    def _in_buffer(self, files: list[FilledFile]) -> tuple[list[FilledFile], list[Bytes]]:
        """Copies what is in host memory. Each copy sits in its page as it will in its file."""
        files = [FilledFile(file.layout, list(file.contents)) for file in files]
        places, end = [], 0
        for layout, contents in files:
            for number, content in enumerate(contents):
                if _is_borrowed(content) and (view := content[0].view(content[1])) is not None:
                    if view.nbytes >= _WORTH_A_THREAD:
                        end += (layout.starts[number] - end) % PAGE
                    places.append((contents, number, view, end))
                    end += view.nbytes
        spare, self._spare = self._spare, []
        if not spare or not end <= spare[0].size <= 2 * end + 64 * MIB:
            spare.clear()
            # Room to grow is free until it is touched.
            spare.append(allocate(end + end // 64, inherit=False))
        tasks: list[tuple[Array, Array]] = []
        for copies, number, view, start in places:
            target = np.ndarray(view.shape, view.dtype, spare[0], start)
            copies[number] = target  # type: ignore[index]
            if view.nbytes < _WORTH_A_THREAD:
                target[...] = view
                continue
            parts = boxes.split(boxes.whole(view.shape), max(1, _TASK_SIZE // view.itemsize))
            tasks += [(target[at], view[at]) for at in map(boxes.box_index, parts)]
        run_all(lambda task: task[0].__setitem__(..., task[1]), tasks, min(CORES, IO_THREADS))
        return files, spare


def _is_borrowed(content: Content) -> bool:
    return isinstance(content, Request) and not content.array.is_snapshot


def _can_stay_on_devices(content: Content) -> bool:
    return isinstance(content, Request) and transfers.can_copy_on_devices(content)


def _contents(files: Sequence[FilledFile]) -> Iterator[Any]:
    return (content for file in files for content in file.contents)


def _on_devices(files: list[FilledFile]) -> list[FilledFile]:
    return _replaced(
        files, _can_stay_on_devices, lambda each: transfers.copied_on_devices(each) or each
    )


def _replaced(
    files: list[FilledFile],
    chosen: Callable[[Content], bool],
    copy: Callable[[list[Any]], Sequence[Content]],
) -> list[FilledFile]:
    """With one call of `copy` for all, so that the transfers overlap."""
    if not (originals := list(filter(chosen, _contents(files)))):
        return files
    copies = iter(copy(originals))
    return [
        FilledFile(layout, [next(copies) if chosen(each) else each for each in contents])
        for layout, contents in files
    ]
