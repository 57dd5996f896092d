"""Tells which arrays of a new run's first state are finite, as no checkpoint records that yet.

It looks only at the first values of one local shard, so that it is cheap and needs no other host.
Those are enough to tell weights from a buffer that starts as NaN.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt.arrays import boxes
from jaxckpt.arrays.boxes import Box
from jaxckpt.buffers import Array
from jaxckpt.devices import sending, shardings
from jaxckpt.devices.moves import MOST_CUT_AT_ONCE, Move
from jaxckpt.devices.transfers import host_values, lies_as_in_numpy
from jaxckpt.gc_pause import collection_paused
from jaxckpt.tree.flatten import Flat

_SAMPLE_ITEMS = 1 << 14


def finite_arrays(state: Any) -> set[str]:
    """Returns the names of the float arrays that start finite. Abstract leaves are left out.

    On accelerators it compiles one program, which cuts the samples of all shapes.
    """
    is_finite: dict[str, bool] = {}
    moves: list[Move] = []

    def take(arrivals: list[sending.Arrival]) -> None:
        for move, values, _ in arrivals:
            name = leaves[move.request_indices[0]].name
            is_finite[name] = _starts_finite(values.view(move.shard.dtype))

    with collection_paused():
        leaves = [leaf for leaf in Flat(state).leaves if _has_local_floats(leaf.value)]
        for index, leaf in enumerate(leaves):
            if isinstance(leaf.value, np.ndarray):
                is_finite[leaf.name] = _starts_finite(leaf.value)
                continue
            shard = leaf.value.addressable_data(0)
            if lies_as_in_numpy(shard):
                is_finite[leaf.name] = _starts_finite(host_values(shard))
            elif shard.size <= _SAMPLE_ITEMS or not shardings.is_offloaded(shard.sharding):
                box = _first_box(shard.shape)
                moves.append(Move(box, boxes.whole(shard.shape), [shard], [shard], [index]))
        if moves:
            sending.to_the_host(moves, take, MOST_CUT_AT_ONCE, is_streaming=False)
    return {name for name, finite in is_finite.items() if finite}


def _has_local_floats(value: Any) -> bool:
    if not isinstance(value, jax.Array | np.ndarray):
        return False
    if not value.size or not jnp.issubdtype(value.dtype, jnp.floating):
        return False
    if isinstance(value, np.ndarray):
        return True
    return not value.is_deleted() and bool(value.sharding.addressable_devices)


def _first_box(shape: tuple[int, ...]) -> Box:
    return next(boxes.split(boxes.whole(shape), _SAMPLE_ITEMS))


def _starts_finite(values: Array) -> bool:
    sample = np.asarray(values[boxes.box_index(_first_box(values.shape))])
    with np.errstate(invalid="ignore"):  # A signalling NaN.
        return bool(np.isfinite(sample).all())
