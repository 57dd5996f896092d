"""Several hosts: two real processes on loopback, and up to 1,024 simulated ones."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

import jaxckpt
from benchmarks.measuring import (
    MIB,
    changed,
    free_space,
    interleaved,
    mib_in,
    report,
    report_times,
    size_of,
    timed,
)
from benchmarks.peers import JAXCKPT, ORBAX, Jaxckpt, Orbax, OrbaxUncompressed
from benchmarks.remote import CHUNK, THREADS, bare_store, report_overhead, s3_server
from jaxckpt.cluster import Cluster
from tests.cluster.pod import run_pod
from tests.cluster.simulation import messages_per_save
from tests.support import peak_rise


def _state(shape, count, *spec):
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("x",)), jax.P(*spec))

    def make(number):
        def shard(index):
            random = np.random.default_rng([number, index[0].start or 0])
            return random.random(sharding.shard_shape(shape), np.float32) - 0.5

        return jax.make_array_from_callback(shape, sharding, shard)

    return {f"w{number:04d}": make(number) for number in range(count)}


def _slowest(cluster, action, size):
    """The seconds of the slower host, from a common start, and this host's result."""

    def in_step():
        cluster.together("start")
        started = time.perf_counter()
        result = jax.block_until_ready(action())
        return time.perf_counter() - started, result

    secs, result = timed(in_step, size)[2]
    return cluster.together("compare", lambda: secs, max), result


def _trial(cluster, state, save, restore):
    changed(state)
    saving, _ = _slowest(cluster, save, size_of(state) // 2)
    restoring, restored = _slowest(cluster, restore, size_of(state))
    if isinstance(restored, dict):
        ours, theirs = (each[max(state)].addressable_data(0) for each in (state, restored))
        assert np.array_equal(ours, theirs), "other values came back"
    return {"save": saving, "restore": restoring}


def against_orbax(host, folder, rounds, work, shape, count, spec, bounds):
    cluster, state = Cluster.of_job(), _state(tuple(shape), count, *spec)
    peers = [kind(Path(folder, kind.name)) for kind in (Jaxckpt, Orbax, OrbaxUncompressed)]

    def trial(peer):
        before = cluster.from_host_0("measure the folder", lambda: mib_in(peer.folder))
        result = _trial(cluster, state, lambda: peer.save(state), lambda: peer.restore(state))
        after = cluster.from_host_0("measure it again", lambda: mib_in(peer.folder))
        cluster.from_host_0("free the space", lambda: free_space(peer.folder))
        return result | {"stored": after - before}

    results = interleaved({peer.name: lambda peer=peer: trial(peer) for peer in peers}, rounds)
    if host == 0:
        report_times(work, results)
        for measure, bound in zip(("save", "restore"), bounds, strict=True):
            secs = results[measure]
            report(
                work, f"{measure}: times as fast as Orbax", secs[ORBAX] / secs[JAXCKPT], ">=", bound
            )


def _on_two_hosts(function, *arguments):
    print(run_pod(2, function, *arguments)[0][1])


def sharded(places, rounds):
    work = "512 MiB sharded over 2 hosts, RAM disk"
    _on_two_hosts(against_orbax, places.ram, rounds, work, (2048, 4096), 16, ["x"], (4.5, 5))
    _on_two_hosts(other_costs, places.ram / "costs")


def replicated(places, rounds):
    work = "512 MiB replicated over 2 hosts, RAM disk"
    _on_two_hosts(against_orbax, places.ram, rounds, work, (2048, 4096), 16, [], (2.5, 2.5))


def shards(places, rounds):
    work = "2,000 sharded arrays of 16 KiB on 2 hosts, RAM disk"
    _on_two_hosts(against_orbax, places.ram, rounds, work, (64, 64), 2000, ["x"], (10, 8))


def other_costs(host, folder):
    cluster, state, peer = Cluster.of_job(), _state((2048, 4096), 16, "x"), Jaxckpt(Path(folder))
    peer.save(
        small := _state((64, 64), 1, "x")
    )  # Imports and thread pools are no part of the peak.
    peer.restore(small)
    peaks = {
        "save": peak_rise(lambda: peer.save(state))[0],
        "restore": peak_rise(lambda: peer.restore(state))[0],
    }
    idle, calls = jaxckpt.Checkpointer(Path(folder, "idle"), every_secs=3600), 1_000_000
    secs, _ = _slowest(cluster, lambda: any(idle.maybe_save(n, state) for n in range(calls)), MIB)
    if host == 0:
        for measure, peak in peaks.items():
            text = f"{measure}: peak memory of a host, over its share"
            report("512 MiB sharded over 2 hosts, RAM disk", text, peak / 256, "<=", 1.5)
        report("maybe_save with nothing due, 2 hosts", "microseconds", secs / calls * 1e6, "<=", 50)


def against_obstore(host, url, rounds, work):
    cluster, state, store = Cluster.of_job(), _state((2048, 4096), 8, "x"), bare_store(url)
    checkpointer = jaxckpt.Checkpointer(f"{url}/run", keep=jaxckpt.Keep(last=None))
    parts = [np.random.default_rng(host).bytes(size_of(state) // 2 // THREADS)] * THREADS
    steps = iter(range(1000))

    def ours():
        def save():
            checkpointer.save(next(steps), state)
            checkpointer.wait()

        return _trial(cluster, state, save, lambda: checkpointer.restore(state).state)

    def alone():
        names = [f"bare-{host}-{next(steps)}" for _ in parts]
        with ThreadPoolExecutor(THREADS) as pool:
            return _trial(
                cluster,
                state,
                lambda: list(
                    pool.map(lambda *pair: store.put(*pair, chunk_size=CHUNK), names, parts)
                ),
                lambda: list(pool.map(lambda name: store.get(name).bytes(), names)),
            )

    results = interleaved({"ours": ours, "alone": alone}, rounds)
    if host == 0:
        report_overhead(work, results)


def s3_sharded(places, rounds):
    with s3_server(places.disk) as (name, _, url):
        _on_two_hosts(
            against_obstore,
            url,
            rounds,
            f"256 MiB sharded over 2 hosts, to S3 ({name}) on loopback",
        )


def messages(places, rounds):
    counts = {hosts: messages_per_save(hosts, places.disk / str(hosts)) for hosts in (8, 32, 256)}
    text = ", ".join(f"{count:,} for {hosts}" for hosts, count in counts.items())
    growth = (counts[256] - counts[32]) / (256 - 32) / ((counts[32] - counts[8]) / (32 - 8))
    report(
        f"messages per save: {text} hosts",
        "per added host, large job over small",
        growth,
        "<=",
        1.1,
    )
