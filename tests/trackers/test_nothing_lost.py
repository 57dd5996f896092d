"""Trackers erase nothing, leak no secret, and do not stand in the way of a last save."""

import argparse
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import jaxckpt
from jaxckpt.trackers import (
    ConsoleTracker,
    JsonlTracker,
    TensorBoardTracker,
    WandbTracker,
    journal,
)
from tests.trackers.readers import json_curve, tensorboard_curve, tensorboard_run, wandb_records
from tests.trackers.stores import like_a_bucket

SECRET = "s3cr3t-value"


def log_steps(tracker, steps, attempt):
    for step in steps:
        tracker.log({"attempt": attempt}, step=step)


def all_bytes(folder):
    return b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())


@pytest.mark.parametrize("place", [str, like_a_bucket])
def test_the_lines_that_each_resume_cuts_are_kept_beside_the_file(tmp_path, place):
    for attempt, resumed in enumerate([0, 2, 4, 3]):
        with JsonlTracker(place(tmp_path)) as tracker:
            tracker.resume(resumed)
            log_steps(tracker, range(resumed + 1, 5), attempt)
    assert json_curve(tmp_path / "metrics.jsonl", "attempt") == [(1, 0), (2, 0), (3, 1), (4, 3)]
    cuts = [json_curve(file, "attempt") for file in sorted(tmp_path.glob("metrics.jsonl.cut-*"))]
    assert cuts == [[(3, 0), (4, 0)], [(4, 1)]]


@pytest.mark.parametrize(
    "content",
    [b'{"epoch": 90, "top1": 0.76}\n', b"top1 0.76", b"caf\xe9\n", "top1\n".encode("utf-16")],
)
def test_a_new_run_keeps_another_programs_file_with_its_permissions(tmp_path, content):
    file = tmp_path / "metrics.jsonl"
    file.write_bytes(content)
    file.chmod(0o600)
    with JsonlTracker(tmp_path) as tracker:
        tracker.resume(0)
        log_steps(tracker, [1], attempt=0)
    assert json_curve(file, "attempt") == [(1, 0)]
    kept = tmp_path / "metrics.jsonl.cut-1"
    assert kept.read_bytes() == content
    assert kept.stat().st_mode & 0o777 == 0o600


def test_lines_that_are_cut_before_their_upload_are_kept_too(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "UPLOAD_EVERY_SECS", 3600)
    with JsonlTracker(like_a_bucket(tmp_path)) as tracker:
        log_steps(tracker, [1, 2, 3], attempt=0)
        tracker.resume(2)
    assert json_curve(tmp_path / "metrics.jsonl", "attempt") == [(1, 0), (2, 0)]
    assert json_curve(tmp_path / "metrics.jsonl.cut-1", "attempt") == [(3, 0)]


def test_tensorboard_hides_the_cut_events_and_can_show_them_under_another_name(tmp_path):
    with TensorBoardTracker(tmp_path / "run") as tracker:
        log_steps(tracker, [1, 2, 3], attempt=0)
        tracker.resume(1)
    assert tensorboard_curve(tensorboard_run(tmp_path / "run"), "attempt") == [(1, 0)]
    (tmp_path / "cut").mkdir()
    (tmp_path / "run/events.cut-1").rename(tmp_path / "cut/events.out.tfevents.0")
    assert tensorboard_curve(tensorboard_run(tmp_path / "cut"), "attempt") == [(2, 0), (3, 0)]


def test_two_runs_do_not_share_a_default_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trackers = [JsonlTracker(), JsonlTracker()]
    for attempt, tracker in enumerate(trackers):
        with tracker:
            tracker.resume(0)
            log_steps(tracker, [1], attempt)
            tracker.save_state_dict({"attempt": attempt}, "latest.pth")
    for attempt, tracker in enumerate(trackers):
        assert tracker.data_path.parent == tmp_path / ".tracker-data"
        assert json_curve(tracker.data_path / "metrics.jsonl", "attempt") == [(1, attempt)]
        assert jaxckpt.load(tracker.data_path / "latest.pth") == {"attempt": attempt}


@pytest.mark.parametrize("kind", [ConsoleTracker, JsonlTracker, TensorBoardTracker])
def test_no_secret_is_recorded(tmp_path, capsys, kind):
    with kind(tmp_path) as tracker:
        options = argparse.Namespace(password=SECRET, eos_token="<end>")
        tracker.init(config={"hf_token": SECRET, "options": options})
        tracker.log({"data": f"https://me:{SECRET}@example.org/x", "api_key": SECRET}, step=1)
    recorded = all_bytes(tmp_path).decode(errors="replace") + capsys.readouterr().out
    assert SECRET not in recorded
    assert "<end>" in recorded and "example.org/x" in recorded


@pytest.mark.slow
def test_wandb_gets_no_secret_from_the_settings_or_the_command_line(tmp_path, wandb, monkeypatch):
    command_line = ["train.py", f"--config.hf_token={SECRET}", "--password", SECRET]
    monkeypatch.setattr(sys, "argv", command_line)
    with WandbTracker(tmp_path) as tracker:
        tracker.init(config=argparse.Namespace(hf_token=SECRET, data=Path("a")), api_key=SECRET)
    assert sys.argv is command_line
    assert SECRET.encode() not in all_bytes(tmp_path)
    assert wandb_records(tmp_path)["run"][0]["config"]["update"]["data"] == "a"


SIGNALLED_WITH_ITS_HELPER = """
import contextlib, signal, sys, psutil, jaxckpt
from jaxckpt.trackers import WandbTracker

run = sys.argv[1]
with jaxckpt.Checkpointer(run, every_secs=3600) as ckpt, WandbTracker(run) as tracker:
    tracker.resume(0)
    tracker.init()
    for step in range(1, 50):
        if step == 3:
            helpers = psutil.Process().children(recursive=True)
            for helper in helpers:
                with contextlib.suppress(psutil.NoSuchProcess):  # It ended with its parent.
                    helper.terminate()
            signal.raise_signal(signal.SIGTERM)
            psutil.wait_procs(helpers)
            tracker.log_images([[[0.5]]], step=step)
            tracker.save_state_dict({"w": step}, "latest")
        tracker.log({"loss": 1 / step}, step=step)
        ckpt.maybe_save(step, {"w": step})
"""


@pytest.mark.slow
def test_a_signal_that_ends_wandbs_helper_costs_neither_the_save_nor_a_point(tmp_path, wandb):
    run = tmp_path / "run"
    command = [sys.executable, "-c", SIGNALLED_WITH_ITS_HELPER, run]
    job = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert job.returncode == 128 + signal.SIGTERM, job.stderr
    assert jaxckpt.steps(run) == [3]

    with WandbTracker(run) as tracker:
        tracker.resume(3)
        tracker.init(dir=tmp_path / "resumed")
    history = wandb_records(tmp_path / "resumed")["history"]
    assert [point["item"]["global_step"] for point in history] == [1, 2, 3]
