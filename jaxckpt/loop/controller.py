"""Acts on each call of a training loop: goes on, saves, or saves and stops."""

import atexit
import contextlib
import logging
import sys
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping
from signal import Signals
from time import monotonic
from typing import Any, NamedTuple

from jaxckpt.cluster import Cluster, workers
from jaxckpt.cluster.ending import Ending
from jaxckpt.cluster.preemption import SignalWatch, programs_handler
from jaxckpt.cluster.schedule import Schedule, SharedSchedule, is_mutable
from jaxckpt.errors import Preempted, StorageError
from jaxckpt.loop import rescue
from jaxckpt.loop.endings import LastStep, last_step_after
from jaxckpt.loop.last_call import LastCall
from jaxckpt.loop.last_save import LastSave, RescueResult
from jaxckpt.run.saves import SaveArguments, SaveOptions, Saves
from jaxckpt.saving.labels import plain_step
from jaxckpt.saving.watchdog import end_now
from jaxckpt.storage import Location

logger = logging.getLogger("jaxckpt")

DEFAULT_EVERY_SECS = 300.0
_SIGNAL_TOPIC = "leave `with`, or call preempted()"
_SIGNAL_LAG_SECS = 0.25
"""A signal to a whole job can kill a loader's worker, and so raise here, before it arrives here."""
_RETRY_SECS = 0.5


class LoopOptions(NamedTuple):
    """The arguments of `Checkpointer` that say when to save."""

    every_secs: float | None
    every_steps: int | None
    signals: Iterable[int]


class SaveController:
    """Decides when one run saves, and when its loop stops.

    It never refers to its `Checkpointer`, so that one can be collected while a signal is pending.
    """

    def __init__(
        self, run: Location, cluster: Cluster, options: LoopOptions, save_options: SaveOptions
    ) -> None:
        every_secs, every_steps, signals = options
        has_interval = every_secs is not None or every_steps is not None
        if not has_interval and not save_options.read_only:
            every_secs = DEFAULT_EVERY_SECS
        self.watch = SignalWatch(signals, rescue.supervise)
        self._ending = Ending(self.watch, cluster, has_interval)
        self.saves = Saves(run, cluster, self._ending, save_options)
        intervals = (every_secs, every_steps, self._ending, self.saves.background.is_busy)
        if cluster.count == 1:
            self._schedule = Schedule(*intervals)
        else:
            self._schedule = SharedSchedule(*intervals, cluster, self._rescue_together)
        self.saves.on_failure = self._schedule.note_failure
        self._last_call = LastCall(save_options.allow_pickle)
        self._last_save = LastSave(run, self._last_call, self.saves, cluster)
        self._cluster = cluster
        self._run = run
        self._lock = threading.RLock()
        """Held during each call, so that a rescue never runs beside one."""
        self._is_entered = False
        self._has_begun_loop = False
        self._rescue_result: RescueResult | None = None
        self._announced_step: Any = None
        """The step for which `due` has just said yes."""
        self.timeout_secs = cluster.timeout_secs
        self.has_stopped = False
        self.failure_of_rescue: Exception | None = None

    # The calls of the loop.

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        """Goes around each call of the program's that may talk to other hosts.

        It is no sign of life for the supervisor: only calls that can stop the loop count as that.
        """
        self.saves.refuse_call_from_on_saved()
        with self._lock:
            yield

    def maybe_save(self, step: Any, state: Any, metrics: Any, metadata: Any) -> bool:
        self.saves.refuse_call_from_on_saved()  # As in `call`, which is too slow for every step.
        with self._lock:
            self._note_call()
            if not self._has_begun_loop:
                self._begin_loop(step, state, metrics)
            is_due = self._schedule.needs_a_look(step) and self._decide(step)
            if is_due and self._ending.must_end_before(plain_step(step)):
                self.stop()
                return False
            if self.saves.can_write:
                self._last_call.remember(step, state, metrics, metadata)
            if not is_due:
                return False
            return self._save_due_step(SaveArguments(step, state, metrics, metadata))

    def remember(self, step: int, state: Any, metrics: Any, metadata: Any) -> None:
        """Captures a state for a last save, as `maybe_save` does, but starts no save that is due.

        The runner calls it before an evaluation, whose results belong in that step's checkpoint.
        """
        with self.call():
            self._note_call()
            self._last_call.remember(step, state, metrics, metadata)

    def due(self, step: Any) -> bool:
        with self.call():
            self._note_call()
            if not self.watch.is_open:
                self._catch_signals()
            if type(step) is not int and is_mutable(step):
                step = plain_step(step)
            self._last_call.note_question(step)
            self.saves.note_first_step(step)
            has_passed = self._schedule.has_passed(step)
            is_due = self._schedule.needs_a_look(step) and self._decide(step) and not has_passed
            if not is_due:
                self._schedule.refuse(step)
            self._announced_step = plain_step(step) if is_due else None
            return is_due

    def preempted(self) -> bool:
        with self.call():
            self._note_call()
            self._last_call.note_question(None)
            self._ending.is_reported = bool(self._ending.ask_all_hosts(_SIGNAL_TOPIC))
            return self._ending.is_reported

    def request_save(self) -> None:
        self._schedule.is_requested = True

    def save(self, arguments: SaveArguments, *, overwrite: bool) -> None:
        with self.call():
            self._start_save(arguments, overwrite=overwrite, may_fail=False)
            step = plain_step(arguments.step)
            self._last_call.forget_before(step)
            # In `if due(step): save(step, state)`, no other call would ever stop the loop.
            is_announced, self._announced_step = step == self._announced_step, None
            if is_announced and not self._ending.is_reported and self._ending.applies_to(step):
                self._finish_last_save(step)

    def wait(self, *, before_a_save: bool = False) -> None:
        with self.call():
            self.saves.finish()
            self._schedule.write_failed = False
            self.saves.hear(before_a_save=before_a_save)

    def note_restore(self) -> None:
        """A restore or a rewind replaces the state, so the one from before must not be saved."""
        self._last_call.forget()

    def go_on_from(self, step: int) -> None:
        """The loop's state is now that of this checkpoint."""
        self._schedule.go_on_from(step)
        self.saves.go_on_from(step)

    def _note_call(self) -> None:
        self._ending.note_call()
        if self._rescue_result is RescueResult.DONE:  # The other hosts are stopping at that step.
            self.stop()

    def _begin_loop(self, step: Any, state: Any, metrics: Mapping[str, Any] | None) -> None:
        self._catch_signals()
        _unclosed.add(self)
        if self.saves.can_write:
            self.saves.note_first_call(step, state, metrics)
        self._has_begun_loop = True

    def _decide(self, step: Any) -> bool:
        if self._schedule.has_failure_to_hear():
            self.wait(before_a_save=True)
        return self._schedule.is_due(step)

    def _save_due_step(self, arguments: SaveArguments) -> bool:
        """Returns whether a save has started. After a signal, it also stops the loop."""
        step = plain_step(arguments.step)
        self._announced_step = None
        is_last = self._ending.applies_to(step)
        has_started = False
        try:
            # After `migrate` or a resize, the resumed step differs from its checkpoint.
            if not self._schedule.is_resumed_step(step):
                has_started = self._start_save(arguments, overwrite=False, may_fail=True)
                # A signal may have come during the call.
                is_last = has_started and (is_last or self._ending.applies_to(step))
        except StorageError as error:
            if not (is_last and self._cluster.outlives(error)):
                raise
            self._stop_after(step, error)
        else:
            if is_last and not self._finish_last_save(step):
                has_started = False
        self._schedule.pass_over(step)
        return has_started

    def _finish_last_save(self, step: int) -> bool:
        """Waits for the save that a signal asked for, and stops. Returns whether it succeeded."""
        try:
            self.wait()
            self.saves.raise_last_failure()
        except StorageError as error:
            if not self._cluster.outlives(error):
                raise
            self._stop_after(step, error)
            return False
        self._say_saved(step)
        self._stop_after(step, None)
        return True

    def _stop_after(self, step: int, failure: StorageError | None) -> None:
        """Stops the loop, unless other `Checkpointer`s in it have yet to save this step."""
        if self._ending.note_last_save(step, self._schedule.is_first(step)):
            self.stop(failure)
        elif failure:  # It must not cost the others their last saves.
            self.saves.put_off(failure)

    def _start_save(self, arguments: SaveArguments, *, overwrite: bool, may_fail: bool) -> bool:
        self.saves.check_can_write("save")
        self.wait(before_a_save=True)
        self._schedule.begin_save()
        has_started = self.saves.start(arguments, overwrite=overwrite, may_fail=may_fail)
        self._schedule.end_save(plain_step(arguments.step))
        return has_started

    def _say_saved(self, step: int) -> None:
        if self._cluster.index == 0:
            name = Signals(self.watch.signal).name
            logger.warning(
                "Stopping on a signal (%s). Step %d is saved in %s.", name, step, self._run
            )

    # The start and the end of the loop.

    def enter(self) -> None:
        self.saves.is_closed = False
        self._is_entered = True
        self._catch_signals()
        if threading.current_thread() is not threading.main_thread():
            logger.warning("Only the main thread can catch signals: none will lead to a save.")

    def leave(self, error: BaseException | None) -> None:
        """Ends a `with` block, which that exception is leaving."""
        if isinstance(error, Preempted) and error.signal is None:  # The program raised it.
            error.signal = self._ending.preempted(error.step).signal
        try:
            try:
                is_rescued = self._finish(error)
            except Exception:
                if isinstance(error, SystemExit | GeneratorExit | None):
                    raise
                # The failed write is in the log. It must not hide why the caller is leaving.
                is_rescued = False
            if error is None:
                self._report_unseen_signal()
            elif self.failure_of_rescue:
                self.stop()
            elif is_rescued and isinstance(error, Exception):
                # It is most likely a loader's, whose workers got the signal too. A scheduler
                # requeues a job only for the status of a preemption.
                logger.warning("After the signal, the loop raised this.", exc_info=error)
                self.stop()
        finally:
            self._stop_catching_signals()
            self._is_entered = False

    def close(self) -> None:
        if self._is_entered:  # `leave` follows, and deals with signals.
            self._finish(self._last_call.exception_since())
            return
        error = self._last_call.exception_since()
        try:
            self._finish(error)
            if error is None and self._ending.is_in_loop:
                self._report_unseen_signal()
        finally:
            self._stop_catching_signals()

    def abandon(self) -> None:
        """The `Checkpointer` was collected. This may run on any thread, and so takes no lock."""
        if not self.watch.signal or self.has_stopped:  # Otherwise the supervisor goes on.
            _unclosed.discard(self)
            self._stop_catching_signals()
            self._last_save.warn_of_unsaved_steps("the Checkpointer was never closed")

    def save_at_exit(self) -> None:
        """Saves the last step of a program that ends without `close`."""
        if self.watch.signal or not self._last_save.may_be_needed:  # `rescue` deals with a signal.
            return
        with self._lock:
            self.saves.finish()
            # Python tells of an uncaught exception, but not of `sys.exit(1)`. So a host of a pod
            # cannot know that the others are leaving too.
            if hasattr(sys, "last_value") or self._cluster.count > 1:
                self._last_save.warn_of_unsaved_steps("the Checkpointer was never closed")
            else:
                self._last_save.save_at_close()

    def _finish(self, error: BaseException | None) -> bool:
        """Makes the last save, and waits for it. Returns whether a signal led to it."""
        self.saves.refuse_call_from_on_saved()
        last_step = last_step_after(error, is_saved=not self._last_save.may_be_needed)
        is_rescued = last_step is LastStep.RESCUE and self.save_before_leaving()
        with self._lock:
            try:
                self.saves.finish()
                if last_step is LastStep.SAVE:
                    self._last_save.save_at_close()
                elif last_step is LastStep.RESCUE and not self.watch.signal:
                    reason = f"the loop ended with {type(error).__name__}"
                    self._last_save.warn_of_unsaved_steps(reason)
            finally:
                _unclosed.discard(self)
                self._last_call.forget()
                self.saves.close()
                self._schedule.close()
            self.wait()
            self.saves.raise_last_failure()
        return is_rescued

    def _report_unseen_signal(self) -> None:
        """A signal that no call has reported would otherwise be lost."""
        with self._lock:
            if self._ending.is_reported and not self.leaves_exit_to_handler:
                return
            number = self._ending.ask_all_hosts(_SIGNAL_TOPIC)
            if number and not self._ending.hands_over(number):
                self.stop()

    def _catch_signals(self) -> None:
        if self._is_entered:
            self._ending.start(is_in_with=True)
        elif self.saves.can_write and not self.watch.is_open:
            self._ending.start(is_in_with=False)
        if self.watch.is_open and self not in rescue.loops:
            rescue.loops.append(self)
            self._schedule.listen()

    def _stop_catching_signals(self) -> None:
        self._has_begun_loop = False
        if self in rescue.loops:
            rescue.loops.remove(self)
        for other in _catching_signals():
            if self.watch.signal and other._ending.is_left_over_beside(self._ending):
                # It is from an earlier loop, and got the signal too. Its supervisor must not end a
                # program that has dealt with the signal.
                other._note_stop(goes_on=False)
        self._ending.stop()

    # Stopping on a signal. The supervisor in `rescue` calls these too.

    @property
    def called_at(self) -> float:
        return self._ending.called_at

    @property
    def is_writing(self) -> bool:
        return self.saves.is_writing

    @property
    def is_rescued(self) -> bool:
        return self._rescue_result is RescueResult.DONE

    @property
    def leaves_exit_to_handler(self) -> bool:
        """Whether the program has a handler of its own, and no `with` has promised `Preempted`."""
        has_handler = programs_handler(self.watch.signal) is not None
        return has_handler and not any(each._is_entered for each in _catching_signals())

    def stop(self, failure: Exception | None = None) -> None:
        """Calls the program's handler, if it has one, and raises unless the exit is left to it."""
        number, failure = self.watch.signal, failure or self.failure_of_rescue
        handler = programs_handler(number)
        handler_owns_exit = self.leaves_exit_to_handler and not failure
        preempted = None if handler_owns_exit else self._ending.preempted(self.saves.newest)
        for each in {self, *_catching_signals()}:
            each._note_stop(goes_on=handler_owns_exit)
        if handler and not failure:
            try:
                handler(number, sys._getframe())
            except BaseException:  # Most likely `sys.exit`. The program may wait for its workers.
                workers.release()
                raise
        if preempted:
            rescue.guard_against_hung_pool()
            raise failure or preempted

    def _note_stop(self, goes_on: bool) -> None:
        self._rescue_result, self.failure_of_rescue = None, None
        if goes_on:
            self._ending.forget_signal()
        elif self.watch.signal:
            self.has_stopped = True
            if not self._is_entered:  # Nothing else would give the signal back to the program.
                self._stop_catching_signals()

    def rescue(self) -> RescueResult:
        """Saves the last call's state from any thread, unless some host is inside a call."""
        if self.is_rescued:
            return RescueResult.DONE
        if self._cluster.count == 1:
            self._rescue_together(self._cluster)
        else:
            self._schedule.sound_alarm()  # Each host's listener then calls `_rescue_together`.
        return self._rescue_result or RescueResult.BUSY

    def save_before_leaving(self) -> bool:
        """Rescues the last step while an exception propagates, if a signal has come.

        The other hosts may hang in their next step, so this cannot wait for their main threads.
        """
        if not self._last_call.has_capture:
            return False
        if self.watch.is_open and not self.watch.signal:
            time.sleep(_SIGNAL_LAG_SECS)
        if not self.watch.signal:
            return False
        deadline = monotonic() + rescue.QUIET_SECS
        while self.rescue() is RescueResult.BUSY and monotonic() < deadline:
            time.sleep(_RETRY_SECS)
        if not self.is_rescued:
            self._last_save.warn_of_unsaved_steps("some host no longer has all of it")
            if self._cluster.count > 1:
                rescue.guard_against_waiting_for_hosts()
        return self.is_rescued

    def _rescue_together(self, channel: Cluster) -> None:
        has_lock = self._lock.acquire(blocking=False)
        try:
            number, is_rescued = channel.together(
                "say who got a signal",
                lambda: [self.watch.signal, self.is_rescued],
                lambda reports: [max(column) for column in zip(*reports, strict=True)],
            )
            if not number or is_rescued:
                return
            try:
                result = self._last_save.rescue(channel, is_idle=has_lock)
            except Exception as error:  # The main thread raises it.
                self.failure_of_rescue, result = error, RescueResult.DONE
            if result is RescueResult.DONE:
                self._ending.agree_on(number)
                if self.saves.newest is not None and not self.failure_of_rescue:
                    self._say_saved(self.saves.newest)
            self._rescue_result = result
        finally:
            if has_lock:
                self._lock.release()
        if self.is_rescued and self._cluster.count > 1:
            rescue.supervise()  # This host may have got no signal of its own.


def _catching_signals() -> list[SaveController]:
    return [each for each in list(rescue.loops) if isinstance(each, SaveController)]


_unclosed: weakref.WeakSet[SaveController] = weakref.WeakSet()
"""The controllers whose loops have begun."""


@atexit.register
def _save_unclosed() -> None:
    for controller in list(_unclosed):
        try:
            controller.save_at_exit()
        except Exception as error:
            logger.error("The last save failed. %s: %s", type(error).__name__, error)
            end_now(1)  # An `atexit` handler has no other way to set the exit status.
