"""Fills a template's memory maps in place, a part at a time, as they may be larger than memory."""

from typing import Any

import numpy as np

from jaxckpt.arrays.boxes import box_index
from jaxckpt.arrays.lazy import LazyArray, Request, read_all
from jaxckpt.arrays.streaming import in_parts


def is_writable_map(template: Any) -> bool:
    return isinstance(template, np.memmap) and bool(template.flags.writeable)


class MemoryMaps:
    """Each array is read twice, so that a damaged checkpoint changes no file of the program's."""

    def __init__(self) -> None:
        self._pairs: list[tuple[LazyArray, Any]] = []

    def add(self, array: LazyArray, memory_map: Any) -> Any:
        self._pairs.append((array, memory_map))
        return memory_map

    def check(self) -> None:
        for array, _ in self._pairs:
            for part in in_parts(Request(array)):
                read_all([part])

    def fill(self) -> None:
        for array, memory_map in self._pairs:
            for part in in_parts(Request(array)):
                index = ... if part.box is None else box_index(part.box)
                memory_map[index] = read_all([part])[0]
            memory_map.flush()
