"""The evaluator job: follows a run, judges each new step, and keeps the best."""

import contextlib
import copy
import logging
import math
import time
from typing import Any

from absl import flags

from jaxckpt.checkpointer import Checkpointer
from jaxckpt.cluster import Cluster
from jaxckpt.errors import CorruptError, NotFoundError, Preempted
from jaxckpt.restoring.fresh import FreshState
from jaxckpt.runner.best import BestStep
from jaxckpt.runner.checkpoint_flags import checkpointer_from_flags
from jaxckpt.runner.console import say
from jaxckpt.runner.experiment import Experiment
from jaxckpt.runner.record import read_record
from jaxckpt.runner.results import Interrupted, evaluate
from jaxckpt.runner.settings import (
    CommandLine,
    Settings,
    agree,
    inherit,
    inherit_flag,
    say_changes,
)
from jaxckpt.runner.start_up import StartUp
from jaxckpt.runner.watchlist import Watchlist
from jaxckpt.storage import locate
from jaxckpt.trackers.group import TrackerGroup

FLAGS = flags.FLAGS

_EVALUATOR_FLAGS = ("seed", "max_steps", "tracker", "eval_timeout")


def evaluate_run(kind: type[Experiment[Any]], command_line: CommandLine, start_up: StartUp) -> None:
    run = checkpointer_from_flags(read_only=True, replicated=kind.replicated)
    with start_up.handing_over_to(run):
        try:
            _Evaluator(kind, command_line, run).follow()
        except Interrupted:
            say("preempted; a restart goes on with the first step that is not evaluated")
            raise Preempted from None


class _Evaluator:
    """Judges each step with the settings that it was trained with, but for the evaluator's own.

    So the experiment is built only once there is a step, and again when the settings change.
    """

    def __init__(
        self, kind: type[Experiment[Any]], command_line: CommandLine, run: Checkpointer
    ) -> None:
        self._kind = kind
        self._command_line = command_line
        self._run = run
        self._hosts = Cluster.of_job(FLAGS.host_timeout)
        self._folder = locate(FLAGS.checkpoint_dir)
        # Only host 0 uses it, and tells the others.
        self._watchlist = Watchlist(self._folder)
        self._best = BestStep(self._folder / "best", kind, self._hosts)
        self._parsed_config = FLAGS.config
        self._own_given: dict[str, Any] = {}
        self._settings: Settings | None = None
        self._experiment: Experiment[Any]
        self._fresh: FreshState | None = None
        """The template of the next step, whose arrays are let go before that is read."""

    def follow(self) -> None:
        done, self._own_given = self._hosts.from_host_0(
            "read what is evaluated", lambda: (self._watchlist.open(), self._watchlist.given)
        )
        # The other settings wait for the first step, but this one limits that wait.
        inherit_flag("eval_timeout", self._own_given)
        say(f"following {self._folder}" + (f", evaluated up to step {done}" if done else ""))
        with contextlib.ExitStack() as stack:
            trackers = None
            while (step := self._wait_for_step()) is not None:
                settings = self._prepare_for(step)
                if trackers is None:
                    trackers = stack.enter_context(self._open_trackers(done, settings))
                if step <= done:
                    say(f"the run has gone back to step {step}")
                    trackers.resume(max(step - 1, 0))
                self._judge(step, trackers)
                # Remembered last: a kill before this repeats the evaluation, and loses nothing.
                trackers.flush()
                self._hosts.from_host_0(
                    "remember the step", lambda: self._watchlist.mark_done(self._own_given)
                )
                done = step
        say(f"the run's last step, {done}, is evaluated")

    def _open_trackers(self, step: int, settings: Settings) -> TrackerGroup:
        return TrackerGroup(
            FLAGS.tracker, FLAGS.checkpoint_dir, job="eval", step=step, config=settings.plain
        )

    def _prepare_for(self, step: int) -> Settings:
        """Takes on the settings of `step`, and builds the experiment if they are new."""
        record = read_record(self._kind, self._hosts, step)
        trainers = dict(record.given) if record else {}
        trainers.pop("tracker", None)  # Each of the two jobs reports where it was told to.
        FLAGS["config"].value = copy.deepcopy(self._parsed_config)
        earlier = trainers | self._own_given
        settings = inherit(self._kind, self._command_line, earlier, _EVALUATOR_FLAGS, record)
        settings = agree(self._hosts, settings)
        if self._settings is not None and repr(settings.given) == repr(self._settings.given):
            return settings
        self._settings = settings
        # --max_steps only tells this one job where to stop, and the seed is always the trainer's.
        not_own = {"seed", "max_steps", *settings.inherited} - self._own_given.keys()
        self._own_given = {
            name: value
            for name, value in settings.given.items()
            if name not in not_own and repr(trainers.get(name, ...)) != repr(value)
        }
        if record:
            say_changes(record.settings, settings, but="max_steps")
        self._fresh = None  # The devices may have no room for two states.
        self._experiment = self._kind(FLAGS.config, seed=FLAGS.seed, max_steps=FLAGS.max_steps)
        return settings

    def _wait_for_step(self) -> int | None:
        """The next step to evaluate, or None after the run's last."""
        started = time.monotonic()
        # Unless told otherwise, the run ends where the trainer means it to.
        last_step = FLAGS.max_steps if FLAGS["max_steps"].present else None

        def look() -> tuple[int | None, bool]:
            step = self._watchlist.next_step()
            is_over = step is None and self._watchlist.has_reached(last_step)
            patience = math.inf if FLAGS.eval_timeout is None else FLAGS.eval_timeout
            if step is None and not is_over and time.monotonic() - started >= patience:
                raise NotFoundError(f"no new step came to {self._folder} in {patience:g} s")
            return step, is_over

        while not self._run.preempted():
            step, is_over = self._hosts.from_host_0("look for a new step", look)
            if step is not None or is_over:
                return None if is_over else int(step)
            # Listing a bucket costs money.
            time.sleep(0.2 if self._folder.local_path else 2)
        raise Interrupted

    def _judge(self, step: int, trackers: TrackerGroup) -> None:
        """Evaluates `step`, and keeps its state as the next template."""
        fresh, self._fresh = self._fresh or FreshState(self._experiment.init), None
        fresh.state()  # Here, so that its errors are not taken for the checkpoint's.
        try:
            restored = self._run.restore(fresh, step=step)
        except NotFoundError:
            restored = None
        except CorruptError as error:
            if self._hosts.from_host_0("judge the damage", self._watchlist.next_is_last):
                raise
            say(f"passing over step {step}: {error}", logging.WARNING)
            return
        if restored is None:
            say(f"step {step} was deleted before its turn; a larger --keep gives more time")
            return
        state: Any = restored.state
        self._fresh = FreshState(self._experiment.init, state)
        scores = evaluate(
            self._experiment, state, step, self._folder, trackers, self._hosts, self._run.preempted
        )
        self._best.offer(restored, scores)
