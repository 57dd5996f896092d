"""Writes the samples of one older JAX stack: `python write_jax.py FOLDER`. See README.md."""

import dataclasses
import os
import pickle
import sys
from typing import Any, NamedTuple

import dill
import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax.training import checkpoints, train_state

folder = os.path.abspath(sys.argv[1])
os.makedirs(folder)
params = {"dense": {"kernel": jnp.arange(6.0).reshape(2, 3), "bias": jnp.zeros(3, jnp.bfloat16)}}
state = train_state.TrainState.create(
    apply_fn=flax.linen.Dense(3).apply, params=params, tx=optax.adam(1e-3)
)
state = state.apply_gradients(grads=jax.tree_util.tree_map(jnp.ones_like, params))
state = state.replace(params=params)
tree = {"params": params, "host": np.arange(3), "lr": 0.5, "name": "run", "list": [1, jnp.ones(2)]}


class Pair(NamedTuple):
    left: Any
    right: Any


@dataclasses.dataclass
class Point:
    x: Any
    label: str


def dump(name, value, library=pickle, **options):
    with open(f"{folder}/{name}", "wb") as file:
        library.dump(value, file, **options)


dump("train_state.dill", state, dill)
dump("opt_state.pkl", {"params": flax.core.freeze(params), "opt_state": state.opt_state})
dump("keys.pkl", {i: jax.random.key(7, impl=i) for i in ("threefry2x32", "rbg", "unsafe_rbg")})
by_value = {"pair": Pair(params["dense"]["kernel"], 2), "point": Point(np.arange(3), "p")}
dump("by_value.dill", by_value, dill)
dump("by_value_protocol2.dill", by_value, dill, protocol=2)
checkpoints.save_checkpoint(f"{folder}/flax", state, 5)
ocp.PyTreeCheckpointer().save(f"{folder}/item", tree)

manager = ocp.CheckpointManager(
    f"{folder}/manager",
    {"state": ocp.PyTreeCheckpointer(), "extra": ocp.Checkpointer(ocp.JsonCheckpointHandler())},
    ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["loss"], step_prefix="step"),
)
manager.save(7, {"state": {"params": params}, "extra": {"epoch": 2}}, metrics={"loss": 0.25})
manager.wait_until_finished()

if flax.__version__.startswith("0.10"):
    import cloudpickle
    import equinox
    import haiku
    import ml_collections
    from flax import nnx

    model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    model.kernel.value = params["dense"]["kernel"]
    dump("nnx_state.pkl", nnx.state(model))
    dump("nnx_module.cloudpickle", model, cloudpickle)
    dump("by_value.cloudpickle", by_value, cloudpickle)
    dump("haiku.pkl", haiku.data_structures.to_immutable_dict(params))
    dump("config.pkl", ml_collections.ConfigDict({"lr": 0.5, "model": {"width": 3}}))
    equinox.tree_serialise_leaves(f"{folder}/leaves.eqx", params)
    ocp.PyTreeCheckpointer().save(f"{folder}/nnx_item", nnx.state(model))
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=True)
    ocp.Checkpointer(handler).save(f"{folder}/zarr3_item", tree)
