import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import jax_utils, nnx
from jax.sharding import AxisType, NamedSharding

import jaxckpt
from jaxckpt.devices import fetch
from tests.support import assert_same, counting_compiles, counting_reads

DEVICES = jax.local_device_count()
pytestmark = pytest.mark.skipif(DEVICES < 4, reason="needs four devices")


def mesh_of(axis_type=AxisType.Auto, shape=(2, 2)):
    return jax.make_mesh(shape, ("a", "b"), axis_types=(axis_type,) * 2)


def on(mesh, values, *spec):
    return jax.device_put(values, NamedSharding(mesh, jax.P(*spec)))


def test_pmap_state_is_saved_once_and_comes_back_without_a_compile(tmp_path):
    step = jax.pmap(
        lambda s: {**s, "w": s["w"] + 1, "key": jax.random.fold_in(s["key"], 1)}, "batch"
    )
    state = step(
        jax.pmap(lambda _: {"w": jnp.arange(3.0), "key": jax.random.key(0), "rate": 0.5})(
            np.arange(DEVICES)
        )
    )
    expected = step(state)
    jaxckpt.save(tmp_path, state, replicated=True)
    assert {name: leaf.shape for name, leaf in jaxckpt.info(tmp_path).leaves.items()} == {
        "w": (3,),
        "key": (),
        "rate": (),
    }
    loaded = jaxckpt.load(tmp_path, state, replicated=True)
    with counting_compiles() as compiles:
        stepped = step(loaded)
    assert not compiles
    assert_same(stepped, expected)
    assert_same(jaxckpt.load(tmp_path, replicated=True), state)
    assert_same(jaxckpt.load(tmp_path, jax.eval_shape(lambda: state), replicated=True), state)


def test_state_from_two_devices_resumes_on_four(tmp_path):
    two = jax_utils.replicate({"w": np.arange(3.0, dtype="f4")}, jax.local_devices()[:2])
    jaxckpt.save(tmp_path, two, replicated=True)
    loaded = jaxckpt.load(tmp_path, jax_utils.replicate({"w": np.zeros(3, "f4")}), replicated=True)
    assert loaded["w"].tolist() == [[0, 1, 2]] * DEVICES
    assert len(loaded["w"].devices()) == DEVICES


def test_only_the_named_subtrees_lose_their_device_axis(tmp_path):
    state = {"train": jax_utils.replicate(np.ones(2, "f4")), "ema": np.ones((DEVICES, 2))}
    jaxckpt.save(tmp_path / "a", state, replicated=["train"])
    assert [leaf.shape for leaf in jaxckpt.load(tmp_path / "a").values()] == [(2,), (DEVICES, 2)]
    assert_same(jaxckpt.load(tmp_path / "a", state, replicated=["train"]), state)
    with pytest.raises(jaxckpt.MismatchError, match="pass replicated"):
        jaxckpt.load(tmp_path / "a", state)
    with pytest.raises(jaxckpt.MismatchError, match="'trian'"):
        jaxckpt.save(tmp_path / "b", state, replicated=["trian"])
    with pytest.raises(jaxckpt.MismatchError, match=r"ema is float64\[3\], with no leading axis"):
        jaxckpt.save(tmp_path / "b", {**state, "ema": np.ones(3)}, replicated=True)


def test_the_first_save_warns_of_replicas_that_differ(tmp_path, caplog):
    state = jax.pmap(lambda i: {"same": jnp.nan, "batch_mean": i + 1.0})(np.arange(DEVICES))
    with jaxckpt.Checkpointer(tmp_path, replicated=True) as checkpointer:
        checkpointer.save(1, state)
        checkpointer.save(2, state)
    assert caplog.text.count("batch_mean") == 1
    assert "same" not in caplog.text
    assert jaxckpt.load(tmp_path)["batch_mean"] == 1


def test_keys_that_differ_by_device_need_per_host(tmp_path):
    keys = jax.pmap(jax.random.key)(np.arange(DEVICES))
    with pytest.raises(jaxckpt.UnsupportedError, match=r"noise.*PerHost"):
        jaxckpt.save(tmp_path, {"noise": keys}, replicated=True)
    jaxckpt.save(tmp_path, {"noise": jaxckpt.PerHost(keys)}, replicated=True)
    loaded = jaxckpt.load(tmp_path, {"noise": jaxckpt.PerHost(keys)}, replicated=True)
    assert_same(loaded["noise"].value, keys)
    assert_same(list(jaxckpt.load(tmp_path, replicated=True)["noise"]), [keys])


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_jit_takes_the_restored_state_without_a_compile(tmp_path, axis_type):
    mesh = mesh_of(axis_type)
    params = {
        "w": on(mesh, np.arange(32.0, dtype="f4").reshape(4, 8), "a", "b"),
        "b": on(mesh, np.ones(8, "f4")),
    }
    optimizer = optax.adam(0.1)
    keys = on(mesh, jax.random.split(jax.random.key(0), 2), "a")
    state = (params, optimizer.init(params), keys, on(mesh, jnp.asarray(0.5)))
    step = jax.jit(lambda s: (*optimizer.update(s[0], s[1]), s[2], s[3]))
    expected = step(state)
    jaxckpt.save(tmp_path, state)
    loaded = jaxckpt.load(tmp_path, state)
    assert not loaded[1][0].count.committed
    with counting_compiles() as compiles:
        stepped = step(loaded)
    assert not compiles
    assert_same(stepped, expected)


@pytest.mark.parametrize("saved_as", [("a", "b"), (None, ("a", "b")), ()])
@pytest.mark.parametrize("loaded_as", [("b",), (None, "a"), ("b", None, "a"), (("a", "b"),)])
def test_any_sharding_restores_onto_any_other(tmp_path, saved_as, loaded_as):
    values = np.random.default_rng(0).integers(1 << 30, size=(12, 404, 502), dtype="i4")
    with jaxckpt.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, on(mesh_of(), values, *saved_as))
    sharding = NamedSharding(mesh_of(), jax.P(*loaded_as))
    with counting_reads() as sizes:
        loaded = jaxckpt.load(tmp_path, jax.ShapeDtypeStruct(values.shape, "i4", sharding=sharding))
    assert loaded.sharding == sharding
    assert np.array_equal(loaded, values)
    assert sum(sizes) == values.nbytes


def test_an_abstract_mesh_means_the_active_one(tmp_path):
    def make():
        init = nnx.with_partitioning(nnx.initializers.normal(), (None, "b"))
        return nnx.Linear(4, 4, kernel_init=init, rngs=nnx.Rngs(0))

    with jax.set_mesh(mesh_of()):
        model, abstract = make(), nnx.eval_shape(make)
        jaxckpt.save(tmp_path, model)
        unplaced = nnx.state(abstract)
        jaxckpt.load(tmp_path, nnx.clone(abstract))
        assert (
            jaxckpt.load(tmp_path, unplaced)["kernel"][...].sharding == model.kernel[...].sharding
        )
    with pytest.raises(jaxckpt.UnsupportedError, match="set_mesh"):
        jaxckpt.load(tmp_path, unplaced)


def test_a_leaf_stays_on_its_device_or_uncommitted(tmp_path):
    state = [jax.device_put(jnp.ones(2), jax.devices()[2]), jnp.ones(2), jnp.ones(2)]
    jaxckpt.save(tmp_path, state)
    assert [(x.committed, x.devices()) for x in jaxckpt.load(tmp_path, state)] == [
        (x.committed, x.devices()) for x in state
    ]
    assert not any(
        x.committed for x in jaxckpt.load(tmp_path, jax.eval_shape(lambda: [jnp.ones(2)] * 3))
    )


@pytest.fixture
def transfers(monkeypatch):
    """Each copy to the host that is started or waited for, with its bytes."""
    events = []
    array_type = type(jnp.ones(1))
    start = array_type.copy_to_host_async

    class Numpy:
        def __getattr__(self, name):
            return getattr(np, name)

        def asarray(self, value):
            events.append(("wait", value.nbytes))
            return np.asarray(value)

    monkeypatch.setattr(
        array_type, "copy_to_host_async", lambda x: (events.append(("start", x.nbytes)), start(x))
    )
    monkeypatch.setattr(fetch, "np", Numpy())
    return events


def test_copies_to_the_host_overlap_and_each_value_leaves_one_device(tmp_path, transfers):
    values, mesh = np.ones((8, 8), "f4"), mesh_of()
    state = {
        "pmap": jax_utils.replicate(values),
        "everywhere": on(mesh, values),
        "half replicated": on(mesh, values, "a"),
        "sharded": on(mesh, values, "a", "b"),
    }
    with jaxckpt.Checkpointer(tmp_path, replicated=["pmap"]) as checkpointer:
        checkpointer.save(1, state)  # It also compares the replicas.
        transfers.clear()
        checkpointer.save(2, state)
    assert [kind for kind, _ in transfers] == ["start"] * 8 + ["wait"] * 8
    assert sum(size for kind, size in transfers if kind == "start") == len(state) * values.nbytes


def test_a_sharded_restore_sends_each_device_only_its_shard(tmp_path, monkeypatch):
    values = np.arange(64, dtype="f4").reshape(8, 8)
    jaxckpt.save(tmp_path, values)
    like = on(mesh_of(), values, "a", "b")
    sent, put = [], jax._src.interpreters.pxla.batched_device_put

    def counted(aval, sharding, parts, devices, *rest, **options):
        sent.extend((device, part.nbytes) for device, part in zip(devices, parts, strict=True))
        return put(aval, sharding, parts, devices, *rest, **options)

    monkeypatch.setattr(jax._src.interpreters.pxla, "batched_device_put", counted)
    with jax.transfer_guard_device_to_device("disallow_explicit"):
        assert np.array_equal(jaxckpt.load(tmp_path, like), values)
    assert len(set(sent)) == len(sent) == 4
    assert {size for _, size in sent} == {values.nbytes // 4}


def test_arrays_go_to_the_devices_while_later_ones_are_still_read(tmp_path, monkeypatch):
    import threading

    from jaxckpt.devices.place import Placer
    from jaxckpt.format import blocks

    state = [jnp.full(1 << 19, n) for n in range(3)]
    jaxckpt.save(tmp_path, state)
    placed, place, check = threading.Event(), Placer.place, blocks._check

    def check_the_last_late(source, block, data):
        assert data.view("i4")[0] != 2 or placed.wait(60)
        check(source, block, data)

    monkeypatch.setattr(Placer, "place", lambda *arguments: (placed.set(), place(*arguments))[1])
    monkeypatch.setattr(blocks, "_check", check_the_last_late)
    assert_same(jaxckpt.load(tmp_path, state), state)
