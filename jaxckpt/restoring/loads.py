"""Reads the arrays that a restore needs, and places each as soon as it is in."""

import contextlib
import dataclasses
from typing import Any

import jax

from jaxckpt.buffers import Array
from jaxckpt.devices import collectives
from jaxckpt.devices.place import Placer, Target, needed_regions
from jaxckpt.format.reader import Reader, Request
from jaxckpt.tree.dtypes import is_small
from jaxckpt.tree.regions import Region
from jaxckpt.tree.stored import StoredArray


@dataclasses.dataclass(slots=True, eq=False)
class Load:
    array: StoredArray
    target: Target
    result: Any = None
    parts: dict[Region | None, Array] = dataclasses.field(default_factory=dict)
    parts_wanted: int = 0


class Loads:
    def __init__(self, reader: Reader, *, collective: bool = False) -> None:
        """`collective` says that all hosts are loading the same, and may pass slices around."""
        self._reader = reader
        self._collective = collective
        self._placer = Placer()
        self._waiting: list[Load] = []
        self._to_reshard: list[tuple[Load, Any]] = []

    def add(self, array: StoredArray, target: Target) -> Load:
        load = Load(array, target)
        self._waiting.append(load)
        return load

    def add_values(self, values: Array, target: Target) -> Any:
        return self._placer.place(values.shape, {None: values}, target)

    def read(self) -> None:
        requests, owners = [], []
        for load in self._waiting:
            if self._collective:
                self._prefer_rows(load)
            needed = needed_regions(load.array.shape, load.target)
            load.parts_wanted = len(needed)
            requests += [Request(load.array, region) for region in needed]
            owners += [load] * len(needed)
        for load in self._waiting:
            if not load.parts_wanted:  # None of this host's devices holds any of it.
                load.result = self._placer.place(load.array.shape, {}, load.target)
        self._waiting = []
        with contextlib.closing(self._reader.read(requests)) as arriving:
            for number, values in arriving:
                load = owners[number]
                load.parts[requests[number].region] = values
                if len(load.parts) == load.parts_wanted:
                    load.result = self._placer.place(load.array.shape, load.parts, load.target)
                    load.parts = {}

    def reshard(self) -> None:
        """Runs collectives, so only once every host has read its part."""
        for load, sharding in self._to_reshard:
            load.result = jax.block_until_ready(collectives.reshard(load.result, sharding))

    def _prefer_rows(self, load: Load) -> None:
        """A column crosses every block of a file. Hosts read rows instead, and then swap."""
        target = load.target
        if target.sharding is None or target.sharding.is_fully_addressable:
            return
        is_plain = not (target.copies or target.weak or target.key_impl or is_small(target.dtype))
        if not is_plain or not self._reader.reads_rows_cheaply(Request(load.array)):
            return
        if rows := collectives.by_rows(target.sharding, load.array.shape):
            self._to_reshard.append((load, target.sharding))
            target.sharding = rows
