"""What a job of several processes saves and restores. Each `on_*` function runs on every host."""

import shutil
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxckpt
from jaxckpt import Checkpointer, Keep, PerHost
from jaxckpt.arrays.dtypes import dtype_named
from jaxckpt.cluster import Cluster
from tests.cluster.pod import run_pod
from tests.support import (
    array_file,
    as_accelerators,
    assert_same,
    bits,
    counting_compiles,
    counting_reads,
    flip_bit,
)

pytestmark = pytest.mark.slow
AWKWARD = np.array([0x80000000, 1, 0x7FC01234, 0xFF800001], np.uint32).view("f4")


def shard(values, *spec, axis_type=AxisType.Auto):
    mesh = jax.make_mesh((jax.process_count(), 2), ("host", "device"), axis_types=(axis_type,) * 2)
    return jax.make_array_from_callback(
        values.shape, NamedSharding(mesh, PartitionSpec(*spec)), lambda index: values[index]
    )


def assert_holds(array, values):
    for part in array.addressable_shards:
        assert bits(part.data) == bits(values[part.index])


def on_replicated_hosts(host, folder):
    def make(step):
        tree = {"w": np.roll(AWKWARD, step), "step": np.int32(step), "key": jax.random.key(step)}
        return {
            "pmap": jax.pmap(lambda _: tree)(np.arange(2)),
            "jit": shard(np.roll(AWKWARD, step)),
            "wide": np.full(5 << 20, step + 2**40),
            "own": PerHost({"at": 100 * step + host, "order": np.arange(host + 1) + step}),
        }

    for name in ("shared", f"disk of host {host}"):
        with Checkpointer(Path(folder, name), replicated=["pmap"]) as checkpointer:
            assert checkpointer.resume(make(0))[1] == 0
            checkpointer.save(1, make(1))
            checkpointer.save(2, make(2))
            assert checkpointer.steps() == [1, 2]
            state, step = checkpointer.resume(make(0))
            assert step == 2
            assert_same(state, make(2))
            assert len(state["pmap"]["w"].devices()) == 2
            checkpointer.save(
                2, state, metrics={"loss": shard(np.ones(6, "f4"), ("host", "device"))}
            )
            checkpointer.wait()
            if host == 0:
                flip_bit(array_file(Path(folder, name, "step_00000002")))
            assert_same(checkpointer.resume(make(0)), (make(1), 1))
            assert [each["at"] for each in checkpointer.restore(only="own").state] == [
                100,
                101,
                102,
            ]
    assert host == 0 or not Path(folder, f"disk of host {host}").exists()

    if host == 1:
        alone = {"own": PerHost(7), "jit": shard(AWKWARD)}
        with as_accelerators():  # The replicas are then compared by a program on the devices.
            jaxckpt.save(Path(folder, "one shot"), alone)
        assert_same(jaxckpt.load(Path(folder, "one shot"), alone), alone)
        with Checkpointer(Path(folder, "alone"), coordinate=False, every_secs=0) as checkpointer:
            assert checkpointer.maybe_save(1, alone)
            assert_same(checkpointer.resume(alone), (alone, 1))
        with pytest.raises(jaxckpt.UnsupportedError, match="does not hold all"):
            jaxckpt.save(Path(folder, "refused"), shard(np.ones(6, "f4"), "host"))

    with Checkpointer(Path(folder, "keys"), replicated=True) as checkpointer:
        checkpointer.save(1, keys := jax.pmap(jax.random.key)(np.full(2, host)))
        assert_same(checkpointer.resume(jax.pmap(jax.random.key)(np.full(2, 9))), (keys, 1))


def test_replicated_state_restores_exactly_on_three_hosts_with_or_without_a_shared_disk(tmp_path):
    run_pod(3, on_replicated_hosts, tmp_path)


def sharded_values(step):
    random = np.random.default_rng(step)
    return {
        "rows": random.integers(1 << 32, size=(2400, 1200), dtype="u4").view("f4"),
        "columns": random.integers(1 << 16, size=(12, 24), dtype="u2").view("bfloat16"),
        "a.b": random.integers(-8, 8, size=(12, 12)).astype("int4"),
        "two bits": random.integers(4, size=(12, 12)).astype(dtype_named("uint2") or "uint4"),
        "fp8": random.integers(256, size=(12, 12), dtype="u1").view(
            dtype_named("float8_e4m3") or "float8_e5m2"
        ),
        "a": random.integers(2, size=(12, 12)).astype(bool),
        "keys": random.integers(1 << 32, size=(12, 2), dtype="u4"),
        "empty": np.zeros((0, 12), "f4"),
    }


def sharded_state(step, specs=None, **options):
    specs = specs or {
        "columns": (None, ("host", "device")),
        "a": ("host", "device"),
        "a.b": ("host",),
    }
    state = {
        name: shard(values, *specs.get(name, [("host", "device")]), **options)
        for name, values in sharded_values(step).items()
    }
    return {**state, "keys": jax.random.wrap_key_data(state["keys"]), "step": step}


def assert_is_step(state, step):
    assert state["step"] == step
    state = {**state, "keys": jax.random.key_data(state["keys"])}
    for name, values in sharded_values(step).items():
        assert_holds(state[name], values)


def on_two_sharded_hosts(host, folder):
    sys.modules.update(orbax=None)  # Grain would import it.
    import grain

    del sys.modules["orbax"]

    def records():
        return iter(grain.MapDataset.range(40).shuffle(seed=0)[host::2].to_iter_dataset())

    read, data = [], records()
    double = jax.jit(lambda x: x * 2, donate_argnums=0)
    with Checkpointer(Path(folder, "run"), keep=Keep(last=2)) as checkpointer:
        for step in (1, 2, 3):
            state = sharded_state(step)
            read += [next(data) for _ in range(3)]
            checkpointer.save(step, {**state, "data": PerHost(data)})
            double(state["rows"])
        next(data)  # Lost with the job.
    with Checkpointer(Path(folder, "run")) as checkpointer:
        state, step = checkpointer.resume({**sharded_state(0), "data": PerHost(records())})
        checkpointer.save(step, state, metrics={"loss": 1})
    assert_is_step(state, 3)
    with counting_compiles() as compiles:
        double(state["rows"])
    assert not compiles
    assert read + list(state["data"].value) == list(records())

    for axis_type in (AxisType.Auto, AxisType.Explicit):
        with Checkpointer(
            Path(folder, f"gathered {axis_type} {host}"), gather=True
        ) as checkpointer:
            checkpointer.save(4, sharded_state(4, axis_type=axis_type))
            assert_is_step(checkpointer.restore(sharded_state(0, axis_type=axis_type)).state, 4)
    with Checkpointer(Path(folder, f"unshared {host}"), timeout_secs=20) as checkpointer:
        with pytest.raises(jaxckpt.UnsupportedError, match="gather=True"):
            checkpointer.save(1, sharded_state(1))
        assert not list(Path(folder).glob(f"unshared {host}/*"))
    with Checkpointer(Path(folder, "run/../dims[64,64] 5%\\é")) as checkpointer:
        checkpointer.save(6, sharded_state(6))
        assert_is_step(checkpointer.restore(sharded_state(0)).state, 6)
    assert not {"orbax", "tensorstore", "tensorflow"} & set(sys.modules)
    Checkpointer(Path(folder, "never closed")).save(5, sharded_state(5))


@pytest.fixture(scope="module")
def from_two_hosts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pod")
    run_pod(2, on_two_sharded_hosts, folder)
    return folder


def test_sharded_state_opens_as_numpy_on_one_machine(from_two_hosts):
    assert sorted(path.name for path in (from_two_hosts / "run").iterdir()) == [
        "step_00000002",
        "step_00000003",
    ]
    for name, step in ("run", 3), ("never closed", 5), (f"gathered {AxisType.Auto} 0", 4):
        loaded = jaxckpt.load(from_two_hosts / name)
        loaded["keys"] = jax.random.key_data(loaded["keys"])
        assert_same({name: loaded[name] for name in sharded_values(step)}, sharded_values(step))
    assert {file.name.split("-")[2] for file in from_two_hosts.glob("gathered*/*/arrays-*")} == {
        "0000"
    }


def test_the_safetensors_library_opens_each_hosts_chunks(from_two_hosts):
    files = sorted(from_two_hosts.glob("run/step_00000003/arrays-*"))
    for file, rows in zip(files, (0, 1200), strict=True):
        with safetensors.safe_open(file, "numpy") as opened:
            chunk = opened.get_tensor(f"rows[{rows}:{rows + 600}]")
            assert bits(chunk) == bits(sharded_values(3)["rows"][rows : rows + 600])
            assert f"a[{rows // 200}:{rows // 200 + 6},6:12]" in opened.keys()  # noqa: SIM118


def on_three_other_hosts(host, folder):
    columns = dict.fromkeys(("rows", "columns", "a"), (None, ("host", "device")))
    like = {**sharded_state(0, columns), "data": PerHost(None, "reset")}
    with Checkpointer(Path(folder, "run"), read_only=True) as checkpointer:
        assert_is_step(checkpointer.restore(like).state, 3)
        with pytest.raises(jaxckpt.MismatchError, match="saved by 2 hosts"):
            checkpointer.restore({**like, "data": PerHost(None)})

    # Only host 0's rows are damaged, yet all go back, and a load on its own does not.
    like = {**sharded_state(0), "data": PerHost(None, len)}
    restored = Checkpointer(Path(folder, "damaged"), read_only=True).restore(like)
    assert_is_step(restored.state, 2)
    assert restored.state["data"].value == 2
    if host == 0:
        with pytest.raises(jaxckpt.CorruptError):
            jaxckpt.load(Path(folder, "damaged"), like)
    Cluster.of_job().together("go on")

    values = np.load(Path(folder, "large.npy"))
    for spec in [(("host", "device"),), (None, ("host", "device")), ("device", "host")]:
        with counting_reads() as sizes:
            restored = Checkpointer(Path(folder, "large"), read_only=True).restore(
                shard(0 * values, *spec)
            )
        assert_holds(restored.state, values)
        assert sum(sizes) < 1.3 * values.nbytes / 3


def test_three_hosts_restore_what_two_or_one_wrote_and_read_little_more_than_their_share(
    from_two_hosts, tmp_path
):
    shutil.copytree(from_two_hosts / "run", tmp_path / "run")
    damaged = shutil.copytree(from_two_hosts / "run", tmp_path / "damaged")
    first_row = sharded_values(3)["rows"][0, :8].tobytes()
    for file in damaged.glob("step_00000003/arrays-*"):
        if (position := file.read_bytes().find(first_row)) >= 0:
            flip_bit(file, position)
    values = np.random.default_rng(0).integers(1 << 32, size=(3600, 4200), dtype="u4").view("f4")
    np.save(tmp_path / "large.npy", values)
    jaxckpt.save(tmp_path / "large", jnp.asarray(values))
    run_pod(3, on_three_other_hosts, tmp_path)
    assert jaxckpt.steps(damaged) == [2, 3]
