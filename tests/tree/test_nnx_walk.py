"""The quick walk of an NNX object finds what `nnx.state` finds, or leaves the object to it."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxckpt
from jaxckpt import flax_versions
from jaxckpt.tree import nnx_states, nnx_walk
from jaxckpt.tree.flatten import Flat
from tests.support import array_of, nnx_data

pytestmark = pytest.mark.skipif(
    not flax_versions.lists_its_data(nnx.Module), reason="This Flax always takes nnx.state."
)
Pair = collections.namedtuple("Pair", ["second", "first"])


class Model(nnx.Module):
    def __init__(self, extra=None):
        rngs = nnx.Rngs(0)
        self.width = 2
        self.layers = nnx.Sequential(*(nnx.Linear(2, 2, rngs=rngs) for _ in range(11)), nnx.relu)
        self.norm = nnx.BatchNorm(2, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.extra = nnx_data(extra)


def param():
    return nnx.Param(jnp.ones(2))


def with_adam():
    return nnx.Optimizer(Model(), optax.chain(optax.clip(1), optax.adam(1e-3)), wrt=nnx.Param)


def shared():
    variable = param()
    return Model({"b": variable, "a": variable})


def with_a_cycle():
    model = Model()
    model.extra = nnx_data([model])
    return model


ORDINARY = {
    "model": Model,
    "optimizer": with_adam,
    "array": lambda: Model(jnp.ones(2)),
    "containers": lambda: Model({"z": [param(), None, (param(), [])], "a": {3: jnp.ones(1)}}),
    "named tuple": lambda: Model(Pair(param(), param())),
    "state": lambda: Model(nnx.state(Model())),
}
UNUSUAL = {
    "shared variable": shared,
    "cycle": with_a_cycle,
    "number as data": lambda: Model(3),
    "NumPy array": lambda: Model(np.ones(2)),
    "variable with a list": lambda: Model(nnx.Variable([1, 2])),
    "ordered dict": lambda: Model(collections.OrderedDict(b=param(), a=param())),
}


def outline(state):
    flat = Flat(state)
    branches = [(each.name, type(each.value), list(each.level.keys)) for each in flat.branches]
    return branches, [(leaf.name, id(leaf.value)) for leaf in flat.leaves]


@pytest.mark.parametrize("make", ORDINARY.values(), ids=ORDINARY)
def test_an_ordinary_object_has_the_same_leaves_in_the_same_order(make, monkeypatch):
    owner = make()
    quick = nnx_walk.ordinary_state(owner)
    monkeypatch.setattr(nnx_walk, "ordinary_state", lambda _: None)
    assert outline(quick) == outline(nnx_states.state_of(owner))


@pytest.mark.parametrize("make", UNUSUAL.values(), ids=UNUSUAL)
def test_any_other_object_is_left_to_nnx(make):
    assert nnx_walk.ordinary_state(make()) is None


def test_a_save_keeps_the_values_that_the_variables_had_in_the_call(tmp_path):
    model = Model(param())
    with jaxckpt.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, model)
        nnx.update(model, jax.tree.map(jnp.zeros_like, nnx.state(model, nnx.Param)))
    jaxckpt.load(tmp_path, model)
    assert array_of(model.extra).tolist() == [1, 1]
