"""A save costs the same however many steps and pins the run has, and still notices others."""

import collections
import shutil

import numpy as np
import pytest

import jaxckpt
from jaxckpt import Checkpointer, ConflictError, Keep
from jaxckpt.run import folders
from jaxckpt.storage.local import LocalLocation
from tests.cli.commands import cli
from tests.guarantees import disk
from tests.guarantees.runs import KEEP_ALL, save_steps, state_of, step_folder


@pytest.mark.parametrize(
    ("keep", "pins"),
    [
        (None, True),
        (KEEP_ALL, False),
        (Keep(every_steps=1, best=3, metric="loss"), False),
    ],
    ids=["pins", "all", "milestones"],
)
def test_a_saves_requests_do_not_grow_with_pins_or_kept_steps(tmp_path, monkeypatch, keep, pins):
    cost, costs, real_entries = collections.Counter(), {}, LocalLocation.entries

    def count_call(name, arguments, call):
        cost["calls"] += 1
        return call()

    def count_names(folder):
        found = real_entries(folder)
        cost["names listed"] += len(found)
        return found

    monkeypatch.setattr(LocalLocation, "entries", count_names)
    state = {"w": np.ones(3), "mask": np.float32([0, -np.inf])}
    with (
        Checkpointer(tmp_path, keep=keep) as ckpt,
        disk.intercepted(count_call, disk.CHANGES + disk.LOOKS),
    ):
        for step in range(1, 101):
            cost.clear()
            ckpt.save(step, state, metrics={"loss": 1 / step})
            ckpt.wait()
            costs[step] = cost.copy()
            if pins:
                ckpt.pin(step)
    assert costs[100] == costs[80] <= costs[10] and costs[100]["calls"] > 0
    assert len(jaxckpt.steps(tmp_path)) == len(list(tmp_path.iterdir())) == 100


@pytest.fixture
def long_job(tmp_path, monkeypatch):
    """A job that has saved steps 1 to 5, keeps 2, 4 and 5, and no longer lists its run."""
    monkeypatch.setattr(folders, "MOST_FOLDERS_TO_LIST", 0)
    with Checkpointer(tmp_path / "run", keep=Keep(last=1, best=2, metric="loss")) as ckpt:
        for step, loss in enumerate([9, 1, 9, 2, 9], 1):
            ckpt.save(step, state_of(step), metrics={"loss": loss})
        assert ckpt.steps() == [2, 4, 5]
        yield ckpt


def steps_after_saving(ckpt, step, loss=9):
    ckpt.save(step, state_of(step), metrics={"loss": loss})
    return ckpt.steps()


def test_a_long_job_notices_an_unpin(long_job, tmp_path):
    cli("pin", tmp_path / "run", 5)
    assert steps_after_saving(long_job, 6) == [2, 4, 5, 6]
    assert steps_after_saving(long_job, 7) == [2, 4, 5, 7]
    cli("unpin", tmp_path / "run", 5)
    assert steps_after_saving(long_job, 8) == [2, 4, 8]


def test_a_long_job_ranks_a_metric_that_is_added_to_its_newest_step(long_job):
    long_job.save(6, state_of(6))
    assert steps_after_saving(long_job, 6, loss=0) == [2, 6]
    assert steps_after_saving(long_job, 7) == [2, 6, 7]


def test_a_long_job_notices_a_prune(long_job, tmp_path):
    cli("prune", tmp_path / "run", "--keep_last=1", "--keep_best=0", "--yes")
    steps_after_saving(long_job, 6, loss=5)
    assert steps_after_saving(long_job, 7) == [5, 6, 7]


@pytest.mark.parametrize(
    "change",
    [
        lambda run: save_steps(run, [6]),
        lambda run: jaxckpt.save(step_folder(run, 6), state_of(6)),
        lambda run: cli("rewind", run, 4, "--yes"),
    ],
    ids=["job", "save", "rewind"],
)
def test_a_long_job_notices_another_writer(long_job, tmp_path, change):
    change(tmp_path / "run")
    before = jaxckpt.steps(tmp_path / "run")
    with pytest.raises(ConflictError):
        steps_after_saving(long_job, 9)
    assert jaxckpt.steps(tmp_path / "run") == before


def test_a_long_job_does_without_its_hidden_folder(long_job, tmp_path):
    [hidden] = (tmp_path / "run").glob(".*")
    shutil.rmtree(hidden)
    assert steps_after_saving(long_job, 6) == [2, 4, 6]
