"""A linear model on the runner, with a random key and a data generator in its state.

The configuration can make it signal itself at a chosen place, so that tests need no timing.
"""

import os
import signal
import time

import jax
import jax.numpy as jnp
import numpy as np
from absl import flags
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from ml_collections import ConfigDict

from jaxckpt import runner
from jaxckpt.loop import rescue


@jax.jit
def update(weights, key, target, rate):
    key, noise = jax.random.split(key)
    error = weights - target + 0.01 * jax.random.normal(noise)
    # "rank" is sharded as the weights are, and each host's part has another mean.
    metrics = {"loss": (error**2).mean(), "shards": {"rank": jnp.arange(error.size) + 0 * error}}
    return weights - rate * error, key, metrics


class Toy(runner.Experiment):
    best_metric = "gap"
    best_mode = "min"
    default_max_steps = 20
    default_eval_interval = 0
    config_flags = {"size": "How many weights."}  # noqa: RUF012

    @staticmethod
    def default_config():
        return ConfigDict({"size": 12, "optimizer": {"rate": 0.1}, "best_step": 8})

    def init(self):
        act("init")
        mesh = Mesh(jax.devices(), "x")
        shardings = NamedSharding(mesh, PartitionSpec("x")), NamedSharding(mesh, PartitionSpec())
        build = lambda: (jnp.zeros(self.config.size), jax.random.key(self.seed))  # noqa: E731
        weights, key = jax.jit(build, out_shardings=shardings)()
        data = np.random.default_rng(self.seed + int(os.environ.get("TOY_DATA_SHARD", "0")))
        return {"weights": weights, "key": key, "data": data, "n": 0}

    def step(self, state, step):
        target, rate = state["data"].normal(1), self.config.optimizer.rate
        act(f"step {step + 1}")
        weights, key, metrics = update(state["weights"], state["key"], target, rate)
        return state | {"weights": weights, "key": key, "n": state["n"] + 1}, metrics

    def evaluate(self, state):
        act(f"eval {state['n']}")
        self.stop_if_preempted()
        return {"gap": abs(state["n"] - self.config.best_step)}

    def pictures(self, state):
        return {"ramp": np.linspace(0, 1, 3 * 16).reshape(3, 4, 4, 1)}


def act(place):
    """TOY_ACTION="step 7:SIGKILL" sends that signal in the 7th step; "stall" sleeps there.

    "preempt and stall" first sends SIGTERM to every process of the job. "preempt and freeze" then
    sleeps where no signal can wake it, as in a collective that never ends.
    """
    where, _, action = os.environ.get("TOY_ACTION", "").partition(":")
    if where != place:
        return
    if action.startswith("preempt and"):
        rescue.QUIET_SECS, rescue.HUNG_EXIT_SECS = 0.5, 3.0
        os.killpg(os.getpid(), signal.SIGTERM)  # `jobs.Job` gives each job a group of its own.
        time.sleep(0.1)
    if action.endswith("freeze"):
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    if action.endswith(("stall", "freeze")):
        time.sleep(600)
    else:
        os.kill(os.getpid(), signal.Signals[action])


if __name__ == "__main__":
    join = jax.distributed.initialize
    jax.distributed.initialize = lambda *a, **k: (join(*a, **k), act("join"))
    flags.DEFINE_bool("checked", True, "Its validator runs as the flags are parsed.")
    flags.register_validator("checked", lambda _: act("flags") or True)
    runner.main(Toy)
