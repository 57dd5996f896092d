"""What training changed comes back as training left it. `on_*` runs on every host."""

import collections
import dataclasses
import enum
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, struct
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxckpt
from jaxckpt import Checkpointer, ConflictError, MismatchError
from jaxckpt.cli import main
from tests.cluster.pod import run_pod
from tests.guarantees.runs import warnings_heard
from tests.support import assert_same, nnx_data


def job(folder, fresh, advance, until):
    """The README's loop, as one job that ends at step `until`."""
    with Checkpointer(folder, every_steps=1) as ckpt:
        state, step = ckpt.resume(fresh())
        while step < until:
            step += 1
            state = advance(state, step)
            ckpt.maybe_save(step, state)
    return state


def whole_and_resumed(folder, fresh, advance):
    """Returns the last state of an undisturbed run, and of one that was restarted three times."""
    whole = fresh()
    for step in range(1, 6):
        whole = advance(whole, step)
    for until in (1, 3, 5):
        job(folder, fresh, advance, until)
    return whole, job(folder, fresh, advance, 5)


class Phase(enum.Enum):
    WARMUP = 1
    MAIN = 2


@dataclasses.dataclass(frozen=True)
class Schedule:
    rate: float = 1.0
    decay: float = 0.5


@struct.dataclass
class FlaxState:
    w: jax.Array
    value: object = struct.field(pytree_node=False)


class EquinoxState(eqx.Module):
    w: jax.Array
    value: object = eqx.field(static=True)


@jax.tree_util.register_pytree_node_class
class OwnPytree:
    def __init__(self, w, value):
        self.w, self.value = w, value

    def tree_flatten(self):
        return [self.w], (self.value,)

    @classmethod
    def tree_unflatten(cls, static, children):
        return cls(*children, *static)


class Module(nnx.Module):
    def __init__(self, w, value):
        self.w, self.value = nnx.Param(w), value


@dataclasses.dataclass
class PlainDataclass:
    w: jax.Array
    value: object


OWNERS = [FlaxState, EquinoxState, OwnPytree, Module, PlainDataclass]


@pytest.mark.parametrize("owner", OWNERS)
def test_a_static_value_comes_back_as_training_left_it(tmp_path, owner):
    changes = {
        "flag": (False, True),
        "number": (1.0, 0.25),
        "none": (None, 7),
        "unset": (7, None),
        "text": ("a", "b"),
        "enum": (Phase.WARMUP, Phase.MAIN),
        "path": (Path("a"), Path("/b/c")),
        "tuple": ((), tuple(range(2000))),
        "config": (Schedule(), Schedule(rate=0.1)),
    }

    def state(index):
        return {name: owner(jnp.ones(2), pair[index]) for name, pair in changes.items()}

    _, resumed = whole_and_resumed(tmp_path, lambda: state(0), lambda old, step: state(1))
    for restored in (resumed, jaxckpt.load(tmp_path, state(0))):
        assert {name: each.value for name, each in restored.items()} == {
            name: last for name, (_, last) in changes.items()
        }


class Annealed(nnx.Module):
    def __init__(self, rate=0.1, decay=0.5):
        self.w = nnx.Param(jnp.zeros(2))
        self.dropout = nnx.Dropout(rate)
        self.temperature = 1.0
        self.losses = []
        self.recent = collections.deque(maxlen=2)
        self.seen = {}
        self.noise = np.random.default_rng(0)
        self.schedule = Schedule(decay=decay)
        self.activation = jax.nn.relu


def anneal(net, step):
    net.temperature *= 0.5
    net.losses.append(float(net.noise.random()))
    net.recent.append(step)
    net.seen[f"task{step}"] = step
    net.schedule = dataclasses.replace(net.schedule, rate=net.schedule.rate / 2)
    net.last_step = step
    return net


def test_a_modules_plain_attributes_resume(tmp_path):
    whole, resumed = whole_and_resumed(tmp_path, Annealed, anneal)
    for attribute in ("temperature", "losses", "recent", "seen", "schedule", "last_step"):
        assert getattr(resumed, attribute) == getattr(whole, attribute)
    assert resumed.noise.random() == whole.noise.random()


def test_a_setting_that_training_never_changed_stays_the_templates(tmp_path):
    job(tmp_path, Annealed, anneal, 2)
    with warnings_heard() as heard:
        net = job(tmp_path, lambda: Annealed(rate=0.3, decay=0.9), anneal, 3)
    assert (net.dropout.rate, net.schedule, heard) == (0.3, Schedule(0.125, 0.9), [])
    net = job(tmp_path, Annealed, anneal, 3)
    assert (net.dropout.rate, net.schedule) == (0.1, Schedule(0.125, 0.5))


def test_load_leaves_the_mode_alone_and_resume_restores_it(tmp_path):
    def freeze(net, step):
        net.eval()
        return anneal(net, step)

    job(tmp_path, Annealed, freeze, 1)
    loaded = jaxckpt.load(tmp_path, Annealed())
    assert (loaded.dropout.deterministic, loaded.temperature) == (False, 0.5)
    assert job(tmp_path, Annealed, freeze, 1).dropout.deterministic


def test_a_lone_save_names_the_static_values_that_it_cannot_judge(tmp_path):
    saved = Annealed()
    saved.temperature = 0.5
    saved.noise.random()
    saved.eval()
    jaxckpt.save(tmp_path, saved)
    with warnings_heard() as heard:
        loaded = jaxckpt.load(tmp_path, Annealed())
    assert loaded.temperature == 1.0 and loaded.noise.random() == saved.noise.random()
    assert len(heard) == 1 and heard[0].endswith(": temperature.")


Best = collections.namedtuple("Best", "step weights")


def test_none_that_became_a_value_and_containers_that_grew(tmp_path):
    def fresh():
        empty = {"best": None, "ema": None, "losses": [], "queue": [1, 2, 3, 4, 5, 6], "tasks": {}}
        return empty | {"curve": np.zeros(0), "rows": jnp.ones((1, 2)), "phase": None, "spent": 1.0}

    def advance(state, step):
        return {
            "best": Best(step, jnp.full(2, step)),
            "ema": FlaxState(jnp.full(2, 0.5 * step), f"after {step}"),
            "losses": [*state["losses"], {"step": step, "loss": np.float32(step)}],
            "queue": state["queue"][1:],
            "tasks": state["tasks"] | {f"task{step}": jax.random.key(step)},
            "curve": np.append(state["curve"], step),
            "rows": jnp.concatenate([state["rows"], state["rows"][:1]]),
            "phase": Phase.MAIN,
            "spent": None,
        }

    whole, resumed = whole_and_resumed(tmp_path, fresh, advance)
    assert_same(resumed, whole)


class Growing(nnx.Module):
    def __init__(self):
        self.layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        self.heads = nnx_data([])
        self.teacher = nnx_data(None)
        self.carry = nnx_data(None)


def test_modules_and_variables_that_training_added_resume(tmp_path):
    def advance(net, step):
        net.heads.append(nnx.Linear(2, 2, rngs=nnx.Rngs(step)))
        net.teacher = nnx_data(nnx.Linear(2, 2, rngs=nnx.Rngs(10 + step)))
        net.carry = nnx.Cache(jnp.full(2, step))
        net.scale = nnx.BatchStat(jnp.float32(step))
        return net

    whole, resumed = whole_and_resumed(tmp_path, Growing, advance)
    assert_same(jax.tree.leaves(nnx.state(resumed)), jax.tree.leaves(nnx.state(whole)))
    assert_same(resumed.heads[4](jnp.ones(2)), whole.heads[4](jnp.ones(2)))
    assert (type(resumed.carry), type(resumed.scale)) == (nnx.Cache, nnx.BatchStat)


def test_what_grew_gets_the_templates_sharding(tmp_path):
    sharding = NamedSharding(Mesh(jax.devices(), "d"), PartitionSpec("d"))

    def rows(count):
        return jax.device_put(np.arange(count * jax.device_count(), dtype="f4"), sharding)

    def fresh():
        return {"params": {"w": rows(1)}, "ema": None, "table": rows(1)}

    def advance(state, step):
        return state | {"ema": {"w": rows(1) * step}, "table": rows(1 + step)}

    whole, resumed = whole_and_resumed(tmp_path, fresh, advance)
    assert_same(resumed, whole)
    assert resumed["ema"]["w"].sharding == resumed["table"].sharding == sharding


def test_a_dtype_that_training_widened_resumes_and_another_models_does_not(tmp_path):
    adam = optax.adam(0.05)

    def fresh(dtype=jnp.bfloat16, size=4):
        w = jnp.ones(size, dtype)
        return w, adam.init(w)

    @jax.jit
    def advance(state, step):
        w, moments = state
        updates, moments = adam.update(jnp.sin(w.astype("f4") * step), moments, w)
        return optax.apply_updates(w, updates), moments

    whole, resumed = whole_and_resumed(tmp_path, fresh, advance)
    assert resumed[1][0].mu.dtype == "f4"
    assert_same(resumed, whole)
    for other in (fresh(dtype=jnp.float16), fresh(size=5)):
        with pytest.raises(MismatchError, match="1/0/mu"):
            Checkpointer(tmp_path).resume(other)


def test_a_list_that_the_run_began_with_is_not_taken_for_a_grown_one(tmp_path):
    job(tmp_path, lambda: {"layers": [np.ones(2)] * 3}, lambda state, step: state, 1)
    for layers in ([np.ones(2)] * 2, [], None):
        with pytest.raises(MismatchError, match="layers/2"):
            Checkpointer(tmp_path).resume({"layers": layers})


def test_a_rewind_into_the_trained_state_takes_its_changes_back(tmp_path):
    with Checkpointer(tmp_path) as ckpt:
        state, _ = ckpt.resume({"net": Annealed(), "losses": []})
        for step in (1, 2):
            ckpt.save(step, state)
            state = {"net": anneal(state["net"], step), "losses": [*state["losses"], step]}
        ckpt.rewind(1)
        state, _ = ckpt.resume(state)
    assert (state["net"].temperature, state["net"].losses, state["losses"]) == (1.0, [], [])


def test_saving_a_step_again_compares_its_static_values_but_not_its_mode(tmp_path):
    with Checkpointer(tmp_path) as ckpt:
        net, _ = ckpt.resume(Annealed())
        ckpt.save(1, net)
        net.eval()
        ckpt.save(1, net, metrics={"loss": 1.0})
        net.temperature = 0.5
        with pytest.raises(ConflictError, match="temperature"):
            ckpt.save(1, net)
        ckpt.save(1, net, overwrite=True)
    assert jaxckpt.load(tmp_path, Annealed()).temperature == 0.5


def test_a_copy_of_a_checkpoint_keeps_what_training_changed(tmp_path):
    run = tmp_path / "run"
    job(run, lambda: {"net": Annealed()}, lambda state, n: {"net": anneal(state["net"], n)}, 2)
    jaxckpt.save(tmp_path / "fork", {"old": jaxckpt.load(run, arrays="lazy")["net"]})
    main(["convert", str(run), str(tmp_path / "part"), "--only=net", "--to=jaxckpt"])
    nets = [
        jaxckpt.load(tmp_path / "fork", Annealed(), only="old"),
        jaxckpt.load(tmp_path / "part", Annealed()),
        jaxckpt.load(run, {"model": Annealed()}, rename={"net": "model"})["model"],
        Checkpointer(run).resume([Annealed()], migrate=lambda tree: [tree["net"]])[0][0],
    ]
    assert [net.temperature for net in nets] == [0.25] * 4


def on_hosts_with_their_own_attributes(host, folder):
    def advance(net, step):
        net.value += host + 1
        return net

    def fresh():
        net = Module(np.zeros(2), 0)
        net.rank = host
        return net

    job(folder, fresh, advance, 2)
    net = job(folder, fresh, advance, 3)
    assert (net.value, net.rank) == (3 * (host + 1), host)

    def pools():
        return [collections.OrderedDict(a=1, b=2, c=3) for _ in range(2)]

    def use(state, step):
        state[host].move_to_end("a")
        return state

    job(f"{folder}/pools", pools, use, 1)
    assert job(f"{folder}/pools", pools, use, 1) == use(pools(), 1)


@pytest.mark.slow
def test_each_host_gets_its_own_static_values_back(tmp_path):
    run_pod(2, on_hosts_with_their_own_attributes, tmp_path)
    with pytest.raises(MismatchError, match=r"value .*on_resize"):
        Checkpointer(tmp_path).resume(Module(np.zeros(2), 0))
    for on_resize, expected in (("first", 3), ("reset", 0), (sum, 9)):
        net, _ = Checkpointer(tmp_path).resume(Module(np.zeros(2), 0), on_resize=on_resize)
        assert net.value == expected
    assert jaxckpt.load(tmp_path, Module(np.zeros(2), 0)).value == 3
