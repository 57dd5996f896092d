"""One damaged file costs no step while another step holds the same bytes."""

import os

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxckpt
from jaxckpt import Checkpointer, CorruptError, Keep
from tests.cli.commands import cli, cli_json
from tests.cluster.simulation import simulated_job
from tests.guarantees.runs import flip_bit, step_folder, warnings_heard
from tests.guarantees.test_reuse import frozen_file, rot, state_of, train
from tests.support import assert_same

MILESTONES = [4, 8, 12, 16]


@pytest.fixture
def run(tmp_path):
    """The milestones share one file of frozen weights. Step 15 has the other copy."""
    train(run := tmp_path / "run", range(1, 17), keep=Keep(every_steps=4))
    assert all(frozen_file(run, step).samefile(frozen_file(run, 16)) for step in MILESTONES)
    return run


def zero_out(file):
    with file.open("r+b") as opened:
        opened.write(bytes(file.stat().st_size))


@pytest.mark.parametrize("harm", [rot, zero_out, lambda file: os.truncate(file, 5000), os.unlink])
def test_milestones_that_share_a_damaged_file_all_load(run, harm):
    harm(frozen_file(run, 8))
    for step in jaxckpt.steps(run):
        assert_same(jaxckpt.load(run, step=step), state_of(step))


def test_every_reader_takes_the_good_copy(run, tmp_path):
    rot(frozen_file(run, 16))
    assert_same(jaxckpt.load(run), state_of(16))
    assert_same(jaxckpt.load(step_folder(run, 8)), state_of(8))
    assert_same(jax.tree.map(np.asarray, jaxckpt.load(run, arrays="lazy")), state_of(16))
    assert_same(jaxckpt.average([step_folder(run, 8), run]), state_of(12))
    assert [each.step for each in jaxckpt.follow(run, timeout_secs=0)] == jaxckpt.steps(run)
    cli("convert", run, tmp_path / "model.safetensors", "--step=12")
    assert_same(jaxckpt.load(tmp_path / "model.safetensors", state_of(0)), state_of(12))
    steps = simulated_job(2, run)[1](lambda host, ckpt: ckpt.resume(state_of(0))[1])
    assert steps == [16, 16]


def test_a_run_goes_on_from_a_repaired_step_and_stops_sharing_its_file(run):
    rot(damaged := frozen_file(run, 16))
    with warnings_heard() as heard, Checkpointer(run) as ckpt:
        assert ckpt.resume(state_of(0))[1] == 16
        assert len(heard) == 1 and damaged.name in heard[0] and "step_00000015" in heard[0]
        for step in (17, 18):
            ckpt.save(step, state_of(step))
    for step in (17, 18):
        cli("verify", run, f"--step={step}")
    assert_same(jaxckpt.load(run, step=8), state_of(8))


def test_two_copies_that_are_damaged_in_different_blocks_make_up_for_each_other(run):
    flip_bit(frozen_file(run, 16), -1)
    flip_bit(frozen_file(run, 15), 100_000)
    for step in (15, 16):
        assert_same(jaxckpt.load(run, step=step), state_of(step))
    flip_bit(frozen_file(run, 15), -1)
    with pytest.raises(CorruptError, match="step_00000008"):
        jaxckpt.load(run, step=8)


def test_verify_reports_the_damage_and_which_steps_still_load(run):
    rot(frozen_file(run, 16))
    flip_bit(min(step_folder(run, 12).glob("arrays-*"), key=os.path.getsize))
    results = cli_json("verify", run, status=1)["checkpoints"]
    damaged = {e["step"]: e["loads_from_copies"] for e in results if e["status"] == "damaged"}
    assert damaged == {4: True, 8: True, 12: False, 16: True}
    assert "good copies of their bytes: 4, 8, 16." in cli("verify", run, status=1)


def test_prune_does_not_delete_the_copies_that_the_newest_step_needs(run):
    rot(frozen_file(run, 16))
    before = jaxckpt.steps(run)
    cli("prune", run, "--keep_last=1", "--yes", status=1)
    assert jaxckpt.steps(run) == before


def test_a_copy_is_found_under_another_sharding_and_in_a_step_that_was_set_aside(tmp_path):
    values = np.random.default_rng(0).random((512, 512), "float32")
    mesh = jax.make_mesh((jax.local_device_count(),), ("d",))
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {"w": values})
        ckpt.save(2, {"w": jax.device_put(values, NamedSharding(mesh, PartitionSpec(None, "d")))})
        ckpt.rewind(1)
    flip_bit(frozen_file(tmp_path, 1))
    assert_same(jaxckpt.load(tmp_path), {"w": values})
