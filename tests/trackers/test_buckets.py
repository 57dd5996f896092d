"""Trackers on an S3 server."""

import subprocess
import sys

import numpy as np
import pytest

import jaxckpt
from jaxckpt.cli.plot import plot_run
from jaxckpt.storage import locate
from jaxckpt.trackers import JsonlTracker
from jaxckpt.trackers.group import TrackerGroup
from jaxckpt.trackers.jsonl import read_points
from tests.storage import servers
from tests.trackers.readers import tensorboard_curve, tensorboard_run

pytestmark = pytest.mark.slow

NEVER_CLOSES = """
import sys
from jaxckpt.trackers import JsonlTracker

def train():
    tracker = JsonlTracker(sys.argv[1])
    for step in range(3):
        tracker.log({"x": 1}, step=step)

train()
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with servers.moto(tmp_path_factory.mktemp("moto")) as server:
        yield server


@pytest.fixture
def run(server, monkeypatch):
    server.use(monkeypatch, "s3")
    return f"s3://{server.new_bucket()}/run"


def test_a_run_in_a_bucket_has_one_curve_after_a_resume(run, tmp_path):
    for attempt, (resumed, last) in enumerate([(0, 3), (2, 4)]):
        with TrackerGroup(["jsonl", "tensorboard"], run, step=resumed) as group:
            for step in range(resumed + 1, last + 1):
                group.log({"attempt": attempt}, step=step)
    expected = [(1, 0), (2, 0), (3, 1), (4, 1)]
    assert [(point["step"], point["attempt"]) for point in read_points(run)] == expected
    events = locate(f"{run}/tensorboard/train")
    for entry in events.entries():
        (tmp_path / entry.name).write_bytes((events / entry.name).read_bytes())
    assert tensorboard_curve(tensorboard_run(tmp_path), "attempt") == expected
    plot_run(run, f"{run}/curves.svg")
    assert b"resumed" in locate(f"{run}/curves.svg").read_bytes()


def test_a_program_that_never_closes_its_tracker_loses_nothing(run):
    subprocess.run([sys.executable, "-c", NEVER_CLOSES, run], check=True)
    assert [point["step"] for point in read_points(run)] == [0, 1, 2]


def test_a_state_is_saved_under_the_data_path_and_nowhere_else(run):
    tracker = JsonlTracker(run)
    tracker.save_state_dict({"w": np.arange(3)}, "models/latest.pth")
    assert jaxckpt.load(f"{tracker.data_path}/models/latest.pth")["w"].tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="inside"):
        tracker.save_state_dict({"w": 1}, "../latest.pth")
