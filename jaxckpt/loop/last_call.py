"""Remembers the arguments of the latest `maybe_save`, for a last save."""

import contextlib
import os
import sys
import weakref
from typing import Any

from jaxckpt.loop.capture import CaptureLost, Capturer, Node, TimeBudget, lost, rebuild
from jaxckpt.run.saves import SaveArguments
from jaxckpt.saving.labels import plain_step

_NO_STATE = lost("its state was None")
_IS_HANDLED = "_jaxckpt_is_handled"
"""Marks an exception in whose `except` block the loop runs. Holding it would keep arrays alive."""


class LastCall:
    """The captured arguments of the latest `maybe_save`."""

    def __init__(self, allow_pickle: bool) -> None:
        self._states = Capturer(TimeBudget(), allow_pickle=allow_pickle)
        self._labels = Capturer(TimeBudget(), holds_small_arrays=True)
        self._captured: tuple[Node, Node, Node, Node] | None = None
        self.was_asked = False
        """Whether the loop has asked `due` or `preempted` since its latest `maybe_save`."""
        self.step_asked_about: int | None = None
        _instances.add(self)

    @property
    def has_capture(self) -> bool:
        """Whether there has been a call since `forget`. This is the same on all hosts."""
        return self._captured is not None

    @property
    def known_step(self) -> int | None:
        """The step, if it was given as a Python int. Reading any other may wait for a device."""
        step = self._captured[0] if self._captured else None
        return step if type(step) is int else None

    def remember(self, step: Any, state: Any, metrics: Any, metadata: Any) -> None:
        self._captured = None  # First, so that two copies of large arrays are never held.
        if (error := sys.exception()) is not None:
            vars(error)[_IS_HANDLED] = True
        self.was_asked, self.step_asked_about = False, None
        capture_label = self._labels.capture
        # A loop that has asked `due` may pass None for a state that it has not gathered.
        captured_state = _NO_STATE if state is None else self._states.capture(state)
        self._captured = (
            step if type(step) is int else capture_label(step),
            captured_state,
            None if metrics is None else capture_label(metrics),
            None if metadata is None else capture_label(metadata),
        )

    def note_question(self, step: Any) -> None:
        """Records a call of `due` for that step, or of `preempted` for None."""
        self.was_asked = True
        if type(step) is int:
            self.step_asked_about = step

    def exception_since(self) -> BaseException | None:
        """Returns the exception that is propagating, unless it only marks the end of the data."""
        error = sys.exception()
        if isinstance(error, StopIteration) or hasattr(error, _IS_HANDLED):
            return None
        return error

    def forget(self) -> None:
        self._captured = self.step_asked_about = None

    def forget_before(self, saved_step: int) -> None:
        """Drops a capture that is older than that step, as saving it would be a conflict."""
        self.step_asked_about = None
        step = self.step()
        if step is None or step < saved_step:
            self.forget()

    def step(self) -> int | None:
        """None if there was no call, or if its step was donated or is no step."""
        if self._captured is not None:
            with contextlib.suppress(CaptureLost, TypeError, ValueError):
                return plain_step(rebuild(self._captured[0]).tree)
        return None

    def recall(self) -> SaveArguments:
        """Raises `CaptureLost` if the state is gone. Metrics that are gone are left out."""
        assert self._captured is not None
        step, state, metrics, metadata = self._captured
        tree, held_states = rebuild(state)
        return SaveArguments(
            rebuild(step).tree, tree, _what_is_left(metrics), _what_is_left(metadata), held_states
        )


def _what_is_left(labels: Node) -> Any:
    if type(labels) is not dict:
        with contextlib.suppress(CaptureLost):
            return rebuild(labels).tree
        return None
    left = {}
    for name, node in labels.items():
        with contextlib.suppress(CaptureLost):
            left[name] = rebuild(node).tree
    return left


_instances: weakref.WeakSet[LastCall] = weakref.WeakSet()


def _forget_in_child() -> None:
    """A forked child that leaves the parent's `with` must not save the parent's step."""
    for each in _instances:
        each.forget()


os.register_at_fork(after_in_child=_forget_in_child)
