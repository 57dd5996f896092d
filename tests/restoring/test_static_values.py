"""Static values that the weights depend on, those that cannot be stored, and secrets."""

import collections
import dataclasses
import gc
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import jaxckpt
from jaxckpt import Checkpointer, MismatchError
from tests.guarantees.runs import warnings_heard
from tests.restoring.test_trained_changes import EquinoxState, FlaxState, Module, OwnPytree, job
from tests.support import assert_same, nnx_data, nnx_update
from tests.tree.registered import Bag

Axis = collections.namedtuple("Axis", "name size")
CONFLICTS = {
    "named_axes": ((Axis("x", 2), Axis("y", 2)), (Axis("y", 2), Axis("x", 2))),
    "ordered": (collections.OrderedDict(x=2, y=2), collections.OrderedDict(y=2, x=2)),
    "table": ((0, 1, 2, 3, 4), (4, 1, 2, 3, 0)),
    "nested": (((0, 1), (1, 2), (2, 0)), ((0, 1), (1, 2), (2, 1))),
    "large": (tuple(range(5000)), (1, 0, *range(2, 5000))),
    "axes": (("batch", "time"), ("time", "batch")),
    "labels": ({"cat": 0, "dog": 1}, {"cat": 1, "dog": 0}),
}
SETTINGS = {
    "long_text": ("a" * 20_000, "b" * 20_000),
    "beside_a_table": ({"rate": 1, "ids": (0,) * 5000}, {"rate": 2, "ids": (0,) * 5000}),
    "strides": ((1, 2, 2, 1), (1, 1, 1, 1)),
    "other_names": (("relu", "relu"), ("gelu", "gelu")),
    "same_labels": ({"cat": 0, "dog": 1}, {"dog": 1, "cat": 0}),
}


@pytest.mark.parametrize("owner", [FlaxState, EquinoxState, OwnPytree, Module])
def test_another_table_or_order_is_a_mismatch_and_skip_takes_the_templates(tmp_path, owner):
    def state(index):
        pairs = CONFLICTS | SETTINGS
        return {name: owner(jnp.full(2, index), pair[index]) for name, pair in pairs.items()}

    jaxckpt.save(tmp_path, state(0))
    jaxckpt.load(tmp_path, state(0))
    with pytest.raises(MismatchError, match="skip=") as raised:
        jaxckpt.load(tmp_path, state(1))
    listed = {line.split()[0] for line in str(raised.value).splitlines()[1:-1]}
    assert listed == {f"{name}/value" for name in CONFLICTS}
    loaded = jaxckpt.load(tmp_path, state(1), skip=sorted(listed))
    assert loaded["table"].value == CONFLICTS["table"][1] and not loaded["table"].w[...].any()


def test_strict_false_does_not_pass_over_another_table(tmp_path):
    jaxckpt.save(tmp_path, FlaxState(jnp.ones(2), np.arange(6)))
    with pytest.raises(MismatchError, match="a static table"):
        jaxckpt.load(tmp_path, FlaxState(jnp.ones(2), np.arange(6)[::-1]), strict=False)


def test_a_graph_definition_is_the_templates(tmp_path):
    def split(rate):
        graph, state = nnx.split(nnx.Sequential(*(nnx.Dropout(rate) for _ in range(100))))
        return FlaxState(jnp.ones(2), graph), graph, state

    jaxckpt.save(tmp_path, split(0.1))
    with warnings_heard() as heard:
        holder, graph, state = jaxckpt.load(tmp_path, split(0.5))
    assert not heard
    assert {nnx.merge(each, state).layers[0].rate for each in (graph, holder.value)} == {0.5}


class Agent(nnx.Module):
    def __init__(self, *names):
        self.heads = nnx_data(Bag({name: nnx.Param(jnp.ones(2)) for name in names}))


@pytest.mark.parametrize("with_model", [True, False])
def test_an_nnx_optimizers_moments_do_not_change_places(tmp_path, with_model):
    def build(*names):
        model = Agent(*names)
        optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)
        return model, {"optimizer": optimizer} | ({"model": model} if with_model else {})

    gc.collect()
    model, saved = build("actor", "critic")
    nnx_update(saved["optimizer"], model, nnx.grad(lambda m: m.heads["actor"][...].sum())(model))
    jaxckpt.save(tmp_path, saved)
    _same_model, like = build("actor", "critic")
    loaded = jaxckpt.load(tmp_path, like)
    assert_same(nnx.state(loaded["optimizer"]), nnx.state(saved["optimizer"]))
    _other_model, like = build("critic", "actor")
    with pytest.raises(MismatchError, match=r"actor, critic.*critic, actor"):
        jaxckpt.load(tmp_path, like)


class Unprintable:
    def __repr__(self):
        raise RuntimeError

    def get_state(self):
        raise RuntimeError

    def set_state(self, state):
        raise RuntimeError


def test_a_static_value_that_cannot_be_stored_never_fails_a_save(tmp_path):
    loop = []
    loop.append(loop)
    values = [threading.Lock(), Unprintable(), loop, {object(): 1}, np.array([None]), "\ud800"]

    def fresh():
        train = TrainState.create(apply_fn=print, params={"w": jnp.ones(2)}, tx=optax.adam(0.1))
        return {"train": train, "others": [FlaxState(jnp.ones(2), each) for each in values]}

    def advance(state, step):
        return state | {"train": state["train"].apply_gradients(grads={"w": jnp.ones(2)})}

    job(tmp_path, fresh, advance, 1)
    with warnings_heard() as heard:
        state = job(tmp_path, fresh, advance, 2)
    assert state["train"].step == 2 and not heard
    assert all(each.value is value for each, value in zip(state["others"], values, strict=True))


def test_a_change_that_could_not_be_stored_is_named(tmp_path):
    def fresh():
        return [FlaxState(1, None), FlaxState(1, jax.nn.relu)]

    job(tmp_path, fresh, lambda *_: [FlaxState(1, threading.Lock()), FlaxState(1, jnp.tanh)], 1)
    with warnings_heard() as heard:
        assert Checkpointer(tmp_path).resume(fresh())[0] == fresh()
    assert len(heard) == 1 and heard[0].endswith(": 0/value, 1/value.")


def test_an_added_module_does_not_get_the_function_of_one_like_it(tmp_path):
    def fresh():
        return [Module(jnp.ones(2), jax.nn.relu)]

    job(tmp_path, fresh, lambda state, _: [*state, Module(jnp.ones(2), jax.nn.gelu)], 1)
    with pytest.raises(MismatchError, match=r"1/value .*the function gelu"):
        Checkpointer(tmp_path).resume(fresh())


@dataclasses.dataclass(frozen=True)
class Config:
    hf_token: str
    data: str
    options: dict
    eos_token: str = "</s>"


def test_secrets_are_not_stored_and_stay_the_templates(tmp_path):
    def fresh(secret):
        options = {"api_key": secret, "epoch": 0}
        net = Module(jnp.ones(2), Config(secret, f"https://me:{secret}@example.com/a", options))
        net.password = secret
        return net

    def advance(net, step):
        net.value.options["epoch"] = step
        return net

    job(tmp_path, lambda: fresh("FirstDummy"), advance, 1)
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"FirstDummy" not in stored and b"</s>" in stored
    net = job(tmp_path, lambda: fresh("SecondDummy"), advance, 1)
    assert net.value == advance(fresh("SecondDummy"), 1).value and net.password == "SecondDummy"
