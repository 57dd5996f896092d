"""A training loop as BYOL's code has it. Only its import line knows of jaxckpt."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxckpt.compat import byol as checkpointing
from tests.compat import programs

OPTIMIZER = optax.lars(0.1, weight_decay=1e-3, trust_coefficient=0.1)


class ExperimentState(NamedTuple):
    online_params: Any
    target_params: Any
    online_state: Any
    target_state: Any
    opt_state: Any


def initial_state():
    params = {"res_net/~/conv": {"w": jnp.ones((3, 2))}, "projector": {"b": jnp.ones(2)}}
    return ExperimentState(params, params, {}, {}, OPTIMIZER.init(params))


@functools.partial(jax.pmap, axis_name="devices", in_axes=(0, None))
def update(state, key):
    grads = jax.lax.pmean(jax.grad(programs.towards_noise)(state.online_params, key), "devices")
    updates, opt_state = OPTIMIZER.update(grads, state.opt_state, state.online_params)
    online = optax.apply_updates(state.online_params, updates)
    target = optax.incremental_update(online, state.target_params, 0.1)
    return state._replace(online_params=online, target_params=target, opt_state=opt_state)


def train(folder, max_steps):
    checkpointer = checkpointing.Checkpointer(
        use_checkpointing=True,
        checkpoint_dir=folder,
        save_checkpoint_interval=0.05,
        filename="pretrain.pkl",
    )
    loaded = checkpointer.maybe_load_checkpoint()
    state, step, rng = loaded or (programs.replicate(initial_state()), 0, jax.random.PRNGKey(0))
    print("starting at", step, flush=True)
    while step < max_steps:
        rng, key = jax.random.split(rng)
        state = jax.block_until_ready(update(state, key))
        step += 1
        checkpointer.maybe_save_checkpoint(state, step=step, rng=rng, is_final=step >= max_steps)
    return state


if __name__ == "__main__":
    programs.main(train)
