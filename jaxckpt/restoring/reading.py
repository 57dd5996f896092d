"""Reads the arrays that a restore needs, and sends each on to its devices as soon as it is in."""

import contextlib
import functools
import operator
from collections.abc import Sequence

import jax

from jaxckpt.arrays import operations
from jaxckpt.arrays.lazy import Arrivals, LazyArray, Request, read
from jaxckpt.arrays.streaming import request_batches
from jaxckpt.buffers import MIB, Array
from jaxckpt.devices.exchange import detour_for
from jaxckpt.devices.internals import UncommittedPut
from jaxckpt.devices.placing import Assembly, AssemblyInParts, is_on_an_accelerator
from jaxckpt.devices.platforms import platform_of
from jaxckpt.devices.replica_placing import ReplicaAssembly, Replicas
from jaxckpt.devices.targets import Target
from jaxckpt.devices.transfer_queue import InFlight
from jaxckpt.errors import MismatchError
from jaxckpt.restoring.device_room import check_room
from jaxckpt.text import shown
from jaxckpt.transforms.cast import cast
from jaxckpt.wording import worded

_LARGEST_TRANSFER = 512 * MIB
"""From 1 GiB on, XLA sends an array to its device without pinned memory."""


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
        self._is_on_an_accelerator = functools.cache(is_on_an_accelerator)
        self._all: list[tuple[str, Assembly]] = []
        self._staying: list[Assembly] = []
        self._passing: list[Assembly] = []

    @property
    def size(self) -> int:
        return sum(request.nbytes for _, each in self._all for request in each.requests)

    def add(self, name: str, array: LazyArray, target: Target) -> Assembly:
        """Its `result` is there once the loads are finished."""
        if isinstance(array, Replicas):
            return self._add_replicas(name, array, target)
        if array.dtype != target.dtype:
            array = cast(array, target.dtype, name)
        detour = (
            detour_for(array, target.sharding) if self._collective and not target.copies else None
        )
        assembly = Assembly(array, target, detour, self._put)
        if self._is_on_an_accelerator(target.kind, target.sharding, target.device):
            # Each part is sent to all the devices that hold it at once.
            largest = self._in_flight.largest // max(1, assembly.fan_out)
            if self._memory is not None:
                largest = min(largest, self._part_size)
            sizes = [request.nbytes for request in assembly.requests]
            if sum(sizes) > largest or max(sizes, default=0) > self._part_size:
                part_size = min(largest, self._part_size)
                assembly = AssemblyInParts(array, target, detour, self._put, part_size)
            self._passing.append(assembly)
        else:
            self._staying.append(assembly)
        self._all.append((name, assembly))
        return assembly

    def _add_replicas(self, name: str, replicas: Replicas, target: Target) -> Assembly:
        if not replicas.fits(target):
            if replicas.first_will_do:
                return self.add(name, replicas.first, target)
            advice = worded('on_resize="first"', runner="--on_resize=first")
            raise MismatchError(
                f"{shown(name)} differed between replicas, and the template has other replicas. "
                f"To give all the first one's values, pass {advice}."
            )
        if not replicas.values:  # None of its devices is on this host.
            return self.add(name, replicas.first, target)
        stacked = operations.stacked(replicas.values, 0)
        if stacked.dtype != target.dtype:
            stacked = cast(stacked, target.dtype, name)
        assembly = ReplicaAssembly(replicas, stacked, target, self._put)
        self._staying.append(assembly)
        self._all.append((name, assembly))
        return assembly

    def read(self) -> None:
        check_room(assembly for _, assembly in self._all)
        staying = [(each, request) for each in self._staying for request in each.requests]
        with self._arrivals(staying) as arriving:
            for number, values in arriving:
                assembly, request = staying[number]
                assembly.add(request.box, values)
        passing = [(each, request) for each in self._passing for request in each.requests]
        if not passing:
            return
        requests = [request for _, request in passing]
        size = sum(each.nbytes for each in requests) if self._memory is None else self._part_size
        for wave in request_batches(passing, requests, size):
            with self._arrivals(wave) as arriving:
                for number, values in arriving:
                    assembly, request = wave[number]
                    self._send(assembly, request, values)
            if self._memory is not None:
                self._in_flight.end_wave()

    def discard(self) -> None:
        for _, assembly in self._all:
            assembly.discard()
        vars(self).pop("_in_flight", None)

    @functools.cached_property
    def _in_flight(self) -> InFlight:
        """It is made at its first use, as asking for a device starts a back end."""
        return InFlight(platform_of(jax.local_devices()[0]).most_in_flight)

    def finish(self) -> None:
        """It can run collectives, so only once every host has read its part, and in one order."""
        vars(self).pop("_in_flight", None)  # It would keep each array that is about to be replaced.
        for _, assembly in (
            sorted(self._all, key=operator.itemgetter(0)) if self._collective else self._all
        ):
            assembly.finish()

    def _send(self, assembly: Assembly, request: Request, values: Array) -> None:
        for box, part in assembly.slices(request.box, values):
            self._in_flight.make_room()
            self._in_flight.add(assembly.add(box, part))

    def _arrivals(self, wanted: Sequence[tuple[Assembly, Request]]) -> contextlib.closing[Arrivals]:
        requests, memory = [request for _, request in wanted], self._memory and self._memory // 2
        return contextlib.closing(read(requests, memory))
