"""NFS's stale handles and its memory of missing names, simulated at the system calls."""

import errno
import itertools
import os
import shutil

import pytest

import jaxckpt
from jaxckpt import Checkpointer, Keep, NotFoundError, StorageError
from jaxckpt.storage import Entry, locate, stale_handles
from tests.guarantees import disk
from tests.guarantees.runs import save_steps, state_of, version_of, versions, warnings_heard
from tests.storage.test_contract import put

STALE = OSError(errno.ESTALE, os.strerror(errno.ESTALE))


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(stale_handles, "PAUSES_SECS", (0, 0))


def stale_always(*calls):
    def fail(name, arguments, call):
        raise STALE

    return disk.intercepted(fail, calls)


@pytest.mark.slow
def test_one_stale_handle_at_any_call_of_a_job_goes_unnoticed(tmp_path):
    start, calls = save_steps(tmp_path / "start", [1, 2]), set()
    for number in itertools.count():
        run = shutil.copytree(start, tmp_path / str(number))
        with (
            disk.failing_at(number, errno.ESTALE) as failed,
            warnings_heard() as heard,
            Checkpointer(run, keep=Keep(last=2)) as checkpointer,
        ):
            state, step = checkpointer.resume(state_of(0))
            checkpointer.save(3, state_of(3))
        assert (step, version_of(state), heard) == (2, 2, []), (number, failed)
        assert versions(run) == {2: 2, 3: 3}, (number, failed)
        if not failed:
            break
        calls.update(failed)
    assert calls >= {"open", "preadv", "write", "fsync", "link", "unlink", "scandir", "stat"}


@pytest.mark.parametrize("call", ["preadv", "open", "stat", "scandir"])
def test_a_handle_that_stays_stale_is_an_error_and_no_damage(tmp_path, call):
    run = save_steps(tmp_path, [1, 2])
    with stale_always(call), pytest.raises(StorageError, match="Stale"):
        Checkpointer(run).resume(state_of(0))
    assert versions(run) == {1: 1, 2: 2}


def test_a_stale_handle_of_a_deleted_file_is_its_absence(tmp_path):
    file = put(locate(tmp_path / "file"))
    with file.open() as source, stale_always("preadv", "open", "stat"):
        os.unlink(tmp_path / "file")
        assert file.size() is None
        with pytest.raises(NotFoundError):
            source.read(0, 1)


def test_a_file_that_is_replaced_under_a_reader_is_never_a_mixture(tmp_path):
    def stale_if_replaced(name, arguments, call):
        if (tmp_path / "new").exists():
            os.replace(tmp_path / "new", tmp_path / "file")
            raise STALE
        return call()

    file = put(locate(tmp_path / "file"))
    with disk.intercepted(stale_if_replaced, ["preadv"]):
        (tmp_path / "new").write_bytes(b"the second")
        assert file.read_bytes() == b"the second"
        (tmp_path / "new").write_bytes(b"the third version")
        with file.open() as source, pytest.raises(StorageError, match="Stale"):
            source.read(0, 5)


def test_a_folder_that_another_host_has_made_since_is_seen(tmp_path):
    missing = {str(tmp_path / "runs")}

    def remember_missing_names(name, arguments, call):
        path = arguments[0]
        if any(path == each or path.startswith(f"{each}/") for each in missing):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        if name == "scandir":
            missing.difference_update([e for e in missing if os.path.dirname(e) == path])
        return call()

    run = save_steps(tmp_path / "runs" / "today" / "a", [1])
    with disk.intercepted(remember_missing_names, ["stat", "open", "scandir"]):
        assert Entry("step_00000001", True) in locate(run).entries()
        missing.add(str(run))
        assert jaxckpt.steps(run) == [1]
