"""What format 3 added. The sample `trained` holds `train(fresh_state())`, from four devices."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import jaxckpt
from tests.format.test_versions import VERSION_3
from tests.support import assert_same


@struct.dataclass
class Schedule:
    rate: jax.Array
    phase: str = struct.field(pytree_node=False)


def fresh_state():
    mesh = jax.sharding.Mesh(jax.devices(), "rows")
    rows = jax.NamedSharding(mesh, jax.sharding.PartitionSpec("rows"))
    return {
        "table": jax.device_put(jnp.arange(8.0), rows),
        "rows": jax.pmap(lambda x: x)(np.zeros(4, "int32")),
        "schedule": Schedule(jnp.float32(1), "warm-up"),
        "history": [],
        "best": None,
        "mask": np.array([0, -np.inf], "float32"),
    }


def train(state):
    return state | {
        "rows": jax.pmap(lambda x: x)(np.arange(4, dtype="int32")),
        "schedule": Schedule(jnp.float32(0.5), "decay"),
        "history": [2.0, 1.0],
        "best": 1.0,
    }


def test_what_training_changed_and_the_runs_rules_come_back(tmp_path):
    run = shutil.copytree(VERSION_3 / "trained", tmp_path / "run")
    with jaxckpt.Checkpointer(run, replicated=["rows"]) as checkpointer:
        state, step = checkpointer.resume(init=fresh_state)
        assert_same(state, train(fresh_state()))
        for later in (11, 12):
            checkpointer.save(later, state)
    assert (step, jaxckpt.steps(run)) == (10, [10, 11, 12])


def test_an_abstract_leaf_gets_the_saved_sharding():
    like = jax.ShapeDtypeStruct((8,), "float32")
    table = jaxckpt.load(VERSION_3 / "trained", like, only="table")
    assert table.sharding.is_equivalent_to(fresh_state()["table"].sharding, 1)


def test_values_that_differed_between_hosts_are_all_there(tmp_path):
    with jaxckpt.Checkpointer(shutil.copytree(VERSION_3 / "sharded", tmp_path / "run")) as ckpt:
        with pytest.raises(jaxckpt.MismatchError, match="position"):
            ckpt.resume(0, only="position")
        assert ckpt.resume(0, only="position", on_resize=sum) == (40 + 41, 10)
