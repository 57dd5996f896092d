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
from jaxckpt.devices.host_copies import WORTH_A_THREAD, copy_all
from jaxckpt.format.array_file import FilledFile

Staging: TypeAlias = Literal["auto", "host", "device"]

_MOST_WORKING_MEMORY = 512 * MIB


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


class _DeviceMemory(NamedTuple):
    free_bytes: float = math.inf
    """What is free beside a step."""
    last_copy_bytes: int = 0


class Stager:
    """It keeps one buffer for all the saves of a run.

    Fresh memory costs more to touch than to fill, and holding on to JAX's own CPU buffers would
    keep a donating step from reusing them. The buffer leaves with each snapshot and comes back only
    after a write, so no interrupt can let two saves share it.
    """

    def __init__(self, staging: Staging) -> None:
        self._staging = staging
        self._spare: list[Bytes] = []
        self._room: dict[Any, _DeviceMemory] | None = None
        """By device. None before any save."""

    def stage(
        self,
        fitting: list[FilledFile],
        overflow: list[FilledFile],
        part_size: int,
        *,
        is_gathered: bool,
    ) -> Staged:
        """`part_size` is the most that a stream reads at a time, and that a device sends in a wave.

        Gathered arrays are always staged on the host, in new memory for each batch.
        """
        buffer: list[Bytes] = []
        staging = "host" if is_gathered else self._staging
        if staging == "device":
            copied = _on_devices(fitting + overflow, part_size)
            fitting, overflow = copied[: len(fitting)], copied[len(fitting) :]
        elif staging == "auto" and overflow and self._has_room(overflow, part_size):
            overflow = _on_devices(overflow, part_size)
        if not is_gathered:
            fitting, buffer = self._in_buffer(fitting, part_size)
        fitting = _replaced(fitting, _is_borrowed, read_all)
        borrowed: list[FilledFile] = []
        safe: list[FilledFile] = []
        for file in overflow:
            (borrowed if any(map(_is_borrowed, file.contents)) else safe).append(file)
        return Staged(borrowed, fitting + safe, buffer)

    def reuse(self, buffer: list[Bytes]) -> None:
        self._spare = buffer

    def _has_room(self, files: list[FilledFile], part_size: int) -> bool:
        if self._room is None:  # No step may have run yet, so its peak is not known.
            self._room = {}
            return False
        needed = transfers.device_bytes(filter(_can_stay_on_devices, _contents(files)), part_size)
        for device in needed:
            # The peak may include our last copy, so add that back, up to the earlier estimate.
            known = self._room.get(device, _DeviceMemory())
            free = min(known.free_bytes, transfers.room_on(device) + known.last_copy_bytes)
            self._room[device] = known._replace(free_bytes=free)
        if any(size > self._room[device].free_bytes for device, size in needed.items()):
            return False
        for device, size in needed.items():
            self._room[device] = self._room[device]._replace(last_copy_bytes=size)
        return True

    def _in_buffer(
        self, files: list[FilledFile], part_size: int
    ) -> tuple[list[FilledFile], list[Bytes]]:
        """Copies what is in host memory or on JAX's devices.

        Each copy sits in its page as it will in its file. But where JAX allocates the host's copy
        by itself, as on a TPU, that copy is the snapshot.
        """
        files = [FilledFile(file.layout, list(file.contents)) for file in files]
        in_memory: list[tuple[Any, int, Array, int]] = []
        on_devices: list[tuple[Any, int, int | None]] = []
        end = 0
        for layout, contents in files:
            for number, content in enumerate(contents):
                if not isinstance(content, Request) or content.array.is_snapshot:
                    continue
                view = content.array.view(content.box)
                if view is None and not transfers.passes_through_a_window(content):
                    if isinstance(content.array, transfers.DeviceArray):
                        on_devices.append((contents, number, None))
                    continue
                size = content.nbytes if view is None else view.nbytes
                if size >= WORTH_A_THREAD:
                    end += (layout.starts[number] - end) % PAGE
                if view is None:
                    on_devices.append((contents, number, end))
                else:
                    in_memory.append((contents, number, view, end))
                end += size
        spare, self._spare = self._spare, []
        if not spare or not end <= spare[0].size <= 2 * end + 64 * MIB:
            spare.clear()
            # Room to grow is free until it is touched.
            spare.append(allocate(end + end // 64, inherit=False))
        pairs = []
        for copies, number, view, start in in_memory:
            copies[number] = np.ndarray(view.shape, view.dtype, spare[0], start)
            pairs.append((copies[number], view))
        copy_all(pairs)
        if on_devices:
            _fetch(on_devices, spare[0], part_size)
        return files, spare


def _fetch(places: Sequence[tuple[Any, int, int | None]], buffer: Bytes, part_size: int) -> None:
    """Each place is a file's contents, the number of a request in them, and a start in `buffer`."""
    requests = [contents[number] for contents, number, _ in places]
    targets: list[Array | None] = []
    for (array, box), (_, _, start) in zip(requests, places, strict=True):
        shape = boxes.box_shape(box) if box else array.shape
        targets.append(None if start is None else np.ndarray(shape, array.dtype, buffer, start))
    fetched = transfers.copied_to_the_host(requests, targets, part_size)
    for (contents, number, _), values in zip(places, fetched, strict=True):
        contents[number] = values


def _is_borrowed(content: Content) -> bool:
    return isinstance(content, Request) and not content.array.is_snapshot


def _can_stay_on_devices(content: Content) -> bool:
    return isinstance(content, Request) and transfers.can_copy_on_devices(content)


def _contents(files: Sequence[FilledFile]) -> Iterator[Any]:
    return (content for file in files for content in file.contents)


def _on_devices(files: list[FilledFile], part_size: int) -> list[FilledFile]:
    def copy(requests: list[Request]) -> list[Request]:
        return transfers.copied_on_devices(requests, part_size) or requests

    return _replaced(files, _can_stay_on_devices, copy)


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
