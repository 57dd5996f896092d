"""A save finds every NaN and infinity, and records the leaves that hold them."""

import json

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jaxckpt
from jaxckpt import Checkpointer, PerHost
from jaxckpt.arrays.dtypes import is_float
from jaxckpt.buffers import MIB
from jaxckpt.format.scanning import is_finite
from jaxckpt.storage import direct_io, local
from tests.cluster.simulation import simulated_job

EXTRA_FLOATS = [name for name in dir(ml_dtypes) if name.startswith(("float", "bfloat"))]
NARROW_FLOATS = [np.dtype("float16"), *(np.dtype(getattr(ml_dtypes, n)) for n in EXTRA_FLOATS)]


def recorded(folder):
    """For each leaf: its blocks with NaN, those with only infinity, and if it was finite before."""
    manifest = json.loads((folder / "manifest.json").read_bytes())
    return {name: tuple(found) for name, *found in manifest["nonfinite"]}


@pytest.mark.parametrize("dtype", NARROW_FLOATS, ids=str)
def test_the_scan_agrees_with_numpy_on_every_value_of_a_narrow_float(dtype):
    assert is_float(dtype)
    every = np.arange(1 << ml_dtypes.finfo(dtype).bits, dtype=f"u{dtype.itemsize}").view(dtype)
    with np.errstate(invalid="ignore"):
        are_finite = np.isfinite(every.astype("float32"))
    finite = every[are_finite]
    assert is_finite(finite.view("u1"), dtype)
    extremes = np.array([finite.min(), finite.max(), finite[0]])
    for value in every[~are_finite]:
        assert not is_finite(np.append(extremes, value).view("u1"), dtype)


@pytest.mark.parametrize(
    "dtype",
    ["float32", ">f4", "float64", "longdouble", "complex64", ">c8", "complex128", "bfloat16"],
)
def test_one_value_is_found_at_either_end_of_an_array_of_any_size(tmp_path, dtype):
    state, expected = {}, {}
    for size in (1, 1000, 300_001):
        for value in (np.nan, -np.nan, np.inf, -np.inf, 3e38):
            for place in (0, -1):
                name = f"{size} {np.copysign(1, value)} {value} {place}"
                state[name] = np.linspace(-1e38, 1e38, size).astype(jnp.dtype(dtype))
                state[name][place] = value
                if not np.isfinite(value):
                    expected[name] = (1, 0, False) if np.isnan(value) else (0, 1, False)
    jaxckpt.save(tmp_path, state)
    assert recorded(tmp_path) == expected


def test_blocks_are_counted_wherever_the_array_lies_in_memory(tmp_path):
    for offset in (0, 1, 64, 4000):
        values = np.zeros(16 * MIB + offset, "u1")[offset:].view("float32")
        blocks = values.reshape(16, -1)
        blocks[0, 0] = blocks[3, -1] = blocks[4, 0] = blocks[4, 99] = blocks[15, -1] = np.nan
        blocks[4, 5] = blocks[9, -1] = -np.inf
        jaxckpt.save(tmp_path, {"w": values}, overwrite=True)
        assert recorded(tmp_path) == {"w": (4, 1, False)}


def test_only_the_leaves_with_nan_are_named_among_thousands(tmp_path):
    state = {f"w{n}": np.ones(100, "float32" if n % 2 else "float16") for n in range(3000)}
    state["w7"][99] = state["w2998"][0] = np.nan
    state |= {"bits": np.full(9, -1), "loss": float("inf"), "phase": np.complex64(1j * np.nan)}
    jaxckpt.save(tmp_path, state)
    with_nan = dict.fromkeys(["w7", "w2998", "phase"], (1, 0, False))
    assert recorded(tmp_path) == with_nan | {"loss": (0, 1, False)}


@pytest.mark.parametrize("options", [{}, {"staging": "device"}, {"host_memory": 2 * MIB}], ids=str)
def test_every_way_of_staging_scans(tmp_path, each_kind_of_device, options):
    with Checkpointer(tmp_path, **options) as ckpt:
        ckpt.save(1, {"w": jnp.ones(MIB)})
        ckpt.save(2, {"w": jnp.ones(MIB).at[777_777].set(jnp.nan)})
    assert recorded(tmp_path / "step_00000002") == {"w": (1, 0, True)}


def test_a_nan_on_one_replica_or_one_host_counts_for_its_leaf(tmp_path):
    rows = np.ones((jax.local_device_count(), 3), "float32")
    with Checkpointer(tmp_path / "pmap", replicated=True) as ckpt:
        ckpt.save(1, {"stats": jax.pmap(lambda x: x)(rows)})
        rows[-1, 0] = np.nan
        ckpt.save(2, {"stats": jax.pmap(lambda x: x)(rows)})
    assert recorded(tmp_path / "pmap/step_00000002") == {"stats": (1, 0, True)}

    def save(host, ckpt):
        for step in (1, 2):
            values = np.full(3, np.nan if (step, host) == (2, 1) else 1.0)
            ckpt.save(step, {"plain": values, "own": PerHost({"buffer": values})})
        ckpt.close()

    simulated_job(2, tmp_path / "pod")[1](save)
    found = recorded(tmp_path / "pod/step_00000002")
    assert found == {"plain": (1, 0, True), "own/buffer": (1, 0, True)}


@pytest.mark.parametrize(("is_direct", "longest"), [(True, 4 * MIB), (False, MIB)])
def test_direct_writes_stay_long_and_are_scanned_too(tmp_path, monkeypatch, is_direct, longest):
    sizes, add = [], direct_io._Writer.add
    monkeypatch.setattr(local, "goes_direct", lambda device: is_direct)
    monkeypatch.setattr(
        direct_io._Writer,
        "add",
        lambda writer, chunk: sizes.append(chunk.size) or add(writer, chunk),
    )
    values = np.arange(4 * MIB, dtype="float32")
    values[-1] = np.nan
    jaxckpt.save(tmp_path, {"w": values})
    assert max(sizes) == longest and recorded(tmp_path) == {"w": (1, 0, False)}
    assert jaxckpt.load(tmp_path)["w"].tobytes() == values.tobytes()
