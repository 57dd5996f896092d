import argparse
import pathlib
import shutil

import dill
import jax
import numpy as np
import optax
import pytest
from flax import jax_utils
from flax.training.dynamic_scale import DynamicScale

import jaxckpt
from jaxckpt.compat import stylegan2
from tests.cli.commands import CORPUS, contents, flip_a_bit, step_folder
from tests.compat import programs
from tests.compat.stylegan2_program import TrainStateD, TrainStateG, initial_states, train

MODULE = "tests.compat.stylegan2_program"


def save(folder, step, value=0, **options):
    state = {"w": np.full((jax.local_device_count(), 1), value)}
    config = argparse.Namespace(data=pathlib.Path("faces"))
    stylegan2.save_checkpoint(folder, state, state, {}, state["w"], config, step, 0, **options)


def latest(folder):
    loaded = stylegan2.load_checkpoint(stylegan2.get_latest_checkpoint(folder))
    return loaded["step"], loaded["pl_mean"].item()


@pytest.mark.slow
def test_a_killed_program_resumes_to_the_same_bits(tmp_path, capsys):
    saved = programs.kill_once_saved(MODULE, tmp_path / "a", tmp_path / "a")
    resumed = train(tmp_path / "a", saved + 3, like=initial_states())
    assert f"starting at {saved}\n" in capsys.readouterr().out
    programs.assert_same_values(resumed, train(tmp_path / "b", saved + 3))


@pytest.mark.slow
def test_two_hosts_are_killed_and_resume(tmp_path):
    last = programs.kill_and_resume_a_pod(MODULE, tmp_path / "a", tmp_path / "a")
    train(tmp_path / "b", last)
    ours, theirs = (jaxckpt.load(tmp_path / name, step=last) for name in "ab")
    programs.assert_same_values(ours, theirs, 1e-4)


def test_train_states_come_back_working_with_no_template(tmp_path):
    given = initial_states()
    on_devices = {
        name: programs.replicate(given[name]) for name in ("state_G", "state_D", "pl_mean")
    }
    config = argparse.Namespace(z_dim=3)
    stylegan2.save_checkpoint(
        tmp_path, **given | on_devices, config=config, step=4, epoch=1, fid_score=9.5
    )
    loaded = stylegan2.load_checkpoint(stylegan2.get_latest_checkpoint(tmp_path))
    assert list(loaded) == [*given, "config", "step", "epoch", "fid_score"]
    assert list(loaded.values())[4:] == [config, 4, 1, 9.5]
    programs.assert_same_values([loaded[name] for name in given], list(given.values()))
    state = loaded["state_D"]
    assert type(state) is TrainStateD and state.apply_fn(state.params, np.ones(3)).tolist() == [
        3,
        3,
    ]
    assert state.apply_gradients(grads=state.params).params["params"]["kernel"][
        0, 0
    ] == pytest.approx(0.9, 1e-4)
    again = stylegan2.load_checkpoint(tmp_path, like=given)
    assert again["state_D"].tx is given["state_D"].tx and again["config"] == config


@pytest.mark.parametrize(
    ("case", "step"), [("stylegan2-jax0.3.15", 10), ("stylegan2-jax0.4.13", 3)]
)
def test_a_program_resumes_from_files_that_dill_cannot_open(tmp_path, case, step):
    folder = shutil.copytree(CORPUS / case, tmp_path / "run")
    before = contents(folder)
    file = stylegan2.get_latest_checkpoint(folder)
    old = stylegan2.load_checkpoint(file)
    assert (file, old["step"]) == (str(folder / f"ckpt_{step}.pickle"), step)
    assert type(old["config"]) is argparse.Namespace and old["config"].z_dim == 8
    for without_like in (
        lambda: train(folder, step + 3),
        lambda: jax_utils.replicate(old["state_D"]),
        lambda: old["state_G"].apply_mapping(),
    ):
        with pytest.raises((TypeError, jaxckpt.UnsupportedError), match=r"path, like=\{"):
            without_like()

    def fresh(kind, values, *names):
        fields = {
            name: jax.tree.map(jax.numpy.zeros_like, values[name]) for name in ("params", *names)
        }
        scale = values.dynamic_scale_main and DynamicScale()
        return kind.create(
            apply_fn=abs,
            tx=optax.adam(0.1),
            dynamic_scale_main=scale,
            dynamic_scale_reg=scale,
            **fields,
        )

    like = {
        "state_G": fresh(TrainStateG, old["state_G"], "moving_stats", "noise_consts"),
        "state_D": fresh(TrainStateD, old["state_D"]),
        "config": argparse.Namespace(new_option=1),
        "fid_score": None,
    }
    loaded = stylegan2.load_checkpoint(file, like=like)
    assert type(loaded["state_G"]) is TrainStateG and loaded["config"] == old["config"]
    programs.assert_same_values(loaded["state_G"].opt_state, old["state_G"].opt_state)
    state_G, *_ = train(folder, step + 3, like)
    assert state_G.step[0] == old["state_G"].step + 3
    assert jaxckpt.steps(folder) == [step + 2, step + 3]
    assert contents(folder).items() >= before.items()


def test_an_old_file_that_a_crash_cut_off_is_passed_over(tmp_path, caplog):
    data = (CORPUS / "stylegan2-jax0.3.15/ckpt_2.pickle").read_bytes()
    (tmp_path / "ckpt_10.pickle").write_bytes(data[:9000])
    with pytest.raises(jaxckpt.CorruptError):
        stylegan2.get_latest_checkpoint(tmp_path)
    (tmp_path / "ckpt_2.pickle").write_bytes(data)
    assert stylegan2.get_latest_checkpoint(tmp_path).endswith("ckpt_2.pickle")
    assert "ckpt_10.pickle is cut off" in caplog.text


def test_keep_goes_by_step_and_a_step_can_be_saved_again(tmp_path):
    assert stylegan2.get_latest_checkpoint(tmp_path / "new") is None
    for step in (8, 9, 10, 11):
        save(tmp_path, step, keep=3, fid_score=np.float32(abs(step - 10)))
    save(tmp_path, 11, value=5, keep=3)
    assert (jaxckpt.steps(tmp_path), latest(tmp_path)) == ([9, 10, 11], (11, 5))
    assert "fid_score" in jaxckpt.info(tmp_path, step=10).metrics


def test_a_damaged_newest_step_falls_back_and_the_run_goes_on(tmp_path):
    for step in (2, 4):
        save(tmp_path, step, value=step)
    flip_a_bit(step_folder(tmp_path, 4))
    assert latest(tmp_path) == (2, 2)
    save(tmp_path, 3, value=1)
    assert latest(tmp_path) == (3, 1)


def test_paths_may_be_file_urls(tmp_path):
    save(f"file://{tmp_path}", 2, value=7)
    assert stylegan2.get_latest_checkpoint(f"file://{tmp_path}") == f"{tmp_path}/step_00000002"
    assert latest(f"file://{tmp_path}") == (2, 7)


@pytest.mark.parametrize("value", [{"mu": np.float32(2), "f": abs, "ids": {1, 2}}, range(3), None])
def test_pickle_dump_takes_any_object_and_replaces_its_own(tmp_path, value):
    for each in ("earlier", value):
        stylegan2.pickle_dump(each, tmp_path / "stats.pickle")
    assert stylegan2.pickle_load(tmp_path / "stats.pickle") == value


def test_an_old_pickle_is_read_without_its_code_and_never_replaced(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    file, data = tmp_path / "ckpt_1.pickle", dill.dumps({"step": 1, "trap": Trap()})
    file.write_bytes(data)
    for load in (stylegan2.pickle_load, stylegan2.load_checkpoint):
        assert load(file)["step"] == stylegan2.load_checkpoint(tmp_path)["step"] == 1
    stylegan2.pickle_dump({"step": 2}, file)
    assert stylegan2.pickle_load(file) == {"step": 2}
    assert file.read_bytes() == data and not (tmp_path / "ran").exists()
