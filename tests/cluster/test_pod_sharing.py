"""Who writes and who reads what, in a job of several processes. `on_*` runs on every host."""

import collections
import contextlib
import functools
import json
import os
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

import jaxckpt
from jaxckpt import Checkpointer, ConflictError, PerHost, StorageError
from jaxckpt.buffers import MIB
from jaxckpt.storage.local import LocalLocation
from tests.cluster.pod import run_pod
from tests.cluster.test_pod_failures import assert_all_agree
from tests.cluster.test_pod_state import assert_holds, shard
from tests.storage.conftest import azurite, bucket, moto, seaweedfs, server
from tests.support import (
    as_accelerators,
    assert_same,
    counting_reads,
    like_real_state,
    peak_rise,
    random_bits,
    set_mesh,
)

__all__ = ["azurite", "bucket", "moto", "seaweedfs", "server"]
pytestmark = pytest.mark.slow

ALL = ("host", "device")
SPECS = [(), (ALL,), (None, ALL), ("host",), ("device",), ("device", "host"), (None, "host")]


def shares(run, step):
    """The part of the step's arrays that each host wrote."""
    sizes = collections.Counter()
    for file in Path(run).glob(f"step_{step:08d}/arrays-*"):
        sizes[int(file.name.split("-")[2])] += file.stat().st_size
    return [sizes[host] / sizes.total() for host in range(jax.process_count())]


def saved(run, state, step=1, **options):
    with Checkpointer(run, **options) as checkpointer:
        checkpointer.save(step, state)
    return run


def on_hosts_that_share(host, folder):
    random = np.random.default_rng(0)
    shapes = [(1001, 300), (3, 100_000), (768,), (), *[(100, 100)] * 20]
    values = [random_bits(random, shape, "bfloat16") for shape in shapes]
    state = [shard(each) for each in values]

    def check(run, step, expected, values=values):
        assert np.allclose(shares(run, step), expected, rtol=0.25, atol=0)
        assert_same(jaxckpt.load(run, step=step), values)

    for name, mode in ("in place", contextlib.nullcontext), ("accelerator", as_accelerators):
        with mode(), Checkpointer(run := Path(folder, name)) as checkpointer:
            checkpointer.save(1, state)
            checkpointer.wait()
            check(run, 1, [1 / 3] * 3)
            # The copies of the first array drift apart later. Each host then saves its own, whole.
            drifted = values[0].copy()
            drifted.view("u2")[-1, -1] += host
            checkpointer.save(2, [shard(drifted), *state[1:]])
            checkpointer.wait()
            check(run, 2, [1 / 3] * 3)
            assert_holds(checkpointer.resume(state)[0][0], drifted)
    with as_accelerators():
        check(saved(Path(folder, "device"), state, staging="device"), 1, [1 / 3] * 3)
        check(saved(Path(folder, "capped"), state, host_memory=100_000), 1, [1 / 3] * 3)
    check(saved(Path(folder, "gather"), state, gather=True), 1, [1, 0, 0])
    pmapped = jax.pmap(lambda _: values[0])(np.arange(2))
    assert shares(saved(Path(folder, "pmap"), pmapped, replicated=True), 1) == [1, 0, 0]
    # Each half is on all three hosts.
    wide = random_bits(random, (1000, 1000), "f4")
    check(saved(Path(folder, "halves"), shard(wide, None, "device")), 1, [1 / 3] * 3, wide)
    saved(Path(folder, f"disk of host {host}"), state)
    check(Path(folder, "disk of host 0"), 1, [1, 0, 0])

    # A worker that sees host 0's files, but whose own go elsewhere, as under an overlay mount.
    with Checkpointer(run := Path(folder, "overlay")) as checkpointer:
        with mock.patch.object(LocalLocation, "write") if host == 1 else contextlib.nullcontext():
            checkpointer.save(1, state)
            checkpointer.wait()
        check(run, 1, [1, 0, 0])
        # That is not remembered for ever: once its mount is right, it writes too.
        checkpointer.save(2, state)
        checkpointer.wait()
        check(run, 2, [1 / 3] * 3)
    # Hosts need not be given the same options.
    check(saved(Path(folder, "unlike"), state, host_memory=[None, 1, MIB][host]), 1, [1 / 3] * 3)

    later_hosts = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[2:], "x"), PartitionSpec("x"))
    stage = jax.make_array_from_callback((8,), later_hosts, np.arange(8).__getitem__, dtype="i4")
    assert jaxckpt.load(saved(Path(folder, "stage"), stage)).tolist() == list(range(8))
    restored = Checkpointer(Path(folder, "stage")).restore(stage).state
    assert_holds(restored, np.arange(8, dtype="i4"))
    with pytest.raises(jaxckpt.UnsupportedError, match="no device in its mesh"):
        saved(Path(folder, "gathered stage"), stage, gather=True)

    def refuse(place, *arguments):
        raise StorageError(f"Cannot write {place}: Read-only file system.")

    if host == 2:
        LocalLocation.write = LocalLocation.write_files = refuse
    run = saved(Path(folder, "read-only"), [*state, PerHost(np.full(3, host))])
    assert shares(run, 1)[0] > 0.98
    assert [each.tolist() for each in jaxckpt.load(run)[-1]] == [[0] * 3, [1] * 3, [2] * 3]
    with pytest.raises(jaxckpt.UnsupportedError, match=r"host 2 cannot write.*Read-only"):
        saved(Path(folder, "read-only and sharded"), shard(np.ones(6, "f4"), ALL))


def test_three_hosts_write_a_third_each_unless_one_cannot(tmp_path):
    run_pod(3, on_hosts_that_share, tmp_path)


def on_hosts_that_reshard(host, folder):
    random = np.random.default_rng(0)
    for dtype, shape in ("f4", (1020, 1020)), ("bfloat16", (1002, 2004)), ("int4", (6, 600_000)):
        values = random_bits(random, shape, dtype)
        for number, written in enumerate([(), (ALL,), (None, ALL), None]):
            run = Path(folder, f"{dtype} {number}")
            saved(run, values if written is None else shard(values, *written))
            for wanted, axis_type in ((ALL,), AxisType.Auto), ((None, ALL), AxisType.Explicit):
                like = shard(np.zeros_like(values), *wanted, axis_type=axis_type)
                with counting_reads() as sizes, set_mesh(like.sharding.mesh):
                    restored = Checkpointer(run, read_only=True).restore(like).state
                assert restored.sharding == like.sharding
                assert_holds(restored, values)
                assert sum(sizes) < 1.3 * values.nbytes / 3, (dtype, written, wanted)

    # Six devices do not divide these rows, and an accelerator gets them in parts.
    values = random_bits(random, (1001, 3000), "bfloat16")
    run, like = saved(Path(folder, "odd"), values), shard(np.zeros_like(values), None, ALL)
    for mode, memory in (contextlib.nullcontext, None), (as_accelerators, 4 * MIB):
        with mode(), counting_reads() as sizes:
            assert_holds(Checkpointer(run, host_memory=memory).restore(like).state, values)
        # Two parts both read the block that lies between them, and these parts are tiny.
        assert sum(sizes) < (1.6 if memory else 1.3) * values.nbytes / 3


@pytest.mark.ci
def test_a_restore_onto_another_sharding_reads_little_more_than_the_hosts_share(tmp_path):
    run_pod(3, on_hosts_that_reshard, tmp_path)


def on_hosts_with_random_states(host, folder):
    for seed in range(12):
        random, values = np.random.default_rng(seed), []
        dtype = ["float32", "bfloat16", "int4", "bool"][seed % 4]
        for _ in range(6):
            shape = [(4, 4), (4, 192), (400, 400)][random.integers(3)]
            values.append(like_real_state(random, shape, dtype, values))
        state, other = (
            [shard(each, *SPECS[random.integers(len(SPECS))]) for each in values] for _ in range(2)
        )
        options = {"gather": seed % 5 == 4, "host_memory": [None, None, 200_000][seed % 3]}
        run = Path(folder, str(seed), str(host) if options["gather"] else "")
        with Checkpointer(run, **options) as checkpointer:
            checkpointer.save(1, state)
            restored = checkpointer.restore(other).state
            for array, expected in zip(restored, values, strict=True):
                assert_holds(array, expected)
            checkpointer.save(1, restored, metrics={"loss": 1})  # Equal values never conflict.
            changed = values[-1].copy()
            changed.view("u1")[-1, -1] ^= 1
            state[-1] = shard(changed, ALL)
            with pytest.raises(ConflictError, match=r"other values for 5\."):
                checkpointer.save(1, state)
            assert checkpointer.restore().metrics == {"loss": 1}
            checkpointer.save(1, state, overwrite=True)
            assert_same(checkpointer.restore().state, [*values[:-1], changed])
        assert checkpointer.cost.saves == 2


@pytest.mark.ci
def test_zeros_constants_and_twins_round_trip_and_only_other_values_conflict(tmp_path):
    run_pod(2, on_hosts_with_random_states, tmp_path)


def on_hosts_with_large_values(host, folder):
    def value(kind, size):
        data = np.full(size, host + 1, np.uint8)
        return {"array": lambda: data, "bytes": data.tobytes}[kind]()

    for is_shared in (True, False):
        place = functools.partial(Path, folder, "shared" if is_shared else f"of host {host}")
        with Checkpointer(place("small")) as checkpointer:
            state = {"own": PerHost({"text": f"é{host}\ud800" * 9000, "n": host, "a": np.ones(2)})}
            checkpointer.save(1, state)
            assert (
                checkpointer.restore(state).state["own"].value["text"] == state["own"].value["text"]
            )
            checkpointer.save(1, state)
            for name, other in ("n", 7), ("a", np.zeros(2)), ("text", "other"):
                with pytest.raises(ConflictError, match=f"other values for own/1/{name}\\."):
                    checkpointer.save(
                        1,
                        {
                            "own": PerHost(
                                state["own"].value | {name: other} if host else state["own"].value
                            )
                        },
                    )
        for kind in ("array", "bytes"):
            state = {"own": PerHost(value(kind, 64 * MIB))}
            rise, _ = peak_rise(functools.partial(saved, place(kind), state))
            assert rise < 1.5 * 64, (is_shared, kind, rise)
            with Checkpointer(place(kind)) as checkpointer:
                restored = checkpointer.restore(state).state["own"].value
                rise, _ = peak_rise(functools.partial(checkpointer.save, 1, state))
                assert rise < 1.5 * 64, ("again", is_shared, kind, rise)
            assert type(restored) is type(state["own"].value)
            assert bytes(restored) == bytes(state["own"].value)
            state = {"own": PerHost(value(kind, 129 * MIB))}
            with (
                contextlib.nullcontext()
                if is_shared
                else pytest.raises(jaxckpt.UnsupportedError, match="128 MiB")
            ):
                saved(place(f"huge {kind}"), state)
    with pytest.raises(jaxckpt.UnsupportedError, match="128 MiB"):
        saved(place("many"), PerHost([bytes(10_000)] * 10_100))
    with Checkpointer(place("pickle"), allow_pickle=True) as checkpointer:
        checkpointer.save(1, {"f": functools.partial(np.negative, np.ones(2))})
        assert checkpointer.restore().state["f"]().tolist() == [-1, -1]
    assert_all_agree(None)
    if host == 0:
        for file in Path(folder).rglob("*.safetensors"):
            file.unlink()


@pytest.mark.ci
def test_a_per_host_value_costs_each_host_about_its_own_size(tmp_path):
    run_pod(2, on_hosts_with_large_values, tmp_path)
    assert max(os.path.getsize(file) for file in tmp_path.rglob("*.json")) < 2000


def on_hosts_with_a_bucket(host, run):
    values = random_bits(np.random.default_rng(0), (2000, 2400), "f4")
    state = {
        "w": shard(values, ALL),
        "copies": shard(values[:200]),
        "own": PerHost(np.arange(host)),
    }
    with Checkpointer(run) as checkpointer:
        checkpointer.resume(state)
        for step in (1, 2, 3):
            checkpointer.save(step, state)
        restored, step = checkpointer.resume(state | {"w": shard(values, None, ALL)})
        assert (step, checkpointer.steps()) == (3, [2, 3])
    assert_holds(restored["w"], values)
    assert_holds(restored["copies"], values[:200])
    assert_same(restored["own"].value, np.arange(host))


def test_each_host_writes_its_own_chunks_to_a_bucket(bucket):
    run_pod(2, on_hosts_with_a_bucket, f"{bucket}/run")
    step = jaxckpt.storage.locate(f"{bucket}/run/step_00000003")
    writers = json.loads((step / "manifest.json").read_bytes())["writers"]
    assert [round(each["bytes"] / 1e6) for each in writers] == [11, 11]
    # SeaweedFS goes on listing a folder whose files are gone.
    kept = [each.name for each in step.parent.entries() if (step.parent / each.name).entries()]
    assert kept == ["step_00000002", "step_00000003"]


def test_each_host_writes_its_own_chunks_to_google_through_obstore(moto, monkeypatch):
    from tests.storage.proxy import Proxy

    with Proxy(moto.port) as proxy:
        moto.use(monkeypatch, "gs", proxy.port)
        run = f"gs://{moto.new_bucket(ACL='public-read-write')}/run"
        run_pod(2, on_hosts_with_obstore, run)
        assert jaxckpt.load(run, storage="obstore").tolist() == list(range(8))


def on_hosts_with_obstore(host, run):
    saved(run, shard(np.arange(8, dtype="f4"), ALL), storage="obstore")
