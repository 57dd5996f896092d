"""A signal always leads to a last save, whatever else is going on in the job."""

import errno
import gc
import os
import signal
import sys
import threading
import time

import pytest

import jaxckpt
from jaxckpt import Checkpointer, Preempted, StorageError
from jaxckpt.gc_pause import collection_paused
from jaxckpt.saving import watchdog
from jaxckpt.storage.local import LocalLocation
from tests.guarantees.runs import child, newest, save_steps, state_of, versions
from tests.guarantees.writes import Writes
from tests.runner import jobs

TOY = "tests.runner.toy"


def terminate():
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(
    ("at_step", "before", "last"), [(1, "a", 1), (3, "a", 3), (3, "b", 4), (3, "c", 4)]
)
def test_all_open_checkpointers_save_the_same_step(tmp_path, at_step, before, last):
    a, b, c = (Checkpointer(tmp_path / name, every_steps=100) for name in "abc")
    with pytest.raises(Preempted) as raised, a, b, c, Checkpointer(tmp_path / "not in the loop"):
        for step in range(1, 10):
            for name, ckpt in zip("abc", (a, b, c), strict=True):
                if (step, name) == (at_step, before):
                    terminate()
                ckpt.maybe_save(step, state_of(step))
    assert (raised.value.step, raised.value.signal, step) == (last, signal.SIGTERM, last)
    assert [versions(tmp_path / name) for name in "abc"] == [{last: last}] * 3


def test_several_checkpointers_stop_in_a_loop_that_repeats_its_steps(tmp_path):
    a, b = (Checkpointer(tmp_path / name, every_steps=100) for name in "ab")
    with pytest.raises(Preempted), a, b:
        for batch in range(40):
            if batch == 9:
                terminate()
            for ckpt in (a, b):
                ckpt.maybe_save(batch // 4, state_of(batch))
    assert [versions(tmp_path / name) for name in "ab"] == [{2: 9}] * 2


def test_a_last_save_that_fails_does_not_cost_the_others_theirs(tmp_path, monkeypatch):
    write = LocalLocation.write_files

    def write_unless_a(folder, *arguments):
        if folder.parent.name == "a":
            raise StorageError("No space left on device.")
        write(folder, *arguments)

    monkeypatch.setattr(LocalLocation, "write_files", write_unless_a)
    a, b = (Checkpointer(tmp_path / name, every_steps=100) for name in "ab")
    with pytest.raises(StorageError, match="No space"), a, b:
        for step in range(1, 9):
            if step == 5:
                terminate()
            a.maybe_save(step, state_of(step))
            b.maybe_save(step, state_of(step))
    assert (step, versions(tmp_path / "b")) == (5, {5: 5})


def test_a_preempted_that_the_program_raises_gets_its_signal(tmp_path):
    with pytest.raises(Preempted) as raised, Checkpointer(tmp_path) as ckpt:
        terminate()
        assert ckpt.preempted()
        raise Preempted
    assert raised.value.signal == signal.SIGTERM


def test_a_checkpointer_that_is_seldom_called_does_not_hold_the_job_up(tmp_path):
    often, seldom = (Checkpointer(tmp_path / name, every_secs=600) for name in "ab")
    with pytest.raises(Preempted) as raised, often, seldom:
        for step in range(100):
            if step == 13:
                terminate()
            often.maybe_save(step, state_of(step))
            if step % 10 == 0:
                seldom.maybe_save(step, state_of(step))
    assert (raised.value.step, step, versions(tmp_path / "a")) == (13, 14, {13: 13})


def test_a_step_that_was_passed_over_is_saved_when_it_is_offered_again(tmp_path):
    with pytest.raises(Preempted), Checkpointer(tmp_path, every_secs=600) as ckpt:
        assert not ckpt.maybe_save(1, state_of(1))
        terminate()
        ckpt.maybe_save(1, state_of(1))
    assert versions(tmp_path) == {1: 1}


@pytest.mark.parametrize("numbers", [[signal.SIGHUP], [signal.SIGTERM, signal.SIGHUP] * 2])
def test_a_hangup_is_a_preemption(tmp_path, hangup, numbers):
    with pytest.raises(Preempted) as raised, Checkpointer(tmp_path, every_secs=600) as ckpt:
        for number in numbers:
            signal.raise_signal(number)
        ckpt.maybe_save(7, state_of(7))
    assert (raised.value.code, raised.value.step, raised.value.signal) == (143, 7, numbers[0])
    assert signal.getsignal(signal.SIGHUP) == signal.SIG_DFL


@pytest.mark.parametrize(
    ("handler", "options"),
    [(signal.SIG_IGN, {}), (print, {}), (signal.SIG_DFL, {"signals": (signal.SIGTERM,)})],
)
def test_a_hangup_is_left_to_a_program_that_has_made_a_choice(tmp_path, hangup, handler, options):
    signal.signal(signal.SIGHUP, handler)
    with Checkpointer(tmp_path, **options):
        assert signal.getsignal(signal.SIGHUP) == handler


@pytest.fixture
def hangup():
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


def test_the_last_save_is_tried_after_the_write_in_flight_has_failed(tmp_path, writes):
    writes.fail_next(1)
    writes.hold()
    with pytest.raises(Preempted), Checkpointer(tmp_path, every_steps=2) as ckpt:
        assert ckpt.maybe_save(2, state_of(2))
        terminate()
        threading.Timer(0.05, writes.release).start()
        ckpt.maybe_save(3, state_of(3))
    assert versions(tmp_path) == {3: 3}


def test_a_last_save_that_fails_is_never_tolerated(tmp_path, writes):
    writes.fail_next(1, errno.ENOSPC)
    ckpt = Checkpointer(tmp_path, every_secs=600, max_failed_saves=9)
    with pytest.raises(StorageError, match="No space"), ckpt:
        terminate()
        ckpt.maybe_save(3, state_of(3))


def be_signalled_twice(pipe, folder, is_stuck):
    watchdog.STALLED_AFTER_SECS, watchdog._LOOK_EVERY_SECS = 1, 0.05
    with Writes() as writes, Checkpointer(folder, every_secs=600) as ckpt:
        ckpt.resume(state_of(0))
        writes.hold() if is_stuck else writes.stretch(2.5)
        terminate()
        terminate()
        ckpt.maybe_save(2, state_of(2, 10_000))


@pytest.mark.slow
@pytest.mark.parametrize(("is_stuck", "saved"), [(False, {1: 1, 2: 2}), (True, {1: 1})])
def test_a_repeated_signal_ends_the_job_only_if_the_write_is_stuck(tmp_path, is_stuck, saved):
    with child(be_signalled_twice, save_steps(tmp_path, [1]), is_stuck) as (process, _):
        process.join(30)
        assert process.exitcode == 143
    assert versions(tmp_path) == saved


def be_signalled_during_a_long_hook(pipe, folder):
    watchdog.STALLED_AFTER_SECS, watchdog._LOOK_EVERY_SECS = 0.5, 0.05
    with Checkpointer(folder, on_saved=lambda saved: time.sleep(1.5 * (saved.step == 1))) as ckpt:
        ckpt.save(1, state_of(1))
        terminate()
        terminate()
        ckpt.maybe_save(2, state_of(2))


@pytest.mark.slow
def test_a_long_on_saved_is_no_stuck_write(tmp_path):
    with child(be_signalled_during_a_long_hook, tmp_path) as (process, _):
        process.join(30)
        assert process.exitcode == 143
    assert versions(tmp_path) == {1: 1, 2: 2}


@pytest.mark.slow
@pytest.mark.parametrize("place", ["flags", "join", "init"])
def test_the_runner_loses_no_signal_during_its_start(tmp_path, place):
    signalled = {1: {"TOY_ACTION": f"{place}:SIGTERM"}}
    flags = [f"--checkpoint_dir={tmp_path}", "--max_steps=1000000", "--size=16"]
    jobs.run_pod(TOY, flags, status=143, env_of_host=signalled)
    assert jaxckpt.load(tmp_path)["n"] == jobs.newest_step(tmp_path) <= 10


def wait_for_hosts_that_never_come(pipe):
    from jaxckpt.runner import start_up

    start_up.STALLED_AFTER_SECS = 0.2
    with start_up.StartUp() as holder:
        terminate()
        holder.wait_for_hosts(threading.Event().wait)


def test_a_signalled_runner_does_not_wait_long_for_hosts_to_join():
    with child(wait_for_hosts_that_never_come) as (process, _):
        process.join(60)
        assert process.exitcode == 143


def read_in_a_forked_child(pipe, environment, run):
    os.environ.update(environment)
    save_steps(run, [1])
    with collection_paused():  # As if another thread were in a save.
        forked = os.fork()
        if forked == 0:
            signal.alarm(30)
            pipe.send((newest(save_steps(run, [2], size=3 << 20)), gc.isenabled()))
            os._exit(0)
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(forked, 0)[1]))


def test_a_forked_child_can_use_a_bucket_and_collects_garbage(bucket):
    with child(read_in_a_forked_child, dict(os.environ), f"{bucket}/run") as (_, pipe):
        assert pipe.poll(60) and pipe.recv() == ((2, 2), True)
