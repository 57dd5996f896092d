"""Where the caller could not tell a wrong answer from the right one, it gets an error."""

import numpy as np
import pytest
from flax import serialization

import jaxckpt
from jaxckpt import Checkpointer, ConflictError, CorruptError, Keep, NotFoundError
from jaxckpt.run import choosing
from tests.cli.commands import cli, contents
from tests.guarantees.runs import arrays_file, flip_bit, save_steps, state_of, step_folder


@pytest.mark.parametrize("file", ["arrays", "manifest"])
def test_load_raises_for_a_damaged_newest_step_and_names_the_one_before(tmp_path, file):
    run = save_steps(tmp_path / "run", [1, 2])
    flip_bit(arrays_file(run, 2) if file == "arrays" else step_folder(run, 2) / "manifest.json")
    with pytest.raises(CorruptError, match="pass step=1"):
        jaxckpt.load(run)
    assert "pass --step 1" in cli("convert", run, tmp_path / "model.safetensors", status=1)
    with Checkpointer(run, read_only=True) as ckpt:
        assert ckpt.restore().step == ckpt.resume(state_of(0))[1] == 1


def test_a_read_only_resume_that_finds_nothing_raises(tmp_path):
    for folder in (tmp_path, tmp_path / "mistyped"):
        with Checkpointer(folder, read_only=True) as ckpt:
            with pytest.raises(NotFoundError, match="no checkpoint"):
                ckpt.resume(state_of(0))
            assert ckpt.restore() is None
    assert not contents(tmp_path)


def test_another_tools_run_is_not_taken_for_an_empty_folder(tmp_path):
    (tmp_path / "checkpoint_700").write_bytes(serialization.msgpack_serialize({"w": np.ones(3)}))
    before = contents(tmp_path)
    with Checkpointer(tmp_path) as ckpt:
        for call in (ckpt.steps, lambda: ckpt.save(1, {"w": np.zeros(3)})) * 2:
            with pytest.raises(ConflictError, match="jaxckpt convert"):
                call()
    with pytest.raises(ConflictError, match="jaxckpt convert"), Checkpointer(tmp_path) as ckpt:
        ckpt.maybe_save(1, {"w": np.zeros(3)})
    assert contents(tmp_path) == before and jaxckpt.steps(tmp_path) == []

    cli("convert", tmp_path / "checkpoint_700", step_folder(tmp_path, 700), "--to=jaxckpt")
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(701, {"w": np.zeros(3)})
        assert ckpt.steps() == [700, 701]


def test_logs_and_settings_are_no_other_tools_run(tmp_path):
    for name in ("config.json", "metrics.jsonl", "train_1.log", "events.out.tfevents.1"):
        (tmp_path / name).write_text("{}")
    assert jaxckpt.steps(save_steps(tmp_path, [1])) == [1]


def test_a_best_step_that_is_pruned_before_it_is_opened_is_chosen_again(tmp_path, monkeypatch):
    choose = choosing._best_step

    def choose_and_then_save(run):
        monkeypatch.undo()
        step = choose(run)
        ckpt.save(2, {"v": 2}, metrics={"loss": 0})
        ckpt.wait()
        return step

    with Checkpointer(tmp_path, keep=Keep(last=1, best=1, metric="loss")) as ckpt:
        ckpt.save(1, {"v": 1}, metrics={"loss": 1})
        ckpt.wait()
        monkeypatch.setattr(choosing, "_best_step", choose_and_then_save)
        assert jaxckpt.load(tmp_path, step="best") == {"v": 2}


def test_a_step_whose_manifest_is_damaged_may_be_the_best(tmp_path):
    with Checkpointer(tmp_path, keep=Keep(best=1, metric="loss")) as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step, {"v": step}, metrics={"loss": step})
    flip_bit(step_folder(tmp_path, 1) / "manifest.json")
    with pytest.raises(CorruptError, match="pass step=2"):
        jaxckpt.load(tmp_path, step="best")
