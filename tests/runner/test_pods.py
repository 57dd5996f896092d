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
    # The second job is given nothing, so both of its hosts must inherit the intervals and the end.
    return directory, outputs + jobs.run_pod(TOY, [f"--checkpoint_dir={directory}"], env)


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


def test_a_metric_that_is_sharded_across_hosts_is_the_mean_of_all_shards(preempted):
    directory = preempted[0]
    assert {point["shards/rank"] for point in read_points(directory)} == {5.5}
    for step in (192, 200):
        assert jaxckpt.info(directory, step=step).metrics["shards/rank"] == 5.5


@pytest.mark.ci
def test_hosts_that_are_given_different_settings_do_not_train(tmp_path, env):
    (tmp_path / "flags").write_text("--config.optimizer.rate=$RATE")
    flags = [f"--checkpoint_dir={tmp_path}/run", f"--flagfile={tmp_path}/flags"]
    rates = {0: {"RATE": "0.1"}, 1: {"RATE": "0.2"}}
    with jobs.start_pod(TOY, flags, env, env_of_host=rates) as pod:
        assert "were not given the same --config.optimizer.rate" in pod[0].finish(2)
        assert pod[1].process.wait(jobs.PATIENCE_SECS) != 0
    assert jaxckpt.steps(tmp_path / "run") == []


@pytest.mark.ci
def test_on_fewer_hosts_only_a_job_that_will_train_needs_on_resize(tmp_path, env):
    flags = [f"--checkpoint_dir={tmp_path}"]
    jobs.run_pod(TOY, [*flags, "--max_steps=2"], env, env_of_host={1: {"TOY_DATA_SHARD": "1"}})
    assert "is finished" in jobs.run(TOY, flags, env)
    assert "is evaluated" in jobs.run(TOY, [*flags, "--mode=eval"], env)
    warm = [f"--checkpoint_dir={tmp_path}/warm", f"--init_from={tmp_path}", "--max_steps=1"]
    jobs.run(TOY, warm, env)

    refusal = jobs.run(TOY, [*flags, "--max_steps=3"], env, status=1)
    assert "data" in refusal and "--on_resize=first" in refusal
    assert "resumed from step 2" in jobs.run(
        TOY, [*flags, "--max_steps=3", "--on_resize=first"], env
    )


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
