"""The two things that placing arrays needs from JAX and that have no public name."""

from typing import Any

import jax
import numpy as np

from jaxckpt.buffers import Array
from jaxckpt.devices.programs import apart_from_the_callers


def weakly_typed(array: Any) -> jax.Array:
    """The same buffers with `weak_type` set. Without it, a jitted step would compile again."""
    shards = [shard.data for shard in array.addressable_shards]
    weak = array.aval.update(weak_type=True)
    return type(array)(weak, array.sharding, shards, committed=array.committed, _skip_checks=True)  # type: ignore[no-any-return]


class UncommittedPut:
    """`jax.device_put(values)` with that default device, at a quarter of its cost."""

    def __init__(self) -> None:
        self._put: Any = getattr(
            getattr(jax._src.interpreters, "pxla", None), "batched_device_put", None
        )
        self._known: dict[tuple[tuple[int, ...], np.dtype[Any], Any], tuple[Any, Any, Any]] = {}

    def __call__(self, values: Array, device: Any) -> jax.Array:
        key = values.shape, values.dtype, device
        if self._put is not None and (known := self._known.get(key)):
            try:
                return self._put(known[0], known[1], [values], known[2], False)  # type: ignore[no-any-return]
            except TypeError:  # A later JAX may change the private call. The public one remains.
                self._put = None
        with apart_from_the_callers(device):
            array: Any = jax.device_put(values)
        self._known[key] = array.aval, array.sharding, list(array.devices())
        return array  # type: ignore[no-any-return]
