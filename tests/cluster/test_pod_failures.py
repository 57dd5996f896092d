"""Timing, preemption and failure in a job of several processes. `on_*` runs on every host."""

import os
import resource
import signal
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxckpt
from jaxckpt import Checkpointer, HostError, Keep
from jaxckpt.cluster import Cluster, schedule
from jaxckpt.storage.local import LocalLocation
from tests.cluster.pod import run_pod
from tests.cluster.test_pod_state import shard

pytestmark = pytest.mark.slow


def assert_all_agree(value):
    assert (
        Cluster.of_job().together("compare", lambda: value, lambda values: values)
        == [value] * jax.process_count()
    )


def on_hosts_that_are_preempted(host, folder):
    # A collective in each step, and clocks that neither agree nor run at the same speed.
    step_once = jax.pmap(lambda x: jax.lax.pmean(x, "i") + 3, "i")
    schedule.monotonic = lambda: time.monotonic() * (1 + 9 * host) + 1e6 * host

    def train(name, at_step, until=lambda saved: False, **options):
        state, step, saved = np.zeros(2, "f4"), 0, []
        with Checkpointer(
            Path(folder, name), replicated=True, keep=Keep(last=None), **options
        ) as checkpointer:
            while not until(saved):
                state, step = step_once(state), step + 3
                if host == 0 or step % 60 == 0:  # The others dispatch far ahead.
                    state.block_until_ready()
                at_step(checkpointer, step)
                if checkpointer.maybe_save(step, state):
                    saved.append(step)
        return saved

    def signal_host(which):
        if host == which:
            os.kill(os.getpid(), signal.SIGTERM)

    saved = train("timed", lambda *_: None, lambda saved: len(saved) == 3, every_secs=0.3)
    assert_all_agree(saved)
    assert [jaxckpt.load(Path(folder, "timed"), step=step) for step in saved] == saved

    def during_an_evaluation(checkpointer, step):
        if step == 30:
            assert not checkpointer.preempted()
            signal_host(1)
            assert checkpointer.preempted()

    with pytest.raises(jaxckpt.Preempted):
        train("evaluation", during_an_evaluation)
    assert jaxckpt.steps(Path(folder, "evaluation")) == [30]

    write = LocalLocation.write_files
    LocalLocation.write_files = lambda *arguments: (signal_host(0), write(*arguments))
    with pytest.raises(jaxckpt.Preempted):
        train("save", lambda *_: None, every_steps=30)
    LocalLocation.write_files = write
    assert jaxckpt.steps(Path(folder, "save"))[0] == 30

    try:
        train("step", lambda _, step: step == 90 and signal_host(2))
    finally:
        assert_all_agree(jaxckpt.steps(Path(folder, "step")))


def test_hosts_save_the_same_step_on_a_timer_and_on_a_signal_to_any_one(tmp_path):
    run_pod(3, on_hosts_that_are_preempted, tmp_path, expect=143)
    (step,) = jaxckpt.steps(tmp_path / "step")
    assert jaxckpt.load(tmp_path / "step") == step >= 30


def on_hosts_that_fail(host, folder):
    def state(step):
        return {"w": shard(np.full((4, 1 << 16), step, "f4"), ("host", "device"))}

    with Checkpointer(folder) as checkpointer:
        checkpointer.save(1, state(1))
        with pytest.raises(HostError, match="host 0 has step 2, and host 1 has step 3"):
            checkpointer.save(2 + host, state(2))
        with pytest.raises(HostError, match=r"Only on host 1: x float64\[2\]"):
            checkpointer.save(2, {**state(2), "x" if host else "y": np.ones(2)})
        with pytest.raises(jaxckpt.UnsupportedError, match="Cannot save x"):
            checkpointer.save(2, {"x": print if host else 1})
        with pytest.raises(HostError, match="same calls in the same order"):
            checkpointer.preempted() if host else checkpointer.steps()
        with pytest.raises(jaxckpt.MismatchError):
            checkpointer.restore({"other": 0} if host else None)

        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        if host == 1:  # As good as a full disk.
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, limits[1]))
        with pytest.raises(jaxckpt.StorageError, match="File too large"):
            checkpointer.save(2, state(2))
            for call in range(10**6):
                checkpointer.maybe_save(3, None)
                time.sleep(0.001 * (call % 2))
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert checkpointer.steps() == [1]
        assert os.listdir(folder) == ["step_00000001"]

    for stalled in (0, 1):
        meeting, checkpointer = Cluster.of_job(), Checkpointer(folder, timeout_secs=1)
        if host == stalled:
            meeting.together("wake up")
        with (
            pytest.raises(HostError, match=f"1 s of waiting for host {stalled} to save"),
            checkpointer,
        ):
            checkpointer.save(2, state(2))
        if host != stalled:
            meeting.together("wake up")

    with Checkpointer(folder, timeout_secs=5) as checkpointer:
        checkpointer.steps()
        print("all went as it should", flush=True)
        if host == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        checkpointer.save(2, state(2))


def test_hosts_fail_together_and_the_last_good_step_stays(tmp_path):
    (status, output), (killed, _) = run_pod(2, on_hosts_that_fail, tmp_path, expect=None)
    assert "all went as it should" in output, output
    assert (status != 0, killed) == (True, -signal.SIGKILL)
    assert "waiting for host 1" in output
    assert jaxckpt.steps(tmp_path) == [1]
    assert (jaxckpt.load(tmp_path)["w"] == 1).all()
