import gc
import weakref

import numpy as np
import pytest

import jaxckpt
from jaxckpt import Checkpointer, Keep, PerHost
from tests.support import array_file, flip_bit


@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
def test_save_replaces_only_when_told(tmp_path, name):
    jaxckpt.save(tmp_path / name, np.zeros(1))
    with pytest.raises(jaxckpt.ConflictError, match="overwrite=True"):
        jaxckpt.save(tmp_path / name, np.ones(1))
    jaxckpt.save(tmp_path / name, np.ones(1), overwrite=True, metadata={"try": 2})
    assert (jaxckpt.load(tmp_path / name), jaxckpt.info(tmp_path / name).metadata) == (
        1,
        {"try": 2},
    )
    assert len(list(tmp_path.rglob("*.safetensors"))) == 1


def test_paths_may_be_relative_or_start_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with Checkpointer("run") as checkpointer:
        monkeypatch.chdir("/")
        checkpointer.save(1, "here")
    assert jaxckpt.load("~/run/") == jaxckpt.load("~/run/step_00000001") == "here"


def test_what_is_not_there_is_not_found(tmp_path):
    assert jaxckpt.steps(tmp_path / "none") == []
    with pytest.raises(jaxckpt.NotFoundError, match="no checkpoint"):
        jaxckpt.load(tmp_path / "none")
    jaxckpt.save(tmp_path / "step_00000003", 1)
    with pytest.raises(jaxckpt.NotFoundError, match="Its steps are 3"):
        jaxckpt.load(tmp_path, step=2)
    with pytest.raises(jaxckpt.NotFoundError, match="no rule"):
        jaxckpt.load(tmp_path, step="best")


def test_a_run_and_a_single_checkpoint_are_not_taken_for_each_other(tmp_path):
    jaxckpt.save(tmp_path / "step_00000003", 1)
    with pytest.raises(jaxckpt.ConflictError, match="run's folder"):
        jaxckpt.save(tmp_path, 2)
    with pytest.raises(jaxckpt.ConflictError, match="one checkpoint"):
        Checkpointer(tmp_path / "step_00000003").resume(0)
    (tmp_path / "new").mkdir()
    (tmp_path / "new/manifest.json").write_text('{"data": "my own list"}')
    assert Checkpointer(tmp_path / "new").resume(0) == (0, 0)


def test_per_host_values_from_another_number_of_hosts(tmp_path):
    jaxckpt.save(tmp_path / "one", {"data": PerHost(np.ones(1))})
    plain = jaxckpt.load(tmp_path / "one")
    plain["data"].append(np.full(1, 2.0))
    jaxckpt.save(tmp_path / "two", plain)

    def load(on_resize):
        return jaxckpt.load(tmp_path / "two", {"data": PerHost(np.zeros(1), on_resize)})[
            "data"
        ].value

    assert (load("reset"), load(sum)) == (0, 3)
    with pytest.raises(jaxckpt.MismatchError, match="saved by 2 hosts"):
        load(None)


def test_nothing_holds_on_to_arrays_after_a_save_or_a_load(tmp_path):
    gc.disable()
    try:
        with Checkpointer(tmp_path) as checkpointer:
            state = {"w": np.ones(3), "generator": np.random.default_rng()}
            checkpointer.save(1, state)
            held = [weakref.ref(state["w"]), weakref.ref(checkpointer.restore(state).state["w"])]
            held.append(weakref.ref(jaxckpt.load(tmp_path)["w"]))
            del state
            assert [each() for each in held] == [None] * 3
    finally:
        gc.enable()


@pytest.fixture
def writer(tmp_path):
    with Checkpointer(tmp_path, keep=Keep(last=3)) as checkpointer:

        def save(*steps, value=1):
            for step in steps:
                checkpointer.save(step, np.full(1, step * value))
            checkpointer.wait()

        save.rewind = checkpointer.rewind
        yield save


def test_follow_yields_each_step_once_and_passes_over_pruned_and_damaged_ones(tmp_path, writer):
    writer(1, 2, 3)
    following = jaxckpt.follow(tmp_path, timeout_secs=0.1)
    assert next(following).step == 1
    writer(4, 5)
    flip_bit(array_file(tmp_path / "step_00000004"))
    assert [(each.step, each.state[0]) for each in following] == [(3, 3), (5, 5)]


def test_follow_yields_again_what_was_saved_anew_after_a_rewind(tmp_path, writer):
    writer(1, 2, 3)
    following = jaxckpt.follow(tmp_path, after=2, timeout_secs=0.1)
    assert next(following).step == 3
    writer.rewind(1)
    writer(2, 3, value=10)
    assert [each.state[0] for each in following] == [20, 30]


def test_follow_can_take_only_the_newest_and_wait_for_a_folder(tmp_path, writer):
    assert list(jaxckpt.follow(tmp_path / "later", timeout_secs=0)) == []
    writer(1, 2, 3)
    assert [each.step for each in jaxckpt.follow(tmp_path, latest_only=True, timeout_secs=0)] == [3]
    flip_bit(array_file(tmp_path / "step_00000003"))
    assert [each.step for each in jaxckpt.follow(tmp_path, latest_only=True, timeout_secs=0)] == [2]
