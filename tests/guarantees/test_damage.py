"""Whatever happens to a file, a restore never gives wrong values."""

import random
import shutil
from unittest import mock

import numpy as np
import pytest

import jaxckpt
from jaxckpt import Checkpointer, CorruptError, Keep, NotFoundError
from jaxckpt.format import names
from jaxckpt.format.checksums import LARGEST_BLOCK
from jaxckpt.saving import plan
from tests.guarantees.runs import (
    KEEP_ALL,
    arrays_file,
    flip_bit,
    newest,
    save_steps,
    shared_files,
    state_of,
    step_folder,
    version_of,
    versions,
    warnings_heard,
)


@pytest.fixture
def run(tmp_path, is_frozen):
    """Steps 1 and 2, each with a manifest, files of arrays and a pickle."""
    # Not `monkeypatch`: it would end after `is_frozen`, and leave that one's value to later tests.
    with mock.patch.object(plan, "_SMALLEST_FILE", 1000):
        save_steps(tmp_path / "run", [0, 1, 2], allow_pickle=True)
    step_folder(tmp_path / "run", 0).rename(tmp_path / "source")
    assert len(shared_files(tmp_path / "run", 2)) == is_frozen
    assert len(list(step_folder(tmp_path / "run", 2).iterdir())) >= 3
    return tmp_path / "run"


def outcome(run, damaged):
    """Checks a restore and an explicit load of step 2, and says which of three cases it is."""
    with warnings_heard() as heard:
        found = newest(run, allow_pickle=True)
    if found == (2, 2):
        assert version_of(jaxckpt.load(run, allow_pickle=True)) == 2
        if not heard:
            return "harmless"
        assert any(file.name in warning for file in damaged for warning in heard), heard
        return "copied"
    assert found == (1, 1)
    assert any(file.name in warning for file in damaged for warning in heard), heard
    with pytest.raises(CorruptError) as caught:
        jaxckpt.load(run, step=2, allow_pickle=True)
    assert any(file.name in str(caught.value) for file in damaged)
    with pytest.raises(CorruptError, match="pass step=1"):
        jaxckpt.load(run, allow_pickle=True)
    return "fell back"


def expected_outcome(file):
    """Step 1 has the same bytes as the file of the frozen leaf."""
    return "copied" if file.stat().st_nlink > 1 else "fell back"


def each_version_of(file, contents):
    original = file.read_bytes()
    for content in contents(original):
        file.write_bytes(content)
        yield content
    file.write_bytes(original)


def flips(count):
    def flipped(data):
        chance = random.Random(len(data))
        for position in {0, len(data) - 1, *chance.sample(range(len(data)), min(count, len(data)))}:
            yield (
                data[:position]
                + bytes([data[position] ^ 1 << chance.randrange(8)])
                + data[position + 1 :]
            )

    return flipped


def cuts(data):
    return [data[:size] for size in {0, 1, 8, len(data) // 2, len(data) - 1}]


def other_harm(data):
    return [bytes(len(data)), data + b"x", data * 2, data[::-1]]


@pytest.mark.parametrize("harm", [flips(60), cuts, other_harm], ids=["flips", "cuts", "other"])
def test_harm_to_any_file_is_noticed_or_harmless(run, harm):
    for file in sorted(step_folder(run, 2).iterdir()):
        seen = {outcome(run, [file]) for _ in each_version_of(file, harm)}
        assert seen - {"harmless"} == {expected_outcome(file)}
        # Only the header of a file of arrays is not needed to restore it.
        assert "harmless" not in seen or file.suffix == ".safetensors"


def test_a_deleted_file_is_damage_unless_it_is_the_manifest(run, tmp_path):
    for file in sorted(step_folder(run, 2).iterdir()):
        expected = expected_outcome(file)
        file.rename(tmp_path / "away")
        if file.name == names.MANIFEST:
            with warnings_heard() as heard:
                assert (newest(run), jaxckpt.steps(run), heard) == ((1, 1), [1], [])
            with pytest.raises(NotFoundError):
                jaxckpt.load(run, step=2)
        else:
            assert outcome(run, [file]) == expected
            file.mkdir()
            assert outcome(run, [file]) == expected
            file.rmdir()
        (tmp_path / "away").rename(file)


def test_a_file_swapped_for_any_other_is_noticed_or_harmless(run):
    everything = sorted(run.glob("*/*"))
    for file in sorted(step_folder(run, 2).iterdir()):
        others = [other.read_bytes() for other in everything]
        for content in each_version_of(file, lambda own, others=others: set(others) - {own}):
            # Another step's manifest is sound in itself: what is missing are the files it names.
            is_manifest = file.name == names.MANIFEST and content.startswith(b'{"checksum"')
            assert outcome(run, everything if is_manifest else [file]) == expected_outcome(file)


def test_a_whole_step_under_another_number_is_not_taken_for_that_step(run):
    shutil.copytree(step_folder(run, 1), step_folder(run, 3))
    with warnings_heard() as heard, Checkpointer(run, read_only=True) as ckpt:
        try:
            state, step = ckpt.resume(state_of(0))
        except jaxckpt.CheckpointError as error:
            assert "step_00000003" in str(error)
        else:
            assert version_of(state) == step or any("step_00000003" in each for each in heard)


def test_every_block_of_a_large_array_is_checked(tmp_path):
    jaxckpt.save(tmp_path / "model", {"w": np.zeros(3 * LARGEST_BLOCK + 5, np.uint8)})
    [file] = (tmp_path / "model").glob("arrays-*")
    for position in (-1, -6, -6 - LARGEST_BLOCK, -5 - 3 * LARGEST_BLOCK):
        flip_bit(file, position)
        with pytest.raises(CorruptError, match=file.name):
            jaxckpt.load(tmp_path / "model")
        flip_bit(file, position)


def test_harm_to_a_one_file_checkpoint_is_noticed_or_harmless(tmp_path):
    file = tmp_path / "model.safetensors"
    jaxckpt.save(file, state_of(2))
    noticed = 0

    def harm(data):
        start = [
            data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]
            for at in range(40)
            for bit in (0, 5)
        ]
        return [*start, *flips(300)(data), *cuts(data), data + b"x", bytes(len(data))]

    for _ in each_version_of(file, harm):
        try:
            assert version_of(jaxckpt.load(file)) == 2
        except CorruptError as error:
            assert file.name in str(error)
            noticed += 1
    assert noticed > 100


def test_steps_that_are_all_damaged_raise_and_stay(run):
    for step in (1, 2):
        flip_bit(arrays_file(run, step))
    with warnings_heard(), Checkpointer(run) as ckpt:
        with pytest.raises(CorruptError, match="arrays-"):
            ckpt.resume(state_of(0))
        with pytest.raises(CorruptError, match="arrays-"):
            jaxckpt.load(run)
    assert jaxckpt.steps(run) == [1, 2]


def test_a_run_goes_on_over_a_damaged_step_and_keeps_it_aside(run):
    damaged = arrays_file(run, 2)
    flip_bit(damaged)
    with warnings_heard(), Checkpointer(run, keep=KEEP_ALL) as ckpt:
        assert ckpt.resume(state_of(0))[1] == 1
        ckpt.save(2, state_of(9))
    assert versions(run) == {1: 1, 2: 9}
    assert damaged.exists() and len(list(damaged.parent.glob("manifest-*.damaged.json"))) == 1


def test_a_step_known_to_be_damaged_does_not_push_a_sound_one_out(run):
    flip_bit(step_folder(run, 2) / names.MANIFEST, 100)
    with warnings_heard():
        save_steps(run, [3], Keep(last=2))
    assert [version_of(jaxckpt.load(run, step=step)) for step in (1, 3)] == [1, 3]


def test_a_stale_manifest_does_not_get_the_steps_real_files_deleted(run):
    manifest = step_folder(run, 2) / names.MANIFEST
    stale = manifest.read_bytes()
    with Checkpointer(run, keep=KEEP_ALL) as ckpt:
        ckpt.restore()
        ckpt.save(2, state_of(9), overwrite=True)
    real = manifest.read_bytes()
    manifest.write_bytes(stale)
    save_steps(run, [3])
    manifest.write_bytes(real)
    assert versions(run) == {1: 1, 2: 9, 3: 3}
