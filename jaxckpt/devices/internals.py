"""The two things that placing arrays needs from JAX and that have no public name."""

from typing import Any

import jax
import numpy as np

from jaxckpt.buffers import Array


def weakly_typed(array: jax.Array) -> jax.Array:
    """The same values with `weak_type` set. Without it, a jitted step would compile again."""
    from jax._src.lax.lax import _convert_element_type

    weak: jax.Array = _convert_element_type(array, array.dtype, weak_type=True)
    return weak


class UncommittedPut:
    """`jax.device_put(values)`, at a quarter of its cost for each small array."""

    def __init__(self) -> None:
        self._put: Any = None
        self._sharding: Any = None
        self._devices: list[Any] = []
        self._avals: dict[tuple[tuple[int, ...], np.dtype[Any]], Any] = {}

    def __call__(self, values: Array) -> jax.Array:
        aval = self._avals.get((values.shape, values.dtype))
        if aval is not None and self._put is not None:
            try:
                return self._put(aval, self._sharding, [values], self._devices, False)  # type: ignore[no-any-return]
            except TypeError:  # A later JAX may change the private call. The public one remains.
                self._put = None
        array: Any = jax.device_put(values)
        if not self._avals:
            self._put = getattr(
                getattr(jax._src.interpreters, "pxla", None), "batched_device_put", None
            )
            self._sharding, self._devices = array.sharding, list(array.devices())
        self._avals[values.shape, values.dtype] = array.aval
        return array  # type: ignore[no-any-return]
