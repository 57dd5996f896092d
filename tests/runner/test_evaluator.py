import shutil
import signal

import pytest

import jaxckpt
from jaxckpt.trackers.jsonl import read_points
from tests.runner import jobs
from tests.runner.toy import Toy

pytestmark = pytest.mark.slow
TOY = "tests.runner.toy"
TRAIN = ["--save_every_steps=4", "--keep=all", "--max_steps=16"]


def evaluated(directory):
    return [(point["step"], point["eval/gap"]) for point in read_points(directory, "metrics-eval")]


def flip_a_bit(step_folder):
    (file,) = step_folder.glob("*.safetensors")
    content = bytearray(file.read_bytes())
    content[-1] ^= 1
    file.write_bytes(content)


@pytest.fixture(scope="module")
def followed(tmp_path_factory, env):
    """A run whose evaluator started first."""
    directory = tmp_path_factory.mktemp("followed") / "run"
    with jobs.Job(TOY, [f"--checkpoint_dir={directory}", "--mode=eval"], env) as evaluator:
        evaluator.wait_for("following")
        jobs.run(TOY, [f"--checkpoint_dir={directory}", *TRAIN], env)
        evaluator.finish(0)
    return directory


@pytest.fixture
def unevaluated(followed, tmp_path):
    for step in followed.glob("step_*"):
        shutil.copytree(step, tmp_path / step.name)
    return tmp_path


def test_the_evaluator_may_start_first_and_ends_after_the_last_step(followed):
    assert evaluated(followed) == [(4, 4), (8, 0), (12, 4), (16, 8)]
    assert not any("eval/gap" in point for point in read_points(followed))
    assert jaxckpt.steps(followed / "best") == [8]
    assert jobs.state_bits(followed / "best", "best") == jobs.state_bits(followed, 8)


def test_a_restarted_evaluator_remembers_its_steps_and_the_best(unevaluated, env):
    flags = [f"--checkpoint_dir={unevaluated}", "--mode=eval"]
    jobs.run(TOY, flags, env | {"TOY_ACTION": "eval 12:SIGKILL"}, status=-signal.SIGKILL)
    shutil.rmtree(unevaluated / "step_00000008")  # as the trainer's retention would
    output = jobs.run(TOY, flags, env | {"TOY_ACTION": "eval 16:SIGTERM"}, status=143)
    assert "step 4:" not in output and "step 12:" in output
    jobs.run(TOY, flags, env | {"TOY_ACTION": "eval 12:SIGKILL"})
    assert evaluated(unevaluated) == [(4, 4), (8, 0), (12, 4), (16, 8)]
    assert jaxckpt.load(unevaluated / "best", step="best")["n"] == 8


def test_after_a_rewind_new_steps_are_evaluated_and_an_earlier_one_can_be_best(
    followed, tmp_path, run_here
):
    directory = shutil.copytree(followed, tmp_path / "run")
    state = jaxckpt.load(directory, step=4)
    with jaxckpt.Checkpointer(directory, keep=jaxckpt.Keep(last=None)) as ckpt:
        ckpt.rewind(4)
        ckpt.save(6, state | {"n": 8.0})
        ckpt.save(8, state | {"n": 1})
    with jaxckpt.Checkpointer(directory / "best") as best:  # make the old best beatable
        best.restore()
        best.save(8, best.restore().state, metrics={"eval/gap": 3})
    run_here(Toy, [f"--checkpoint_dir={directory}", "--mode=eval", "--max_steps=8"])
    assert evaluated(directory) == [(4, 4), (6, 0), (8, 7)]
    assert jaxckpt.steps(directory / "best") == [6]


def test_a_damaged_step_is_passed_over_and_a_silent_trainer_times_out(unevaluated, run_here):
    flip_a_bit(unevaluated / "step_00000008")
    shutil.rmtree(unevaluated / "step_00000016")
    flags = [f"--checkpoint_dir={unevaluated}", "--mode=eval", "--eval_timeout=0.1"]
    output = run_here(Toy, flags, status=1)
    assert "passing over step 8" in output and "error: no new step" in output
    assert evaluated(unevaluated) == [(4, 4), (12, 4)]
