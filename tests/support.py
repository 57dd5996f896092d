"""Helpers for the tests of the core."""

import contextlib
import struct

import jax
import numpy as np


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
    compiles = []

    def listen(event, duration, **_):
        if "backend_compile" in event:
            compiles.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield compiles
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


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
