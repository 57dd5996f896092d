"""Puts an array back whose rows along `pmap`'s axis, or whose replicas, were not all the same."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxckpt.arrays import boxes
from jaxckpt.arrays.boxes import Box, box_index, whole
from jaxckpt.arrays.lazy import Arrivals, LazyArray, Request, read
from jaxckpt.buffers import Array
from jaxckpt.devices import internals, programs, shardings
from jaxckpt.devices.placing import Assembly
from jaxckpt.devices.targets import Target


@dataclasses.dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Replicas(LazyArray):
    """A stored array with the values of each of this host's replicas. It reads as the first one."""

    first: LazyArray
    values: Sequence[LazyArray]
    """One for each local row or device."""
    positions: tuple[int, ...]
    """For each of those, the number of its row or of its shard."""
    shards: tuple[int, ...] | None
    """Into how many parts each axis was divided over the devices. None if these are rows."""
    first_will_do: bool
    """A target with other replicas may get the first one's values on all."""

    def read_many(self, requests: Sequence[Any], memory: int | None) -> Arrivals:
        return read([Request(array.first, box) for array, box in requests], memory)

    def fits(self, target: Target) -> bool:
        """Whether the target has the same replicas on this host as the saved array had."""
        if self.shards is None:
            return self.positions == local_rows(target, self.shape)
        if target.sharding is None or target.copies:
            return False
        return (
            shardings.placement_of(target.sharding, self.shape).shards == self.shards
            and shardings.local_shard_numbers(target.sharding, self.shape) == self.positions
        )


def local_rows(target: Target, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns this host's rows along the target's device axis, which `shape` lacks."""
    if not target.copies or target.sharding is None:
        return tuple(range(target.copies or 0))
    held = shardings.local_boxes(target.sharding, (target.copies, *shape)).values()
    return tuple(sorted({row for box in held for row in range(*box[0])}))


class ReplicaAssembly(Assembly):
    """Builds a target that the replicas fit. `stacked` has their values along a new first axis."""

    __slots__ = ("_positions",)

    def __init__(
        self, replicas: Replicas, stacked: LazyArray, target: Target, put: internals.UncommittedPut
    ) -> None:
        super().__init__(replicas, target, None, put)
        self._positions = replicas.positions
        rest = whole(stacked.shape[1:])
        self.requests = [Request(stacked, ((n, n + 1), *rest)) for n in range(len(replicas.values))]

    def _from_host(self, held: dict[Box | None, Array]) -> Any:
        values = [held[request.box][0, ...] for request in self.requests]
        if self.target.copies:
            return self._from_rows(dict(zip(self._positions, values, strict=True)))
        sharding = self.target.sharding
        devices = shardings.local_boxes(sharding, self.shape)
        places = [shardings.on_one_of(sharding, device) for device in devices]
        with programs.apart_from_the_callers():
            shards = jax.device_put(values, places)
        return jax.make_array_from_single_device_arrays(
            self.shape, sharding, shards, dtype=self.target.dtype
        )

    def _from_rows(self, rows: dict[int, Array]) -> Any:
        target = self.target
        if target.sharding is None:
            return self._unsharded(np.stack(list(rows.values()), dtype=target.dtype))

        def shard(index: Any) -> Array:
            (start, stop), *rest = boxes.from_slices(index, self.shape)
            return np.stack([rows[row][box_index(tuple(rest))] for row in range(start, stop)])

        return jax.make_array_from_callback(self.shape, target.sharding, shard, dtype=target.dtype)
