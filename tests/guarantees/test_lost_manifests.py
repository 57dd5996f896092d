"""Weights whose manifest is missing stay, as after a copy that left out the *.json files."""

import pytest

import jaxckpt
from jaxckpt import Checkpointer, ConflictError, Keep
from jaxckpt.format import names
from jaxckpt.format.attempt import Attempt
from jaxckpt.storage import locate
from tests.cli.commands import cli, cli_json
from tests.guarantees import disk
from tests.guarantees.runs import (
    leftovers,
    save_steps,
    state_of,
    step_folder,
    versions,
    warnings_heard,
)


def lose_manifests(run, steps):
    """Returns the files that are left of these steps, with their bytes."""
    for step in steps:
        (step_folder(run, step) / names.MANIFEST).unlink()
    return {file: file.read_bytes() for step in steps for file in step_folder(run, step).iterdir()}


STARTS = {
    "resume": lambda ckpt: ckpt.resume(state_of(0)),
    "restore": lambda ckpt: ckpt.restore(),
    "steps": lambda ckpt: ckpt.steps(),
    "save": lambda ckpt: ckpt.save(2, state_of(9)),
}


@pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)
def test_weights_without_a_manifest_are_no_new_run(tmp_path, start):
    lose_manifests(save_steps(tmp_path, [1, 2]), [1, 2])
    before = disk.image_of(tmp_path)
    with pytest.raises(ConflictError, match="no manifest"), Checkpointer(tmp_path) as ckpt:
        start(ckpt)
    assert "no manifest.json" in cli("ls", tmp_path, status=2)
    cli("prune", tmp_path, "--unfinished", "--yes")
    assert disk.image_of(tmp_path) == before


def test_weights_without_a_manifest_outlive_later_jobs_and_prune(tmp_path):
    weights = lose_manifests(save_steps(tmp_path, [1, 2, 3, 4]), [1, 3, 4])
    with warnings_heard() as heard, Checkpointer(tmp_path, keep=Keep(last=1)) as ckpt:
        assert ckpt.resume(state_of(0))[1] == 2
        for step in (3, 5):  # The first shares its folder with them.
            ckpt.save(step, state_of(50 + step))
    assert len(heard) == 1 and "step 3, 4" in heard[0]
    result = cli_json("prune", tmp_path, "--unfinished", "--keep_last=1", "--yes")
    assert result["without_manifest"] == cli_json("ls", tmp_path)["without_manifest"] == [1, 3, 4]
    assert versions(tmp_path) == {5: 55}
    assert all(file.read_bytes() == data for file, data in weights.items())


def test_a_manifest_that_arrives_late_makes_its_step_whole(tmp_path):
    manifest = step_folder(save_steps(tmp_path, [1, 2]), 1) / names.MANIFEST
    text = manifest.read_bytes()
    manifest.unlink()
    save_steps(tmp_path, [3])
    manifest.write_bytes(text)
    assert versions(tmp_path) == {1: 1, 2: 2, 3: 3}


def test_what_a_host_writes_after_its_save_was_given_up_is_cleared_away(tmp_path):
    folder, token = step_folder(tmp_path, 1), names.new_token()
    attempt = Attempt(locate(folder), token, lambda attempt: None)
    attempt.begin()
    attempt.undo(others_may_write=True)
    (folder / names.arrays_file(token, 1, 0)).write_bytes(b"late")
    with Checkpointer(tmp_path) as ckpt:
        assert ckpt.resume(0) == (0, 0)
        ckpt.save(2, 0)
    assert (jaxckpt.steps(tmp_path), leftovers(tmp_path)) == ([2], [])
