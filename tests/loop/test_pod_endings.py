"""On a pod, all hosts save the last step, or none does."""

import signal
import sys
import threading
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxckpt
from jaxckpt import Checkpointer, Preempted
from jaxckpt.loop import rescue
from tests.cluster.pod import run_pod
from tests.guarantees.runs import warnings_heard

pytestmark = pytest.mark.slow


def sharded_state(step):
    mesh = jax.sharding.Mesh(jax.devices(), "rows")
    rows = jax.NamedSharding(mesh, jax.sharding.PartitionSpec("rows"))
    values = np.full(8, step, "float32")
    return {"w": jax.make_array_from_callback((8,), rows, values.__getitem__), "step": step}


def end_normally(host, folder):
    with Checkpointer(folder, every_steps=2) as ckpt:
        for step in (1, 2, 3):
            state = sharded_state(step)
            ckpt.maybe_save(step, state)
        state["step"] = 4


def lose_the_state_on_one_host(host, folder):
    with warnings_heard() as heard, Checkpointer(folder, every_steps=2) as ckpt:
        for step in (1, 2, 3):
            state = sharded_state(step)
            ckpt.maybe_save(step, state)
        if host == 1:
            state["w"].delete()
    assert host == 1 or "lost" in heard[0]


def hang_after_a_signal_to_one_host(host, folder):
    with pytest.raises(Preempted), Checkpointer(folder) as ckpt:
        state = sharded_state(3)
        ckpt.maybe_save(3, state)
        if host == 1:
            signal.raise_signal(signal.SIGTERM)
        threading.Event().wait()


def raise_on_one_host_while_the_other_hangs(host, folder):
    with pytest.raises(Preempted), Checkpointer(folder) as ckpt:
        state = sharded_state(3)
        ckpt.maybe_save(3, state)
        if host == 1:
            signal.raise_signal(signal.SIGTERM)
            raise BrokenPipeError("A worker of the loader has died.")
        threading.Event().wait()


def donate_on_one_host_in_a_long_step(host, folder):
    with pytest.raises(Preempted), Checkpointer(folder) as ckpt:
        state = sharded_state(2)
        ckpt.maybe_save(2, state)
        if host == 1:
            state["w"].delete()
        ckpt.steps()  # The hosts meet here.
        signal.raise_signal(signal.SIGTERM)
        time.sleep(1.5)
        ckpt.maybe_save(3, sharded_state(3))


def be_signalled_without_with(host, folder):
    ckpt = Checkpointer(folder)
    ckpt.maybe_save(2, state := sharded_state(2))
    ckpt.steps()
    if host == 1:
        signal.raise_signal(signal.SIGTERM)
    else:
        time.sleep(0.1)
    with pytest.raises(Preempted):
        for _ in range(1000):
            ckpt.maybe_save(3, state := sharded_state(3))  # noqa: F841
            time.sleep(0.01)
    ckpt.close()


ENDINGS = {
    end_normally: [2, 3],
    lose_the_state_on_one_host: [2],
    hang_after_a_signal_to_one_host: [3],
    raise_on_one_host_while_the_other_hangs: [3],
    donate_on_one_host_in_a_long_step: [3],
    be_signalled_without_with: [3],
}


def end_in_every_way(host, folder):
    rescue.QUIET_SECS = 0.5
    for ending in ENDINGS:
        ending(host, Path(folder) / ending.__name__)


def test_the_hosts_of_a_pod_save_the_same_last_step_however_the_loop_ends(tmp_path):
    run_pod(2, end_in_every_way, tmp_path)
    for ending, steps in ENDINGS.items():
        run = tmp_path / ending.__name__
        assert jaxckpt.steps(run) == steps, ending.__name__
        saved = jaxckpt.load(run)
        assert (saved["step"], saved["w"].tolist()) == (steps[-1], [steps[-1]] * 8)


def fail_while_the_other_host_is_in_a_call(host, folder):
    rescue.QUIET_SECS = rescue.HUNG_EXIT_SECS = 0.5
    with Checkpointer(folder) as ckpt:
        ckpt.maybe_save(1, state := sharded_state(1))
        ckpt.steps()
        signal.raise_signal(signal.SIGTERM)
        if host == 0:
            time.sleep(0.3)
            sys.exit("A worker of the loader has died.")
        ckpt.save(2, state)


def test_a_host_that_fails_after_a_signal_does_not_wait_for_the_others(tmp_path):
    [(status, _), (other_status, _)] = run_pod(
        2, fail_while_the_other_host_is_in_a_call, tmp_path, expect=None
    )
    assert status == 143 and other_status != 0
