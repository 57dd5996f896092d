import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import jax_utils, nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxckpt
from jaxckpt.devices import collectives, placing
from jaxckpt.format import chunks
from jaxckpt.jax_versions import Format, Layout, layout_of, pinned_memory_kind
from tests.support import assert_same, counting_compiles, counting_reads, random_bits, set_mesh

DEVICES = jax.local_device_count()
pytestmark = [
    pytest.mark.skipif(DEVICES < 4, reason="needs four devices"),
    pytest.mark.usefixtures("each_kind_of_device"),
]


def mesh_of(axis_type=AxisType.Auto, shape=(2, 2)):
    return jax.make_mesh(shape, ("a", "b"), axis_types=(axis_type,) * 2)


def on(mesh, values, *spec):
    return jax.device_put(values, NamedSharding(mesh, PartitionSpec(*spec)))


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


def test_per_host_keeps_the_device_axis_inside_replicated_state(tmp_path):
    keys = jax.pmap(jax.random.key)(np.arange(DEVICES))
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
    sharding = NamedSharding(mesh_of(), PartitionSpec(*loaded_as))
    with counting_reads() as sizes:
        loaded = jaxckpt.load(tmp_path, jax.ShapeDtypeStruct(values.shape, "i4", sharding=sharding))
    assert loaded.sharding == sharding
    assert np.array_equal(loaded, values)
    assert sum(sizes) == values.nbytes


def test_an_abstract_mesh_means_the_active_one(tmp_path):
    mesh, columns = mesh_of(), PartitionSpec(None, "b")
    jaxckpt.save(tmp_path, np.ones((4, 4), "f4"))
    like = jax.ShapeDtypeStruct((4, 4), "f4", sharding=NamedSharding(mesh.abstract_mesh, columns))
    with set_mesh(mesh):
        assert jaxckpt.load(tmp_path, like).sharding == NamedSharding(mesh, columns)
    with pytest.raises(jaxckpt.UnsupportedError, match=r"with jax.*_mesh"):
        jaxckpt.load(tmp_path, like)


@pytest.mark.skipif(not hasattr(nnx, "use_eager_sharding"), reason="needs NNX to shard by itself")
def test_an_abstract_nnx_model_is_sharded_on_the_active_mesh(tmp_path):
    def make():
        init = nnx.with_partitioning(nnx.initializers.normal(), (None, "b"))
        return nnx.Linear(4, 4, kernel_init=init, rngs=nnx.Rngs(0))

    with set_mesh(mesh_of()):
        model, abstract = make(), nnx.eval_shape(make)
        jaxckpt.save(tmp_path, model)
        unplaced = nnx.state(abstract)
        jaxckpt.load(tmp_path, nnx.clone(abstract))
        assert (
            jaxckpt.load(tmp_path, unplaced)["kernel"][...].sharding == model.kernel[...].sharding
        )
    on_the_saved_mesh = jaxckpt.load(tmp_path, unplaced)
    assert jax.tree.leaves(on_the_saved_mesh["kernel"])[0].sharding == NamedSharding(
        mesh_of(), PartitionSpec(None, "b")
    )


def test_a_leaf_stays_on_its_device_or_uncommitted(tmp_path):
    state = [jax.device_put(jnp.ones(2), jax.devices()[2]), jnp.ones(2), jnp.ones(2)]
    jaxckpt.save(tmp_path, state)
    assert [(x.committed, x.devices()) for x in jaxckpt.load(tmp_path, state)] == [
        (x.committed, x.devices()) for x in state
    ]
    assert not any(
        x.committed for x in jaxckpt.load(tmp_path, jax.eval_shape(lambda: [jnp.ones(2)] * 3))
    )


def test_a_sharded_restore_sends_each_device_only_its_shard(tmp_path, monkeypatch):
    values = np.arange(64, dtype="f4").reshape(8, 8)
    jaxckpt.save(tmp_path, values)
    like = on(mesh_of(), values, "a", "b")
    sent, put = [], jax._src.interpreters.pxla.batched_device_put

    def counted(aval, sharding, parts, devices, *rest, **options):
        sent.extend(
            (device, np.asarray(part).nbytes) for device, part in zip(devices, parts, strict=True)
        )
        return put(aval, sharding, parts, devices, *rest, **options)

    monkeypatch.setattr(jax._src.interpreters.pxla, "batched_device_put", counted)
    with jax.transfer_guard_device_to_device("disallow_explicit"):
        assert np.array_equal(jaxckpt.load(tmp_path, like), values)
    assert len(set(sent)) == len(sent) == 4
    assert {size for _, size in sent} == {values.nbytes // 4}


def test_arrays_go_to_the_devices_while_later_ones_are_still_read(tmp_path, monkeypatch):
    state = [jnp.full(1 << 19, n) for n in range(3)]
    jaxckpt.save(tmp_path, state)
    placed, place, check = threading.Event(), placing.Assembly.add, chunks._check

    def check_the_last_late(source, block, data):
        assert data.view("i4")[0] != 2 or placed.wait(60)
        check(source, block, data)

    monkeypatch.setattr(
        placing.Assembly, "add", lambda *arguments: (placed.set(), place(*arguments))[1]
    )
    monkeypatch.setattr(chunks, "_check", check_the_last_late)
    assert_same(jaxckpt.load(tmp_path, state), state)


def uncommitted_on(device, values):
    with jax.default_device(device):
        return jnp.asarray(values)


def is_key(array):
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def abstract(array):
    return jax.ShapeDtypeStruct(
        array.shape,
        array.dtype,
        sharding=array.sharding if is_key(array) else Format(layout_of(array), array.sharding),
    )


@pytest.mark.parametrize("host_memory", [None, 100])
def test_each_leaf_gets_the_templates_memory_kind_layout_and_device(tmp_path, host_memory):
    mesh, leaves = mesh_of(), [jnp.ones((2, 2)), jax.random.key(1), jnp.asarray(0.5)]
    offloaded = NamedSharding(
        mesh, PartitionSpec(), memory_kind=pinned_memory_kind(jax.devices()[0])
    )
    columns = Format(Layout(major_to_minor=(1, 0)), NamedSharding(mesh, PartitionSpec("a")))
    table = jnp.arange(24.0).reshape(4, 6)
    with jax.default_device(jax.devices()[3]):
        uncommitted = [jnp.ones((2, 2)), jax.random.key(1), jnp.asarray(0.5)]
    committed = [
        *jax.device_put(leaves, offloaded),
        *jax.device_put(leaves, jax.devices()[1]),
        jax.device_put(jax.device_put(table, columns.sharding), columns),
    ]

    def facts(array):
        return (
            jax.typeof(array),
            array.sharding,
            array.committed,
            is_key(array) or layout_of(array),
        )

    state = [committed, uncommitted]
    expected = jax.tree.map(facts, state)
    with (
        set_mesh(mesh),
        jaxckpt.Checkpointer(tmp_path, host_memory=host_memory) as checkpointer,
    ):
        checkpointer.save(1, state)
        results = [
            checkpointer.restore(like).state
            for like in (state, [list(map(abstract, committed)), uncommitted])
        ]
    for restored in results:
        assert jax.tree.map(facts, restored) == expected
        assert_same(restored, state)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float8_e5m2"])
def test_another_layout_changes_no_bit(tmp_path, dtype):
    values = random_bits(np.random.default_rng(0), (200, 300), dtype)
    columns = Format(Layout(major_to_minor=(1, 0)), NamedSharding(mesh_of(), PartitionSpec("a")))
    jaxckpt.save(tmp_path / "a", values)
    loaded = jaxckpt.load(
        tmp_path / "a", jax.ShapeDtypeStruct(values.shape, dtype, sharding=columns)
    )
    assert layout_of(loaded).major_to_minor == (1, 0)
    jaxckpt.save(tmp_path / "b", loaded)
    assert_same(jaxckpt.load(tmp_path / "b"), values)
    for staging in ("host", "device"):
        with jaxckpt.Checkpointer(tmp_path / staging, staging=staging) as checkpointer:
            checkpointer.save(1, loaded)
        assert_same(jaxckpt.load(tmp_path / staging), values)
    assert_same(np.asarray(collectives.gathered(loaded)).view(dtype), values)


@pytest.mark.skipif(not hasattr(PartitionSpec(), "unreduced"), reason="needs unreduced axes")
def test_an_array_with_unreduced_axes_is_refused_by_name(tmp_path):
    with set_mesh(mesh_of(AxisType.Explicit)):
        left, right = (
            jax.device_put(jnp.ones((4, 4)), spec)
            for spec in (PartitionSpec(None, "a"), PartitionSpec("a"))
        )
        terms = jnp.einsum("ij,jk->ik", left, right, out_sharding=PartitionSpec(unreduced={"a"}))
        with pytest.raises(jaxckpt.UnsupportedError, match=r"grads/w.*unreduced"):
            jaxckpt.save(tmp_path, {"grads": {"w": terms}})
        jaxckpt.save(tmp_path, {"w": jax.sharding.reshard(terms, PartitionSpec())})
        with pytest.raises(jaxckpt.UnsupportedError, match="w has unreduced"):
            jaxckpt.load(tmp_path, {"w": terms})
    assert (jaxckpt.load(tmp_path)["w"] == 4).all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int4"])
@pytest.mark.parametrize("place", ["uncommitted", "sharded", "replicated", "pmap", "cast"])
def test_an_array_that_is_larger_than_host_memory_arrives_whole(tmp_path, dtype, place):
    random, shape = np.random.default_rng(0), (6, 1000, 502)
    values = (
        random.integers(7, size=shape).astype(dtype)
        if place == "cast"
        else random_bits(random, shape, dtype)
    )
    jaxckpt.save(tmp_path, values)
    like = {
        "uncommitted": lambda: uncommitted_on(jax.devices()[1], values),
        "sharded": lambda: on(mesh_of(), values, None, "a"),
        "replicated": lambda: on(mesh_of(), values),
        "pmap": lambda: on(mesh_of(), np.stack([values] * 4), ("a", "b")),
        "cast": lambda: on(mesh_of(), values.astype("f2"), "a"),
    }[place]()
    checkpointer = jaxckpt.Checkpointer(tmp_path, read_only=True, host_memory=4 << 20)
    restored = checkpointer.restore(like, replicated=place == "pmap", dtypes="template").state
    assert (restored.sharding, restored.committed) == (like.sharding, like.committed)
    assert_same(restored, like)
