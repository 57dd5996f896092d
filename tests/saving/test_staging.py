"""Where a snapshot is, what it costs, and that it is one."""

import contextlib
import ctypes
import gc
import sys
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import jax_utils

import jaxckpt
from jaxckpt import Checkpointer
from jaxckpt.buffers import MIB, allocate
from jaxckpt.devices import launching, replicas, sending, transfers
from jaxckpt.saving import plan
from jaxckpt.storage.local import LocalLocation
from tests.devices.test_placing import mesh_of, on
from tests.guarantees.runs import child
from tests.saving.watching import watch_waves
from tests.support import as_accelerators, assert_same, peak_rise, random_bits, skip_without_dtype

pytestmark = pytest.mark.skipif(jax.local_device_count() < 4, reason="needs four devices")


@pytest.fixture
def writes(monkeypatch):
    """The bytes that the calling thread and the background write. The latter wait for `gate`."""

    class Writes:
        gate, in_the_call, later = threading.Event(), 0, 0

    def write_files(folder, files, *memory):
        is_later = threading.current_thread() is not threading.main_thread()
        assert not is_later or Writes.gate.wait(60)
        kind = "later" if is_later else "in_the_call"
        setattr(Writes, kind, getattr(Writes, kind) + sum(file.size for file in files))
        write(folder, files, *memory)

    write = LocalLocation.write_files
    monkeypatch.setattr(LocalLocation, "write_files", write_files)
    yield Writes
    Writes.gate.set()


@pytest.fixture
def moves(monkeypatch):
    """The sizes of the arrays in each wave of copies to the host."""
    return watch_waves(monkeypatch, lambda array: array.nbytes)


def make_state():
    shared = allocate(MIB).view("f4")
    shared[:] = 1
    return shared, {
        "numpy": np.ones(MIB // 8),
        "shares memory with NumPy": jax.device_put(shared),
        "sharded": on(mesh_of(), jnp.ones((512, 512)), "a", "b"),
        "packed": jnp.ones(1000, "int4"),
        "offloaded": jax.device_put(jnp.ones(8), sending.pinned_memory_of(jax.devices()[0])),
        "plain": jnp.ones(MIB // 4),
    }


@pytest.mark.usefixtures("each_platform")
@pytest.mark.parametrize("host_memory", [None, 1, 5 * MIB])
@pytest.mark.parametrize("staging", ["auto", "host", "device"])
def test_the_state_may_be_donated_or_changed_once_save_returns(
    tmp_path, writes, staging, host_memory
):
    shared, state = make_state()
    with Checkpointer(tmp_path, staging=staging, host_memory=host_memory) as checkpointer:
        gc.disable()
        checkpointer.save(1, state)
        arrays = [each for each in state.values() if isinstance(each, jax.Array)]
        shards = [shard.data for array in arrays for shard in array.addressable_shards]
        assert all(each._npy_value is None for each in arrays + shards)
        del arrays, shards
        state["numpy"][:] = shared[:] = 7
        address = state["plain"].unsafe_buffer_pointer()
        stepped = jax.jit(lambda x: x + 1, donate_argnums=0)(state["plain"])
        assert stepped.unsafe_buffer_pointer() == address  # The snapshot holds nothing of it.
        held = [weakref.ref(each) for each in state.values()]
        del state
        assert not any(each() is not None for each in held)
        gc.enable()
        writes.gate.set()
    assert_same(jaxckpt.load(tmp_path), make_state()[1])


@pytest.mark.parametrize(("staging", "streamed"), [("host", 4), ("auto", 4), ("device", 0)])
def test_a_save_that_does_not_fit_returns_when_the_rest_does(tmp_path, writes, staging, streamed):
    with Checkpointer(tmp_path, staging=staging, host_memory=12 * MIB) as checkpointer:
        checkpointer.save(1, [jnp.ones(MIB // 4) for _ in range(10)])
        writes.gate.set()
    assert (writes.in_the_call // MIB, writes.later // MIB) == (streamed, 10 - streamed)


@pytest.mark.usefixtures("accelerator")
@pytest.mark.parametrize(("room", "streamed"), [(4 * MIB, 0), (3 * MIB, 4)])
def test_auto_uses_the_devices_for_the_overflow_where_they_show_room(
    tmp_path, writes, monkeypatch, room, streamed
):
    monkeypatch.setattr(transfers, "room_on", lambda device: room)
    writes.gate.set()
    state = [jnp.full(MIB // 4, n) for n in range(10)]
    with Checkpointer(tmp_path, host_memory=12 * MIB) as checkpointer:
        checkpointer.save(1, state)  # No step may have shown its peak yet.
        checkpointer.save(2, state)
    assert writes.in_the_call // MIB == 4 + streamed
    assert_same(jaxckpt.load(tmp_path), state)


def test_room_is_what_the_peak_left_free():
    class Device:
        def __init__(self, stats):
            self.memory_stats = lambda: stats

    assert transfers.room_on(Device({"bytes_limit": 100, "peak_bytes_in_use": 60})) == 35
    assert transfers.room_on(Device({"bytes_limit": 100})) <= transfers.room_on(Device(None)) == 0


@pytest.mark.usefixtures("each_accelerator")
def test_transfers_start_together_and_each_value_leaves_one_device(tmp_path, moves):
    values, mesh = np.ones((8, 8), "f4"), mesh_of()
    state = {
        "pmap": jax_utils.replicate(values),
        "everywhere": on(mesh, values),
        "half replicated": on(mesh, values, "a"),
        "sharded": on(mesh, values, "a", "b"),
    }
    with Checkpointer(tmp_path, replicated=["pmap"]) as checkpointer:
        checkpointer.save(1, state)  # It also compares the replicas, where they are.
    assert [sum(sizes) for sizes in moves] == [len(state) * values.nbytes]
    assert all(shard.data._npy_value is None for shard in state["pmap"].addressable_shards)


@pytest.mark.usefixtures("accelerator")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e5m2", "int4", "float4_e2m1fn"])
def test_a_large_array_leaves_its_device_in_parts_with_every_bit(tmp_path, moves, dtype):
    skip_without_dtype(dtype)
    values = random_bits(np.random.default_rng(5), (3, 1001, 1500), dtype)
    with Checkpointer(tmp_path, host_memory=MIB) as checkpointer:
        checkpointer.save(1, jnp.asarray(values))
    # Tiles have one shape, so the last of a batch reaches a little past it.
    assert max(map(sum, moves)) <= 2 * MIB and sum(map(sum, moves)) <= 1.5 * values.nbytes
    assert_same(jaxckpt.load(tmp_path), values)


@pytest.mark.usefixtures("accelerator")
@pytest.mark.parametrize(
    ("refused", "warning"),
    [("pinned", "no pinned"), ("copy", "no room"), ("cut", "cannot cut")],
)
def test_a_refusal_of_memory_gives_one_warning_and_the_plain_way(
    tmp_path, monkeypatch, caplog, refused, warning
):
    put, refusals = jax.device_put, []

    def refuse(*arguments, **options):
        refusals.append(arguments)
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory")

    def refusing_put(arrays, to=None, **options):
        is_refused = "may_alias" in options and (to is None) == (refused == "copy")
        return (refuse if is_refused else put)(arrays, to, **options)

    monkeypatch.setattr(sending, "_warned", set())
    monkeypatch.setattr(sending, "_refused_pinned_memory", threading.Event())
    monkeypatch.setattr(plan, "LARGEST_CHUNK", 3 * MIB)
    monkeypatch.setattr(
        *(launching, "launches", refuse) if refused == "cut" else (jax, "device_put", refusing_put)
    )
    state = [jnp.arange(MIB), jnp.ones(3)]
    staging = "device" if refused == "copy" else "host"
    with Checkpointer(tmp_path, staging=staging, host_memory=5 * MIB) as checkpointer:
        checkpointer.save(1, state)
        checkpointer.save(2, state)
    assert caplog.text.count(warning) == 1
    assert refused != "pinned" or len(refusals) == 1  # A GPU takes 10 s to refuse.
    assert_same(jaxckpt.load(tmp_path), state)
    assert_same(jaxckpt.load(tmp_path, step=1), state)


def rows_differ(arrays):
    return [len({row.digest for row in rows}) > 1 for rows in replicas.by_row(arrays)]


@pytest.mark.usefixtures("each_kind_of_device")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int4", "bool", "complex64"])
def test_replicas_that_differ_in_one_bit_or_in_order_are_told_apart(dtype):
    same = np.tile(np.arange(6).reshape(1, 2, 3) % 2, (4, 1, 1)).astype(dtype)
    flipped, swapped = same.copy(), same.copy()
    flipped.view("u1")[3, 1, -1] ^= 1
    swapped[2] = swapped[2, ::-1]
    for place in (
        lambda x: on(mesh_of(), x, ("a", "b")),
        lambda x: on(mesh_of(), x, "a", "b"),
        jnp.asarray,
        np.asarray,
    ):
        assert rows_differ(list(map(place, (same, flipped, swapped)))) == [False, True, True]


def measure(pipe, folder, arrays, is_accelerator):
    def make():
        return jax.block_until_ready(
            [jnp.full(256 * MIB // arrays, n, "f4") for n in range(arrays)]
        )

    if is_accelerator:  # Its memory is the heap here, which would keep what a device's pool reuses.
        ctypes.CDLL(None).mallopt(-3, 1 << 17)  # M_MMAP_THRESHOLD
    with as_accelerators() if is_accelerator else contextlib.nullcontext():
        with Checkpointer(folder / "warm", host_memory=MIB) as checkpointer:
            checkpointer.save(1, small := [jnp.ones(MIB)])
            checkpointer.restore(small)
        state, checkpointer = (
            make(),
            Checkpointer(folder / "run", staging="host", host_memory=128 * MIB),
        )
        saving, _ = peak_rise(lambda: (checkpointer.save(1, state), checkpointer.close()))
        restoring, restored = peak_rise(lambda: checkpointer.restore(state).state)
    pipe.send((saving, restoring - 1024, bool((restored[-1] == arrays - 1).all())))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.parametrize("is_accelerator", [False, True])
@pytest.mark.parametrize("arrays", [1, 64])
def test_a_save_and_a_restore_of_1_gib_keep_to_host_memory(tmp_path, arrays, is_accelerator):
    with child(measure, tmp_path, arrays, is_accelerator) as (_, pipe):
        saving, restoring, is_right = pipe.recv()
    for file in tmp_path.rglob("*.safetensors"):
        file.unlink()
    assert saving <= 192 and restoring <= 192 and is_right


@pytest.mark.parametrize(
    "options", [{"staging": "gpu"}, {"host_memory": 0}, {"host_memory": "1GB"}]
)
def test_bad_options_are_refused(tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Checkpointer(tmp_path, **options)


@pytest.mark.usefixtures("accelerator")
def test_replicas_are_still_compared_if_the_devices_refuse(monkeypatch, caplog):
    def refuse(*arguments):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory")

    monkeypatch.setattr(sending, "_warned", set())
    monkeypatch.setattr(replicas, "_digested_on_devices", refuse)
    assert rows_differ([jnp.ones((4, 2)), jnp.arange(4)]) == [False, True]
    assert "cannot compare" in caplog.text


@pytest.mark.usefixtures("accelerator")
def test_auto_leaves_the_devices_once_a_step_needs_their_room(tmp_path, writes, monkeypatch):
    # The second reading is lower by our own copy of 4 MiB, and the third by a larger step too.
    rooms, streamed = iter([6 * MIB, 2 * MIB, -MIB, -MIB]), []
    monkeypatch.setattr(transfers, "room_on", lambda device: next(rooms))
    writes.gate.set()
    with Checkpointer(tmp_path, host_memory=12 * MIB) as checkpointer:
        for step in range(5):
            checkpointer.save(step, [jnp.full(MIB // 4, step, "float32") for _ in range(10)])
            streamed.append(writes.in_the_call // MIB - sum(streamed))
    assert streamed == [4, 0, 0, 4, 4]
