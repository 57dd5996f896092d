"""What a program or its operator can learn of the saves, and ask of them."""

import logging
import math
import re
import signal
import threading
import time

import jax
import numpy as np
import pytest

import jaxckpt
from jaxckpt import Checkpointer, Keep, Preempted, UnsupportedError
from jaxckpt.cluster import schedule
from tests.guarantees.runs import KEEP_ALL, state_of, version_of, versions
from tests.runner import jobs


@pytest.mark.parametrize("always_calls", [False, True])
def test_due_says_whether_a_save_follows_and_its_answer_stands(tmp_path, monkeypatch, always_calls):
    def tick():
        now[0] += 10

    now = [0]
    monkeypatch.setattr(schedule, "monotonic", lambda: now[0])
    ckpt = Checkpointer(tmp_path, every_secs=10, every_steps=8, keep=KEEP_ALL)
    between = {2: tick, 5: ckpt.request_save, 10: lambda: signal.raise_signal(signal.SIGTERM)}
    with pytest.raises(Preempted), ckpt:
        for step in range(1, 20):
            is_due = ckpt.due(step)
            between.get(step, ckpt.wait)()
            assert ckpt.due(step) == is_due
            if is_due or always_calls:
                assert ckpt.maybe_save(step, state_of(step) if is_due else None) == is_due
    assert versions(tmp_path) == {3: 3, 6: 6, 8: 8, 11: 11}


def test_a_request_makes_one_save_and_the_loop_goes_on(tmp_path):
    with Checkpointer(tmp_path, every_secs=600) as ckpt:
        assert not ckpt.maybe_save(1, state_of(1))
        for _ in range(2):
            thread = threading.Thread(target=ckpt.request_save)
            thread.start()
            thread.join()
        assert [step for step in range(1, 5) if ckpt.maybe_save(step, state_of(step))] == [2]


@pytest.mark.slow
@pytest.mark.parametrize(("place", "saved"), [("step 7", 7), ("flags", 1)])
def test_sigusr1_makes_the_runner_save_and_go_on(tmp_path, place, saved):
    flags = [f"--checkpoint_dir={tmp_path}", "--max_failed_saves=3"]
    jobs.run("tests.runner.toy", flags, {"TOY_ACTION": f"{place}:SIGUSR1"})
    assert jaxckpt.steps(tmp_path) == [saved, 20]


def test_on_saved_sees_a_durable_step_before_it_can_be_pruned(tmp_path):
    def on_saved(saved):
        seen.append((saved.step, version_of(jaxckpt.load(saved.path)), saved.metrics, saved.bytes))
        assert threading.current_thread() is not threading.main_thread() and saved.secs > 0
        if saved.step == 2:
            ckpt.pin(2)

    seen = []
    with Checkpointer(tmp_path, keep=Keep(last=1), on_saved=on_saved) as ckpt:
        for step in (1, 2, 3, 4, 4):
            ckpt.save(step, state_of(step), metrics={"loss": step})
    assert seen == [(step, step, {"loss": step}, 2400) for step in (1, 2, 3, 4)]
    assert jaxckpt.steps(tmp_path) == [2, 4]


@pytest.mark.parametrize(
    ("act", "error"),
    [(lambda ckpt: 1 / 0, ZeroDivisionError), (Checkpointer.wait, UnsupportedError)],
)
def test_an_error_of_on_saved_is_raised_like_a_failed_write(tmp_path, act, error):
    ckpt = Checkpointer(tmp_path, on_saved=lambda saved: saved.step == 1 and act(ckpt))
    ckpt.save(1, state_of(1))
    with pytest.raises(error):
        ckpt.wait()
    ckpt.save(2, state_of(2))
    assert ckpt.steps() == [1, 2]


def test_each_save_resume_and_deletion_logs_one_line(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "jaxckpt"), Checkpointer(tmp_path, keep=Keep(last=1)) as c:
        for step in (1, 2):
            c.save(step, state_of(step))
        c.resume(state_of(0))
    line = re.compile(r"(\w+) step (\d) \w+ .*: [\d.]+ kB in [\d.]+ s\.")
    assert [line.fullmatch(each).groups() for each in caplog.messages] == [
        ("Saved", "1"),
        ("Saved", "2"),
        ("Deleted", "1"),
        ("Restored", "2"),
    ]


def test_blocked_time_leaves_out_the_steps_that_were_queued(tmp_path, monkeypatch):
    """On this clock, time passes only while the step is being computed."""
    repeat = lambda x: jax.lax.fori_loop(0, 200, lambda _, y: jax.numpy.sin(y @ y), x)  # noqa: E731
    queued = jax.jit(repeat)(np.ones((400, 400), "f4"))
    monkeypatch.setattr(time, "perf_counter", lambda: 1000.0 * queued.is_ready())
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {"w": queued})
    assert queued.is_ready() and ckpt.cost.blocked_secs == 0


@pytest.mark.parametrize(
    ("options", "saved"),
    [({}, [5, 10]), ({"every_secs": math.inf}, []), ({"every_steps": 8}, [8])],
)
def test_with_no_interval_a_save_is_due_every_five_minutes(tmp_path, monkeypatch, options, saved):
    now = [0]
    monkeypatch.setattr(schedule, "monotonic", lambda: now[0])
    with Checkpointer(tmp_path, **options) as ckpt:
        for step in range(1, 13):
            now[0] += 60
            ckpt.maybe_save(step, step)
            assert ckpt.steps() == [each for each in saved if each <= step]
