"""Moves arrays between hosts, bit for bit. All hosts call these together, on the calling thread."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from jaxckpt.buffers import MIB, Bytes, as_bytes
from jaxckpt.devices.fetch import regions_held
from jaxckpt.errors import UnsupportedError
from jaxckpt.tree import regions
from jaxckpt.tree.dtypes import is_small

_BROADCAST_SIZE = 16 * MIB


def broadcast(data: Bytes) -> None:
    """Overwrites `data` with host 0's."""
    for start in range(0, data.size, _BROADCAST_SIZE):
        part = data[start : start + _BROADCAST_SIZE]
        # The broadcast is a sum with zeros, exact only for integers. Few sizes mean few compiles.
        words = np.zeros(max(1 << 14, 1 << (part.size - 1).bit_length()) // 4, np.uint32)
        as_bytes(words)[: part.size] = part
        received = np.asarray(multihost_utils.broadcast_one_to_all(words))
        part[:] = as_bytes(received)[: part.size]


def as_uint8(array: jax.Array) -> jax.Array:
    """An array of a small dtype as NumPy holds it, a byte for each value. It runs no collective."""
    shards = [
        jax.device_put(np.asarray(shard.data).view(np.uint8), shard.device)
        for shard in array.addressable_shards
    ]
    return jax.make_array_from_single_device_arrays(
        array.shape, array.sharding, shards, dtype=np.uint8
    )


def replicate(array: jax.Array) -> jax.Array:
    """The whole array on each of its devices. Small dtypes come as uint8: XLA garbles some."""
    sharding = array.sharding
    if not isinstance(sharding, jax.NamedSharding):
        raise UnsupportedError(f"gather=True cannot gather an array on {sharding}.")
    return reshard(
        as_uint8(array) if is_small(array.dtype) else array,
        jax.NamedSharding(sharding.mesh, jax.P()),
    )


def reshard(array: jax.Array, sharding: jax.NamedSharding) -> jax.Array:
    # XLA widens 16-bit floats to move them, which changes NaN payloads. So they go as integers,
    # cast in programs of their own, as within one it would cancel the two casts.
    dtype = array.dtype
    as_integers = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize == 2
    if as_integers:
        array = jax.lax.bitcast_convert_type(array, np.uint16)
    with jax.set_mesh(sharding.mesh):  # type: ignore[arg-type]
        moved: jax.Array = jax.jit(_unchanged, out_shardings=sharding)(array)
    return jax.lax.bitcast_convert_type(moved, dtype) if as_integers else moved


@functools.lru_cache(maxsize=1024)
def by_rows(sharding: jax.sharding.Sharding, shape: tuple[int, ...]) -> jax.NamedSharding | None:
    """A sharding of the first axis on the same mesh, if it lets hosts read far fewer rows."""
    if (
        not isinstance(sharding, jax.NamedSharding)
        or len(shape) < 2
        or shape[0] % sharding.num_devices
    ):
        return None
    if sharding.memory_kind not in (None, "device"):
        return None
    devices: Any = sharding.device_set
    first = regions_held(sharding, shape, min(device.process_index for device in devices))
    rows = sum(stop - start for start, stop in {region[0] for region in first})
    if rows * np.prod(shape[1:]) < 1.25 * sum(map(regions.volume, first)):
        return None
    return jax.NamedSharding(sharding.mesh, jax.P(sharding.mesh.axis_names))


def _unchanged(array: jax.Array) -> jax.Array:
    return array
