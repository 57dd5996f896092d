import shutil

import dill
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxckpt
from jaxckpt.compat import byol
from tests.cli.commands import CORPUS, contents, flip_a_bit, step_folder
from tests.compat import byol_program, programs
from tests.compat.byol_program import ExperimentState, train

MODULE = "tests.compat.byol_program"
KEY = np.zeros(2, np.uint32)


def new_checkpointer(folder, interval=3600, name="pretrain.pkl"):
    return byol.Checkpointer(True, folder, interval, name)


def state_of(value):
    return {"w": np.full((jax.local_device_count(), 2), value, np.float32)}


def saved_in(folder, name="pretrain.pkl"):
    loaded = byol.load_checkpoint(folder / name)
    return loaded and (loaded["step"], loaded["experiment_state"]["w"].tolist()[0])


def write_old(file, state, step):
    file.write_bytes(dill.dumps({"experiment_state": state, "step": step, "rng": KEY}, protocol=2))


@pytest.mark.slow
def test_a_killed_program_resumes_to_the_same_bits(tmp_path, capsys):
    saved = programs.kill_once_saved(MODULE, tmp_path, tmp_path / "pretrain.pkl.run")
    resumed = train(tmp_path, saved + 3)
    assert f"starting at {saved}\n" in capsys.readouterr().out
    programs.assert_same_values(resumed, train(None, saved + 3))


@pytest.mark.slow
def test_two_hosts_are_killed_and_resume(tmp_path):
    last = programs.kill_and_resume_a_pod(MODULE, tmp_path, tmp_path / "pretrain.pkl.run")
    loaded = byol.load_checkpoint(tmp_path / "pretrain.pkl")
    assert loaded["step"] == last
    expected = jax.tree.map(lambda each: each[0], train(None, last))
    programs.assert_same_values(loaded["experiment_state"], expected, 1e-4)


def test_a_program_resumes_from_a_file_of_2022_and_leaves_it_alone(tmp_path):
    old = shutil.copy(CORPUS / "byol/pretrain.pkl", tmp_path)
    before = contents(tmp_path)
    state, step, rng = new_checkpointer(tmp_path).maybe_load_checkpoint()
    assert (type(state), step, isinstance(rng, jax.Array)) == (ExperimentState, 3, True)
    fresh = byol_program.OPTIMIZER.init(state.online_params)
    assert jax.tree.structure(tuple(state.opt_state)) == jax.tree.structure(fresh)
    programs.assert_same_values(
        jax.tree.map(lambda each: each[-1], state), jaxckpt.load(old)["experiment_state"]
    )
    train(tmp_path, 5)
    assert byol.load_checkpoint(old)["step"] == 5
    assert contents(tmp_path).items() >= before.items()


def test_optax_states_in_an_old_file_get_their_classes(tmp_path):
    params = {"a": np.ones(2, np.float32), "b": np.ones(2, np.float32)}
    adam = optax.masked(optax.adamw(optax.linear_schedule(1, 0, 9)), {"a": True, "b": False})
    state = optax.MultiSteps(optax.chain(optax.clip(1), adam), 2).init(params)
    write_old(tmp_path / "pretrain.pkl", jax.device_get(state), 1)
    loaded = byol.load_checkpoint(tmp_path / "pretrain.pkl")["experiment_state"]
    assert jax.tree.structure(loaded) == jax.tree.structure(state)


@pytest.mark.parametrize(
    ("whole", "cut_off", "expected"),
    [
        (["_old"], [], 1),
        (["_tmp"], [], 3),
        (["_old", "_tmp"], [], 3),
        (["_old"], ["_tmp"], 1),
        ([""], ["_tmp"], 2),
        ([], ["_tmp"], None),
    ],
)
def test_what_a_crash_of_the_old_helper_left_is_resumed(tmp_path, whole, cut_off, expected):
    for ending in whole + cut_off:
        file, step = tmp_path / f"pretrain.pkl{ending}", {"_old": 1, "": 2, "_tmp": 3}[ending]
        write_old(file, {"w": np.ones(2, np.float32)}, step)
        if ending in cut_off:
            file.write_bytes(file.read_bytes()[:-9])
    loaded = new_checkpointer(tmp_path).maybe_load_checkpoint()
    assert (loaded and loaded[1]) == expected


def test_a_damaged_old_file_is_no_reason_to_start_over(tmp_path):
    (tmp_path / "pretrain.pkl").write_bytes((CORPUS / "byol/pretrain.pkl").read_bytes()[:3000])
    with pytest.raises(jaxckpt.CorruptError, match="cut off"):
        new_checkpointer(tmp_path).maybe_load_checkpoint()


def test_code_in_an_old_file_never_runs(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    write_old(tmp_path / "pretrain.pkl", {"w": np.ones(2), "trap": Trap()}, 4)
    assert saved_in(tmp_path) == (4, 1) and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("on", "has_folder", "interval"),
    [(False, True, 1), (True, False, 1), (True, True, 0), (True, True, -1)],
)
def test_when_it_is_off_it_does_nothing(tmp_path, on, has_folder, interval):
    new_checkpointer(tmp_path).maybe_save_checkpoint(state_of(1), 1, KEY, True)
    before = contents(tmp_path)
    off = byol.Checkpointer(on, tmp_path if has_folder else None, interval, "pretrain.pkl")
    off.maybe_save_checkpoint(state_of(2), 2, KEY, True)
    assert off.maybe_load_checkpoint() is None and contents(tmp_path) == before


def test_it_saves_first_and_finally_and_not_between(tmp_path):
    checkpointer = new_checkpointer(tmp_path)
    assert saved_in(tmp_path) is checkpointer.maybe_load_checkpoint() is None
    for step in range(1, 5):
        checkpointer.maybe_save_checkpoint(state_of(step), step, KEY, is_final=step == 4)
    assert jaxckpt.steps(tmp_path / "pretrain.pkl.run") == [1, 4]
    new_checkpointer(tmp_path, name="eval.pkl").maybe_save_checkpoint(state_of(7), 2, KEY, True)
    assert (saved_in(tmp_path), saved_in(tmp_path, "eval.pkl")) == ((4, 4), (2, 7))


def test_the_later_save_of_a_step_wins_but_an_older_step_is_refused(tmp_path):
    checkpointer = new_checkpointer(tmp_path, interval=1e-9)
    for value in (1, 2):
        checkpointer.maybe_save_checkpoint(state_of(value), 5, KEY, False)
    assert checkpointer.maybe_load_checkpoint()[0]["w"][0, 0] == 2
    new_checkpointer(tmp_path).maybe_save_checkpoint(state_of(3), 5, KEY, True)
    with pytest.raises(jaxckpt.ConflictError, match="jaxckpt rewind"):
        new_checkpointer(tmp_path).maybe_save_checkpoint(state_of(4), 4, KEY, True)
    assert saved_in(tmp_path) == (5, 3)


@pytest.mark.parametrize("kind", ["plain", "typed", "per device"])
def test_step_and_rng_come_back_as_they_were_given(tmp_path, kind):
    step, rng = {
        "plain": (7, KEY),
        "typed": (jnp.int32(7), jax.random.key(1)),
        "per device": (jnp.full(4, 7), jax.random.split(jax.random.PRNGKey(1), 4)),
    }[kind]
    new_checkpointer(tmp_path).maybe_save_checkpoint(state_of(1), step, rng, True)
    for given, loaded in zip(
        (step, rng), new_checkpointer(tmp_path).maybe_load_checkpoint()[1:], strict=True
    ):
        assert (type(loaded), np.shape(loaded)) == (type(given), np.shape(given))
        assert np.all(loaded == given)


def test_a_damaged_newest_step_falls_back_and_can_be_saved_again(tmp_path):
    checkpointer = new_checkpointer(tmp_path)
    for step in (1, 2):
        checkpointer.maybe_save_checkpoint(state_of(step), step, KEY, True)
    flip_a_bit(step_folder(tmp_path / "pretrain.pkl.run", 2), at=-9)  # Step 1 has the key too.
    checkpointer = new_checkpointer(tmp_path)
    assert checkpointer.maybe_load_checkpoint()[1] == 1
    checkpointer.maybe_save_checkpoint(state_of(9), 2, KEY, True)
    assert saved_in(tmp_path) == (2, 9)
