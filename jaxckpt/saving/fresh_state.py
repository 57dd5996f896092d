"""Tells which arrays of a new run's first state are finite, as no checkpoint records that yet.

It looks only at the first values of one local shard, so that it is cheap and needs no other host.
Those are enough to tell weights from a buffer that starts as NaN.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt.arrays import boxes
from jaxckpt.buffers import Array
from jaxckpt.devices.programs import allowing_transfers
from jaxckpt.gc_pause import collection_paused
from jaxckpt.tree.flatten import Flat

_SAMPLE_ITEMS = 1 << 14


def finite_arrays(state: Any) -> set[str]:
    """Returns the names of the float arrays that start finite. Abstract leaves are left out."""
    names = set()
    with collection_paused(), allowing_transfers():
        for leaf in Flat(state).leaves:
            sample = _first_values(leaf.value)
            if sample is not None and np.isfinite(sample).all():
                names.add(leaf.name)
    return names


def _first_values(value: Any) -> Array | None:
    """Returns None for a leaf that is no float array, or has no values that this host can read."""
    if not isinstance(value, jax.Array | np.ndarray):
        return None
    if not value.size or not jnp.issubdtype(value.dtype, jnp.floating):
        return None
    if isinstance(value, jax.Array):
        if value.is_deleted() or not value.sharding.addressable_devices:
            return None
        value = value.addressable_data(0)
        (device,) = value.devices()
        if device.platform == "cpu" or value.size <= _SAMPLE_ITEMS:
            value = np.asarray(value)  # Slicing it on the device would compile a program.
        elif value.sharding.memory_kind != "device":
            return None
    first_part = next(boxes.split(boxes.whole(value.shape), _SAMPLE_ITEMS))
    return np.asarray(value[boxes.box_index(first_part)])
