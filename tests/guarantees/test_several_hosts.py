"""The promises about crashes, errors and damage, for steps that several hosts write."""

import contextlib
import errno
import itertools
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

import jaxckpt
from jaxckpt import Checkpointer, CorruptError, Keep, PerHost, StorageError, cli
from jaxckpt.cluster import Cluster
from jaxckpt.saving import writing
from tests.cluster.pod import run_pod
from tests.cluster.simulation import simulated_job
from tests.cluster.test_pod_state import assert_holds, shard
from tests.guarantees import disk
from tests.guarantees.runs import (
    leftovers,
    partly_frozen,
    shared_files,
    state_of,
    step_folder,
    version_of,
    warnings_heard,
)
from tests.guarantees.test_crashes import check_images
from tests.guarantees.test_damage import cuts, each_version_of, flips, other_harm
from tests.support import assert_same

pytestmark = pytest.mark.slow


def save_on_hosts(run, count, step, version, *, overwrite=False, **options):
    """Each simulated host writes a file of arrays and an index of its own."""

    def save(host, ckpt):
        ckpt.restore()
        ckpt.save(step, PerHost(state_of(version + 1000 * host)), overwrite=overwrite)
        ckpt.close()

    simulated_job(count, run, **options)[1](save)


def newest_of_hosts(run):
    with Checkpointer(run, read_only=True) as ckpt:
        if (restored := ckpt.restore()) is None:
            return None
    (version,) = {version_of(each) - 1000 * host for host, each in enumerate(restored.state)}
    return restored.step, version


@pytest.mark.parametrize("gather", [False, True], ids=["each writes", "host 0 writes"])
@pytest.mark.parametrize(
    ("earlier", "step", "outcomes"),
    [
        ([], 1, [None, (1, 9)]),
        ([1], 2, [(1, 1), (2, 9)]),
        ([1], 1, [(1, 1), (1, 9)]),
        ([0, 1], 2, [(1, 1), (2, 9)]),
    ],
    ids=["first save", "retention", "overwrite", "reuse"],
)
def test_a_crash_at_any_call_on_any_host_leaves_the_old_step_or_the_new(
    tmp_path, monkeypatch, request, gather, earlier, step, outcomes
):
    if reuses := len(earlier) > 1:
        (frozen := partly_frozen()).__enter__()
        request.addfinalizer(lambda: frozen.__exit__(None, None, None))
    monkeypatch.setattr(writing, "_LONGEST_INLINE_INDEX", 0)
    (run := tmp_path / "live" / "run").parent.mkdir()
    for each in earlier:
        save_on_hosts(run, 2, each, each)
    keep = Keep(last=3 if reuses else 1)
    with disk.Recording(tmp_path / "live") as recording:
        save_on_hosts(run, 2, step, 9, overwrite=True, keep=keep, gather=gather)
    assert len(shared_files(run, step)) == reuses * (1 if gather else 2)
    assert {"index", "arrays"} <= {file.name.split("-")[0] for file in run.glob("*/*-0001*")}
    seen = set()

    def check(root):
        with warnings_heard() as heard:
            seen.add(newest_of_hosts(root / "run"))
        assert not heard
        with warnings_heard():
            save_on_hosts(root / "run", 1, 10, 50)
        assert newest_of_hosts(root / "run") == (10, 50) and leftovers(root / "run") == []

    check_images(recording.power_cuts_afterwards, tmp_path / "crashed", check)
    assert seen == {outcomes[-1]}
    check_images(recording.kills | recording.power_cuts, tmp_path / "crashed", check)
    assert seen == set(outcomes)


def values_of(version):
    return {
        "rows": np.full((4, 100), version, "f4"),
        "copies": np.full(70_000, version, "f4"),
        "frozen": np.arange(4 << 15, dtype="f4"),
    }


def sharded_state(version, host):
    rows, copies, frozen = values_of(version).values()
    own = PerHost([np.full(3, version + host), "x" * 600])
    rows, frozen = (shard(each, ("host", "device")) for each in (rows, frozen))
    return {"rows": rows, "copies": shard(copies), "frozen": frozen, "own": own}


def settle(ckpt, host, first=1):
    """From step 1, step 6 then reuses a file on each host."""
    for step in range(first, 6):
        ckpt.save(step, sharded_state(step, host))
    ckpt.wait()


def on_hosts_with_failing_disks(host, folder):
    meeting, failures = Cluster.of_job(), 0
    for unlucky, gather, last in (0, False, 1), (1, False, 1), (0, True, 1), (1, False, 2):
        for number in itertools.count():
            run = Path(folder, f"{unlucky} {gather} {last} {number}")
            with Checkpointer(run, keep=Keep(last=last), gather=gather) as ckpt:
                settle(ckpt, host, first=1 if last > 1 else 5)
                with disk.failing_at(number if host == unlucky else -1, errno.ENOSPC) as failed:
                    try:
                        ckpt.save(6, sharded_state(6, host))
                        ckpt.wait()
                        worked = True
                    except StorageError as error:
                        assert "No space left" in str(error)
                        worked, failures = False, failures + 1
                reports = meeting.together("compare", lambda w=worked, f=failed: [w, f], list)
                assert reports[0][0] == reports[1][0]
                restored = ckpt.restore(sharded_state(0, host))
                assert restored.step == 6 or not worked
                for name, values in values_of(restored.step).items():
                    assert_holds(restored.state[name], values)
                ckpt.save(7, sharded_state(7, host))
                assert ckpt.steps() == [restored.step, 7][-last:]
                assert leftovers(run) == [] or reports[0][1] == ["rmdir"], reports
            if not reports[unlucky][1]:
                break
    assert failures > 20
    saves = []
    with Checkpointer(Path(folder, "sound"), on_saved=saves.append) as ckpt:
        settle(ckpt, host)
        ckpt.save(6, sharded_state(6, host))
    assert host or saves[-1].reused_bytes == values_of(6)["frozen"].nbytes


@pytest.fixture(scope="module")
def from_two_hosts(tmp_path_factory):
    run_pod(2, on_hosts_with_failing_disks, folder := tmp_path_factory.mktemp("pod"))
    return folder / "sound"


@pytest.mark.ci
def test_a_full_disk_at_any_call_on_any_host_is_an_error_on_all_and_harms_nothing(from_two_hosts):
    assert jaxckpt.steps(from_two_hosts) == [5, 6]
    assert_same(jaxckpt.load(from_two_hosts, skip="own"), values_of(6))


@pytest.mark.ci
@pytest.mark.parametrize("harm", ["flips", "cuts", "other", "swaps"])
def test_harm_to_any_hosts_file_is_noticed_or_harmless(from_two_hosts, tmp_path, harm, capsys):
    run = shutil.copytree(from_two_hosts, tmp_path / "run")
    sound = {step: jaxckpt.load(run, step=step) for step in (5, 6)}
    files = sorted(step_folder(run, 6).iterdir())
    assert [file.name.split("-")[0] for file in files[:6]] == ["arrays"] * 4 + ["index"] * 2

    def swaps(own):
        return {file.read_bytes() for file in run.glob("*/*")} - {own}

    for file in files:
        contents = {"flips": flips(25), "cuts": cuts, "other": other_harm, "swaps": swaps}[harm]
        for _ in each_version_of(file, contents):
            assert cli.main(["verify", str(run), "--step=6"]) == 1
            with warnings_heard() as heard:
                restored = Checkpointer(run, read_only=True).restore()
            assert_same(jax_leaves(restored.state), jax_leaves(sound[restored.step]))
            is_repaired = any("a good copy" in warning for warning in heard)
            assert (restored.step == 5 or is_repaired) == bool(heard)
        file.rename(tmp_path / "away")
        # Step 5 has the same bytes as the files of the frozen array, and no others.
        with contextlib.suppress(CorruptError, jaxckpt.NotFoundError), warnings_heard() as heard:
            assert_same(jax_leaves(jaxckpt.load(run, step=6)), jax_leaves(sound[6]))
            assert "a good copy" in heard[0]
        (tmp_path / "away").rename(file)


def jax_leaves(state):
    return [state["rows"], state["copies"], state["frozen"], *state["own"]]


@pytest.mark.parametrize("server", ["moto"], indirect=True)
def test_no_host_sends_requests_one_after_another_for_each_host(server, bucket, proxy, monkeypatch):
    monkeypatch.setattr(writing, "_LONGEST_INLINE_INDEX", 0)
    hosts, run = 24, f"{bucket}/run"
    save_on_hosts(run, hosts, 1, 1)
    # Each kind of request to the hosts' files gets through only once all of them are under way.
    barriers = {}

    def wait_for_all(request):
        kind = next((each for each in ("/index-", "/arrays-") if each in request.path), None)
        if kind and "-0000-" not in request.path:
            barriers.setdefault(
                (request.method, kind), threading.Barrier(hosts - 1, timeout=20)
            ).wait()

    proxy.fault = wait_for_all
    with Checkpointer(run, keep=Keep(last=1)) as ckpt:
        state = ckpt.restore().state
        assert len(state) == hosts
        ckpt.save(2, state)
    assert len(barriers) == 6 and not any(each.broken for each in barriers.values())
    assert {key.split("/")[1] for key in server.contents(bucket[5:])} == {"step_00000002"}
