"""A signal leads to a save and ends the job: without `with` too, and if the loop hangs."""

import ctypes
import gc
import itertools
import os
import signal
import sys
import threading
import time

import jax.numpy as jnp
import numpy as np
import pytest

import jaxckpt
from jaxckpt import Checkpointer, Preempted
from jaxckpt.loop import rescue
from tests.guarantees.runs import child, save_steps, state_of, versions


def terminate():
    signal.raise_signal(signal.SIGTERM)


@pytest.fixture(autouse=True)
def default_handler():
    gc.collect()  # An earlier test may have left a Checkpointer open.
    before = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGTERM, before)


def test_a_signal_leads_to_a_save_without_with(tmp_path):
    ckpt = Checkpointer(tmp_path)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    ckpt.maybe_save(1, state_of(1))
    terminate()
    with pytest.raises(Preempted) as raised:
        ckpt.maybe_save(2, state_of(2))
    assert (raised.value.code, versions(tmp_path)) == (143, {2: 2})
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize("is_closed", [True, False], ids=["closed", "collected"])
def test_the_signal_is_given_back_when_the_checkpointer_goes(tmp_path, is_closed):
    ckpt = Checkpointer(tmp_path)
    ckpt.maybe_save(1, state_of(1))
    assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
    if is_closed:
        ckpt.close()
    else:
        del ckpt
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_the_programs_handler_is_called_after_the_save_and_decides_on_the_exit(tmp_path):
    seen = []

    def handler(number, frame):
        seen.append((number, jaxckpt.steps(tmp_path)))

    signal.signal(signal.SIGTERM, handler)
    ckpt = Checkpointer(tmp_path)
    for step in range(1, 6):
        if step == 3:
            terminate()
        ckpt.maybe_save(step, state_of(step))
    ckpt.close()
    assert seen == [(signal.SIGTERM, [3])]
    assert (versions(tmp_path), signal.getsignal(signal.SIGTERM)) == ({3: 3, 5: 5}, handler)


def test_inside_with_the_programs_handler_is_called_and_the_job_ends(tmp_path):
    seen = []
    signal.signal(signal.SIGTERM, lambda *_: seen.append(jaxckpt.steps(tmp_path)))
    with pytest.raises(Preempted), Checkpointer(tmp_path) as ckpt:
        terminate()
        ckpt.maybe_save(1, state_of(1))
    assert seen == [[1]]


def test_a_loop_that_asks_due_and_then_saves_stops_on_a_signal(tmp_path):
    ckpt = Checkpointer(tmp_path, every_steps=2)
    with pytest.raises(Preempted):
        for step in range(1, 9):
            if step == 5:
                terminate()
            if ckpt.due(step):
                ckpt.save(step, state_of(step))
    assert (step, versions(tmp_path)) == (5, {4: 4, 5: 5})


def test_off_the_main_thread_no_handler_is_installed(tmp_path):
    ckpt = Checkpointer(tmp_path)
    thread = threading.Thread(target=ckpt.maybe_save, args=(1, state_of(1)))
    thread.start()
    thread.join()
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    ckpt.close()
    assert versions(tmp_path) == {1: 1}


def test_an_exception_after_a_signal_saves_the_last_step_and_is_a_preemption(tmp_path):
    with pytest.raises(Preempted) as raised, Checkpointer(tmp_path) as ckpt:
        ckpt.maybe_save(1, state_of(1))
        terminate()
        raise BrokenPipeError("A worker of the loader has died.")
    assert (raised.value.step, versions(tmp_path)) == (1, {1: 1})


def test_a_signal_right_after_a_migration_stops_the_job_cleanly(tmp_path):
    def add_leaf(tree):
        return {**tree, "new": 1}

    with pytest.raises(Preempted), Checkpointer(save_steps(tmp_path, [4])) as ckpt:
        state, step = ckpt.resume(add_leaf(state_of(0)), migrate=add_leaf)
        terminate()
        ckpt.maybe_save(step, state)
    assert versions(tmp_path) == {4: 4}


def be_impatient():
    rescue.QUIET_SECS = rescue.HUNG_EXIT_SECS = 0.3


def block_outside_python():
    """No Python handler runs in here, as in a step that waits for a device."""
    library, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(256)
    library.pthread_mutex_lock(mutex)
    library.pthread_mutex_lock(mutex)


def swallow_everything():
    while True:
        try:
            time.sleep(600)
        except BaseException:
            continue


HANGS = {
    "in a wait": lambda: threading.Event().wait(),
    "outside Python": block_outside_python,
    "in a loop that catches all": swallow_everything,
}


def hang_after_a_call(pipe, folder, hang, uses_with):
    be_impatient()
    ckpt = Checkpointer(folder)
    if uses_with:
        ckpt.__enter__()
    state = state_of(3)
    ckpt.maybe_save(3, state)
    state["w"] += 1  # The next step has begun.
    pipe.send("hanging")
    HANGS[hang]()


@pytest.mark.parametrize(
    ("hang", "uses_with"),
    [("in a wait", False), ("outside Python", False), *((hang, True) for hang in HANGS)],
)
def test_a_loop_that_hangs_after_a_signal_is_saved_and_ended(tmp_path, hang, uses_with):
    with child(hang_after_a_call, tmp_path, hang, uses_with) as (process, pipe):
        assert pipe.poll(60)
        time.sleep(0.1)
        process.terminate()
        process.join(60)
        assert process.exitcode == 143
    assert versions(tmp_path) == {3: 3}


def hang_with_a_handler(pipe, folder):
    be_impatient()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(len(jaxckpt.steps(folder)) + 10))
    ckpt = Checkpointer(folder)
    ckpt.maybe_save(3, state_of(3))
    terminate()
    threading.Event().wait()


def test_the_programs_handler_ends_a_loop_that_hangs(tmp_path):
    with child(hang_with_a_handler, tmp_path) as (process, _):
        process.join(60)
        assert process.exitcode == 11


def take_a_long_step(pipe, folder, step_secs, timeout_secs):
    be_impatient()
    with Checkpointer(folder, timeout_secs=timeout_secs) as ckpt:
        state = {"w": jnp.zeros(3)}
        ckpt.maybe_save(1, state)
        state["w"].delete()  # As donation does.
        terminate()
        pipe.send("in the step")
        time.sleep(step_secs)
        ckpt.maybe_save(2, {"w": np.ones(3)})


@pytest.mark.parametrize(("step_secs", "timeout_secs", "saved"), [(1, 600, [2]), (600, 1, [])])
def test_after_a_donation_the_next_call_is_awaited_until_the_time_out(
    tmp_path, step_secs, timeout_secs, saved
):
    with child(take_a_long_step, tmp_path, step_secs, timeout_secs) as (process, _):
        process.join(60)
        assert process.exitcode == 143
    assert jaxckpt.steps(tmp_path) == saved


def test_a_later_signal_ends_a_job_that_waits_for_its_next_call(tmp_path):
    with child(take_a_long_step, tmp_path, 600, 600) as (process, pipe):
        assert pipe.poll(60)
        time.sleep(0.6)
        process.terminate()
        process.join(60)
        assert process.exitcode == 143


def ask_and_never_save(pipe, folder):
    be_impatient()
    ckpt = Checkpointer(folder)
    ckpt.due(0)
    terminate()
    pipe.send("asking")
    for step in itertools.count(1):
        ckpt.due(step)
        time.sleep(0.01)


def test_a_later_signal_ends_a_loop_that_goes_on_and_never_saves(tmp_path):
    with child(ask_and_never_save, tmp_path) as (process, pipe):
        assert pipe.poll(60)
        time.sleep(0.6)
        process.terminate()
        process.join(60)
        assert process.exitcode == 143


def hang_before_the_loop(pipe, folder):
    be_impatient()
    with Checkpointer(folder):
        terminate()
        threading.Event().wait()


def test_a_job_that_has_nothing_to_save_yet_is_ended(tmp_path):
    with child(hang_before_the_loop, tmp_path) as (process, _):
        process.join(60)
        assert process.exitcode == 143


def fork_inside_with(pipe, folder):
    with Checkpointer(folder) as ckpt:
        ckpt.maybe_save(1, state_of(1))
        if os.fork() == 0:
            sys.exit(0)
        os.wait()
        pipe.send(jaxckpt.steps(folder))


def test_a_forked_child_does_not_save_its_parents_step(tmp_path):
    with child(fork_inside_with, tmp_path) as (_, pipe):
        assert pipe.poll(60) and pipe.recv() == []
