"""The runner on two processes, with state that is sharded across them."""

import re

import numpy as np
import pytest

import jaxckpt
from jaxckpt.trackers.jsonl import read_points
from tests.runner import jobs

pytestmark = pytest.mark.slow
TOY = "tests.runner.toy"
FLAGS = ["--log_interval=1", "--save_every_steps=8", "--max_steps=200"]


@pytest.fixture(scope="module")
def preempted(tmp_path_factory, env):
    directory = tmp_path_factory.mktemp("preempted")
    flags = [f"--checkpoint_dir={directory}", *FLAGS]
    signalled = {1: {"TOY_ACTION": "step 3:SIGTERM"}}
    outputs = jobs.run_pod(TOY, flags, env, status=143, env_of_host=signalled)
    return directory, outputs + jobs.run_pod(TOY, flags, env)


def test_a_preempted_pod_resumes_exactly_and_gathering_changes_nothing(preempted, tmp_path, env):
    jobs.run_pod(TOY, [f"--checkpoint_dir={tmp_path}", *FLAGS, "--gather"], env)
    jobs.assert_same_state(preempted[0], tmp_path)
    assert list(preempted[0].glob("*/arrays-*-0001-*")) and not list(
        tmp_path.glob("*/arrays-*-0001-*")
    )


def test_only_host_0_logs(preempted):
    directory, (first, second, first_again, second_again) = preempted
    assert "Stopping on a signal" in first and "resumed from step" in first_again
    assert "step" not in second + second_again
    assert [point["step"] for point in read_points(directory)] == list(range(1, 201))


def test_an_evaluator_on_two_hosts_keeps_the_best(preempted, env):
    directory = preempted[0]
    jobs.run_pod(TOY, [f"--checkpoint_dir={directory}", "--mode=eval"], env)
    assert [point["step"] for point in read_points(directory, "metrics-eval")] == [192, 200]
    assert jobs.state_bits(directory / "best", "best") == jobs.state_bits(directory, 192)


def test_a_pod_warm_starts_from_a_sharded_run(preempted, tmp_path, env):
    flags = [f"--checkpoint_dir={tmp_path}", f"--init_from={preempted[0]}", "--gather"]
    jobs.run_pod(TOY, [*flags, "--max_steps=1", "--config.optimizer.rate=0"], env)
    weights = jaxckpt.load(tmp_path)["weights"]
    np.testing.assert_array_equal(weights, jaxckpt.load(preempted[0])["weights"])


def test_a_stalled_host_is_named_and_nobody_waits_for_it_at_exit(tmp_path, env):
    flags = [f"--checkpoint_dir={tmp_path}", "--eval_interval=2", "--host_timeout=8"]
    with jobs.start_pod(TOY, flags, env, env_of_host={1: {"TOY_ACTION": "eval 2:stall"}}) as pod:
        assert re.search(r"error: .*[Hh]ost 1", pod[0].finish(1))
        assert pod[1].process.wait(jobs.PATIENCE_SECS) != 0
