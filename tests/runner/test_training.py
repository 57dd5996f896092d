import contextlib
import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import termios

import numpy as np
import pytest
from PIL import Image

import jaxckpt
from jaxckpt.trackers.jsonl import read_points
from tests.runner import jobs
from tests.runner.toy import Toy

pytestmark = pytest.mark.slow
TOY = "tests.runner.toy"
EVERY_FOUR = ["--log_interval=1", "--save_every_steps=4", "--eval_interval=8"]


def curve(directory):
    return [point | {"wall_time": None} for point in read_points(directory)]


@pytest.fixture(scope="module")
def straight(tmp_path_factory, env):
    directory = tmp_path_factory.mktemp("straight")
    return directory, jobs.run(TOY, [f"--checkpoint_dir={directory}", *EVERY_FOUR], env)


def test_a_run_keeps_its_last_steps_and_the_best(straight):
    directory, _ = straight
    assert jaxckpt.steps(directory) == [8, 16, 20]
    assert jaxckpt.info(directory, step="best").step == 8
    assert jaxckpt.load(directory)["n"] == 20
    assert jaxckpt.info(directory).metadata["settings"] == {
        "config": {"size": 12, "optimizer": {"rate": 0.1}, "best_step": 8},
        "seed": 0,
        "max_steps": 20,
    }


def test_a_run_reports_metrics_pictures_and_its_cost(straight):
    directory, output = straight
    points = curve(directory)
    assert [point["step"] for point in points if "loss" in point] == list(range(1, 21))
    assert {p["step"]: p["eval/gap"] for p in points if "eval/gap" in p} == {8: 0, 16: 8, 20: 12}
    grid = np.asarray(Image.open(directory / "images/ramp_00000020.png"))
    assert grid.shape == (44, 3 * 44) and grid.max() == 255
    assert re.search(r"step 20/20: loss=[\d.]+", output) and "\r" not in output
    assert re.search(r"checkpointing: 5 saves, [\d.]+ k?B, [\d.]+ s blocked, [\d.]+% of", output)


def test_kills_and_preemptions_leave_the_same_state_and_one_curve(straight, tmp_path, env):
    flags = [f"--checkpoint_dir={tmp_path}", *EVERY_FOUR]
    jobs.run(TOY, flags, env | {"TOY_ACTION": "step 3:SIGTERM"}, status=143)
    assert jaxckpt.steps(tmp_path) == [3]
    # The step has already advanced the generator, and the save must have that of the step before.
    jobs.run(TOY, flags, env | {"TOY_ACTION": "step 6:preempt and stall"}, status=143)
    assert jaxckpt.info(tmp_path, step=5).metrics["loss"] == curve(straight[0])[4]["loss"]
    jobs.run(TOY, flags, env | {"TOY_ACTION": "eval 8:preempt and stall"}, status=143)
    assert jobs.newest_step(tmp_path) == 8
    jobs.run(TOY, flags, env | {"TOY_ACTION": "step 11:SIGKILL"}, status=-signal.SIGKILL)
    output = jobs.run(TOY, flags, env | {"TOY_ACTION": "eval 16:SIGTERM"}, status=143)
    assert "Step 16 is saved" in output and "checkpointing:" in output
    assert "eval/gap" not in jaxckpt.info(tmp_path, step=16).metrics

    output = jobs.run(TOY, flags, env)
    assert "resumed from step 16" in output and "differs" not in output
    jobs.assert_same_state(tmp_path, straight[0])
    assert curve(tmp_path) == curve(straight[0])
    assert jaxckpt.info(tmp_path, step=16).metrics["eval/gap"] == 8


@pytest.mark.ci
def test_a_frozen_loop_beside_wandb_keeps_its_step_and_its_curve(tmp_path, env):
    pytest.importorskip("wandb")
    flags = [f"--checkpoint_dir={tmp_path}", "--log_interval=1", "--tracker=wandb"]
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    jobs.run(TOY, flags, env | offline | {"TOY_ACTION": "step 4:preempt and freeze"}, status=143)
    assert jaxckpt.steps(tmp_path) == [3]
    to_send_again = json.loads((tmp_path / "wandb/train/wandb-recent.json").read_bytes())
    assert [point["global_step"] for point in to_send_again] == [1, 2, 3]


def test_a_finished_run_trains_nothing_and_changes_nothing(straight, run_here):
    def files():
        return {file: file.read_bytes() for file in straight[0].rglob("*") if file.is_file()}

    before = files()
    flags = [f"--checkpoint_dir={straight[0]}", *EVERY_FOUR]
    assert "is finished" in run_here(Toy, flags)
    assert files() == before


def test_a_resume_prints_the_settings_that_differ(straight, tmp_path, run_here):
    shutil.copytree(straight[0], tmp_path / "run")
    (tmp_path / "config.yaml").write_text("best_step: 1\noptimizer: {rate: 0.3}")
    (tmp_path / "flags").write_text(
        f"--checkpoint_dir={tmp_path}/run\n--config.optimizer.rate=0.5\n"
        f"--config={tmp_path}/config.yaml\n--max_steps=21\n--tracker=console\n--tracker=jsonl\n"
    )
    output = run_here(Toy, [f"--flagfile={tmp_path}/flags", "--max_steps=22"])
    assert re.findall("differs from the saved step: (.*)", output) == [
        "config.best_step: 8 -> 1",
        "config.optimizer.rate: 0.1 -> 0.5",
        "max_steps: 20 -> 22",
    ]
    assert "\nstep 22: loss=" in output and curve(tmp_path / "run")[-1]["step"] == 22

    wider = [f"--flagfile={tmp_path}/flags", "--size=24", "--max_steps=23"]
    output = run_here(Toy, wider, status=1)
    assert "config.size: 12 -> 24" in output and "weights" in output
    assert "Traceback" not in output


@pytest.mark.parametrize(
    ("source", "options", "step"), [("", ["--init_step=best"], 8), ("step_00000016", [], 16)]
)
def test_a_warm_start_begins_at_step_0_with_another_runs_values(
    straight, tmp_path, run_here, source, options, step
):
    flags = [f"--checkpoint_dir={tmp_path}", f"--init_from={straight[0] / source}", *options]
    run_here(Toy, [*flags, "--init_skip=n", "--max_steps=1", "--config.optimizer.rate=0"])
    state = jaxckpt.load(tmp_path, step=1)
    np.testing.assert_array_equal(state["weights"], jaxckpt.load(straight[0], step=step)["weights"])
    assert state["n"] == 1


@pytest.mark.parametrize("fault", ["damaged", "diverged"])
def test_a_warm_start_takes_no_bad_step_and_no_older_one_unless_it_is_named(
    straight, tmp_path, run_here, fault
):
    source = shutil.copytree(straight[0], tmp_path / "source")
    if fault == "damaged":
        next(source.glob("step_00000020/*.safetensors")).write_bytes(b"")
    else:
        nan = ["--config.optimizer.rate=inf", "--max_steps=23"]
        run_here(Toy, [f"--checkpoint_dir={source}", *nan])
        assert "diverged" in run_here(Toy, [f"--checkpoint_dir={source}", "--max_steps=30"], 1)
    flags = [f"--checkpoint_dir={tmp_path}/run", f"--init_from={source}", "--max_steps=1"]
    assert "--init_step" in run_here(Toy, flags, status=1)
    run_here(Toy, [*flags, "--init_step=8"])
    assert jaxckpt.load(tmp_path / "run")["n"] == 9


def test_a_terminal_gets_a_progress_bar(tmp_path, env):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    command = [sys.executable, "-m", TOY, f"--checkpoint_dir={tmp_path}"]
    shown = b""
    with subprocess.Popen(command, stderr=theirs, env=os.environ | env, cwd=jobs.ROOT) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):  # how Linux says that the other end is closed
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert process.returncode == 0
    assert re.search(rb"100%\|.*\| 20/20 .*loss=", shown) and b"step 20/20" not in shown


def test_a_failed_evaluation_does_not_cost_the_training(tmp_path, run_here, monkeypatch):
    flags = [f"--checkpoint_dir={tmp_path}", "--max_steps=6", "--eval_interval=6"]
    monkeypatch.setenv("TOY_ACTION", "eval 6:no such signal")
    with pytest.raises(KeyError, match="no such signal"):
        run_here(Toy, flags)
    assert jaxckpt.steps(tmp_path) == [6]
    monkeypatch.delenv("TOY_ACTION")
    run_here(Toy, flags)
    assert jaxckpt.info(tmp_path).metrics["eval/gap"] == 2
