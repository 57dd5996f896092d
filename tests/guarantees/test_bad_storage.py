"""Storage that fails, crawls, hangs or fills up, and what a run makes of it."""

import errno
import io
import json
import os
import shutil
import time

import numpy as np
import pytest

import jaxckpt
from jaxckpt import Checkpointer, ConflictError, Keep, NotFoundError, StorageError
from jaxckpt.cluster import schedule
from jaxckpt.format import names
from jaxckpt.saving import watchdog
from jaxckpt.storage import bucket_client, buckets, locate
from jaxckpt.trackers import JsonlTracker, journal
from tests.guarantees import disk
from tests.guarantees.runs import (
    KEEP_ALL,
    leftovers,
    newest,
    save_steps,
    state_of,
    step_folder,
    versions,
    warnings_heard,
)


def train(ckpt, steps):
    for step in steps:
        ckpt.maybe_save(step, state_of(step))


def test_failed_saves_are_tolerated_up_to_the_limit_and_each_gives_its_cause(tmp_path, writes):
    ckpt = Checkpointer(tmp_path, every_steps=2, max_failed_saves=2, keep=KEEP_ALL)
    with warnings_heard() as heard:
        for start in (0, 6):  # A save that works starts the count anew.
            writes.fail_next(2, errno.ENOSPC)
            train(ckpt, range(start + 1, start + 7))
            ckpt.wait()
    assert versions(tmp_path) == {6: 6, 12: 12} and not leftovers(tmp_path)
    assert [each.split()[4] for each in heard if "No space left" in each] == ["2", "4", "8", "10"]
    writes.fail_next(3)
    with pytest.raises(StorageError, match="step_00000018"), ckpt:
        train(ckpt, range(13, 30))


def test_a_folder_that_cannot_be_listed_is_tolerated_too(tmp_path):
    with Checkpointer(tmp_path, every_steps=1, max_failed_saves=1) as ckpt:
        with disk.failing_at(0), warnings_heard() as heard:
            assert not ckpt.maybe_save(1, state_of(1))
        assert ckpt.maybe_save(2, state_of(2))
    assert "Input/output" in heard[0] and versions(tmp_path) == {2: 2}


@pytest.mark.parametrize("call", ["save", "maybe_save"])
def test_an_explicit_save_and_close_raise_whatever_is_tolerated(tmp_path, writes, call):
    ckpt = Checkpointer(tmp_path, every_steps=1, max_failed_saves=9)
    writes.fail_next(2)  # `close` tries the last step once more.
    getattr(ckpt, call)(1, state_of(1))
    with pytest.raises(StorageError):
        ckpt.wait() if call == "save" else ckpt.close()


@pytest.mark.parametrize("options", [{}, {"host_memory": 1}])
def test_a_job_whose_last_state_is_not_saved_does_not_end_well(tmp_path, writes, options):
    ckpt = Checkpointer(tmp_path, every_steps=2, max_failed_saves=9, **options)
    with pytest.raises(StorageError, match="step_00000003"), ckpt:
        writes.fail_next(2)
        train(ckpt, [1, 2])
        ckpt.wait()
        train(ckpt, [3])
        writes = None
    assert writes is None
    ckpt.close()


def test_a_tolerated_failure_is_raised_at_close_if_no_later_state_can_be_saved(tmp_path, writes):
    ckpt = Checkpointer(tmp_path, every_steps=2, max_failed_saves=9)
    with pytest.raises(StorageError, match="step_00000002"), ckpt:
        writes.fail_next(1)
        train(ckpt, [1, 2])
        ckpt.maybe_save(3, None)


def test_a_run_goes_on_when_its_folder_is_back(tmp_path):
    run, away = tmp_path / "run", tmp_path / "away"
    with Checkpointer(run, every_steps=1, max_failed_saves=1) as ckpt:
        train(ckpt, [1])
        ckpt.wait()
        run.rename(away)
        assert not ckpt.maybe_save(2, state_of(2))
        away.rename(run)
        train(ckpt, [3])
    assert versions(run) == {1: 1, 3: 3}


def test_a_stale_handle_on_the_run_is_not_a_new_folder(tmp_path, monkeypatch):
    def stale(path):
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    ckpt = Checkpointer(save_steps(tmp_path, [1]))
    with monkeypatch.context() as patch, pytest.raises(StorageError, match="Stale"):
        patch.setattr(os, "scandir", stale)
        ckpt.resume(state_of(0))


def test_a_final_save_makes_up_for_a_tolerated_failure(tmp_path, writes):
    with Checkpointer(tmp_path, every_steps=1, max_failed_saves=1) as ckpt:
        writes.fail_next(1)
        ckpt.maybe_save(1, state_of(1))
        ckpt.save(1, state_of(1))
    assert versions(tmp_path) == {1: 1}


def test_a_conflict_is_never_tolerated(tmp_path, writes):
    ckpt = Checkpointer(tmp_path / "run", every_steps=1, max_failed_saves=9)
    rival = save_steps(tmp_path / "rival", [5])
    writes.hold()
    ckpt.maybe_save(1, state_of(1))
    shutil.copytree(rival, tmp_path / "run", dirs_exist_ok=True)
    writes.release()
    with pytest.raises(ConflictError):
        ckpt.wait()
    with pytest.raises(ConflictError):
        ckpt.maybe_save(2, state_of(2))


def test_a_save_by_the_clock_gives_way_to_the_write_in_flight(tmp_path, writes, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(schedule, "monotonic", lambda: now[0])
    with Checkpointer(tmp_path, every_secs=1, keep=KEEP_ALL) as ckpt, warnings_heard() as heard:
        writes.hold()
        saved = [ckpt.maybe_save(step, state_of(step)) for step, now[0] in enumerate([2, 4, 6, 8])]
        writes.release()
        ckpt.wait()
        assert ckpt.maybe_save(4, state_of(4))  # It has stayed due.
    assert saved == [True, False, False, False]
    assert len(heard) == 1 and "too short" in heard[0]


@pytest.mark.parametrize("interval", [{"every_steps": 1}, {"every_secs": 0}])
def test_a_save_by_step_waits_for_the_write_in_flight(tmp_path, writes, interval):
    writes.stretch(0.1)
    with Checkpointer(tmp_path, keep=KEEP_ALL, **interval) as ckpt:
        train(ckpt, [1, 2, 3])
    assert jaxckpt.steps(tmp_path) == [1, 2, 3]


@pytest.fixture
def watchful(monkeypatch):
    monkeypatch.setattr(watchdog, "STALLED_AFTER_SECS", 0.3)
    monkeypatch.setattr(watchdog, "LOG_EVERY_SECS", 0.4)


@pytest.mark.slow
def test_a_write_is_timed_out_for_stalling_and_not_for_being_long(tmp_path, writes, watchful):
    ckpt = Checkpointer(tmp_path, timeout_secs=0.8)
    writes.stretch(2.5)
    ckpt.save(1, state_of(1))
    ckpt.wait()
    writes.hold()
    with warnings_heard() as heard, pytest.raises(StorageError, match="without progress"):
        ckpt.save(2, state_of(2))
        ckpt.wait()
    assert f"still waiting to write to {step_folder(tmp_path, 2)}" in heard[0]
    with pytest.raises(StorageError, match="still hangs"):
        ckpt.save(3, state_of(3))
    writes.stretch(0)
    writes.release()
    while ckpt._saves._watchdog.pulse.given_up:
        time.sleep(0.01)
    assert versions(tmp_path) == {1: 1}  # The write that was given up commits nothing.
    ckpt.save(3, state_of(3))
    assert ckpt.steps() == [1, 3]


def leave_a_dead_attempt(folder, step):
    scratch = save_steps(folder.with_name("scratch"), [step])
    manifest = step_folder(scratch, step) / "manifest.json"
    manifest.with_name(names.in_flight_mark(json.loads(manifest.read_bytes())["token"])).touch()
    manifest.unlink()
    shutil.copytree(scratch, folder, dirs_exist_ok=True)
    shutil.rmtree(scratch)


def test_the_first_save_clears_dead_attempts_before_it_writes(tmp_path, writes):
    run = save_steps(tmp_path / "run", [2, 4, 6])
    with Checkpointer(run) as ckpt:
        ckpt.rewind(4)
    for step in (1, 4, 5, 5, 90):
        leave_a_dead_attempt(run, step)
    before = disk.image_of(run)
    with Checkpointer(run, keep=KEEP_ALL) as ckpt:
        ckpt.resume(state_of(0))
        assert disk.image_of(run) == before  # It might be an evaluator's.
        writes.hold()
        writes.has_begun.clear()
        ckpt.save(5, state_of(5))
        assert writes.has_begun.wait(60)
        assert leftovers(run) == ["step_00000005"]
        [mark] = os.listdir(step_folder(run, 5))
        assert names.IN_FLIGHT.fullmatch(mark)
        writes.release()
    [aside] = step_folder(run, 6).glob("manifest-*.rewound.json")
    aside.rename(aside.with_name("manifest.json"))
    assert versions(run) == {2: 2, 4: 4, 5: 5, 6: 6}


@pytest.mark.slow
def test_a_live_job_whose_files_are_cleared_away_loses_no_step(tmp_path):
    def start_a_rival():
        """It dies just after it has made room."""
        rival = Checkpointer(run, every_steps=1)
        rival.restore()
        rival._writer.make_room(type("Attempt", (), {"token": "0" * 16}))

    for number in range(1000):
        run = save_steps(tmp_path / str(number), [1])
        with Checkpointer(run, keep=Keep(last=1)) as ckpt:
            ckpt.restore()
            with disk.cutting_in(number, start_a_rival) as started, warnings_heard():
                try:
                    ckpt.save(2, state_of(2))
                    ckpt.wait()
                    expected = {2: 2}
                except (ConflictError, StorageError):
                    expected = {1: 1}
        assert versions(run) == expected
        if not started:
            break
    assert 20 < number < 999


def refusing(calls, code):
    def refuse(name, arguments, call):
        raise OSError(code, os.strerror(code))

    return disk.intercepted(refuse, calls)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.EPERM, errno.EOPNOTSUPP])
def test_a_mount_that_cannot_commit_is_refused_at_the_start(tmp_path, code):
    with refusing(["link"], code):
        assert Checkpointer(tmp_path).resume(0) == (0, 0)
    with refusing(["link", "replace", "rename"], code), pytest.raises(StorageError, match="s3://"):
        Checkpointer(tmp_path).resume(0)
    assert not os.listdir(tmp_path)


def test_a_disk_that_a_dead_attempt_has_filled_does_not_stop_the_restart(tmp_path):
    run = save_steps(tmp_path / "run", [1])
    with refusing(["write"], errno.ENOSPC), pytest.raises(StorageError, match="No space"):
        Checkpointer(run).resume(state_of(0))
    leave_a_dead_attempt(run, 2)
    with refusing(["write"], errno.ENOSPC):
        assert Checkpointer(run).resume(state_of(0))[1] == 1


def test_a_stale_handle_is_a_deleted_file(tmp_path):
    def prune_under_the_reader(name, arguments, call):
        if "arrays" in os.readlink(f"/proc/self/fd/{arguments[0]}") and jaxckpt.steps(run) == [1]:
            shutil.rmtree(step_folder(run, 1))
            shutil.copytree(later, run, dirs_exist_ok=True)
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return call()

    run, later = save_steps(tmp_path / "run", [1]), save_steps(tmp_path / "later", [2])
    with disk.intercepted(prune_under_the_reader, ["preadv"], False), warnings_heard() as heard:
        assert newest(run) == (2, 2)
    assert not heard
    with refusing(["stat", "open"], errno.ESTALE), pytest.raises(NotFoundError):
        (locate(run) / "file").open()


@pytest.mark.parametrize("size", [300, buckets.PART_SIZE // 4], ids=["whole", "in parts"])
def test_an_upload_that_s3_found_idle_is_sent_again(proxy, bucket, size):
    def time_out_once(request):
        is_data = "arrays-" in request.path and request.method == "PUT"
        return "idle" if is_data and not proxy.faults else None

    proxy.fault = time_out_once
    assert newest(save_steps(f"{bucket}/run", [1], size=size)) == (1, 1)
    assert proxy.faults == 1


def test_a_part_is_tried_for_as_long_as_any_request(proxy, bucket, monkeypatch):
    monkeypatch.setattr(bucket_client, "FIRST_PAUSE_SECS", 0.0001)
    monkeypatch.setattr(bucket_client, "_LONGEST_PAUSE_SECS", 0.01)
    proxy.fault = lambda request: 503 if request.is_part and proxy.faults < 50 else None
    data = bytes(buckets.PART_SIZE + 1)
    locate(f"{bucket}/file").write(iter([data]), len(data))
    assert proxy.faults >= 50 and locate(f"{bucket}/file").size() == len(data)


@pytest.mark.parametrize("status", [400, 403, 404, 409, 412, 416, 500])
@pytest.mark.parametrize("method", ["GET", "HEAD"])
def test_no_http_error_is_taken_for_damage(impatient, proxy, bucket, status, method):
    run = save_steps(f"{bucket}/run", [1, 2])
    proxy.fault = lambda r: status if r.method == method and "2/arrays-" in r.path else None
    with pytest.raises(StorageError):
        Checkpointer(run).resume(state_of(0))
    proxy.fault = lambda request: None
    assert versions(run) == {1: 1, 2: 2}


def test_credentials_that_cannot_be_used_are_named(tmp_path, moto, monkeypatch):
    (tmp_path / "key.json").write_text(json.dumps({"type": "external_account", "audience": "a"}))
    monkeypatch.setenv("GOOGLE_BASE_URL", f"http://127.0.0.1:{moto.port}")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
    with pytest.raises(StorageError, match=r"Cannot log in with .*key\.json"):
        jaxckpt.steps("gs://bucket/run", storage="obstore")


def test_a_tracker_does_not_close_its_file_at_each_line(tmp_path, monkeypatch):
    """A mounted bucket uploads the whole file at each close and each sync."""
    uploads = []

    class File(io.FileIO):
        def close(self):
            uploads.append(self.closed)
            super().close()

    monkeypatch.setattr(journal.io, "FileIO", File)
    monkeypatch.setattr(os, "fsync", uploads.append)
    tracker = JsonlTracker(tmp_path)
    for step in range(1, 101):
        tracker.log({"loss": np.float32(step)}, step=step)
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 100
    assert uploads.count(False) <= 1 and len(uploads) <= 4
    tracker.close()
