"""Signals, requests and bad storage in a job of two processes. `on_*` runs on every host."""

import contextlib
import itertools
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import jaxckpt
from jaxckpt import Checkpointer, ConflictError, HostError, Preempted, StorageError
from jaxckpt.saving import watchdog
from tests.cluster.pod import run_pod
from tests.cluster.test_pod_failures import assert_all_agree
from tests.cluster.test_pod_state import shard
from tests.guarantees.runs import KEEP_ALL, save_steps, warnings_heard
from tests.guarantees.writes import Writes
from tests.soak.weekend import soak

pytestmark = pytest.mark.slow


def state_at(step):
    return {"w": shard(np.full((4, 8), step, "f4"), ("host", "device"))}


def on_hosts_that_slow_down(host, folder):
    first, second = (Checkpointer(Path(folder, name), every_secs=600) for name in "ab")
    with pytest.raises(Preempted) as raised, first, second:
        for step in range(1, 5000):
            if step > 2000:
                assert_all_agree(step)  # As a step's collectives do.
                time.sleep(0.1)
            if (host, step) == (1, 2003):
                os.kill(os.getpid(), signal.SIGTERM)
            first.maybe_save(step, step)
            second.maybe_save(step, step)
    assert 2003 <= raised.value.step <= 2005 and raised.value.signal == signal.SIGTERM
    assert [jaxckpt.load(Path(folder, name)) for name in "ab"] == [raised.value.step] * 2
    for number, case in enumerate(itertools.product([[0], [1], [0, 1]], [1, -1])):
        stop_beside_checkpointers_of_single_hosts(host, Path(folder, str(number)), *case)


def stop_beside_checkpointers_of_single_hosts(host, folder, owners, order):
    loop = [Checkpointer(folder / "shared", every_secs=600)]
    if host in owners:
        loop.append(Checkpointer(folder / str(host), every_secs=600, coordinate=False))
    with pytest.raises(Preempted) as raised, contextlib.ExitStack() as stack:
        for ckpt in loop:
            stack.enter_context(ckpt)
        for step in range(1, 50):
            assert_all_agree(step)
            if (host, step) == (0, 5):
                os.kill(os.getpid(), signal.SIGTERM)
            for ckpt in loop[::order]:
                ckpt.maybe_save(step, step)
    assert_all_agree(step)
    assert {jaxckpt.load(folder / str(name)) for name in ["shared", *owners]} == {raised.value.step}


def test_a_pod_heeds_a_signal_at_once_however_its_steps_have_slowed(tmp_path):
    run_pod(2, on_hosts_that_slow_down, tmp_path)


def on_hosts_with_bad_storage(host, folder):
    watchdog.STALLED_AFTER_SECS = 0.5
    with Writes() as writes:
        with Checkpointer(Path(folder, "slow"), timeout_secs=3) as ckpt:
            assert_all_agree("start")
            writes.stretch(7 * host)
            ckpt.save(1, state_at(1))
            assert ckpt.steps() == [1]
        writes.stretch(0)

        seen = []
        options = {"every_steps": 2, "max_failed_saves": 2, "keep": KEEP_ALL}
        ckpt = Checkpointer(Path(folder, "failing"), on_saved=seen.append, **options)
        with warnings_heard() as heard, pytest.raises(StorageError, match="step_00000014"), ckpt:
            for step in range(1, 100):
                if (host, step) in ((1, 1), (0, 9)):
                    writes.fail_next(2 if host else 3)
                ckpt.maybe_save(step, state_at(step))
                if step == 8:
                    assert ckpt.steps() == [6, 8]
        assert sum("training goes on" in each for each in heard) == 4
        assert [each.step for each in seen] == ([] if host else [6, 8])

        options |= {"timeout_secs": 2, "on_saved": lambda saved: time.sleep(3)}
        ckpt = Checkpointer(Path(folder, "stuck"), **options)
        with pytest.raises((StorageError, HostError), match="Gave up"), ckpt:
            for step in range(1, 100):
                assert_all_agree(step)
                if step == 3:
                    assert ckpt.steps() == [2]
                    writes.release() if host else writes.hold()
                ckpt.maybe_save(step, state_at(step))
        assert step == 6


def test_a_pod_keeps_a_slow_write_and_outlives_failed_ones(tmp_path):
    run_pod(2, on_hosts_with_bad_storage, tmp_path)


def on_hosts_that_are_steered(host, folder):
    with Checkpointer(folder, every_secs=600, keep=jaxckpt.Keep(last=1)) as ckpt:
        saved = []
        for step in range(1, 60):
            assert_all_agree(step)
            if (host, step) in ((1, 10), (0, 20), (0, 30), (1, 30), (1, 40), (1, 50)):
                ckpt.request_save()
            is_due = ckpt.due(step)
            if is_due or step % 2:
                state = state_at(np.nan if step >= 40 else step) if is_due else None
                assert ckpt.maybe_save(step, state) == is_due
            saved += [step] * is_due
            if is_due and len(saved) == 1:
                ckpt.pin(step)
        assert_all_agree(saved)
        assert [step // 10 for step in saved] == [1, 2, 3, 4, 5]
        assert ckpt.steps() == saved[::2]


def test_any_host_can_request_a_save_and_all_know_that_it_is_due(tmp_path):
    run_pod(2, on_hosts_that_are_steered, tmp_path)


def on_hosts_with_disks_of_their_own(host, folder):
    for name, seen in (("moved", "no step"), ("behind", "only step 1")):
        with pytest.raises(ConflictError, match=f"Host 1 sees step 2 .* host 0 sees {seen}"):
            Checkpointer(Path(folder, name, str(host))).resume(None)
    assert Checkpointer(Path(folder, "new", str(host))).resume(7) == (7, 0)


def test_a_job_whose_process_0_has_moved_does_not_start_again(tmp_path):
    for path, steps in {"moved/1": [2], "behind/0": [1], "behind/1": [2]}.items():
        save_steps(tmp_path / path, steps)
    run_pod(2, on_hosts_with_disks_of_their_own, tmp_path)


@pytest.mark.ci
def test_a_job_that_has_every_mishap_ends_with_the_bits_of_an_undisturbed_one(tmp_path):
    assert soak(tmp_path, seed=1, rounds=1) > 100
