"""What `maybe_save` costs while no save is due, and it only captures its arguments."""

import math
import time
import timeit

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.training.train_state import TrainState

import jaxckpt
from benchmarks.measuring import MIB, interleaved, report
from benchmarks.models import nnx_transformer_with_adam

WORK = "maybe_save with nothing due"


def secs_per_call(work, calls=50):
    return lambda: {"secs": min(timeit.repeat(work, number=calls, repeat=5)) / calls}


def idle(places, rounds):
    ckpt = jaxckpt.Checkpointer(places.ram, every_secs=math.inf)
    plain_states(ckpt, rounds)
    nnx_state(ckpt, rounds)
    large_numpy_array(ckpt)


def plain_states(ckpt, rounds):
    def layer():
        return {"kernel": jnp.zeros((2, 2)), "bias": jnp.zeros(2)}

    params = {f"block{n}": {f"dense{m}": layer() for m in range(4)} for n in range(42)}
    states = {
        "1,000 JAX arrays": {str(n): jnp.zeros(2) for n in range(1000)},
        "1,000 Python numbers": {str(n): n / 2 for n in range(1000)},
        "a TrainState with Adam": TrainState.create(apply_fn=None, params=params, tx=optax.adam(1)),
    }
    trials = {
        name: secs_per_call(lambda state=state: ckpt.maybe_save(1, state))
        for name, state in states.items()
    }
    for name, secs in interleaved(trials, rounds)["secs"].items():
        leaves = len(jax.tree.leaves(states[name]))
        report(WORK, f"microseconds a leaf, for {name}", secs * 1e6 / leaves, "<=", 1)


def nnx_state(ckpt, rounds):
    state = nnx_transformer_with_adam(layers=8, width=8)
    do_nothing = nnx.jit(lambda state: None)
    trials = {
        "ours": secs_per_call(lambda: ckpt.maybe_save(1, state), 5),
        "jit": secs_per_call(lambda: do_nothing(state), 5),
    }
    secs = interleaved(trials, rounds)["secs"]
    measure = "time over an empty nnx.jit call's, for an NNX Transformer"
    report(WORK, measure, secs["ours"] / secs["jit"], "<=", 0.2)


def large_numpy_array(ckpt):
    """The first second is left out, as a loop starts with some time to its credit."""
    state = {"buffer": np.ones(16 * MIB, "uint8")}
    for loop_secs in (1, 10):
        started, in_calls = time.perf_counter(), 0.0
        while time.perf_counter() < started + loop_secs:
            time.sleep(0.02)
            before = time.perf_counter()
            ckpt.maybe_save(1, state)
            in_calls += time.perf_counter() - before
    measure = "percent of the loop's time, for 16 MiB of NumPy and steps of 20 ms"
    report(WORK, measure, 100 * in_calls / loop_secs, "<=", 1)
