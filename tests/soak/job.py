"""One host of a small sharded job with a data loader, which can be told to have bad luck."""

import argparse
import collections
import multiprocessing
import os
import random
import time
import traceback

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxckpt
from tests.guarantees.writes import Writes

WIDTH = 4096


def batch_at(host, position):
    time.sleep(0.01)
    return np.random.default_rng([host, position]).normal(size=(2, WIDTH)).astype("f4")


class Loader:
    def __init__(self, host):
        self._host = host
        self._pool = multiprocessing.get_context("fork").Pool(1)
        self.set_state(0)

    def __next__(self):
        while len(self._ahead) < 2:
            arguments = self._host, self._position + len(self._ahead)
            self._ahead.append(self._pool.apply_async(batch_at, arguments))
        self._position += 1
        return self._ahead.popleft().get()

    def get_state(self):
        return self._position

    def set_state(self, position):
        self._position, self._ahead = position, collections.deque()


@jax.jit
def update(weights, key, batch):
    key, noise = jax.random.split(key)
    error = weights - batch + jax.random.normal(noise)
    return weights - 0.01 * (error + error.mean()), key, (error**2).mean()


def train(args, loader, writes):
    mesh = Mesh(jax.devices(), "x")
    rows, whole = (NamedSharding(mesh, spec) for spec in (PartitionSpec("x"), PartitionSpec()))
    build = lambda: (jax.numpy.zeros((4, WIDTH)), jax.random.key(0))  # noqa: E731
    state = {"model": jax.jit(build, out_shardings=(rows, whole))()}
    state["data"] = jaxckpt.PerHost(loader)
    luck, saves = random.Random(f"{args.faults} {args.process_id}"), 0
    with jaxckpt.Checkpointer(args.folder, every_secs=0.1, max_failed_saves=2) as ckpt:
        # A last save that fails would end the job with another status. No collective may ask here.
        writes.is_spared = lambda: ckpt._controller._ending.signal
        state, step = ckpt.resume(state)
        print(f"resumed {step}.", flush=True)
        while step < args.max_steps:
            batch = next(loader) * (np.nan if step == args.nan_at else 1)
            batch = jax.make_array_from_process_local_data(rows, batch)
            *model, loss = update(*state["model"], batch)
            state["model"], step = tuple(model), step + 1
            loss.block_until_ready()
            if args.faults and ckpt.due(step):
                saves += 1
                may_fail = saves % 3 and args.process_id == args.faults % 2
                writes.fail_next(int(bool(may_fail) and (saves == 1 or luck.random() < 0.5)))
                writes.stretch(luck.choice([0, 0, 0.3]))
            ckpt.maybe_save(step, state, metrics={"loss": loss})
        ckpt.save(step, state)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("--coordinator_address")
    for name in ("num_processes", "process_id", "faults"):
        parser.add_argument(f"--{name}", type=int, default=0)
    for name in ("max_steps", "nan_at"):
        parser.add_argument(f"--{name}", type=int, default=10**9)
    args = parser.parse_args()
    loader = Loader(args.process_id)
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        args.coordinator_address,
        args.num_processes,
        args.process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=args.coordinator_address,
    )
    try:
        with Writes() as writes:
            train(args, loader, writes)
    except jaxckpt.Preempted as preempted:
        print(f"preempted {preempted.step}.", flush=True)
        raise
    except Exception:
        traceback.print_exc()
        os._exit(1)  # JAX's exit barrier would wait for a host that is gone.


if __name__ == "__main__":
    main()
