"""Keeps a data loader's forked workers alive through a signal to the whole job.

The loop needs them until its last save. Yet `terminate()` sends the same signal, and must work.
Only the sender tells the two apart, and Python names it only to `sigwaitinfo`. So a worker blocks
these signals and has a thread wait for them, which also comes before PyTorch's own handler.
"""

import mmap
import multiprocessing
import multiprocessing.util
import os
import signal
import subprocess
import threading
from collections.abc import Iterable
from typing import Any

_POOL = "multiprocessing.pool"
_EXECUTOR = "concurrent.futures.process"
_TORCH = ("torch.utils.data._utils.worker", "torchdata.stateful_dataloader.worker")
_RELEASED = 0
_LOOK_EVERY_SECS = 0.1


class _Family:
    """Memory that a process shares with those that it forks, also before it watches any signal."""

    def __init__(self) -> None:
        self.own = mmap.mmap(-1, signal.NSIG)
        """A byte for each signal that this process watches, and one for `_RELEASED`."""
        self.parents = self.own
        self.blocked: set[int] = set()

    def start_anew(self) -> None:
        self.parents, self.own = self.own, mmap.mmap(-1, signal.NSIG)
        self.unblock()

    def unblock(self) -> None:
        if self.blocked:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, self.blocked)


def shield_from(signals: Iterable[int]) -> None:
    """From now on, this process's workers outlive these signals, unless it sends them itself."""
    watched = set(signals)
    _family.own[:] = bytes(number in watched for number in range(signal.NSIG))
    if watched:
        _family.unblock()  # This process may itself be a worker.


def release() -> None:
    """The last save is made. Python would not exit before an executor had done all its tasks."""
    _family.own[_RELEASED] = 1


def _shield_if_worker(family: _Family) -> None:
    kind = getattr(getattr(multiprocessing.current_process(), "_target", None), "__module__", None)
    if kind not in (_POOL, _EXECUTOR, *_TORCH) or not hasattr(signal, "sigwaitinfo"):
        return
    family.blocked = {signal.SIGTERM, signal.SIGHUP}
    family.blocked |= {number for number in range(1, signal.NSIG) if family.parents[number]}
    signal.signal(signal.SIGURG, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_BLOCK, family.blocked)
    _start_programs_unblocked(family.blocked)
    threading.Thread(
        target=_guard, args=(family, kind, os.getppid()), name="jaxckpt-signals", daemon=True
    ).start()


def _start_programs_unblocked(blocked: set[int]) -> None:
    """In this worker alone. A program inherits the mask, and would ignore its own `terminate()`."""
    popen: Any = subprocess.Popen
    start = popen._execute_child

    def start_unblocked(*arguments: Any, **options: Any) -> None:
        before = signal.pthread_sigmask(signal.SIG_UNBLOCK, blocked)
        try:
            start(*arguments, **options)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    popen._execute_child = start_unblocked


def _guard(family: _Family, kind: str, parent: int) -> None:
    held = 0
    while True:
        info = (
            signal.sigtimedwait(family.blocked, _LOOK_EVERY_SECS)
            if held
            else signal.sigwaitinfo(family.blocked)
        )
        is_orphan = os.getppid() != parent
        if info is None:
            # A pool's worker must not end by itself: it may hold a lock that `terminate` needs.
            if is_orphan or (kind == _EXECUTOR and family.parents[_RELEASED]):
                _deliver(held)
                held = 0
        elif info.si_pid != parent and family.parents[info.si_signo] and not is_orphan:
            held = info.si_signo
        elif info.si_pid == parent and info.si_signo == signal.SIGTERM and kind in _TORCH:
            os._exit(0)  # As PyTorch's own handler does: the loader takes all else for a crash.
        else:
            _deliver(info.si_signo)


def _deliver(number: int) -> None:
    """Lets the signal do what it would have done."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])
    # A handler in Python runs on the main thread, which may be asleep.
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)


_family = _Family()
os.register_at_fork(after_in_child=_family.start_anew)
multiprocessing.util.register_after_fork(_family, _shield_if_worker)
