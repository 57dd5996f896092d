"""Starts a `multiprocessing` process so that a function of ours runs in it before anything else.

A spawned worker takes seconds to import the main module, and a signal may come in that time. So the
process starts with the signals blocked, sets up its shield, and only then unblocks them.
"""

import contextlib
import functools
import operator
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Set
from pathlib import Path
from typing import Any

_SCHEDULERS_SIGNALS = {signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
_PACKAGE_FOLDER = str(Path(__file__).absolute().parents[3])


def launch(
    start: Callable[[Any], None],
    method: str,
    process: Any,
    signals: Set[int],
    first: Callable[[], None],
    before_run: Callable[[int], None],
) -> None:
    """Starts `process` by calling `start` on a stand-in for it.

    Args:
        start: what `multiprocessing` would have called with the process.
        method: "fork", "spawn" or "forkserver".
        process: the `multiprocessing.Process`.
        signals: are blocked in the new process until `first` has returned.
        first: runs in the new process before any of the program's code.
        before_run: runs there just before the target, and gets the parent's sentinel.
    """
    with contextlib.ExitStack() as stack:
        if method != "fork":
            from multiprocessing import resource_tracker

            resource_tracker.ensure_running()  # Not later, because starting it unblocks SIGTERM.
        if method == "forkserver":
            stack.enter_context(_using_own_fork_server(signals))
        mask = stack.enter_context(_blocked(signals))
        set_up = functools.partial(_set_up, first, mask)
        if method == "fork":
            start(_StandIn(process, before_run, set_up))
        else:
            stand_in = _StandIn(process, before_run)
            stand_in._name = _name_that_calls(set_up, process.name)
            start(stand_in)


def _set_up(first: Callable[[], None], mask: Set[int]) -> None:
    first()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextlib.contextmanager
def _blocked(signals: Set[int]) -> Iterator[Set[int]]:
    """Blocks the signals in this thread, and so in its new processes. Yields the earlier mask."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield mask
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class _StandIn:
    """Has the two attributes of a `Process` that the start methods use."""

    def __init__(
        self,
        process: Any,
        before_run: Callable[[int], None],
        after_fork: Callable[[], None] | None = None,
    ) -> None:
        self._name: object = process.name
        self._process = process
        self._before_run = before_run
        self._after_fork = after_fork

    def __reduce__(self) -> tuple[Any, ...]:
        return _StandIn, (self._process, self._before_run)

    def _bootstrap(self, parent_sentinel: int) -> Any:
        if self._after_fork:
            self._after_fork()
        self._before_run(parent_sentinel)
        return self._process._bootstrap(parent_sentinel)


class _Call:
    """Unpickles as the result of `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = (function, arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _name_that_calls(function: Callable[[], None], name: str) -> _Call:
    """Returns an object that calls `function` as it is unpickled, and then becomes `name`.

    Its name is the only part of a process that arrives before the main module is imported.
    """
    from multiprocessing import spawn

    # The new process does not have its parent's `sys.path` yet, and needs it to find `function`.
    set_path = _Call(spawn.prepare, {"sys_path": [*sys.path, _PACKAGE_FOLDER]})
    return _Call(operator.getitem, (set_path, _Call(function), name), -1)


_thread = threading.local()


@contextlib.contextmanager
def _using_own_fork_server(signals: Set[int]) -> Iterator[None]:
    """Sends this thread's requests to a fork server that has the signals blocked.

    If its server dies, a worker counts as dead. The program's server will not do: it may be running
    already, and its other children would inherit the mask. Ours ends when its last client does.
    """
    from multiprocessing import forkserver

    server = _own_fork_server(os.getpid())
    server.set_forkserver_preload(forkserver._forkserver._preload_modules)  # type: ignore[attr-defined]
    with _blocked(_SCHEDULERS_SIGNALS | signals):
        server.ensure_running()
    _thread.fork_server = server
    try:
        yield
    finally:
        _thread.fork_server = None


@functools.cache
def _own_fork_server(pid: int) -> Any:
    """One for each process, as only the process that started a server can check on it."""
    from multiprocessing import forkserver

    connect_to_default = forkserver.connect_to_new_process

    def connect(fds: Any) -> Any:
        if getattr(_thread, "fork_server", None) is server:
            return server.connect_to_new_process(fds)
        return connect_to_default(fds)

    server = forkserver.ForkServer()
    forkserver.connect_to_new_process = connect
    return server
