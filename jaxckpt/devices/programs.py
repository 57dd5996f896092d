"""The little programs that checkpointing runs on the devices. All of them keep every bit.

XLA widens floats of 16 bits or less even to move them, which changes NaN payloads, and garbles some
small dtypes. So those go as their carrier: an unsigned integer with their bytes in NumPy.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxckpt import jax_versions
from jaxckpt.arrays.dtypes import bits_of, is_float, is_packed, is_small
from jaxckpt.buffers import Array

_Words = TypeVar("_Words", jax.Array, Array)

_SEEDS = (0x243F6A88, 0xB7E15162)
_WORDS_AT_A_TIME = 1 << 16


@contextlib.contextmanager
def apart_from_the_callers(device: Any = None) -> Iterator[None]:
    """The caller's active mesh would claim our arrays, and its guard refuse our transfers.

    `device` is for arrays that are to stay uncommitted.
    """
    default = contextlib.nullcontext() if device is None else jax.default_device(device)
    with jax_versions.no_active_mesh(), allowing_transfers(), default:
        yield


@contextlib.contextmanager
def allowing_transfers() -> Iterator[None]:
    """Lifts `jax.transfer_guard` in this thread: to save or restore is to ask for transfers."""
    with jax.transfer_guard_host_to_device("allow"), jax.transfer_guard_device_to_host("allow"):
        yield


def carrier_of(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Returns the type in which values are moved: unsigned if XLA would not keep their bits."""
    is_at_risk = is_small(dtype) or (is_float(dtype) and dtype.itemsize == 2)
    return np.dtype(f"uint{8 * dtype.itemsize}") if is_at_risk else dtype


@jax.jit
def as_carrier(array: jax.Array) -> jax.Array:
    if (carrier := carrier_of(array.dtype)) == array.dtype:
        return array
    return lax.bitcast_convert_type(array, _unsigned(array.dtype)).astype(carrier)


@functools.partial(jax.jit, static_argnums=1)
def from_carrier(array: jax.Array, dtype: np.dtype[Any]) -> jax.Array:
    """In a program of its own: within one, XLA would cancel it against `as_carrier`."""
    return lax.bitcast_convert_type(array.astype(_unsigned(dtype)), dtype)


def cut_each(
    shards: Sequence[jax.Array], table: jax.Array, shapes: Sequence[tuple[int, ...]]
) -> list[jax.Array]:
    """A kernel that copies a box of each shard, as its carrier. The table has the boxes' starts."""
    return [
        lax.dynamic_slice(as_carrier(shard), list(table[slot, 1 : 1 + shard.ndim]), shape)
        for slot, (shard, shape) in enumerate(zip(shards, shapes, strict=True))
    ]


@functools.partial(jax.jit, donate_argnums=0)
def pasted(array: jax.Array, part: jax.Array, starts: list[int]) -> jax.Array:
    return lax.dynamic_update_slice(array, part, starts)


def digest_each(shards: Sequence[jax.Array], table: jax.Array, rows: Sequence[int]) -> jax.Array:
    """A kernel that digests each wanted shard in that many rows, and returns all rows in one."""
    found = [
        lax.cond(
            table[slot, 0] == 1,
            functools.partial(_digests, rows=count),
            functools.partial(_no_digests, rows=count),
            shard,
        )
        for slot, (shard, count) in enumerate(zip(shards, rows, strict=True))
    ]
    return jnp.concatenate(found)


def _no_digests(array: jax.Array, rows: int) -> jax.Array:
    return jnp.zeros((rows, 2), np.uint32)


def _digests(array: jax.Array, rows: int) -> jax.Array:
    """64 bits for each of that many equal runs of the array, which depend on every bit's place."""
    if jnp.iscomplexobj(array):
        array = jnp.stack([array.real, array.imag], axis=-1)
    array = array.astype(np.uint8) if array.dtype == bool else as_carrier(array)
    words = lax.bitcast_convert_type(array, np.dtype(f"uint{8 * min(array.itemsize, 4)}"))
    words = words.astype(np.uint32).reshape(rows, -1)
    places = lax.broadcasted_iota(np.uint32, words.shape, 1)
    terms = [_mixed(words ^ _mixed(places + np.uint32(seed))) for seed in _SEEDS]
    # One reduction for both sums reads the array once, and compiles in half the time.
    zeros = [np.uint32(0)] * len(terms)
    sums = lax.reduce(terms, zeros, lambda one, other: list(map(lax.add, one, other)), [1])
    return jnp.stack(sums, axis=1)


def digests_in_numpy(values: Array, rows: int) -> Array:
    """Computes on the host exactly what `digest_each` does for one shard.

    Hosts compare their digests, so one whose devices refuse must arrive at the same numbers.
    """
    word = np.dtype(f"uint{8 * min(values.itemsize, 4)}")
    words = np.ascontiguousarray(values).reshape(-1).view(word).reshape(rows, -1)
    sums = np.zeros((rows, len(_SEEDS)), np.uint32)
    for start in range(0, words.shape[1], _WORDS_AT_A_TIME):
        run = words[:, start : start + _WORDS_AT_A_TIME].astype(np.uint32)
        if is_packed(values.dtype):
            run &= np.uint32((1 << bits_of(values.dtype)) - 1)
        places = np.arange(start, start + run.shape[1]).astype(np.uint32)
        for column, seed in enumerate(_SEEDS):
            terms = _mixed(run ^ _mixed(places + np.uint32(seed)))
            sums[:, column] += terms.sum(axis=1, dtype=np.uint32)
    return sums


def _mixed(words: _Words) -> _Words:
    """A one-to-one map in which each bit changes about half of the others."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        words = (words ^ (words >> shift)) * np.uint32(factor)
    mixed: _Words = words ^ (words >> 16)
    return mixed


def _unsigned(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(f"uint{bits_of(dtype)}")
