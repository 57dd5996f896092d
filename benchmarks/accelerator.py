"""A real donating Adam loop on the default device, and what each peer's saves cost it."""

import functools
import multiprocessing
import threading
import time

import jax
import jax.numpy as jnp
import optax

from benchmarks.measuring import MIB, drop_cache, free_space, interleaved, report, report_costs
from benchmarks.peers import JAXCKPT, ORBAX, Jaxckpt, JaxckptOnDevice, Orbax, OrbaxTuned
from tests.support import peak_rise

PEERS = [Jaxckpt, JaxckptOnDevice, Orbax, OrbaxTuned]
LAYERS, BATCH, STEPS_ALONE = 32, 256, 10
_ADAM = optax.adam(1e-4)


@functools.partial(jax.jit, donate_argnums=0)
def train_step(state, batch):
    def loss(params):
        hidden = functools.reduce(lambda x, w: x + jnp.tanh(x @ w), params.values(), batch)
        return jnp.mean(hidden**2)

    updates, moments = _ADAM.update(jax.grad(loss)(state["params"]), state["adam"])
    return {"params": optax.apply_updates(state["params"], updates), "adam": moments}


class Loop:
    """Parameters and two moments in float32 take about `size` bytes."""

    def __init__(self, size):
        width = max(8, round((size / 12 / LAYERS) ** 0.5 / 8) * 8)
        keys = jax.random.split(jax.random.key(0), LAYERS + 1)
        params = {
            f"w{n}": jax.random.normal(keys[n], (width, width)) / width for n in range(LAYERS)
        }
        self.state = {"params": params, "adam": _ADAM.init(params)}
        self._batch = jax.random.normal(keys[-1], (BATCH, width))
        self.step()

    def step(self):
        self.state = jax.block_until_ready(train_step(self.state, self._batch))

    def secs_per_step(self):
        started = time.perf_counter()
        for _ in range(STEPS_ALONE):
            self.step()
        return (time.perf_counter() - started) / STEPS_ALONE

    def through_a_save(self, peer):
        """Trains until the save is durable. Returns the seconds that took, and those lost."""
        alone, steps, started = self.secs_per_step(), 0, time.perf_counter()
        peer.start_save(self.state)
        durable = []
        waiting = threading.Thread(
            target=lambda: (peer.wait(), durable.append(time.perf_counter()))
        )
        waiting.start()
        while not steps or waiting.is_alive():
            self.step()
            steps += 1
        return durable[0] - started, time.perf_counter() - started - steps * alone


def _host_memory(kind, folder, size):
    loop, peer = Loop(size), kind(folder)
    rise, _ = peak_rise(lambda: loop.through_a_save(peer))
    peer.close()
    free_space(folder)
    return rise


def adam(places, rounds):
    # A process for each peer, as pinned memory stays in a pool that the next peer would use unseen.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        memory = {
            kind.name: pool.apply(_host_memory, (kind, places.disk / f"{n} memory", places.size))
            for n, kind in enumerate(PEERS)
        }
    loop = Loop(places.size)

    def trial(peer):
        save, lost = loop.through_a_save(peer)
        drop_cache(peer.folder)
        started = time.perf_counter()
        loop.state = jax.block_until_ready(peer.restore(loop.state))
        restore = time.perf_counter() - started
        loop.step()
        free_space(peer.folder)
        return {"seconds lost per save": lost, "durable save": save, "restore": restore}

    peers = [kind(places.disk / str(number)) for number, kind in enumerate(PEERS)]
    results = interleaved({peer.name: functools.partial(trial, peer) for peer in peers}, rounds)
    for peer in peers:
        peer.close()
    work = f"Adam with {places.size // MIB:,} MiB on {jax.devices()[0].device_kind}"
    report_costs(work, results | {"MiB of host memory": memory})
    lost, tuned = results["seconds lost per save"], OrbaxTuned.name
    report(work, "time lost, over Orbax's", lost[JAXCKPT] / lost[ORBAX], "<=", 0.2)
    on_device = lost[JaxckptOnDevice.name] / lost[tuned]
    report(work, 'time lost with staging="device", over tuned Orbax\'s', on_device, "<=", 1)
    for measure, bound in ("durable save", 1.5), ("restore", 2):
        ratio = results[measure][tuned] / results[measure][JAXCKPT]
        report(work, f"{measure}: times as fast as tuned Orbax", ratio, ">=", bound)
