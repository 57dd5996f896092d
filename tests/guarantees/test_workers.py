"""A loader's workers outlive a signal to the whole job, and are otherwise as they always were."""

import contextlib
import os
import signal
import time
from pathlib import Path

import pytest

import jaxckpt
from tests.runner import jobs

pytestmark = pytest.mark.slow

LOADER_JOB = "tests.guarantees.loader_job"
METHODS = ("fork", "spawn", "forkserver")
LIBRARIES = ("pool", "executor", "process")
STANDARD = [f"{method} {library}" for method in METHODS for library in LIBRARIES]
GRAIN = "spawn grain"
TORCH = [f"{method} torch" for method in METHODS]


def before(loaders):
    return [f"{loader} before" for loader in loaders]


def living_processes(job):
    """The ids of the processes in the job's session, but for zombies."""
    living = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, _, session = stat.read_text().rpartition(")")[2].split()[:4]
            if int(session) == job.process.pid and state != "Z":
                living.append(int(stat.parent.name))
    return living


def finish_without_orphans(job, status):
    output = job.finish(status)
    deadline = time.monotonic() + 60
    while living_processes(job):
        assert time.monotonic() < deadline, living_processes(job)
        time.sleep(0.02)
    return output


def run_scene(scene, folder, status=0):
    with jobs.Job("tests.guarantees.workers_job", [scene, folder / "run"]) as job:
        return finish_without_orphans(job, status)


@pytest.mark.parametrize(
    ("loaders", "number"),
    [
        pytest.param([*STANDARD, *before(STANDARD)], signal.SIGTERM, id="standard"),
        pytest.param([GRAIN], signal.SIGTERM, id="grain"),
        pytest.param([*TORCH, *before(TORCH)], signal.SIGTERM, id="torch", marks=pytest.mark.ci),
        pytest.param(
            [*STANDARD, "fork torch", GRAIN], signal.SIGHUP, id="hangup", marks=pytest.mark.ci
        ),
    ],
)
def test_a_signal_to_every_process_of_a_job_with_workers_saves(tmp_path, loaders, number):
    with jobs.Job(LOADER_JOB, [tmp_path, *loaders]) as job:
        job.wait_for("training")
        os.killpg(job.process.pid, number)
        finish_without_orphans(job, 143)
    assert jaxckpt.load(tmp_path) == {"streams": len(loaders)}


@pytest.mark.ci
def test_a_pods_workers_feed_a_long_last_step(tmp_path):
    loaders = [*STANDARD, "fork pool before", "fork executor before", GRAIN]
    with jobs.start_pod(LOADER_JOB, [tmp_path, *loaders, "--last_step_secs=12"]) as hosts:
        for job in hosts:
            job.wait_for("training")
        for job in hosts:
            os.killpg(job.process.pid, signal.SIGTERM)
        for job in hosts:
            finish_without_orphans(job, 143)
    assert jaxckpt.load(tmp_path) == {"streams": len(loaders)}


@pytest.mark.ci
def test_workers_that_got_no_signal_do_not_hold_up_the_exit(tmp_path):
    with jobs.Job(LOADER_JOB, [tmp_path, "fork process"]) as job:
        job.wait_for("training")
        job.process.terminate()
        finish_without_orphans(job, 143)
    assert len(jaxckpt.steps(tmp_path)) == 1


def test_starting_and_nested_workers_survive_and_one_that_trains_saves(tmp_path):
    run_scene("awkward_moments", tmp_path, status=143)
    assert jaxckpt.steps(tmp_path / "run") == [1]


def test_a_programs_own_wandb_log_does_not_cost_the_save(tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    run_scene("beside_wandb", tmp_path, status=143)
    assert jaxckpt.steps(tmp_path / "run") == [20]


def test_workers_and_their_programs_keep_their_signals(tmp_path):
    run_scene("no_harm", tmp_path)


def test_a_worker_can_always_be_terminated(tmp_path):
    run_scene("terminate", tmp_path)


@pytest.mark.ci
def test_a_signal_to_one_worker_ends_that_worker(tmp_path):
    run_scene("lone_signal", tmp_path)


def test_a_worker_does_not_keep_the_programs_own_handler_from_ending_it(tmp_path):
    run_scene("own_handler", tmp_path, status=3)
    assert jaxckpt.steps(tmp_path / "run") == [2]


def test_a_job_that_is_ended_at_once_leaves_no_worker_behind(tmp_path):
    run_scene("ended_at_once", tmp_path, status=143)


def test_no_signalled_worker_outlives_a_parent_that_is_killed(tmp_path):
    run_scene("killed_parent", tmp_path, status=-signal.SIGKILL)
