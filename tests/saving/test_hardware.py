"""How a save uses GPUs and TPUs, whose ways these tests take on CPU devices."""

import collections
import contextlib
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import jaxckpt
from jaxckpt import Checkpointer
from jaxckpt.buffers import MIB
from jaxckpt.devices import launching, replicas, sending, transfers
from jaxckpt.saving.fresh_state import finite_arrays
from tests.devices.test_placing import mesh_of, on
from tests.saving.watching import watch_waves
from tests.support import as_accelerators, assert_same, counting_compiles, random_bits

pytestmark = pytest.mark.skipif(jax.local_device_count() < 4, reason="needs four devices")


def values_of(shapes, dtype="bfloat16"):
    random = np.random.default_rng(0)
    return [random_bits(random, shape, dtype) for shape in shapes]


def save(folder, state, **options):
    with Checkpointer(folder, **options) as checkpointer:
        checkpointer.save(1, state)


def test_a_gpus_pinned_memory_stays_within_its_window(tmp_path, monkeypatch):
    held, peaks, put = collections.Counter(), [], jax.device_put

    def counting_put(arrays, to=None, **options):
        copies = put(arrays, to, **options)
        for copy in copies if isinstance(to, list) else ():
            held[copy.device] += copy.nbytes
            weakref.finalize(copy, held.subtract, {copy.device: copy.nbytes})
            peaks.append(held[copy.device])
        return copies

    values = values_of([(2000, 1500), *[(300, 400)] * 30])
    state = [jnp.asarray(each) for each in values]
    monkeypatch.setattr(jax, "device_put", counting_put)
    with as_accelerators("gpu", pinned_window=2 * MIB):
        save(tmp_path / "snapshot", state)
        jaxckpt.save(tmp_path / "streamed", state)
    with as_accelerators("gpu"):  # `host_memory` narrows the window.
        save(tmp_path / "capped", state, host_memory=32 * MIB)
    assert MIB < max(peaks) <= 2 * MIB and not any(held.values())
    for name in ("snapshot", "streamed", "capped"):
        assert_same(jaxckpt.load(tmp_path / name), values)


def test_a_tpu_pins_nothing_starts_all_copies_at_once_and_keeps_only_those(tmp_path, monkeypatch):
    waves = watch_waves(monkeypatch, lambda array: array.nbytes)
    monkeypatch.setattr(sending, "pinned_memory_of", None)
    monkeypatch.setattr(transfers, "MOST_CUT_AT_ONCE", 1)
    copied = []
    monkeypatch.setattr(transfers, "copy_all", copied.extend)
    # Of int4, JAX makes a real copy on CPU devices too.
    values = values_of([(64, 64)] * 20, "int4")
    with as_accelerators("tpu"):
        save(tmp_path, [on(mesh_of(), each, "a", "b") for each in values])
    assert [sum(sizes) for sizes in waves] == [20 * 64 * 64] and not copied
    assert_same(jaxckpt.load(tmp_path), values)


@pytest.mark.usefixtures("accelerator")
@pytest.mark.parametrize(
    ("shapes", "placing", "way"),
    [
        ([(1001, 701)], "everywhere", "host"),
        ([(1001, 701)], "everywhere", "function"),
        ([(2, 300_001), (768,), (), *[(100, 100)] * 9], "everywhere", "device"),
        ([(100, 100)] * 24, "everywhere", "capped"),
        ([(1000, 701)], "halves", "host"),
        ([(1001, 701), ()], "pmap", "host"),
    ],
)
def test_replicated_state_leaves_through_all_devices(tmp_path, monkeypatch, shapes, placing, way):
    waves = watch_waves(monkeypatch, lambda array: (array.device, array.nbytes))
    values = values_of(shapes)
    if placing == "pmap":
        state = [on(mesh_of(), np.stack([each] * 4), ("a", "b")) for each in values]
    else:
        spec = ["a"] if placing == "halves" else []
        state = [on(mesh_of(), each, *spec) for each in values]
    if way == "function":
        jaxckpt.save(tmp_path / "run", state)
    else:
        options = {"host_memory": 1} if way == "capped" else {"staging": way}
        save(tmp_path / "run", state, replicated=placing == "pmap", **options)
    sent = collections.Counter()
    for wave in waves:
        for device, size in wave:
            sent[device] += size
    share = sum(each.nbytes for each in values) / 4
    assert list(sent.values()) == pytest.approx([share] * 4, rel=0.25)
    assert_same(jaxckpt.load(tmp_path / "run"), values)


@pytest.mark.usefixtures("accelerator")
def test_replicas_that_differ_are_not_pieced_together(tmp_path):
    rows = values_of([(500, 700)] * 4, "float32")
    everywhere = on(mesh_of(), rows[0]).sharding
    devices = [shard.device for shard in on(mesh_of(), rows[0]).addressable_shards]
    drifted = jax.make_array_from_single_device_arrays(
        rows[0].shape, everywhere, jax.device_put(rows, devices)
    )
    state = {"jax": drifted, "own": jaxckpt.PerHost(drifted)}
    state["pmap"] = on(mesh_of(), np.stack(rows), ("a", "b"))
    save(tmp_path, state, replicated=["pmap"])
    loaded = jaxckpt.load(tmp_path)
    assert_same([loaded["jax"], loaded["own"][0], loaded["pmap"]], [rows[0]] * 3)


@pytest.mark.usefixtures("each_accelerator")
def test_the_background_launches_no_program(tmp_path, monkeypatch):
    threads, launch = set(), launching._launch

    def watched(*arguments):
        threads.add(threading.current_thread())
        return launch(*arguments)

    monkeypatch.setattr(launching, "_launch", watched)
    waves = watch_waves(monkeypatch, lambda array: array.nbytes)
    values = values_of([(3, 1001, 700), (1000, 1200)])
    state = [jnp.asarray(values[0]), on(mesh_of(), values[1], None, "a")]
    save(tmp_path, state, staging="device", host_memory=MIB)
    assert threads == {threading.main_thread()}
    assert max(map(sum, waves)) <= MIB
    assert sum(map(sum, waves)) == sum(each.nbytes for each in values)
    assert_same(jaxckpt.load(tmp_path), values)


@pytest.mark.usefixtures("accelerator")
@pytest.mark.parametrize(
    ("options", "resumes", "most"),
    [({}, False, 2), ({"staging": "device"}, True, 1), ({"host_memory": 1}, True, 0)],
)
def test_a_first_save_compiles_few_programs_whatever_the_shapes(tmp_path, options, resumes, most):
    width = 300 + most  # Programs are remembered, so each case has its own shapes.
    values = values_of([(2000, width), (1800, width), (1, width), (width,)])
    state = [on(mesh_of(), each) for each in values]
    with Checkpointer(tmp_path, **options) as checkpointer:
        if resumes:
            checkpointer.resume(state)
        with counting_compiles() as compiles:
            checkpointer.save(1, state)
            checkpointer.wait()
    assert len(compiles) <= most
    assert_same(jaxckpt.load(tmp_path), values)


@pytest.mark.usefixtures("accelerator")
def test_a_host_whose_devices_refuse_arrives_at_the_same_digests(monkeypatch):
    def refuse(*arguments):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory")

    dtypes = ["bool", "int4", "float8_e4m3fn", "int8", "bfloat16", "complex64"]
    values = [values_of([(4, 3)], dtype)[0] for dtype in dtypes]
    arrays = [jax.device_put(each) for each in values + values_of([(2, 70_000)], "float32")]
    scalar = jax.device_put(np.int32(-3))
    on_devices = replicas.by_row(arrays), replicas.by_device([scalar, arrays[-1]])
    monkeypatch.setattr(launching, "_launch", refuse)
    assert (replicas.by_row(arrays), replicas.by_device([scalar, arrays[-1]])) == on_devices


@pytest.mark.usefixtures("each_accelerator")
def test_a_new_runs_state_is_sampled_with_one_program():
    state = {f"w{n}": np.ones((200, 100 + n), jnp.bfloat16) for n in range(4)}
    state |= {"small": np.ones((), "f4"), "mask": np.full(3, -np.inf, "f4")}
    state["w0"][0, 1] = np.nan
    state = jax.device_put(state)
    with counting_compiles() as compiles, jax.transfer_guard("disallow"):
        assert finite_arrays(state) == {"w1", "w2", "w3", "small"}
    assert len(compiles) <= 1


def test_a_stream_does_not_wait_for_each_tile(tmp_path, monkeypatch):
    events, launch, wait = [], launching._launch, jax.block_until_ready
    values = values_of([(2000, 1500)])
    state = jax.device_put(values)
    monkeypatch.setattr(launching, "_launch", lambda *a: events.append("launch") or launch(*a))
    monkeypatch.setattr(jax, "block_until_ready", lambda x: events.append("wait") or wait(x))
    with as_accelerators("gpu", pinned_window=4 * MIB):
        jaxckpt.save(tmp_path, state)
    assert 4 * events.count("wait") < events.count("launch")
    assert_same(jaxckpt.load(tmp_path), values)


@struct.dataclass
class WithTable:
    weights: jax.Array
    table: jax.Array = struct.field(pytree_node=False)


@contextlib.contextmanager
def guarding_all_threads():
    jax.config.update("jax_transfer_guard", "disallow")
    try:
        yield
    finally:
        jax.config.update("jax_transfer_guard", "allow")


@pytest.mark.parametrize(
    ("each_platform", "options"),
    [("cpu", {}), ("gpu", {"host_memory": 1}), ("tpu", {"staging": "device"})],
    indirect=["each_platform"],
)
def test_a_transfer_guard_stops_no_save_and_no_restore(tmp_path, each_platform, options):
    # The guard overlooks views, and on CPU devices only int4 needs a copy.
    def int4(values, *spec):
        return on(mesh_of(), np.asarray(values).astype("int4"), *spec)

    state = {
        "large": jnp.asarray(values_of([(1500, 1000)], "int4")[0]),
        "replicated": int4(np.ones((8, 8))),
        "model": WithTable(int4(np.ones(8), "a"), int4(np.arange(6))),
        "key": jax.random.key(0),
        "weak": jnp.asarray(1.5),
    }
    steps = [int4(1), int4(2), int4([3] * 4, "a")]
    metrics = {"whole": int4(3), "sharded": int4([1, 2, 3, 4], "a")}
    metadata = {"list": int4([1, 2])}
    with guarding_all_threads():
        with Checkpointer(tmp_path / "run", every_steps=2, **options) as checkpointer:
            checkpointer.resume(state)
            for step in steps:
                checkpointer.maybe_save(step, state, metrics=metrics, metadata=metadata)
        resumed, step = Checkpointer(tmp_path / "run", **options).resume(state)
        jaxckpt.save(tmp_path / "one.safetensors", state, metadata=metadata)
        loaded = jaxckpt.load(tmp_path / "one.safetensors", state)
    assert step == 3 and jaxckpt.info(tmp_path / "run").metrics == {"whole": 3, "sharded": 2.5}
    for restored in (resumed, loaded):
        assert_same(jax.tree.leaves(restored), jax.tree.leaves(state))
