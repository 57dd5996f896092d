"""What a training loop feels of checkpointing."""

import time

import jax
import numpy as np

from benchmarks.measuring import (
    GIB,
    MIB,
    changed,
    even_state,
    free_space,
    interleaved,
    report,
    timed,
)
from benchmarks.peers import JAXCKPT, ORBAX, Jaxckpt, Orbax


def blocked(places, rounds):
    state, peer = even_state(GIB, 64), Jaxckpt(places.disk / "run")
    targets = [np.ones(leaf.shape, leaf.dtype) for leaf in state.values()]

    def save():
        live = changed(state)
        secs = timed(lambda: peer.start_save(live), GIB)[0]
        peer.wait()
        free_space(peer.folder)
        return {"secs": secs}

    def copy():
        live = changed(state)
        return {"secs": timed(lambda: list(map(np.copyto, targets, live.values())), GIB)[0]}

    secs = interleaved({"save": save, "copy": copy}, rounds)["secs"]
    report(
        "1 GiB in 64 arrays",
        "time blocked in save, over one copy in memory",
        secs["save"] / secs["copy"],
        "<=",
        1.5,
    )


def donating(places, rounds):
    step = jax.jit(
        lambda state: jax.tree.map(lambda x: 0.5 * x + jax.numpy.sin(x), state), donate_argnums=0
    )
    live = [even_state(256 * MIB, 16)]

    def loop(peer, saves=3):
        def trial():
            steps, started = 0, time.perf_counter()
            for number in range(1, saves + 1):
                if peer:
                    peer.start_save(live[0])
                while time.perf_counter() < started + 2 * number:
                    live[0] = jax.block_until_ready(step(live[0]))
                    steps += 1
            rate = steps / (time.perf_counter() - started)
            if peer:
                peer.wait()
            return {"rate": rate}

        return trial

    peers = [kind(places.disk / kind.name, keep=2) for kind in (Jaxckpt, Orbax)]
    rate = interleaved({"alone": loop(None), **{peer.name: loop(peer) for peer in peers}}, rounds)[
        "rate"
    ]
    lost = {name: 1 - rate[name] / rate["alone"] for name in (JAXCKPT, ORBAX)}
    measure = f"steps lost, over Orbax's ({lost[JAXCKPT]:.1%} and {lost[ORBAX]:.1%})"
    report("a donating loop, 256 MiB every 2 s", measure, lost[JAXCKPT] / lost[ORBAX], "<=", 0.25)
