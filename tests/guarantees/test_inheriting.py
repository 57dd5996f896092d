"""A job that says nothing of what to keep deletes nothing that the run's owner wanted kept."""

import shutil

import numpy as np
import pytest

import jaxckpt
from jaxckpt import Checkpointer, CorruptError, Keep
from tests.cli.commands import cli, cli_json
from tests.format.test_versions import VERSION_1, VERSION_2
from tests.guarantees.runs import (
    arrays_file,
    flip_bit,
    forged,
    partly_frozen,
    save_steps,
    state_of,
    step_folder,
    versions,
    warnings_heard,
)


def job(run, steps, keep=None, metrics=lambda step: None):
    """Resumes, saves these steps, and returns those that the run then has."""
    with Checkpointer(run, keep=keep) as ckpt:
        ckpt.resume(None)
        for step in steps:
            ckpt.save(step, state_of(step), metrics=metrics(step))
    return jaxckpt.steps(run)


def accuracy(step):
    return {"val/accuracy": {3: 0.9, 9: 0.8, 11: 0.95}.get(step, 0.1)}


@pytest.mark.parametrize(
    ("keep", "kept"),
    [
        (None, [11, 12]),
        (Keep(last=None), list(range(1, 13))),
        (Keep(last=5), [8, 9, 10, 11, 12]),
        (Keep(last=1, every_steps=5), [5, 10, 12]),
        (Keep(last=1, every_secs=10**10), [1, 12]),
        (Keep(last=1, best=2, metric="val/accuracy"), [3, 11, 12]),
        (Keep(last=1, best=1, metric="val/accuracy", mode="min"), [1, 12]),
    ],
)
def test_a_job_that_gives_no_keep_inherits_all_the_runs_rules(tmp_path, keep, kept):
    job(tmp_path, range(1, 7), keep, accuracy)
    job(tmp_path, [7, 8], metrics=accuracy)
    assert job(tmp_path, range(9, 13), metrics=accuracy) == kept


def test_an_inherited_metric_still_says_which_step_is_best(tmp_path):
    job(tmp_path, [1], Keep(metric="val/accuracy"), accuracy)
    assert job(tmp_path, [9, 10], metrics=accuracy) == [9, 10]
    assert jaxckpt.info(tmp_path, step="best").step == 9


def test_a_job_can_add_a_rule_to_those_that_it_inherits(tmp_path):
    job(tmp_path, [1, 2], Keep(last=3, every_steps=5))
    keep = Keep(last="inherit", best=1, metric="val/accuracy")
    assert job(tmp_path, range(3, 11), keep, accuracy) == [3, 5, 8, 9, 10]


def test_a_job_that_inherits_one_last_step_saves_frozen_weights_whole(tmp_path):
    with partly_frozen(), warnings_heard() as heard:
        job(tmp_path, [1], Keep(last=1))
        job(tmp_path, range(2, 8))
        assert (versions(tmp_path), heard) == ({7: 7}, [])


@pytest.mark.parametrize(("last", "reuses"), [(1, False), (2, True)])
def test_the_inherited_rules_decide_whether_files_are_reused(tmp_path, last, reuses):
    saves = []
    with partly_frozen():
        job(tmp_path, [1], Keep(last=last, every_steps=1))
        with Checkpointer(tmp_path, on_saved=saves.append) as ckpt:
            ckpt.resume(state_of(0))
            for step in range(2, 7):
                ckpt.save(step, state_of(step))
    assert any(each.reused_bytes for each in saves) == reuses


def test_a_rewind_takes_back_the_steps_but_not_the_rules(tmp_path):
    job(tmp_path, [1, 2])
    job(tmp_path, [3], Keep(last=None))
    cli("rewind", tmp_path, 2, "--yes")
    assert job(tmp_path, [3, 4, 5]) == [1, 2, 3, 4, 5]


def put_in(run, step, how):
    """Makes a step of the run, or replaces one, without a `Checkpointer`."""
    if how == "save":
        jaxckpt.save(step_folder(run, step), state_of(step), overwrite=True)
    else:
        jaxckpt.save(run.parent / "other", state_of(step), overwrite=True)
        cli("convert", run.parent / "other", step_folder(run, step), "--overwrite")


@pytest.mark.parametrize("how", ["save", "convert"])
@pytest.mark.parametrize("step", [25, 26], ids=["replaced", "added"])
@pytest.mark.parametrize(
    ("keep", "kept"),
    [(None, {10, 20, 30, 35}), (Keep(), {10, 20, 33, 35})],
    ids=["none", "default"],
)
def test_the_rules_outlive_a_save_or_a_convert_into_the_run(tmp_path, how, step, keep, kept):
    run = tmp_path / "run"
    job(run, [5, 10, 15, 20, 25], Keep(last=1, every_steps=10))
    put_in(run, step, how)
    converted = {step} if how == "convert" else set()
    assert set(job(run, [30, 33, 35], keep)) == kept | converted


def test_the_rules_outlive_the_replacement_of_the_only_step(tmp_path):
    run = tmp_path / "run"
    job(run, [1], Keep(last=3))
    put_in(run, 1, "save")
    assert job(run, [2, 3, 4, 5]) == [3, 4, 5]


@pytest.mark.parametrize("keep", [None, Keep()])
def test_converted_steps_stay(tmp_path, keep):
    run = tmp_path / "new"
    cli("convert", save_steps(tmp_path / "old", [1, 2, 3]), run, "--all_steps")
    assert job(run, [4, 5, 6], keep) == [1, 2, 3, 5, 6]
    assert job(run, [7], Keep(last=1)) == [1, 2, 3, 7]


def earlier_run(samples, run, steps, **members):
    """Returns a run of an earlier format, made of copies of a sample."""
    for step in steps:
        shutil.copytree(step_folder(samples / "plain", 10), step_folder(run, step))
        with forged(step_folder(run, step)) as document:
            document.update(step=step, best=None, **members)
    return run


@pytest.mark.parametrize(
    ("samples", "members"), [(VERSION_1, {}), (VERSION_2, {"keep": []})], ids=["1", "2"]
)
def test_what_an_earlier_format_left_stays_until_a_job_gives_rules(tmp_path, samples, members):
    run = earlier_run(samples, tmp_path, [1, 2, 3], **members)
    assert job(run, [4, 5, 6]) == [1, 2, 3, 5, 6]
    assert job(run, [7]) == [1, 2, 3, 6, 7]
    assert job(run, [8], Keep(last=3)) == [6, 7, 8]


def test_a_rule_that_format_2_recorded_is_inherited(tmp_path):
    run = earlier_run(VERSION_2, tmp_path, [5], keep=[[{"every_steps": 5}, 5]])
    assert job(run, [7, 10, 12, 13, 14]) == [5, 10, 13, 14]


@pytest.mark.parametrize("keep", [None, Keep(last=1)])
@pytest.mark.parametrize(
    "other", [{"another": np.zeros(7)}, state_of(0, size=7)], ids=["names", "shapes"]
)
def test_a_job_that_never_resumed_deletes_no_other_models_steps(tmp_path, keep, other):
    job(tmp_path, [10, 20])
    for step in (50, 60, 70):  # Each by a new job.
        with Checkpointer(tmp_path, keep=keep) as ckpt:
            ckpt.save(step, other)
    assert jaxckpt.steps(tmp_path) == ([10, 20, 70] if keep else [10, 20, 60, 70])
    assert job(tmp_path, [80], Keep(last=1)) == [10, 20, 80]


def test_a_loop_that_starts_over_is_another_model_with_a_best_step_of_its_own(tmp_path):
    keep = Keep(last=1, best=1, metric="loss")
    job(tmp_path, [1, 2], keep, lambda step: {"loss": step / 10})
    with Checkpointer(tmp_path, every_steps=5, keep=keep) as ckpt:
        for step in range(1, 16):
            ckpt.maybe_save(step, state_of(step), metrics={"loss": step})
    assert [each["best"] for each in cli_json("ls", tmp_path)["steps"]] == [0, 0, 1, 0]
    assert jaxckpt.steps(tmp_path) == [1, 2, 5, 15]
    assert jaxckpt.info(tmp_path, step="best").step == 5
    cli("average", tmp_path, "--only=w", "-o", tmp_path / "mean")
    assert jaxckpt.load(tmp_path / "mean")[0] == 10
    cli("prune", tmp_path, "--keep_last=1", "--yes")
    assert jaxckpt.steps(tmp_path) == [1, 5, 15]


def start_over(run, steps):
    """Trains a second model of the same shapes, which saves every tenth step."""
    with Checkpointer(run, every_steps=10) as ckpt:
        for step in range(1, steps + 1):
            ckpt.maybe_save(step, state_of(step))


def test_no_fallback_reaches_another_models_steps(tmp_path):
    job(tmp_path, [4, 5])
    start_over(tmp_path, 20)
    flip_bit(arrays_file(tmp_path, 20))
    assert Checkpointer(tmp_path, read_only=True).restore().step == 10
    shutil.rmtree(step_folder(tmp_path, 10))
    with pytest.raises(CorruptError, match="steps up to 5 are another model's"):
        job(tmp_path, [6, 7])
    with pytest.raises(CorruptError) as caught:
        jaxckpt.load(tmp_path)
    assert "step=5" not in str(caught.value)
    assert jaxckpt.steps(tmp_path) == [4, 5, 20]


@pytest.mark.parametrize("step", [None, 1, 2])
@pytest.mark.parametrize(
    ("first", "size", "kept"),
    [(3, 7, [1, 2, 20, 30]), (0, None, [1, 2, 20, 30]), (3, None, [20, 30])],
    ids=["other shapes", "starts over", "goes on"],
)
def test_a_restore_with_no_template_is_no_resume(tmp_path, step, first, size, kept):
    job(tmp_path, [1, 2])
    with Checkpointer(tmp_path, every_steps=10) as ckpt:
        state = ckpt.restore(step=step).state
        for each in (first, 10, 20, 30):
            ckpt.maybe_save(each, state_of(0, size=size) if size else state)
    assert jaxckpt.steps(tmp_path) == kept


def test_a_job_that_goes_on_from_a_load_is_the_same_model(tmp_path):
    job(tmp_path, [1, 2])
    state = jaxckpt.load(tmp_path)
    with Checkpointer(tmp_path, every_steps=2) as ckpt:
        for step in range(3, 7):
            ckpt.maybe_save(step, state)
    assert jaxckpt.steps(tmp_path) == [4, 6]


@pytest.mark.parametrize("is_inherited", [False, True])
@pytest.mark.parametrize("metrics", [{"val_loss": 1}, {"Val": {"Loss": 1}}])
def test_another_spelling_of_the_metric_is_an_error(tmp_path, metrics, is_inherited):
    keep = Keep(best=1, metric="val/loss")
    job(tmp_path, [1], keep, lambda step: {"val/loss": 2})
    with pytest.raises(ValueError, match=r"'val/loss', but this step has '[Vv]al.[Ll]oss'"):
        job(tmp_path, [2], None if is_inherited else keep, lambda step: metrics)
    assert jaxckpt.steps(tmp_path) == [1]


@pytest.mark.parametrize("resumes", [False, True])
def test_a_loop_hears_of_another_spelling_of_an_inherited_metric_at_once(tmp_path, resumes):
    job(tmp_path, [1], Keep(best=1, metric="val/loss"), lambda step: {"val/loss": 2})
    with Checkpointer(tmp_path, every_steps=100) as ckpt:
        if resumes:
            ckpt.resume(state_of(0))
        with pytest.raises(ValueError, match="val_loss"):
            ckpt.maybe_save(2, state_of(2), metrics={"val_loss": 1})


def test_a_loop_hears_of_another_spelling_before_it_trains(tmp_path):
    with (
        pytest.raises(ValueError, match="val_loss"),
        Checkpointer(tmp_path, keep=Keep(best=1, metric="val/loss")) as ckpt,
    ):
        ckpt.maybe_save(1, 0, metrics={"val_loss": 1})
