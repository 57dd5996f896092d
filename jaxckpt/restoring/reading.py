"""Reads the arrays that a restore needs, and sends each on to its devices as soon as it is in."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxckpt.arrays.lazy import LazyArray, MemoryArray, Request, read
from jaxckpt.arrays.streaming import batches
from jaxckpt.buffers import MIB, Array
from jaxckpt.devices.exchange import detour_for
from jaxckpt.devices.internals import UncommittedPut
from jaxckpt.devices.placing import Assembly, AssemblyInParts, is_on_an_accelerator
from jaxckpt.devices.targets import Target
from jaxckpt.transforms.cast import cast

_LARGEST_TRANSFER = 512 * MIB
"""From 1 GiB on, XLA sends an array to its device without pinned memory."""


class Load:
    """One array of the result. It is there once the loads are finished."""

    __slots__ = ("assembly", "is_transferred", "result")

    def __init__(self, assembly: Assembly, is_transferred: bool) -> None:
        self.assembly = assembly
        self.is_transferred = is_transferred
        self.result: Any = None


class Loads:
    """`collective` says that all hosts are loading the same, and may pass slices around.

    A quarter of `memory` is for results that are being read, a quarter for those on their way to an
    accelerator, and half for the storage. Results that stay in host memory do not count.
    """

    def __init__(self, *, collective: bool = False, memory: int | None = None) -> None:
        self._collective = collective
        self._memory = memory
        self._part_size = (
            _LARGEST_TRANSFER if memory is None else min(_LARGEST_TRANSFER, max(MIB, memory // 4))
        )
        self._put = UncommittedPut()
        self._loads: list[tuple[str, Load]] = []

    def add(self, name: str, array: LazyArray, target: Target) -> Load:
        array = cast(array, target.dtype, name)
        detour = (
            detour_for(array, target.sharding) if self._collective and not target.copies else None
        )
        assembly, is_transferred = (
            Assembly(array, target, detour, self._put),
            is_on_an_accelerator(target),
        )
        if is_transferred and array.nbytes > self._part_size:
            sizes = [request.nbytes for request in assembly.requests]
            if (max if self._memory is None else sum)([0, *sizes]) > self._part_size:
                assembly = AssemblyInParts(array, target, detour, self._put, self._part_size)
        self._loads.append((name, load := Load(assembly, is_transferred)))
        return load

    def add_values(self, name: str, values: Array, target: Target) -> Load:
        return self.add(name, MemoryArray.of(np.asarray(values)), target)

    def read(self) -> None:
        staying, passing = (
            [
                (load.assembly, request)
                for _, load in self._loads
                if load.is_transferred == kind
                for request in load.assembly.requests
            ]
            for kind in (False, True)
        )
        self._read(staying)
        sizes, under_way = [request.nbytes for _, request in passing], list[Any]()
        for wave in batches(
            passing, sum(sizes) if self._memory is None else self._part_size, sizes
        ):
            earlier, under_way = under_way, self._read(wave)
            jax.block_until_ready(earlier)

    def finish(self) -> None:
        """It can run collectives, so only once every host has read its part."""
        for _, load in (
            sorted(self._loads, key=lambda each: each[0]) if self._collective else self._loads
        ):
            load.result = load.assembly.result()

    def _read(self, wanted: Sequence[tuple[Assembly, Request]]) -> list[Any]:
        """Returns the transfers that will have to be awaited."""
        sent = []
        requests, memory = [request for _, request in wanted], self._memory and self._memory // 2
        with contextlib.closing(read(requests, memory)) as arriving:
            for number, values in arriving:
                assembly, request = wanted[number]
                moving = assembly.add(request.box, values)
                if self._memory is not None:
                    sent.append(moving)
        return sent
