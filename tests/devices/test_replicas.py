"""Rows of `pmap` state and JAX's replicas that differ are each stored, and each comes back."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxckpt
from jaxckpt import Checkpointer, MismatchError
from jaxckpt.compat import byol, stylegan2
from tests.support import assert_same, bits, counting_compiles, random_bits

DEVICES = jax.local_device_count()


def saved(run, state, **options):
    with Checkpointer(run, **options) as checkpointer:
        checkpointer.save(1, state)
    return run


def resumed(run, like, replicated=False, **options):
    with Checkpointer(run, replicated=replicated) as checkpointer:
        state, step = checkpointer.resume(like, **options)
        if "on_resize" not in options:
            checkpointer.save(step, state)  # It raises if any replica has other values.
    return state


def pmap_state(seed, devices=DEVICES):
    def of_replica(index):
        return {
            "w": jnp.full(50_000, seed, "f4"),
            "statistics": jnp.full((2, 3), seed * (index // 2) + 0.5, "bfloat16"),
            "weak": jax.lax.select(index * seed > 0, 1.0, 2.0),
            "count": index * seed,
            "key": jax.random.key(index * seed),
            "legacy key": jax.random.PRNGKey(index * seed),
        }

    return jax.pmap(of_replica)(np.arange(devices)) | {"epoch": seed}


@pytest.mark.usefixtures("each_kind_of_device")
def test_each_row_of_pmap_state_comes_back_and_equal_rows_are_stored_once(tmp_path):
    state, step = pmap_state(3), jax.pmap(lambda state: state["count"] + state["weak"])
    restored = resumed(saved(tmp_path, state, replicated=True), pmap_state(0), replicated=True)
    assert_same(restored, state)
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.*")) < 1.2 * state["w"][0].nbytes
    del state["epoch"], restored["epoch"]
    step(state)
    with counting_compiles() as compiles:
        step(restored)
    assert not compiles


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
def test_rows_come_back_that_are_not_on_a_device_each(tmp_path, place):
    rows = random_bits(np.random.default_rng(0), (DEVICES, 5), "f4")
    state = {"counts": place(np.arange(DEVICES, dtype="i4")), "rows": place(rows)}
    like = jax.tree.map(lambda each: place(np.zeros_like(each)), state)
    assert_same(resumed(saved(tmp_path, state, replicated=True), like, replicated=True), state)


def test_load_and_the_drop_ins_give_the_first_row(tmp_path):
    state = pmap_state(3)
    for name in ("folder", "file.safetensors"):
        jaxckpt.save(tmp_path / name, state, replicated=True)
        loaded = jaxckpt.load(tmp_path / name, pmap_state(0), replicated=True)
        assert loaded["count"].tolist() == [0] * DEVICES
        with Checkpointer(tmp_path / name, replicated=True, read_only=True) as checkpointer:
            assert_same(checkpointer.resume(pmap_state(0))[0], state)
    for _ in range(2):
        ckpt = byol.Checkpointer(True, tmp_path, 300, "byol.pkl")
        ckpt.maybe_save_checkpoint(state, 7, jax.random.key(0), is_final=True)
        assert ckpt.maybe_load_checkpoint()[0]["count"].tolist() == [0] * DEVICES
        stylegan2.save_checkpoint(tmp_path / "gan", state, state, 1.0, state["weak"], None, 7, 1)
        assert stylegan2.load_checkpoint(tmp_path / "gan")["state_G"]["count"] == 0


def test_on_fewer_devices_floats_take_the_first_row_and_the_rest_need_on_resize(tmp_path):
    run, like = saved(tmp_path, pmap_state(3), replicated=True), pmap_state(5, devices=2)
    with pytest.raises(MismatchError, match=r"\n  count .*\n  key .*\n  legacy key .*\nResume"):
        resumed(run, like, replicated=True)
    first = jax.tree.map(lambda rows: rows[np.array([0, 0])], pmap_state(3) | {"epoch": None})
    own = {name: like[name] for name in ("count", "key", "legacy key")}
    for on_resize, expected in ("first", first), ("reset", first | own):
        state = resumed(run, like, replicated=True, on_resize=on_resize)
        assert_same(sorted((state | {"epoch": None}).items()), sorted(expected.items()))
    for on_resize, counts in (lambda rows: rows[-1], [9, 9]), (lambda r: jnp.stack(r[1:3]), [3, 6]):
        state = resumed(run, like, replicated=True, on_resize=on_resize)
        assert state["count"].tolist() == counts
        assert_same(state["key"], jax.vmap(jax.random.key)(jnp.array(counts)))


def drifted(values, spec, drift, devices=(2, 2)):
    """An array that JAX takes for replicated, though each device has added `drift(its id)`."""
    # As on a TPU, the mesh does not have the devices in the order of their numbers.
    order = [1, 0, 3, 2][: np.prod(devices)]
    mesh = Mesh(np.array(jax.devices())[order].reshape(devices), ("data", "model"))
    sharding = NamedSharding(mesh, PartitionSpec(*spec))
    shards = [
        jax.device_put(values[index] + values.dtype.type(drift(device.id)), device)
        for device, index in sharding.addressable_devices_indices_map(values.shape).items()
    ]
    return jax.make_array_from_single_device_arrays(values.shape, sharding, shards)


def on_each_device(state):
    arrays = state | {"key": jax.random.key_data(state["key"])}
    return {
        name: (
            array.sharding,
            [(each.device, bits(each.data)) for each in array.addressable_shards],
        )
        for name, array in arrays.items()
    }


def jit_state(drift, **options):
    table = np.arange(24, dtype="i4").reshape(4, 6)
    return {
        "w": drifted(np.ones(50_000, "f4"), (), lambda _: drift(1), **options),
        "statistics": drifted(table.astype("bfloat16"), (), drift, **options),
        "columns": drifted(table, (None, "model"), drift, **options),
        "key": jax.random.wrap_key_data(drifted(np.zeros(2, "u4"), (), drift, **options)),
    }


@pytest.mark.usefixtures("each_kind_of_device")
def test_replicas_that_have_drifted_apart_each_come_back(tmp_path):
    state = jit_state(lambda device: device % 3)
    restored = resumed(saved(tmp_path, state), jit_state(lambda _: 9))
    assert on_each_device(restored) == on_each_device(state)
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.*")) < 1.2 * state["w"].nbytes
    assert jaxckpt.load(tmp_path)["statistics"][0, 0] == 1


def test_on_another_mesh_a_function_gets_each_replica_whole(tmp_path):
    run = saved(tmp_path, jit_state(lambda device: 100 * (device // 2)))
    like = jit_state(lambda _: 0, devices=(1, 2))
    with pytest.raises(MismatchError, match=r"replica:\n  columns .*\n  key .*\nResume"):
        resumed(run, like)
    state = resumed(run, like, on_resize=lambda replicas: replicas[-1])
    assert_same(np.asarray(state["columns"]), np.asarray(like["columns"]) + 100)
    assert_same(state["statistics"], like["statistics"])
