"""Helpers for the tests of the core."""

import contextlib
import ctypes
import gc
import re
import struct
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

from jaxckpt.arrays.dtypes import bits_of, dtype_named

set_mesh = getattr(jax, "set_mesh", None) or jax.sharding.use_mesh
needs_refs = pytest.mark.skipif(not hasattr(jax, "Ref"), reason="needs jax.Ref")


def skip_without_dtype(name):
    if dtype_named(name) is None:
        pytest.skip(f"needs an ml_dtypes that has {name}")


def nnx_data(value):
    """Earlier NNX looks into every attribute, and has no such mark."""
    from flax import nnx

    return nnx.data(value) if hasattr(nnx, "data") else value


def array_of(variable):
    """An earlier `nnx.state` holds no variables, but boxes that cannot be indexed."""
    return variable[...] if hasattr(type(variable), "__getitem__") else variable.value


def nnx_update(optimizer, model, grads):
    """An earlier optimizer holds its model."""
    optimizer.update(*(() if hasattr(optimizer, "model") else (model,)), grads)


def bits(leaf):
    """A value that is equal for two leaves only if they have the same type, shape and bits."""
    if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return str(leaf.dtype), bits(jax.random.key_data(leaf))
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        values = np.asarray(leaf)
        return values.dtype, values.shape, values.tobytes()
    if isinstance(leaf, float | complex):
        return type(leaf), struct.pack("dd", leaf.real, leaf.imag)
    return type(leaf), leaf


def assert_same(actual, expected):
    """The same containers, keys in the same order, and the same bits."""
    if type(expected) in (dict, list, tuple):
        assert type(actual) is type(expected)
        if isinstance(expected, dict):
            assert [bits(key) for key in actual] == [bits(key) for key in expected]
            actual, expected = actual.values(), expected.values()
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other)
    else:
        assert jax.tree.structure(actual) == jax.tree.structure(expected)
        assert list(map(bits, jax.tree.leaves(actual))) == list(
            map(bits, jax.tree.leaves(expected))
        )


def flip_bit(path, position=-1):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def array_file(folder):
    return sorted(folder.glob("arrays-*.safetensors"))[-1]


@contextlib.contextmanager
def counting_compiles():
    """Yields a list that gets an item for each compilation."""
    compiles, is_counting = [], True

    def listen(event, duration, **_):
        if is_counting and "backend_compile" in event:
            compiles.append(event)

    # Earlier JAX has no way to take a listener off.
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield compiles
    finally:
        is_counting = False


@contextlib.contextmanager
def counting_reads():
    """Yields a list that gets the size of each read of array data from a local file."""
    from jaxckpt.storage import local

    sizes, original = [], local._LocalSource.read_into

    def read_into(source, offset, buffer):
        if source.location.name.endswith(".safetensors"):
            sizes.append(buffer.size)
        original(source, offset, buffer)

    local._LocalSource.read_into = read_into
    try:
        yield sizes
    finally:
        local._LocalSource.read_into = original


@contextlib.contextmanager
def as_accelerators(platform="gpu", **changes):
    """CPU devices then take a GPU's way or a TPU's, with `changes` to its `Platform`."""
    from jaxckpt.devices import platforms, shardings

    way = platforms.BY_NAME[platform]._replace(**changes)
    try:
        with mock.patch.dict(platforms.BY_NAME, cpu=way):
            shardings.is_host_memory.cache_clear()
            yield
    finally:
        shardings.is_host_memory.cache_clear()


def like_real_state(random, shape, dtype, earlier=()):
    """Random bits, or what real states are full of: zeros, a constant, or a copy of another."""
    dtype = np.dtype(dtype)
    twins = [each for each in earlier if (each.shape, each.dtype) == (shape, dtype)]
    kind = random.choice(["random", "zeros", "constant", "twin"])
    if kind == "twin" and twins:
        return twins[random.integers(len(twins))]
    if kind in ("zeros", "constant"):
        return np.full(shape, kind == "constant").astype(dtype)
    return random_bits(random, shape, dtype)


def random_bits(random, shape, dtype):
    """Floats among them are NaN with any payload."""
    dtype = np.dtype(dtype)
    most = 2 if dtype.kind == "b" else 1 << min(8, bits_of(dtype))
    data = random.integers(most, size=int(np.prod(shape)) * dtype.itemsize, dtype="u1")
    return data.view(dtype).reshape(shape)


def peak_rise(work):
    """By how many MiB `work()` raises the peak resident size, and its result."""

    def read(field):
        return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])

    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # Else memory that was freed is used again unseen.
    Path("/proc/self/clear_refs").write_text("5")
    before = read("VmRSS")
    result = jax.block_until_ready(work())
    return (read("VmHWM") - before) / 1024, result
