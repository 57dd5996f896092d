"""Runs in a worker, and holds back the signals that its parent names.

The shield is a Python signal handler. A blocked or ignored signal would stay so in every program
that the worker starts, whereas `exec` resets a handler. While the parent names no signal, the
worker's own handlers are in place, so SIGTERM ends it even in the middle of native code.
"""

import contextlib
import enum
import fcntl
import os
import select
import signal
import sys
from collections.abc import Callable, Set
from types import FrameType
from typing import Any

from jaxckpt.cluster.workers.slot import DOORBELL, Slot, Status

# `signal.signal` and `signal.getsignal` call these two, however the program has imported them.
# A shielded worker replaces them, so that a handler which it sets later goes behind the shield.
_native_module: Any = sys.modules["_signal"]
_set_handler = _native_module.signal
_get_handler = _native_module.getsignal


class Kind(enum.Enum):
    """The library that started a worker."""

    POOL = enum.auto()
    EXECUTOR = enum.auto()
    TORCH = enum.auto()
    GRAIN = enum.auto()
    OTHER = enum.auto()
    """Any other `multiprocessing.Process`, such as the program's own."""


_KIND_BY_TARGET_MODULE = {
    "multiprocessing.pool": Kind.POOL,
    "concurrent.futures.process": Kind.EXECUTOR,
    "torch.utils.data._utils.worker": Kind.TORCH,
    "torchdata.stateful_dataloader.worker": Kind.TORCH,
    "torch.multiprocessing.pool": Kind.POOL,
    "grain._src.python.dataset.transformations.process_prefetch": Kind.GRAIN,
    "grain._src.python.grain_pool": Kind.GRAIN,
}


def kind_of(process: Any) -> Kind:
    target = getattr(process, "_target", None)
    return _KIND_BY_TARGET_MODULE.get(getattr(target, "__module__", ""), Kind.OTHER)


def has_ended(sentinel: int) -> bool:
    """Whether the process behind a `multiprocessing` sentinel has ended. Does not reap it."""
    poller = select.poll()
    poller.register(sentinel, select.POLLIN)
    return any(events & select.POLLHUP for _, events in poller.poll(0))


class Shield:
    """Keeps this worker's signal handlers in line with its slot.

    Args:
        slot: where the parent names the signals.
        kind: the library that started this worker.
        is_ended_by_parent: whether the parent will terminate this worker when it exits. Such a
            worker forgets a signal that it held back. If it died by itself, it could keep a lock
            that its library needs in order to shut down.
        on_change: is called with the signals whenever they change.
    """

    def __init__(
        self,
        slot: Slot,
        kind: Kind,
        is_ended_by_parent: bool,
        on_change: Callable[[Set[int]], None],
    ) -> None:
        self._slot = slot
        self._kind = kind
        self._is_ended_by_parent = is_ended_by_parent
        self._on_change = on_change
        self._parent_pid = os.getppid()
        self._parent_sentinel: int | None = None
        self._signals: Set[int] = set()
        self._own_handlers: dict[int, Any] = {}
        self._held: set[int] = set()
        self._due: set[int] = set()
        self._set_torch_handlers: Any = None
        self._handler_before_torch: Any = None
        self._is_removed = False
        self._is_stale = False
        self._is_updating = False

    def start(self) -> None:
        """Follows the slot from now on."""
        # A forked worker shares this pipe, and the parent would take its signals for its own.
        signal.set_wakeup_fd(-1)
        _set_handler(DOORBELL, lambda number, frame: self._update())
        self._update()

    def prepare_to_run(self, parent_sentinel: int) -> None:
        """Call this once the worker has read all its arguments, and before it runs its target."""
        self._parent_sentinel = parent_sentinel
        if self._kind is Kind.TORCH:
            self._intercept_torch_handlers()
        self._update()

    def remove(self) -> None:
        """Lowers the shield permanently. Any thread can call this."""
        if not self._is_removed:
            self._is_removed = True
            signal.raise_signal(DOORBELL)

    def restore_after_fork(self) -> None:
        """Gives a child of this worker the worker's own handlers."""
        for number in list(self._own_handlers):
            self._uncover(number)
        _native_module.signal, _native_module.getsignal = _set_handler, _get_handler
        signal.signal(DOORBELL, signal.SIG_DFL)

    def _hold(self, number: int, frame: FrameType | None) -> None:
        """The signal handler. The parent clears the slot before it sends a signal itself."""
        if self._is_removed or number not in self._slot.signals:
            self._due.add(number)
        else:
            self._held.add(number)
            self._slot.held_signal = number
        self._update()

    def _update(self) -> None:
        # A handler can interrupt another. The interrupted one then goes around again.
        self._is_stale = True
        while self._is_stale and not self._is_updating:
            self._is_stale, self._is_updating = False, True
            try:
                self._follow_slot()
            finally:
                self._is_updating = False
        while self._due and not self._is_updating:
            self._deliver(self._due.pop())

    def _follow_slot(self) -> None:
        is_alone = self._is_removed or self._is_orphan()
        signals = set() if is_alone else self._slot.signals
        for number in self._own_handlers.keys() - signals:
            self._uncover(number)
        for number in signals:
            self._cover(number)

        if is_alone or not self._is_ended_by_parent:
            self._due |= self._held - signals
        self._held &= signals

        self._watch_parent(is_shielded=bool(signals))
        self._slot.status = self._status(signals)
        # A worker that is about to die leaves its own workers shielded, so that they end with it.
        if signals != self._signals and not self._due and not self._is_removed:
            self._signals = signals
            self._on_change(signals)

    def _status(self, signals: Set[int]) -> Status:
        if self._is_removed:
            return Status.REMOVED
        if not signals:
            return Status.LOWERED
        if self._own_handler(signal.SIGTERM) == signal.SIG_DFL or self._torch_handles_sigterm():
            return Status.RAISED
        return Status.RAISED_OVER_OWN_HANDLER

    def _cover(self, number: int) -> None:
        handler = _get_handler(number)
        if handler == signal.SIG_IGN:
            self._own_handlers.pop(number, None)
        elif handler != self._hold:
            self._own_handlers[number] = handler or _native_module.SIG_DFL  # None if set natively.
            _set_handler(number, self._hold)
        _native_module.signal, _native_module.getsignal = self._set_own_handler, self._own_handler

    def _uncover(self, number: int) -> None:
        if _get_handler(number) == self._hold:
            _set_handler(number, self._own_handlers[number])
            if number == signal.SIGTERM and self._torch_handles_sigterm():
                self._set_torch_handlers()
        del self._own_handlers[number]

    def _own_handler(self, number: int) -> Any:
        handler = _get_handler(number)
        if handler == self._hold:
            return self._own_handlers[number]
        return handler

    def _set_own_handler(self, number: int, handler: Any) -> Any:
        previous = self._own_handler(number)
        _set_handler(number, handler)
        self._update()
        return previous

    def _deliver(self, number: int) -> None:
        if number == signal.SIGTERM and self._torch_handles_sigterm():
            # PyTorch's handler does this for the parent's signal. Any other end counts as a crash.
            os._exit(0)
        signal.raise_signal(number)

    def _intercept_torch_handlers(self) -> None:
        """PyTorch's worker loop sets a native SIGTERM handler, which would replace the shield."""
        module: Any = sys.modules["torch.utils.data._utils.signal_handling"]
        self._set_torch_handlers = module._set_worker_signal_handlers

        def set_handlers_behind_shield() -> None:
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, DOORBELL])
            self._set_torch_handlers()
            self._handler_before_torch = self._own_handler(signal.SIGTERM)
            if signal.SIGTERM in self._own_handlers:
                _set_handler(signal.SIGTERM, self._hold)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            self._update()

        module._set_worker_signal_handlers = set_handlers_behind_shield

    def _torch_handles_sigterm(self) -> bool:
        """Python does not see a native handler, and goes on reporting the one before it."""
        handler = self._handler_before_torch
        return handler is not None and self._own_handler(signal.SIGTERM) == handler

    def _is_orphan(self) -> bool:
        if os.getppid() != self._parent_pid:
            return True
        # A fork server outlives the process that it serves, so its children must look here.
        if self._parent_sentinel is None or not self._signals:
            return False
        return has_ended(self._parent_sentinel)

    def _watch_parent(self, is_shielded: bool) -> None:
        """Has the kernel signal a shielded worker when the parent's end of the sentinel closes."""
        sentinel = self._parent_sentinel
        if sentinel is None or not (is_shielded or self._signals):
            return
        if not self._slot.is_launched:  # The kernel also signals for each write to this pipe.
            return
        # A loader's worker is of no use without its parent, and may be stuck in native code.
        number = DOORBELL if self._kind is Kind.OTHER else signal.SIGKILL
        with contextlib.suppress(OSError):  # The worker's code may have closed all its files.
            fcntl.fcntl(sentinel, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(sentinel, fcntl.F_SETSIG, number)
            fcntl.fcntl(sentinel, fcntl.F_SETFL, os.O_ASYNC if is_shielded else 0)
