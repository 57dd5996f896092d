"""Full disks, lost folders, rivals, and other people's files."""

import contextlib
import errno
import gc
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest

import jaxckpt
from jaxckpt import Checkpointer, ConflictError, Keep, StorageError
from jaxckpt.format import names
from tests.guarantees import disk
from tests.guarantees.runs import (
    child,
    forged,
    leftovers,
    newest,
    save_steps,
    state_of,
    step_folder,
    version_of,
    versions,
    warnings_heard,
    write_manifest,
)

NOBODY = 65534


def save_in_trouble(pipe, folder, trouble):
    if trouble == "unwritable" and os.getuid() == 0:  # Nothing is unwritable for root.
        with tempfile.TemporaryDirectory() as scratch:  # The other user may not read the code.
            save_steps(scratch, [1, 2, 3], Keep(last=1))
            newest(scratch)
        os.setuid(NOBODY)
    if trouble == "file too large":
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    try:
        save_steps(folder, [3], Keep(last=1), size=1_000_000)
        pipe.send(None)
    except Exception as error:
        pipe.send(error)


@contextlib.contextmanager
def small_disk(folder):
    mount = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", folder]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("This user may not mount a small file system.")
    try:
        yield
    finally:
        subprocess.run(["umount", folder], check=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        ("full", "No space left"),
        ("file too large", "File too large"),
        ("unwritable", "Permission denied"),
    ],
)
def test_a_save_that_cannot_be_written_says_why_and_harms_nothing(trouble, cause):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if trouble == "full":
            stack.enter_context(small_disk(folder))
        save_steps(folder, [1, 2])
        folder.chmod(0o555 if trouble == "unwritable" else 0o755)
        with child(save_in_trouble, folder, trouble) as (_, pipe):
            error = pipe.recv()
        assert isinstance(error, StorageError) and cause in str(error) and str(folder) in str(error)
        assert (versions(folder), leftovers(folder)) == ({1: 1, 2: 2}, [])
        folder.chmod(0o755)
        assert newest(save_steps(folder, [3])) == (3, 3)


def test_a_folder_that_is_deleted_during_the_run_is_an_error(tmp_path):
    with pytest.raises(StorageError, match="run"), Checkpointer(tmp_path / "run") as ckpt:
        ckpt.save(1, state_of(1))
        ckpt.wait()
        shutil.rmtree(tmp_path / "run")
        ckpt.save(2, state_of(2))


def test_a_folder_that_is_deleted_during_a_write_is_an_error(tmp_path):
    def delete_once_written(name, arguments, call):
        result = call()
        if name == "write":
            shutil.rmtree(step_folder(tmp_path, 2), ignore_errors=True)
        return result

    save_steps(tmp_path, [1])
    with disk.intercepted(delete_once_written), pytest.raises(StorageError, match="step_00000002"):
        save_steps(tmp_path, [2], Keep(last=1))
    assert versions(tmp_path) == {1: 1}


def test_files_that_are_deleted_before_the_commit_make_no_step(tmp_path):
    def delete_once_synced(name, arguments, call):
        if name == "fsync":
            for file in step_folder(tmp_path, 2).glob("arrays-*"):
                file.unlink()
        return call()

    save_steps(tmp_path, [1])
    with disk.intercepted(delete_once_synced), pytest.raises(StorageError, match="was deleted"):
        save_steps(tmp_path, [2], Keep(last=1))
    assert versions(tmp_path) == {1: 1}


@pytest.mark.parametrize("refused", ["unlink", "open"])
def test_an_old_step_that_cannot_be_deleted_does_not_keep_the_others(tmp_path, refused):
    def protect_step_1(name, arguments, call):
        if str(step_folder(tmp_path, 1)) in arguments[0]:
            raise PermissionError(errno.EACCES, "Permission denied")
        return call()

    save_steps(tmp_path, [1, 2])
    with Checkpointer(tmp_path, keep=Keep(last=1)) as ckpt:
        with disk.intercepted(protect_step_1, [refused]), warnings_heard() as heard:
            ckpt.save(3, state_of(3))
            assert ckpt.steps() == [1, 3]
        assert "step_00000001" in heard[0]
        ckpt.save(4, state_of(4))
    assert (versions(tmp_path), leftovers(tmp_path)) == ({4: 4}, [])


FORGETFUL = """
import resource, sys, threading
import numpy as np
import jaxckpt
from jaxckpt.storage import local

folder, limit = sys.argv[1], int(sys.argv[2])
resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
write = local.LocalLocation.write_files

def write_late(self, *arguments):
    threading.main_thread().join()
    write(self, *arguments)

local.LocalLocation.write_files = write_late

def train():
    jaxckpt.Checkpointer(folder).save(1, {name: np.ones(3_000_000) for name in "ab"})

train()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "limit"), [("", 1 << 40), ("", 100_000), ("sys.exit(0)", 100_000)]
)
def test_a_program_that_never_closes_finishes_its_write_or_exits_non_zero(tmp_path, ending, limit):
    command = [sys.executable, "-B", "-c", FORGETFUL + ending, tmp_path, str(limit)]
    done = subprocess.run(command, capture_output=True, text=True)
    if limit > 100_000:
        assert (done.returncode, jaxckpt.steps(tmp_path)) == (0, [1]), done.stderr
    else:
        assert done.returncode > 0 and "File too large" in done.stderr, done.stderr
        assert jaxckpt.steps(tmp_path) == []


@pytest.mark.parametrize("later", ["save", "maybe_save", "wait", "close"])
def test_a_failed_write_is_raised_by_the_next_call(tmp_path, later):
    ckpt = Checkpointer(tmp_path, every_steps=1)
    step_folder(tmp_path, 1).write_text("in the way")
    with pytest.raises(StorageError, match="step_00000001"):
        ckpt.save(1, state_of(1))
        getattr(ckpt, later)(*((2, state_of(2)) if "save" in later else ()))
    ckpt.close()


def test_the_users_own_files_and_the_targets_of_links_are_never_deleted(tmp_path):
    run, outside = save_steps(tmp_path / "run", [10, 20, 30, 40]), tmp_path / "outside"
    outside.mkdir()
    for copy in ("step_00000010_backup", "step_10", "Step_00000010", "step_000000010", "best"):
        shutil.copytree(step_folder(run, 10), run / copy)
    (run / "notes.txt").write_text("mine")
    (run / "step_00000003").write_text("a file")
    (run / "step_00000004").mkdir()
    (run / "step_00000004" / "model.safetensors").write_text("another tool's")
    (step_folder(run, 10) / "plots").mkdir()
    for name in ("samples.png", "arrays-mine.safetensors", "manifest.json.bak", "plots/a"):
        (step_folder(run, 10) / name).write_text("mine")
    # A step that was moved to another disk, and one whose arrays were.
    step_folder(run, 20).rename(outside / "moved")
    step_folder(run, 20).symlink_to(outside / "moved")
    [arrays] = step_folder(run, 30).glob("arrays-*")
    arrays.symlink_to(arrays.rename(outside / "arrays"))
    shutil.copytree(outside / "moved", outside / "unfinished")
    (outside / "unfinished" / names.MANIFEST).unlink()
    step_folder(run, 5).symlink_to(outside / "unfinished")
    (step_folder(run, 40) / f"sharded-{'0' * 16}").symlink_to(outside / "moved")

    ours = {names.MANIFEST}

    def theirs():
        files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
        return {
            path: data
            for path, data in files.items()
            if not (
                path.parent.parent == run
                and names.step_of(path.parent.name) is not None
                and (path.name in ours or names.is_payload(path.name))
            )
        }

    before = theirs()
    save_steps(run, [50, 60], Keep(last=1))
    assert theirs() == before
    assert set(jaxckpt.steps(run)) - {20} == {60}


def test_a_rewind_changes_nothing_behind_a_link(tmp_path):
    run = save_steps(tmp_path / "run", [1])
    other = save_steps(tmp_path / "other", [2])
    step_folder(run, 2).symlink_to(step_folder(other, 2))
    before = disk.image_of(other)
    with contextlib.suppress(ConflictError), Checkpointer(run) as ckpt:
        ckpt.rewind(1)
        ckpt.save(2, state_of(9))
    assert disk.image_of(other) == before


def test_overwriting_a_linked_step_deletes_nothing_behind_the_link(tmp_path):
    run = save_steps(tmp_path / "run", [1])
    other = save_steps(tmp_path / "other", [2])
    step_folder(run, 2).symlink_to(step_folder(other, 2))
    with contextlib.suppress(ConflictError), Checkpointer(run) as ckpt:
        ckpt.resume(state_of(0))
        ckpt.save(2, state_of(9), overwrite=True)
    assert versions(other) == {2: 2}


@pytest.mark.parametrize(
    "name",
    ["with spaces ", "[a-z]*?", "100%20 %s {0}", "実験 é 🙂", "-rf $(x);'\"", "a\nb", "\udcff"],
)
def test_a_run_with_any_name_resumes_after_a_move_or_a_copy(tmp_path, name):
    run = save_steps(tmp_path / name / name, [1, 2, 3], Keep(last=2))
    copy = shutil.copytree(run, tmp_path / "copy")
    moved = run.rename(tmp_path / name / f"moved {name}")
    for folder in (copy, moved):
        with Checkpointer(folder, keep=Keep(last=2)) as ckpt:
            state, step = ckpt.resume(state_of(0))
            assert (step, version_of(state)) == (3, 3)
            ckpt.save(4, state_of(4))
        assert versions(folder) == {3: 3, 4: 4}


def test_file_times_decide_nothing(tmp_path):
    save_steps(tmp_path, [9, 10, 100_000_000])
    for age, step in enumerate(jaxckpt.steps(tmp_path)):
        for path in (*step_folder(tmp_path, step).iterdir(), step_folder(tmp_path, step)):
            os.utime(path, (1e9 - age, 1e9 - age))
    with Checkpointer(tmp_path, keep=Keep(last=2)) as ckpt:
        ckpt.save(100_000_001, state_of(1))
    assert jaxckpt.steps(tmp_path) == [100_000_000, 100_000_001]


def save_many(pipe, folder):
    os.fsync = lambda descriptor: None

    def usage():
        gc.collect()
        threads, files = (len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd"))
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
        return sys.getallocatedblocks(), resident, threading.active_count(), threads, files

    with Checkpointer(folder, keep=Keep(last=2, best=1, metric="loss")) as ckpt:
        for step in range(1, 1101):
            ckpt.save(step, state_of(step, 10_000), metrics={"loss": step % 7})
            if step % 10 == 0:
                ckpt.restore()
            if step in (100, 1100):
                pipe.send(usage())


@pytest.mark.slow
@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="It counts in /proc.")
def test_memory_threads_and_open_files_stay_flat_over_1000_saves(tmp_path):
    with child(save_many, tmp_path) as (_, pipe):
        early, late = pipe.recv(), pipe.recv()
    objects, resident, python_threads, threads, files = (
        after - before for before, after in zip(early, late, strict=True)
    )
    assert objects < 900 and resident < 8 << 20  # A state takes 80 kB.
    assert python_threads == files == 0
    assert threads <= 2  # One that was joined may linger for a moment.


@pytest.mark.slow
def test_with_10000_kept_steps_a_save_does_not_look_at_them_again(tmp_path):
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {"epoch": 1}, metrics={"loss": 1})
    with forged(step_folder(tmp_path, 1)) as document:
        pass
    for step in range(2, 10_001):
        step_folder(tmp_path, step).mkdir()
        write_manifest(step_folder(tmp_path, step), {**document, "step": step})
    calls = []

    def count(name, arguments, call):
        calls.append(name)
        return call()

    with Checkpointer(tmp_path, keep=Keep(every_steps=1, best=3, metric="loss")) as ckpt:
        ckpt.save(10_001, {"epoch": 2}, metrics={"loss": 1})
        ckpt.wait()
        with disk.intercepted(count, disk.CHANGES + disk.LOOKS):
            ckpt.save(10_002, {"epoch": 2}, metrics={"loss": 1})
            ckpt.wait()
    assert 0 < len(calls) < 100
    assert len(jaxckpt.steps(tmp_path)) == 10_002
