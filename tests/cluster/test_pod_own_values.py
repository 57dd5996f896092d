"""What differs between the hosts of a real job, and one host's outage. `on_*` runs on each."""

import contextlib
import resource
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxckpt
from jaxckpt import Checkpointer
from tests.cluster.pod import run_pod
from tests.cluster.test_pod_sharing import ALL, shares
from tests.cluster.test_pod_state import shard
from tests.support import as_accelerators, assert_same, bits

pytestmark = pytest.mark.slow
TABLE = np.arange(1 << 18, dtype="f4").reshape(4, -1)


def drifted(drift, *spec):
    sharding = shard(TABLE, *spec).sharding
    shards = [
        jax.device_put(TABLE[index] + drift(device), device)
        for device, index in sharding.addressable_devices_indices_map(TABLE.shape).items()
    ]
    return jax.make_array_from_single_device_arrays(TABLE.shape, sharding, shards)


def state_of(host, seed):
    def of_device(device):
        return seed * jax.devices().index(device)

    rows = jax.pmap(lambda index: {"key": jax.random.key(index), "of the host": host * seed + 0.5})
    return {
        "sharded": shard(TABLE + seed, ALL),
        "equal": shard(TABLE + seed),
        "by host": drifted(lambda device: seed * device.process_index),
        "by device": drifted(of_device),
        "halves within a host": drifted(of_device, "device"),
        "halves across hosts": drifted(of_device, "host"),
        "pmap": rows(seed * (np.arange(2) + 2 * host)) | {"position": host * seed},
        "token": bytes([host * seed]) * 20_000,
    }


def held_here(state):
    def shards(leaf):
        if not isinstance(leaf, jax.Array):
            return leaf
        return [(each.device, bits(each.data)) for each in leaf.addressable_shards]

    return jax.tree.map(shards, state)


def check_own_values(host, folder):
    for name, mode, options in [
        ("shared", contextlib.nullcontext, {}),
        ("accelerators", as_accelerators, {}),
        (f"gathered on the disk of host {host}", contextlib.nullcontext, {"gather": True}),
    ]:
        with mode(), Checkpointer(folder / name, replicated="pmap", **options) as checkpointer:
            checkpointer.save(1, state_of(host, 0))
            checkpointer.save(2, state_of(host, 3))
            state, step = checkpointer.resume(state_of(host, 0))
            assert held_here(state) == held_here(state_of(host, 3))
            checkpointer.save(step, state, metrics={"saved again": 1})


def check_metrics(host, folder):
    losses = np.array([1, 1, 9, 13], "f4")
    with Checkpointer(folder / "metrics") as checkpointer:
        by_row = jax.pmap(lambda loss: loss)(losses[2 * host :][:2])
        metrics = {"all": shard(losses, ALL), "by": {"host": shard(losses, "host"), "row": by_row}}
        checkpointer.save(1, {"w": 1}, metrics=metrics)
        assert checkpointer.restore().metrics == {"all": 6, "by/host": 6, "by/row": 6}
        with pytest.raises(jaxckpt.UnsupportedError, match="not every host gave its shards"):
            checkpointer.save(2, {"w": 1}, metrics=None if host else metrics)


@contextlib.contextmanager
def no_disk_space():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def check_outages(host, folder):
    for name, spec, outage, expected in [
        ("sharded", [ALL], (2, 3, 4), [1, 5]),
        ("sharded, from the start", [ALL], (1, 2), [3, 4, 5]),
        ("replicated", [], (2, 3), [1, 3, 4, 5]),  # Host 0 writes step 3 alone.
    ]:
        options = {"every_steps": 1, "max_failed_saves": 3, "keep": jaxckpt.Keep(last=None)}
        with Checkpointer(folder / name, **options) as checkpointer:
            for step in range(1, 6):
                state = shard(TABLE + step, *spec)
                with no_disk_space() if host and step in outage else contextlib.nullcontext():
                    checkpointer.maybe_save(step, state)
                    checkpointer.wait()
            assert checkpointer.steps() == expected
        assert np.allclose(shares(folder / name, 5), 0.5, atol=0.1)
        assert_same(jaxckpt.load(folder / name), TABLE + 5)


def on_two_hosts(host, folder):
    check_own_values(host, Path(folder))
    check_metrics(host, Path(folder))
    check_outages(host, Path(folder))


def test_a_pod_resumes_own_values_averages_sharded_metrics_and_outlasts_an_outage(tmp_path):
    run_pod(2, on_two_hosts, tmp_path)
    first = jaxckpt.load(tmp_path / "shared")
    assert_same([first["by host"], first["by device"]], [TABLE, TABLE])
