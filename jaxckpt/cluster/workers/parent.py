"""Gives each new worker a shield, and decides when the shields are raised.

A shield is meant only for a signal to the whole job, but a Python handler cannot tell who sent one.
So the parent lowers a worker's shield whenever that worker should end:

- It is about to signal the worker itself, as `terminate()` does.
- The worker got a signal, and the parent got none.
- The last save is made, and the worker would hold up the exit.
"""

import contextlib
import functools
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Set
from multiprocessing import popen_fork
from typing import Any

from jaxckpt.cluster.workers import wandb_helper
from jaxckpt.cluster.workers.handle import Worker, wait_until
from jaxckpt.cluster.workers.launch import launch
from jaxckpt.cluster.workers.shield import Kind, Shield, kind_of
from jaxckpt.cluster.workers.slot import DOORBELL, Slot, new_slot

_RAISE_SECS = 0.5
"""How long `shield_from` waits for workers that are already running."""
_LONE_SIGNAL_SECS = 5
"""How long after a worker's signal the parent's own may come."""
_CLEANUP_SECS = 2.0
"""How long after the last save the program's `finally` blocks can still use its workers."""
_EXIT_SECS = 10.0
"""How long a worker can hold up the exit after the last save."""


class _Family:
    """This process's workers, and its own shield if it is a worker too."""

    def __init__(self) -> None:
        self.workers: dict[int, Worker] = {}
        self.signals: Set[int] = set()
        self.own_shield: Shield | None = None
        self.has_checkpointer = False
        self.has_had_signal = False
        self.is_released = False
        self.is_looking_for_lone_signals = False


def shield_from(signals: Iterable[int]) -> None:
    """Makes this process's workers outlive these signals, if they go to the whole job."""
    signals = set(signals)
    if signals:
        if _family.own_shield:
            _family.own_shield.remove()  # This worker trains, and must hear the signals itself.
        _family.has_checkpointer, _family.is_released = True, False
    if signals != _family.signals:
        _tell_workers(signals)
        # A worker that is busy in native code raises its shield when that returns.
        wait_until(lambda: not any(each.is_raising for each in _running()), _RAISE_SECS)


def note_signal() -> None:
    """This process has had one of the signals. Takes no lock, so a handler can call it."""
    if not _family.has_had_signal:
        _family.has_had_signal = True
        wandb_helper.drop_undeliverable_records()
        # There is no `release` if the program's own handler ends it.
        _before_exit(_lower_shields_that_hold_up_exit)


def release() -> None:
    """The last save is made. Ends the workers that would otherwise hold up the exit.

    The others keep their shields until their library terminates them, because a second signal
    could kill one that holds a lock, and its library would then hang as it shuts down.
    """
    if _family.is_released:
        return
    _family.is_released = True
    _family.signals = set()
    if _holding_up_exit():
        is_exiting = threading.Event()
        _before_exit(is_exiting.set)
        _start_thread(functools.partial(_end_after_last_save, is_exiting))


def end_all() -> None:
    """Terminates this process's workers without waiting. For just before `os._exit`."""
    for process in multiprocessing.active_children():
        with contextlib.suppress(Exception):  # Another thread may be closing it.
            process.terminate()
    for worker in _running():
        worker.kill_if_stuck(0)


def _running() -> list[Worker]:
    """Returns the workers that are running, and forgets the others."""
    # Pools start workers on other threads. A lock could deadlock in a signal handler or a fork.
    for pid, worker in _family.workers.copy().items():
        if not worker.is_running:
            _family.workers.pop(pid, None)
    return list(_family.workers.values())


def _tell_workers(signals: Set[int]) -> None:
    _family.signals = signals
    if not _family.is_released:
        for worker in _running():
            _tell(worker)


def _tell(worker: Worker) -> None:
    if _family.signals:
        _keep_workers_killable()
    worker.shield_from(_family.signals)


# Starting a worker.


def _start_process(popen: Any, process: Any) -> None:
    """Takes the place of the constructor that the three start methods share."""
    slot = None
    # Another library's start method may use a process in ways that `launch` does not expect.
    if type(popen).__module__.startswith("multiprocessing."):
        with contextlib.suppress(OSError):
            slot = new_slot()
    if slot is None:
        _start_unshielded(popen, process)
        return

    kind = kind_of(process)
    is_ended_by_parent = process.daemon or kind is Kind.POOL
    slot.signals = signals = _family.signals
    launch(
        functools.partial(_start_unshielded, popen),
        popen.method,
        process,
        signals,
        first=functools.partial(_start_own_shield, slot, kind, is_ended_by_parent),
        before_run=_prepare_own_shield,
    )
    slot.mark_launched()
    worker = _family.workers[popen.pid] = Worker(popen, slot, is_ended_by_parent)
    _running()  # Forgets the workers that have ended.
    _tell(worker)  # Another thread may have changed the signals meanwhile.
    if signals:
        worker.send(DOORBELL)  # It may now watch its parent.


def _start_own_shield(slot: Slot, kind: Kind, is_ended_by_parent: bool) -> None:
    """Runs in the new worker, which shields its own workers from the same signals."""
    _family.own_shield = Shield(slot, kind, is_ended_by_parent, on_change=_tell_workers)
    _family.own_shield.start()


def _prepare_own_shield(parent_sentinel: int) -> None:
    assert _family.own_shield is not None
    _family.own_shield.prepare_to_run(parent_sentinel)


def _forget_parents_family() -> None:
    global _family
    if _family.own_shield:
        _family.own_shield.restore_after_fork()
    _family = _Family()


# Signals that are meant for one worker.


def _keep_workers_killable() -> None:
    _intercept_kill()
    # Only a process with a `Checkpointer` learns at once that it has had a signal.
    if _family.has_checkpointer and not _family.is_looking_for_lone_signals:
        _family.is_looking_for_lone_signals = True
        _start_thread(_pass_on_lone_signals)


@functools.cache
def _intercept_kill() -> None:
    """Wraps `os.kill`, which `terminate()` and psutil call, to lower a worker's shield first."""
    plain_kill = os.kill

    def kill(pid: int, number: int, /) -> None:
        if pid == os.getpid() and _family.own_shield and number in _family.signals:
            _family.own_shield.remove()
        worker = _family.workers.get(pid)
        if worker is None or not worker.is_running:
            plain_kill(pid, number)
            return
        worker.expose_to(number)
        needs_follow_up = number == signal.SIGTERM and worker.is_lowering
        plain_kill(pid, number)
        if needs_follow_up:
            _in_background(worker.finish_terminating)

    kill.__module__, kill.__qualname__ = "os", "kill"  # Pickle finds a function by these.
    os.kill = kill


def _pass_on_lone_signals() -> None:
    """Lets a signal that came to a worker alone, as from `kill` in a shell, have its effect."""
    while not _family.has_had_signal:
        time.sleep(1)
        signalled = [each for each in _running() if each.slot.held_signal in each.slot.signals]
        if not signalled:
            continue
        # In several sleeps, so that one long wait for the GIL cannot use up the time.
        for _ in range(_LONE_SIGNAL_SECS):
            time.sleep(1)
        for worker in signalled:
            if not _family.has_had_signal and worker.is_running:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(worker.pid, worker.slot.held_signal)


# The end of the job.


def _holding_up_exit() -> list[Worker]:
    return [worker for worker in _running() if not worker.is_ended_by_parent]


def _lower_shields_that_hold_up_exit() -> None:
    """Each of these workers then gets the signal that it held back."""
    for worker in _holding_up_exit():
        worker.shield_from(set())
        if worker.is_lowering:
            _in_background(functools.partial(worker.kill_if_stuck, _EXIT_SECS))


def _end_after_last_save(is_exiting: threading.Event) -> None:
    is_exiting.wait(_CLEANUP_SECS)
    if _family.is_released:  # Otherwise the program went on, and opened another `Checkpointer`.
        _lower_shields_that_hold_up_exit()
    # Workers that were not signalled may finish their work, but not take forever.
    is_exiting.wait()
    if _family.is_released and not wait_until(lambda: not _holding_up_exit(), _EXIT_SECS):
        for worker in _holding_up_exit():
            worker.send(signal.SIGTERM)


def _before_exit(function: Callable[[], None]) -> None:
    """Unlike `atexit`, this comes before Python waits for an executor to do all its tasks."""
    try:
        threading._register_atexit(function)  # type: ignore[attr-defined]
    except RuntimeError:  # Python is already exiting.
        function()


def _start_thread(function: Callable[[], None]) -> bool:
    """Returns whether it started. Python 3.12 starts no thread once it is exiting."""
    try:
        threading.Thread(target=function, name="jaxckpt-workers", daemon=True).start()
    except RuntimeError:
        return False
    return True


def _in_background(function: Callable[[], None]) -> None:
    if not _start_thread(function):
        function()


_family = _Family()
_start_unshielded = popen_fork.Popen.__init__
if sys.platform == "linux":  # The shield watches its parent with Linux's F_SETSIG.
    popen_fork.Popen.__init__ = _start_process  # type: ignore[method-assign, assignment]
    os.register_at_fork(after_in_child=_forget_parents_family)
