import os
import sys

import numpy as np
import pytest
import safetensors.numpy
from flax import serialization

import jaxckpt
from jaxckpt.trackers import (
    ConsoleTracker,
    JsonlTracker,
    TensorBoardTracker,
    WandbTracker,
    add_source,
    sources,
)

STATE = {"model": {"w": np.arange(3.0)}, "epoch": 4}


@pytest.mark.parametrize("kind", [ConsoleTracker, JsonlTracker, TensorBoardTracker])
@pytest.mark.parametrize("name", ["latest.pth", "a/b/no ending", "a/../x.safetensors"])
def test_any_name_gives_one_file_that_load_opens(tmp_path, kind, name):
    tracker = kind(tmp_path)
    tracker.save_state_dict({"earlier": 1}, name)
    tracker.save_state_dict(STATE, name, metadata={"note": "x"}, step=3)
    file = tracker.data_path / os.path.normpath(name)
    assert safetensors.numpy.load_file(file)["model/w"].tolist() == [0, 1, 2]
    assert jaxckpt.info(file).metadata == {"note": "x"}
    np.testing.assert_equal(jaxckpt.load(file), STATE)
    np.testing.assert_equal(tracker.recall_state_dict("local", file), STATE)


@pytest.mark.parametrize(
    "name", ["../x", "a/../../x", "{root}/x", "../data2/x", "link/x", "file://{root}/x", "", "."]
)
def test_a_path_outside_the_data_path_is_refused(tmp_path, name):
    tracker = ConsoleTracker(tmp_path / "data")
    (tmp_path / "data/link").symlink_to(tmp_path)
    with pytest.raises(ValueError, match="inside"):
        tracker.save_state_dict(STATE, name.format(root=tmp_path))
    assert (os.listdir(tmp_path), os.listdir(tmp_path / "data")) == (["data"], ["link"])


def test_recall_opens_other_tools_files_and_takes_the_options_of_load(tmp_path):
    file = tmp_path / "flax.msgpack"
    file.write_bytes(serialization.to_bytes(STATE))
    recalled = ConsoleTracker(tmp_path).recall_state_dict("local", file_path=file, only="model")
    np.testing.assert_equal(recalled, STATE["model"])


def test_an_added_source_serves_every_tracker(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_SOURCES", dict(sources._SOURCES))
    tracker = JsonlTracker(tmp_path)
    tracker.save_state_dict(STATE, "v3")
    add_source("registry", lambda version: jaxckpt.load(tmp_path / f"v{version}"))
    np.testing.assert_equal(tracker.recall_state_dict("registry", 3), STATE)
    with pytest.raises(ValueError, match=r"'ftp'.*local, wandb, registry"):
        tracker.recall_state_dict("ftp", "x")


def test_a_missing_package_is_an_error_that_names_the_extra(tmp_path, monkeypatch):
    for module in ("wandb", "tensorboardX.proto.event_pb2"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=r"jaxckpt\[tensorboard\]"):
        TensorBoardTracker(tmp_path)
    with pytest.raises(jaxckpt.UnsupportedError, match=r"jaxckpt\[wandb\]"):
        WandbTracker(tmp_path)
    with pytest.raises(ImportError, match=r"jaxckpt\[wandb\]"):
        ConsoleTracker(tmp_path).recall_state_dict("wandb", "team/project/id", "x")


@pytest.mark.ci
def test_a_pytorch_model_takes_what_is_recalled(tmp_path):
    import torch

    model, tracker = torch.nn.Linear(2, 2), ConsoleTracker(tmp_path)
    tracker.save_state_dict(model.state_dict(), "new.pth")
    torch.save(model.state_dict(), tmp_path / "old.pth")
    for name in ("new.pth", "old.pth"):
        other = torch.nn.Linear(2, 2)
        other.load_state_dict(tracker.recall_state_dict("local", tmp_path / name))
        assert torch.equal(other.weight, model.weight)
