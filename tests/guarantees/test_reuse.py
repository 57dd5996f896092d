"""Saves write only what changed, and every step stays whole."""

import errno
import json
import logging
import os
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import jaxckpt
from jaxckpt import Checkpointer, Keep, cli
from jaxckpt.buffers import MIB
from jaxckpt.saving import plan, staging, steadiness
from jaxckpt.storage import buckets
from jaxckpt.storage.gfile import GfileLocation
from tests.cluster.pod import run_pod
from tests.cluster.test_pod_state import assert_holds, shard
from tests.guarantees import disk
from tests.guarantees.runs import KEEP_ALL, flip_bit, shared_files, step_folder, warnings_heard
from tests.support import assert_same

FROZEN = {f"w{n}": np.random.default_rng(n).random(1 << 16, "f4") for n in range(4)}
CHANGING, WHOLE = 4000, 4000 + MIB


def state_of(step, frozen=FROZEN):
    return {"adapter": np.full(1000, step, "f4"), **frozen}


class Job:
    """A `Checkpointer` that tells how much each save wrote."""

    def __init__(self, run, **options):
        self.saves = []
        self.ckpt = Checkpointer(run, on_saved=self.saves.append, **options)
        with warnings_heard():
            self.ckpt.restore()

    def train(self, steps, state_of=state_of):
        for step in steps:
            self.ckpt.save(step, state_of(step))
        self.ckpt.wait()
        return [each.written_bytes for each in self.saves[-len(steps) :]]


def train(run, steps, state_of=state_of, **options):
    return Job(run, **options).train(steps, state_of)


def assert_sound(run, *steps):
    for step in steps:
        assert_same(jaxckpt.load(run, step=step), state_of(step))
        # Unlike a load, this takes no other copy.
        storage = "gfile" if isinstance(run, GfileLocation) else "auto"
        assert cli.main(["verify", str(run), f"--step={step}", f"--storage={storage}"]) == 0


def frozen_file(run, step):
    return max(step_folder(run, step).glob("arrays-*"), key=os.path.getsize)


def rot(file):
    """As a disk does it: the file's time stays."""
    status = file.stat()
    flip_bit(file)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def assert_newest_share_nothing(run):
    files = [f for step in jaxckpt.steps(run)[-2:] for f in step_folder(run, step).iterdir()]
    assert len({file.stat().st_ino for file in files}) == len(files)


@pytest.mark.parametrize(
    "options", [{}, {"host_memory": 8 * MIB}, {"staging": "device"}], ids=lambda each: str(each)
)
def test_only_what_changes_is_written_from_the_fifth_save_and_after_a_resume(
    tmp_path, each_kind_of_device, options, caplog
):
    frozen = {f"w{n}": jnp.arange(3 * MIB // 4, dtype="float32") + n for n in range(4)}

    def make(step):
        return state_of(step, frozen)

    assert train(tmp_path, range(1, 8), make, **options)[4:] == [CHANGING] * 3
    job = Job(tmp_path, **options)
    with caplog.at_level(logging.INFO, "jaxckpt"):
        assert job.train(range(8, 12), make) == [CHANGING] * 4
    assert (job.saves[-1].reused_bytes, job.saves[-1].bytes) == (12 * MIB, 12 * MIB + CHANGING)
    assert "(4.0 kB written, 12.6 MB reused)" in caplog.text
    assert_newest_share_nothing(tmp_path)
    assert_same(jaxckpt.load(tmp_path, make(0)), make(11))


def test_jobs_that_save_once_each_settle_too(tmp_path):
    assert [train(tmp_path, [step])[0] for step in range(1, 7)] == [WHOLE] * 4 + [CHANGING] * 2


@pytest.mark.parametrize("options", [{"reuse": False}, {"keep": Keep(last=1, every_steps=2)}])
def test_without_reuse_everything_is_written(tmp_path, options):
    assert train(tmp_path, range(1, 8), **options) == [WHOLE] * 7


def test_one_changed_element_of_the_same_array_is_saved(tmp_path):
    job, frozen = Job(tmp_path, keep=KEEP_ALL), {name: each.copy() for name, each in FROZEN.items()}
    job.train(range(1, 7), lambda step: state_of(step, frozen))
    frozen["w2"][777] = np.nextafter(frozen["w2"][777], np.float32(2))
    written = job.train(range(7, 14), lambda step: state_of(step, frozen))
    assert written[0] == WHOLE and written[4:] == [CHANGING] * 3
    for step in range(7, 14):
        assert_same(jaxckpt.load(tmp_path, step=step), state_of(step, frozen))
    assert_sound(tmp_path, 5, 6)


def test_the_same_bytes_under_another_type_or_name_are_saved_as_such(tmp_path):
    job = Job(tmp_path)
    job.train(range(1, 7))
    swapped = FROZEN | {"w0": FROZEN["w1"], "w1": FROZEN["w0"]}
    for step, frozen in (7, swapped), (8, {k: v.view("i4") for k, v in FROZEN.items()}):
        job.train([step], lambda step, frozen=frozen: state_of(step, frozen))
        assert_same(jaxckpt.load(tmp_path), state_of(step, frozen))


def test_a_tree_that_grows_still_settles(tmp_path):
    def make(step):
        return {"history": [np.int8(n) for n in range(step)], **FROZEN}

    assert max(train(tmp_path, range(1, 7), make)[4:] + train(tmp_path, [7], make)) <= 7


def test_values_that_seldom_change_do_not_unsettle_the_frozen_ones(tmp_path):
    def with_counters(step):
        return state_of(step) | {"epoch": np.int64(step // 8), "best": np.int64((step + 4) // 8)}

    def with_tables(step):
        tables = {f"table{n}": np.full(1000, (step + n) // 8, "f4") for n in (0, 4)}
        return state_of(step) | tables

    assert set(train(tmp_path / "a", range(1, 30), with_counters)[4:]) == {CHANGING + 16}
    assert set(train(tmp_path / "b", range(1, 30), with_tables)[12:]) == {3 * CHANGING}


def test_scattered_changes_are_not_planned_for_at_every_save(tmp_path, monkeypatch):
    plans, plan_save = [], plan.plan_save
    monkeypatch.setattr(plan, "plan_save", lambda *args: plans.append(1) or plan_save(*args))
    train(tmp_path, range(24), lambda step: [np.full(1000, n < step) * 1.0 for n in range(99)])
    assert len(plans) < 12


def test_an_edit_during_a_save_is_not_taken_for_the_files_own_time(tmp_path, writes):
    job = Job(tmp_path, keep=KEEP_ALL)
    job.train(range(1, 7))
    writes.hold()
    writes.has_begun.clear()
    job.ckpt.save(7, state_of(7))
    writes.has_begun.wait(60)
    flip_bit(frozen_file(tmp_path, 3))
    writes.release()
    with warnings_heard():
        assert job.train([8, 9]) == [CHANGING, WHOLE]
    assert_sound(tmp_path, 8, 9)


def test_leaves_that_freeze_one_by_one_do_not_leave_a_file_each(tmp_path, monkeypatch):
    monkeypatch.setattr(steadiness, "LEAST_STEADY", 1)
    train(tmp_path, range(50), lambda step: [np.full(9, min(step, n)) for n in range(45)])
    assert len(list(step_folder(tmp_path, 49).iterdir())) < 20


def test_nan_in_a_reused_array_still_counts(tmp_path, capsys):
    frozen = FROZEN | {"w3": np.full(1 << 16, np.nan, "f4")}
    train(tmp_path, [0])
    assert train(tmp_path, range(1, 9), lambda step: state_of(step, frozen))[-1] == CHANGING
    assert train(tmp_path, [9], lambda step: state_of(step, frozen)) == [CHANGING]
    cli.main(["ls", str(tmp_path)])
    assert capsys.readouterr().out.count("unhealthy") == 2


def test_what_is_only_hashed_is_not_copied_and_may_change_at_once(tmp_path, writes, monkeypatch):
    frozen, job, copied = {"w": np.ones(4 * MIB, "f4")}, Job(tmp_path), []
    job.train(range(1, 6), lambda step: state_of(step, frozen))
    allocate = staging.allocate
    monkeypatch.setattr(
        staging, "allocate", lambda size, **how: copied.append(size) or allocate(size, **how)
    )
    job.ckpt._saves._saver.stager.reuse([])
    writes.hold()
    job.ckpt.save(6, state_of(6, frozen))
    frozen["w"][:] = 2
    shutil.rmtree(step_folder(tmp_path, 4))
    writes.release()
    job.ckpt.wait()
    assert sum(copied) < 2 * CHANGING and job.saves[-1].written_bytes == CHANGING
    assert_same(jaxckpt.load(tmp_path), state_of(6, {"w": np.ones(4 * MIB, "f4")}))


def test_every_step_is_a_whole_folder(tmp_path):
    train(run := tmp_path / "run", range(1, 9), keep=KEEP_ALL)
    assert shared_files(run, 7)
    shutil.copytree(step_folder(run, 7), tmp_path / "copy")
    for step in range(1, 8):
        shutil.rmtree(step_folder(run, step))
    assert_same(jaxckpt.load(tmp_path / "copy"), state_of(7))
    assert_sound(run, 8)
    assert os.listdir(run) == [step_folder(run, 8).name]


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("cause", ["prune", "rewind", "joined by a tool"])
def test_once_the_newest_steps_share_the_next_save_ends_that(tmp_path, cause, restarts):
    job = Job(tmp_path, keep=KEEP_ALL)
    job.train(range(1, 10))
    if cause == "joined by a tool":
        (file := frozen_file(tmp_path, 9)).unlink()
        os.link(frozen_file(tmp_path, 8), file)
    else:
        shutil.rmtree(step_folder(tmp_path, 8 if cause == "prune" else 6))
        job.ckpt.rewind(9 if cause == "prune" else 7)
    job = Job(tmp_path, keep=KEEP_ALL) if restarts else job
    for step in range(10, 16):
        written = job.train([step])
        assert_newest_share_nothing(tmp_path)
    assert written == [CHANGING]


def test_an_overwrite_reuses_too(tmp_path):
    job = Job(tmp_path)
    job.train(range(1, 7))
    job.ckpt.save(6, state_of(60), overwrite=True)
    job.ckpt.save(6, state_of(60), metrics={"loss": 1})
    assert job.train([7]) == [job.saves[-2].written_bytes] == [CHANGING]
    assert_newest_share_nothing(tmp_path)
    assert_same(jaxckpt.load(tmp_path, step=6), state_of(60))


def test_an_overwrite_also_ends_the_sharing_of_the_newest_steps(tmp_path):
    job = Job(tmp_path, keep=KEEP_ALL)
    job.train(range(1, 10))
    shutil.rmtree(step_folder(tmp_path, 8))
    job.ckpt.save(9, state_of(90), overwrite=True)
    job.ckpt.wait()
    assert_newest_share_nothing(tmp_path)


def test_an_overwrite_does_not_take_a_rivals_links_for_old(tmp_path):
    job = Job(tmp_path)
    job.train(range(1, 7))
    rivals = step_folder(tmp_path, 6) / f"arrays-{'0' * 16}-0000-000.safetensors"
    rivals.touch()
    os.utime(rivals, (0, 0))
    job.ckpt.save(6, state_of(60), overwrite=True)
    job.ckpt.wait()
    assert rivals.exists()


@pytest.mark.parametrize("settled", [5, 22, 23])
def test_rot_is_found_within_twenty_saves_and_verify_names_all_that_share_it(
    tmp_path, capsys, settled
):
    job = Job(tmp_path, keep=KEEP_ALL)
    job.train(range(1, settled + 1))
    rot(damaged := frozen_file(tmp_path, settled))
    with warnings_heard() as heard:
        written = job.train(range(settled + 1, settled + 21))
    assert written.count(WHOLE) == 1 and len(heard) == 1 and "is damaged" in heard[0]
    assert_sound(tmp_path, settled + 19, settled + 20)
    capsys.readouterr()

    assert cli.main(["verify", str(tmp_path), "--json"]) == 1
    found = json.loads(capsys.readouterr().out)["checkpoints"]
    sharing = [s for s in jaxckpt.steps(tmp_path) if frozen_file(tmp_path, s).samefile(damaged)]
    assert [each["step"] for each in found if each["status"] == "damaged"] == sharing
    assert len(sharing) > 1


@pytest.mark.parametrize("sign", ["an edit", "a restart", "a resume", "a restore"])
def test_nothing_is_reused_from_a_damaged_file_under_any_of_its_names(tmp_path, sign):
    job = Job(tmp_path, keep=KEEP_ALL)
    job.train(range(1, 9))
    (flip_bit if sign == "an edit" else rot)(frozen_file(tmp_path, 4 if sign == "a resume" else 3))
    with warnings_heard():
        if sign == "a restart":
            job = Job(tmp_path, keep=KEEP_ALL)
        elif sign == "a resume":
            assert job.ckpt.restore().step == 8
        elif sign == "a restore":
            assert_same(job.ckpt.restore(step=3).state, state_of(3))
        written = [CHANGING, WHOLE] if sign == "a resume" else [WHOLE, CHANGING]
        assert job.train([9, 10, 11]) == [*written, CHANGING]
    assert_sound(tmp_path, 9, 10, 11)


@pytest.mark.parametrize("code", [errno.ENOENT, errno.EIO, errno.EMLINK, errno.EPERM])
@pytest.mark.parametrize("is_made", [False, True], ids=["refused", "made all the same"])
def test_a_link_that_fails_is_written_and_never_through_to_its_source(tmp_path, code, is_made):
    def around(name, arguments, call):
        if "arrays-" not in arguments[1]:
            return call()
        if is_made:
            call()
        raise OSError(code, os.strerror(code))

    job = Job(tmp_path, keep=KEEP_ALL)
    job.train(range(1, 7))
    with disk.intercepted(around, ["link"]):
        assert job.train([7]) == [WHOLE]
    assert_sound(tmp_path, 5, 7)
    assert not shared_files(tmp_path, 7)
    # A file system that has no links is not asked again at once.
    written = job.train(range(8, 28))
    assert (written[0], written[-1]) == (WHOLE if code == errno.EPERM else CHANGING, CHANGING)


def test_ls_and_prune_count_shared_files_once(tmp_path, capsys):
    def answer(*command):
        assert cli.main([*command, str(tmp_path), "--json"]) == 0
        return json.loads(capsys.readouterr().out)["bytes"]

    def room():
        return sum({f.stat().st_ino: f.stat().st_size for f in tmp_path.glob("*/*")}.values())

    train(tmp_path, range(1, 15), keep=Keep(last=10))
    assert answer("ls") == (before := room()) < 2.3 * WHOLE
    cli.main(["ls", str(tmp_path)])
    assert "together they take 2.2 MB" in capsys.readouterr().out
    assert answer("prune", "--keep_last=1", "--yes") == before - room()


def sent_by(proxy, work):
    proxy.requests.clear()
    work()
    return sum(request.size for request in proxy.requests)


def test_a_bucket_copies_by_itself_and_a_failed_copy_is_written(bucket, proxy, monkeypatch):
    job = Job(run := f"{bucket}/run")
    job.train(range(1, 5))
    assert sent_by(proxy, lambda: job.train([5, 6])) < MIB // 10
    assert sent_by(proxy, lambda: train(run, [7])) < MIB // 10
    job = Job(run)
    for step, fault in enumerate([404, 503, "reset", "lose", 200, 403], 8):
        proxy.fault = lambda request, fault=fault: fault if request.is_copy else None
        assert job.train([step]) == [WHOLE]
        assert_sound(run, step - 1, step)
    proxy.fault = lambda request: None
    monkeypatch.setattr(buckets.BucketLocation, "largest_copy", MIB)
    assert sent_by(proxy, lambda: train(run, [14])) > MIB
    assert not any(request.is_copy for request in proxy.requests)


@pytest.mark.parametrize("server", ["moto"], indirect=True)
def test_a_copy_that_is_still_under_way_is_waited_for(server, bucket, monkeypatch):
    job, size, looks = Job(f"{bucket}/run"), buckets.BucketLocation.size, []
    job.train(range(1, 5))

    def empty_at_first(place):
        looks.append(str(place))
        return 0 if "05/arrays" in str(place) and looks.count(str(place)) < 3 else size(place)

    monkeypatch.setattr(buckets.BucketLocation, "size", empty_at_first)
    assert job.train([5]) == [CHANGING]
    assert sum("05/arrays" in each for each in looks) == 3


def on_hosts_with_frozen_shards(host, folder):
    frozen = np.random.default_rng(0).random((4, 3 * MIB), "f4")
    arrays = {"sharded": shard(frozen, ("host", "device")), "replicated": shard(frozen + 1)}

    def make(step):
        return arrays | {"adapter": shard(np.full((4, 250), step, "f4"), ("host", "device"))}

    for options in {}, {"gather": True}:
        run = Path(folder, str(len(options)))
        written = train(run, range(1, 8), make, **options)[4:]
        written += train(run, range(8, 11), make, **options)
        assert host or written == [CHANGING] * 6, written
        restored = Checkpointer(run).restore(make(0))
        assert restored.step == 10
        assert_holds(restored.state["sharded"], frozen)
        assert_holds(restored.state["replicated"], frozen + 1)


@pytest.mark.slow
def test_each_host_reuses_its_own_files(tmp_path):
    run_pod(2, on_hosts_with_frozen_shards, tmp_path)
    for run in tmp_path.iterdir():
        assert_newest_share_nothing(run)
