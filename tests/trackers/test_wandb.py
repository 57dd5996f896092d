"""W&B runs offline here. Only `wandb.restore`, which needs the server, has a stand-in."""

import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import jaxckpt
from jaxckpt.trackers import ConsoleTracker, WandbTracker
from tests.trackers.readers import wandb_records
from tests.trackers.stores import like_a_bucket

pytestmark = pytest.mark.usefixtures("wandb")


@pytest.mark.slow
def test_wandb_gets_settings_numbers_and_images(tmp_path, capsys, wandb):
    with WandbTracker(tmp_path / "data") as tracker:
        tracker.init(project="p", config={"lr": 0.1}, width=3)
        tracker.log({"loss": {"g": jnp.bfloat16(0.5), "d": np.nan}}, step=4, verbose=True)
        tracker.log({"own": wandb.Histogram([1, 2, 3])}, step=4)
        images = [np.full((5, 6, 3), 0.2), np.full((5, 6, 3), 9, np.uint8)]
        tracker.log_images(images, ["grey"], "samples", step=6)
        files = Path(wandb.run.dir)
    assert "step 4: loss/g=0.5 loss/d=nan" in capsys.readouterr().out
    records = wandb_records(tmp_path)
    (run,) = records["run"]
    assert (run["project"], run["config"]["update"]) == ("p", {"_wandb": {}, "lr": 0.1, "width": 3})
    numbers, own, pictures = (record["item"] for record in records["history"])
    assert (numbers["global_step"], numbers["loss/g"], numbers["loss/d"]) == (4, 0.5, "NaN")
    assert own["own._type"] == "histogram"
    assert (pictures["global_step"], pictures["samples.captions"][0]) == (6, "grey")
    pixels = [Image.open(files / name).getpixel((0, 0)) for name in pictures["samples.filenames"]]
    assert pixels == [(51, 51, 51), (9, 9, 9)]


@pytest.mark.slow
def test_a_resume_that_comes_after_init_still_joins_the_earlier_run(tmp_path, wandb):
    ids = []
    for step in (0, 2):
        with WandbTracker(tmp_path) as tracker:
            tracker.init(project="p")
            tracker.resume(step)
            ids.append(wandb.run.id)
    assert ids[0] == ids[1]


@pytest.mark.slow
@pytest.mark.parametrize("given_in", ["argument", "settings", "environment"])
def test_a_fork_is_made_once_and_later_jobs_join_it(tmp_path, monkeypatch, wandb, given_in):
    (tmp_path / "wandb-run-id.txt").write_text("parent")
    fork = {"fork_from": "parent?_step=5"}
    options = {"argument": fork, "settings": {"settings": fork}, "environment": {}}[given_in]
    if given_in == "environment":
        monkeypatch.setenv("WANDB_FORK_FROM", fork["fork_from"])
    runs = []
    for resumes_first in (given_in != "settings", True, False):
        with WandbTracker(tmp_path) as tracker:
            if resumes_first:
                tracker.resume(5)
            tracker.init(project="p", **options)
            if not resumes_first:
                tracker.resume(5)
            runs.append((wandb.run.id, wandb.run.settings.fork_from))
    (run_id, moment), *later = runs
    assert run_id != "parent" and (moment.run, moment.value) == ("parent", 5)
    assert later == [(run_id, None)] * 2


@pytest.mark.slow
@pytest.mark.parametrize("place", [str, like_a_bucket])
def test_a_state_is_uploaded_under_its_name(tmp_path, place, wandb):
    name = "models/latest[1].pth"
    with WandbTracker(place(tmp_path / "data")) as tracker:
        tracker.init()
        for value in (1, 2):
            tracker.save_state_dict({"w": np.full(3, value)}, name)
        uploaded = Path(wandb.run.dir, name)
    listed = [file["path"] for each in wandb_records(tmp_path)["files"] for file in each["files"]]
    assert listed.count(name) == 2
    assert jaxckpt.load(uploaded)["w"].tolist() == [2, 2, 2]


def test_recall_downloads_the_file_anew(tmp_path, monkeypatch, wandb):
    jaxckpt.save(tmp_path / "on-server.safetensors", {"w": np.arange(3)})
    monkeypatch.chdir(tmp_path)
    Path("model.pth").write_text("left by another run")

    def restore(name, run_path=None, replace=False, root=None):
        if (run_path, name) != ("team/project/id", "model.pth"):
            return None
        path = Path(root or ".", name)
        if replace or not path.exists():
            shutil.copy(tmp_path / "on-server.safetensors", path)
        return open(path)

    monkeypatch.setattr(wandb, "restore", restore)
    tracker = ConsoleTracker(tmp_path)
    state = tracker.recall_state_dict("wandb", "team/project/id", "model.pth")
    assert state["w"].tolist() == [0, 1, 2]
    with pytest.raises(jaxckpt.NotFoundError, match=r"has no file other\.pth"):
        tracker.recall_state_dict("wandb", run_path="team/project/id", file_path="other.pth")


def test_logging_before_init_says_so(tmp_path):
    with pytest.raises(RuntimeError, match="init was not called"):
        WandbTracker(tmp_path).log({"loss": 1})
