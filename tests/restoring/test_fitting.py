"""A resume fits where the first start did: the same shardings, and the state only once."""

import contextlib
import weakref
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import jaxckpt
from jaxckpt import Checkpointer
from jaxckpt.devices import meshes
from jaxckpt.restoring import device_room, reading
from jaxckpt.tree.provenance import Provenance
from tests.support import (
    array_file,
    array_of,
    as_accelerators,
    assert_same,
    counting_reads,
    flip_bit,
    set_mesh,
)

pytestmark = pytest.mark.skipif(jax.device_count() != 4, reason="needs four devices")


def mesh_of(shape=(2, 2), axes=("a", "b")):
    return Mesh(np.array(jax.devices()[::-1]).reshape(shape), axes)


def on(values, *spec, mesh=None):
    return jax.device_put(values, NamedSharding(mesh or mesh_of(), PartitionSpec(*spec)))


def new_state(offset=0):
    rows = NamedSharding(mesh_of(), PartitionSpec(("b", "a")))
    constrained = jax.jit(lambda: jax.lax.with_sharding_constraint(jnp.ones((8, 2)) + offset, rows))
    return {
        "bias": on(jnp.ones(3) + offset),
        "count": jnp.asarray(offset),
        "keys": on(jax.random.split(jax.random.key(offset), 2), "a"),
        "rows": constrained(),
        "stage": jax.device_put(jnp.ones(2) + offset, jax.devices()[2]),
        "w": on(jnp.arange(32.0).reshape(4, 8) + offset, "a", "b"),
    }


def abstract(state):
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), state)


def saved(folder, *states, **options):
    with Checkpointer(folder, **options) as checkpointer:
        for step, state in enumerate(states, 1):
            checkpointer.save(step, state)


def resumed(folder, *like, **options):
    with Checkpointer(folder) as checkpointer:
        return checkpointer.resume(*like, **options)[0]


def assert_placed_alike(actual, expected):
    for one, other in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert one.sharding.is_equivalent_to(other.sharding, one.ndim)
        assert one.committed == other.committed


def without_shardings():
    """Saves then record none, like those of formats 1 and 2."""
    return mock.patch.object(meshes, "shardings_of", lambda arrays: Provenance())


@contextlib.contextmanager
def with_eight_devices():
    """Saves then record what a job with twice the devices would."""
    record = meshes._record_of

    def among_eight(sharding):
        found = record(sharding)
        return found._replace(mesh=found.mesh._replace(among=8))

    with mock.patch.object(meshes, "_record_of", among_eight):
        yield


def before_reading(look):
    read = reading.Loads.read

    def spy(loads):
        look()
        read(loads)

    return mock.patch.object(reading.Loads, "read", spy)


def test_abstract_leaves_get_their_saved_shardings_and_init_is_not_run(tmp_path):
    state, init = new_state(1), mock.Mock()
    saved(tmp_path, state)
    like = jax.eval_shape(new_state)
    again = resumed(tmp_path, like, init=init)
    assert_same(again, state)
    assert_placed_alike(again, state)
    init.assert_not_called()
    loaded = jaxckpt.load(tmp_path, like)
    assert all(loaded[name].sharding == again[name].sharding for name in state)
    assert not loaded["stage"].committed
    moved = jaxckpt.load(tmp_path, {"v": like["w"]}, rename={"w": "part/v"}, only="part")
    assert moved["v"].sharding == state["w"].sharding


def test_the_active_mesh_takes_the_place_of_the_saved_one(tmp_path):
    saved(tmp_path, {"w": on(np.ones((4, 8), "f4"), "a", "b")})
    other = mesh_of((4, 1))
    with set_mesh(other):
        loaded = resumed(tmp_path, jax.eval_shape(lambda: {"w": jnp.zeros((4, 8))}))
    assert loaded["w"].sharding == NamedSharding(other, PartitionSpec("a", "b"))


@pytest.mark.parametrize("saving", [without_shardings, with_eight_devices])
def test_without_a_saved_sharding_that_fits_init_tells_it_or_resume_refuses(tmp_path, saving):
    state, init = new_state(1), mock.Mock(side_effect=new_state)
    with saving():
        saved(tmp_path, state)
    loaded = resumed(tmp_path, abstract(state), init=init, skip="bias")
    assert_same(loaded, state | {"bias": new_state()["bias"]})
    assert_placed_alike(loaded, state)
    assert init.call_count == 1
    with pytest.raises(jaxckpt.UnsupportedError, match=r"one device: keys, rows, w\."):
        resumed(tmp_path, abstract(state))
    assert len(jaxckpt.load(tmp_path, abstract(state))["w"].devices()) == 1


def test_replicas_that_differ_come_back_into_an_abstract_template(tmp_path):
    sharding = NamedSharding(mesh_of(), PartitionSpec())
    copies = [jax.device_put(np.full(2, each.id, "i4"), each) for each in mesh_of().devices.flat]
    state = {"seeds": jax.make_array_from_single_device_arrays((2,), sharding, copies)}
    saved(tmp_path, state)
    for shard in resumed(tmp_path, abstract(state))["seeds"].addressable_shards:
        assert shard.data.tolist() == [shard.device.id] * 2


def test_what_training_added_gets_its_saved_sharding(tmp_path):
    def init():
        return {"w": on(np.ones((4, 8), "f4"), "a"), "momentum": None}

    with Checkpointer(tmp_path) as checkpointer:
        state, _ = checkpointer.resume(init=init)
        state["momentum"] = on(np.ones((8, 6), "f4"), "b", "a")
        checkpointer.save(1, state)
    assert_placed_alike(resumed(tmp_path, init=init), state)


@pytest.mark.parametrize("member", [{"devices": [0, 0, 1, 2]}, {"among": 2}, {"axes": ["a"]}, None])
def test_a_malformed_mesh_is_damage(member):
    plain = meshes.shardings_of([("w", on(np.ones(4, "f4"), "a"))]).to_plain()
    assert Provenance.from_plain(plain).shardings["w"].is_split
    plain["shardings"] = [member and plain["shardings"][0] | member]
    with pytest.raises(jaxckpt.CorruptError, match="shardings are malformed"):
        Provenance.from_plain(plain)


@pytest.mark.usefixtures("each_kind_of_device")
def test_init_alone_holds_the_state_once_and_deletes_nothing(tmp_path):
    teacher, made, alive = on(np.ones((4, 4), "f4"), "a"), [], []

    def init():
        state = new_state()
        made.extend(map(weakref.ref, jax.tree.leaves(state)))
        return state | {"teacher": teacher}

    state = new_state(1) | {"teacher": teacher + 1}
    saved(tmp_path, state)
    with before_reading(lambda: alive.extend(each() is not None for each in made)):
        loaded = resumed(tmp_path, init=init)
    assert alive == [False] * 6
    assert_same(loaded, state)
    assert_placed_alike(loaded, state)
    assert np.all(teacher == 1)


class Net(nnx.Module):
    def __init__(self, seed):
        self.body = nnx.Linear(3, 5, rngs=nnx.Rngs(seed))
        self.head = nnx.Linear(5, 7, rngs=nnx.Rngs(seed))
        self.tied = self.body


def test_init_alone_empties_and_fills_nnx_modules_in_place(tmp_path):
    def with_optimizer(model):
        return {"model": model, "optimizer": nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)}

    trained, model, alive = Net(1), Net(0), []
    kernel = weakref.ref(array_of(model.body.kernel))
    saved(tmp_path, with_optimizer(trained))
    with pytest.raises(jaxckpt.MismatchError):
        resumed(tmp_path, init=lambda: {"model": model})
    assert array_of(model.body.kernel) is kernel()
    heads = ["model/head"]
    if hasattr(with_optimizer(trained)["optimizer"], "model"):  # Before Flax 0.11.
        heads.append("optimizer/model/head")

    def init():
        nonlocal model, kernel
        model = Net(0)
        kernel = weakref.ref(array_of(model.body.kernel))
        return with_optimizer(model)

    with before_reading(lambda: alive.append(kernel() is not None)):
        state = resumed(tmp_path, init=init, skip=heads)
    assert alive == [False]
    assert state["model"] is model
    assert model.tied is model.body
    assert_same(array_of(model.body.kernel), array_of(trained.body.kernel))
    assert_same(array_of(model.head.kernel), array_of(Net(0).head.kernel))
    assert all(isinstance(x, jax.Array) for x in jax.tree.leaves(nnx.state(state["optimizer"])))


def test_init_alone_falls_back_to_a_step_that_lacks_more(tmp_path):
    older = new_state(1)
    del older["bias"]
    saved(tmp_path, older, new_state(2))
    flip_bit(array_file(max(tmp_path.glob("step_*"))))
    loaded = resumed(tmp_path, init=new_state, strict=False)
    assert_same(loaded, new_state() | older)


def test_init_alone_starts_a_new_run_with_its_own_state(tmp_path):
    state = new_state()
    assert resumed(tmp_path, init=lambda: state) is state
    with pytest.raises(TypeError, match="needs init"):
        resumed(tmp_path)
    with pytest.raises(TypeError, match="init must be a function"):
        resumed(tmp_path, init=state)


def test_a_live_template_that_leaves_no_room_is_refused_with_the_remedy(tmp_path):
    def init():
        return {"w": on(np.ones((1028, 64), "f4"), ("a", "b"))}

    def free_memory(device):
        """Each device has room for one and a half of its shards."""
        held = sum(each.shape == (1028, 64) for each in jax.live_arrays())
        return int((1.5 - held) * 257 * 64 * 4)

    saved(tmp_path, init())
    with mock.patch.object(device_room, "free_memory", free_memory):
        assert np.all(resumed(tmp_path, init=init)["w"] == 1)
        refusal = pytest.raises(jaxckpt.UnsupportedError, match=r"resume\(init=new_state\)")
        with counting_reads() as sizes, refusal:
            resumed(tmp_path, init())
    assert sum(sizes) < 1 << 16


def test_transfers_in_flight_are_bounded_and_blank_shards_stay_on_their_device(tmp_path):
    values = np.random.default_rng(0).random((256, 256), "f4")
    state = {
        "replicated": on(values),
        "sharded": on(values.astype(jnp.bfloat16), "a", "b"),
        "whole": jnp.asarray(values),
        "small": [on(values[row]) for row in range(100)],
    }
    jaxckpt.save(tmp_path, state)
    add, sizes, limit = reading.InFlight.add, [], 128 << 10

    def spy(queue, sent):
        add(queue, sent)
        sizes.append(queue._size)

    with (
        as_accelerators("tpu", most_in_flight=limit),
        mock.patch.object(reading.InFlight, "add", spy),
        jax.transfer_guard("disallow"),
    ):
        loaded = jaxckpt.load(tmp_path, state)
    assert limit // 2 < max(sizes) <= limit
    assert_same(loaded, state)
    assert_placed_alike(loaded, state)


@pytest.mark.parametrize("is_live", [False, True])
def test_a_sharding_that_training_changed_comes_back_unless_init_has_changed(tmp_path, is_live):
    def init(mesh=None, bias=()):
        values = np.ones((4, 4), "f4")
        return {
            "bias": on(values, *bias, mesh=mesh),
            "count": jnp.asarray(0),
            "w": on(values, "a", None, mesh=mesh),
        }

    def resume(checkpointer, init):
        return (checkpointer.resume(init()) if is_live else checkpointer.resume(init=init))[0]

    trained = init(bias=["b"]) | {"count": on(jnp.asarray(0))}
    trained["w"] = on(trained["w"], "a")
    with Checkpointer(tmp_path) as checkpointer:
        resume(checkpointer, init)
        checkpointer.save(1, trained)
    with Checkpointer(tmp_path) as checkpointer:  # A job that does not see `init` hands it on.
        checkpointer.save(2, checkpointer.resume(abstract(trained))[0])
    for step in 3, 4:
        with Checkpointer(tmp_path) as checkpointer:
            state = resume(checkpointer, init)
            checkpointer.save(step, state)
        assert_placed_alike(state, trained | ({"count": jnp.asarray(0)} if is_live else {}))
        assert state["w"].sharding.spec == PartitionSpec("a", None)
    for changed in (lambda: init(mesh_of((1, 4))), lambda: init(bias=["a"])):
        with Checkpointer(tmp_path) as checkpointer:
            assert_placed_alike(resume(checkpointer, changed), changed())
    assert_placed_alike(jaxckpt.load(tmp_path, init()), init())


def test_where_init_runs_anyway_the_whole_state_is_on_its_mesh(tmp_path):
    def init(mesh=None):
        return {name: on(np.ones(4, "f4"), "b", mesh=mesh) for name in ("body", "head")}

    saved(tmp_path, init())
    changed = mock.Mock(side_effect=lambda: init(mesh_of((1, 4))))
    state = resumed(tmp_path, abstract(init()), init=changed, skip="head")
    assert {leaf.sharding.mesh for leaf in state.values()} == {mesh_of((1, 4))}
    assert changed.call_count == 1


def test_an_explicit_mesh_need_not_be_active(tmp_path):
    mesh = Mesh(mesh_of().devices, ("a", "b"), axis_types=(AxisType.Explicit,) * 2)
    state = {"w": on(np.ones((4, 4), "f4"), "a", mesh=mesh)}
    saved(tmp_path, state)
    sharding = NamedSharding(mesh.abstract_mesh, PartitionSpec("a"))
    like = {"w": jax.ShapeDtypeStruct((4, 4), "f4", sharding=sharding)}
    assert resumed(tmp_path, like)["w"].sharding == state["w"].sharding


def test_an_abstract_template_gets_the_axis_name_of_pmap(tmp_path):
    state = {"w": jax.pmap(lambda x: x, "i")(np.ones((4, 2), "f4"))}
    saved(tmp_path, state, replicated=True)
    assert resumed(tmp_path, abstract(state), replicated=True)["w"].sharding == state["w"].sharding


def test_a_failed_resume_leaves_a_shared_module_its_weights(tmp_path):
    teacher = Net(0)
    saved(tmp_path, {"teacher": Net(1)})
    flip_bit(array_file(max(tmp_path.glob("step_*"))))
    with pytest.raises(jaxckpt.CorruptError):
        resumed(tmp_path, init=lambda: {"teacher": teacher})
    assert_same(array_of(teacher.body.kernel), array_of(Net(0).body.kernel))


def test_weights_that_an_abstract_template_has_untied_are_not_to_be_skipped(tmp_path):
    def twins():
        model = Net(0)
        model.head = nnx.Linear(3, 5, rngs=nnx.Rngs(0))
        return model

    tied = twins()
    tied.head.kernel = tied.body.kernel
    saved(tmp_path, tied)
    with pytest.raises(jaxckpt.MismatchError, match=r"with nnx\.eval_shape"):
        resumed(tmp_path, nnx.eval_shape(twins))


@pytest.mark.parametrize(
    ("dtype", "in_flight", "needed"),
    [("int4", 1 << 20, 32), ("float32", 32 << 10, 256 + 32), ("bfloat16", 32 << 10, 2 * 128 + 32)],
)
def test_the_room_counts_packed_values_copies_and_parts(tmp_path, dtype, in_flight, needed):
    state = {"w": jnp.asarray(np.ones((256, 256), jnp.dtype(dtype)))}
    jaxckpt.save(tmp_path, state)
    with as_accelerators("tpu", most_in_flight=in_flight):
        with mock.patch.object(device_room, "free_memory", lambda device: needed << 10):
            assert_same(jaxckpt.load(tmp_path, state), state)
        too_little = mock.patch.object(device_room, "free_memory", lambda _: (needed << 10) - 1)
        with too_little, pytest.raises(jaxckpt.UnsupportedError, match="The restore needs"):
            jaxckpt.load(tmp_path, state)
