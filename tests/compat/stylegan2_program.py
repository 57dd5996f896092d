"""A training loop as Flax StyleGAN2 has it. Only its import line knows of jaxckpt."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import struct
from flax.training import train_state

from jaxckpt.compat import stylegan2 as checkpoint
from tests.compat import programs


class TrainStateD(train_state.TrainState):
    dynamic_scale_main: Any = None
    dynamic_scale_reg: Any = None
    epoch: int = 0


class TrainStateG(TrainStateD):
    apply_mapping: Callable = struct.field(pytree_node=False, default=None)
    apply_synthesis: Callable = struct.field(pytree_node=False, default=None)
    moving_stats: Any = None
    noise_consts: Any = None


def initial_states():
    network = nn.Dense(2)
    params = {"kernel": jnp.ones((3, 2)), "bias": jnp.zeros(2)}
    schedule = lambda count: 0.1 / (1 + count)  # noqa: E731
    return {
        "state_G": TrainStateG.create(
            apply_fn=None, apply_mapping=network.apply, params=params, tx=optax.adam(schedule)
        ),
        "state_D": TrainStateD.create(
            apply_fn=network.apply, params={"params": params}, tx=optax.adam(0.1)
        ),
        "params_ema_G": params,
        "pl_mean": jnp.zeros(()),
    }


@functools.partial(jax.pmap, axis_name="devices", in_axes=(0, 0, 0, None))
def update(state_G, state_D, pl_mean, step):
    def trained(state):
        grads = jax.grad(programs.towards_noise)(state.params, jax.random.key(step))
        return state.apply_gradients(grads=jax.lax.pmean(grads, "devices"))

    return trained(state_G), trained(state_D), 0.9 * pl_mean + 1


def train(folder, max_steps, like=None):
    latest = checkpoint.get_latest_checkpoint(folder)
    if latest is None:
        saved = initial_states() | {"step": 0, "config": argparse.Namespace(save_every=2)}
    else:
        saved = checkpoint.load_checkpoint(latest, like=like)
    state_G, state_D, pl_mean = programs.replicate(
        [saved[name] for name in ("state_G", "state_D", "pl_mean")]
    )
    ema, config, step = saved["params_ema_G"], saved["config"], saved["step"]
    print("starting at", step, flush=True)
    while step < max_steps:
        state_G, state_D, pl_mean = jax.block_until_ready(update(state_G, state_D, pl_mean, step))
        ema = jax.tree.map(lambda each: each * 0.9, ema)
        step += 1
        if step % vars(config).get("save_every", 1) == 0 and jax.process_index() == 0:
            checkpoint.save_checkpoint(
                folder, state_G, state_D, ema, pl_mean, config, step, step // 4
            )
    return state_G, state_D, pl_mean, ema


if __name__ == "__main__":
    programs.main(train)
