"""Several hosts: two real processes on loopback, and up to 256 simulated ones."""

import time
from pathlib import Path

import jax
import numpy as np

import jaxckpt
from benchmarks.measuring import MIB, drop_cache, interleaved, report, report_times, timed
from benchmarks.peers import JAXCKPT, ORBAX, Jaxckpt, Orbax
from benchmarks.scaling import extra_mib
from jaxckpt.cluster import Cluster
from tests.cluster.pod import run_pod
from tests.cluster.simulation import messages_per_save

SIZE = 512 * MIB


def on_each_host(host, folder, rounds):
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("x",)), jax.P("x"))
    shape, random = (2048, 4096), np.random.default_rng(host)
    state = {
        f"w{number}": jax.make_array_from_callback(
            shape, sharding, lambda _: random.random(sharding.shard_shape(shape), np.float32) - 0.5
        )
        for number in range(16)
    }
    cluster, work = Cluster.of_job(), "512 MiB sharded over 2 hosts, disk"
    peers = [kind(Path(folder, kind.name)) for kind in (Jaxckpt, Orbax)]

    def slowest(action):
        def in_step():
            cluster.together("start")
            started = time.perf_counter()
            jax.block_until_ready(action())
            return time.perf_counter() - started

        secs = timed(in_step, SIZE // 2)[2]
        return cluster.together("compare", lambda: secs, max)

    def trial(peer):
        save = slowest(lambda: peer.save(state))
        cluster.from_host_0("drop the cache", lambda: drop_cache(peer.folder))
        return {"save": save, "restore": slowest(lambda: peer.restore(state))}

    peers[0].save({"w": state["w0"]})  # Imports and thread pools are no part of the peak.
    peers[0].restore({"w": state["w0"]})
    peaks = {
        "save": extra_mib(lambda: peers[0].save(state), 0)[0],
        "restore": extra_mib(lambda: peers[0].restore(state), 0)[0],
    }
    results = interleaved({peer.name: lambda peer=peer: trial(peer) for peer in peers}, rounds)

    idle, calls = jaxckpt.Checkpointer(Path(folder, "idle"), every_secs=3600), 1_000_000
    secs = slowest(lambda: [idle.maybe_save(step, state) for step in range(calls)] and None)
    if host == 0:
        report_times(work, results)
        for measure, each in results.items():
            report(work, f"{measure}: time over Orbax's", each[JAXCKPT] / each[ORBAX], "<=", 1.1)
            report(
                work,
                f"{measure}: peak memory of a host, over its share",
                peaks[measure] * MIB / (SIZE / 2),
                "<=",
                1.5,
            )
        report("maybe_save with nothing due, 2 hosts", "microseconds", secs / calls * 1e6, "<=", 50)


def sharded(places, rounds):
    print(run_pod(2, on_each_host, places.disk, rounds)[0][1])


def messages(places, rounds):
    counts = {hosts: messages_per_save(hosts, places.disk / str(hosts)) for hosts in (8, 32, 256)}
    text = ", ".join(f"{count:,} for {hosts}" for hosts, count in counts.items())
    growth = (counts[256] - counts[32]) / (256 - 32) / ((counts[32] - counts[8]) / (32 - 8))
    report(
        f"messages per save: {text} hosts", "per added host, large job over small", growth, "<=", 1
    )
