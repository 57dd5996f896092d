"""The evaluator job: follows a run, judges each new step, and keeps the best."""

import contextlib
import logging
import math
import time
from typing import Any

from absl import flags

from jaxckpt.checkpointer import Checkpointer
from jaxckpt.cluster import Cluster
from jaxckpt.errors import CorruptError, NotFoundError, Preempted
from jaxckpt.functions import info
from jaxckpt.runner.best import BestStep
from jaxckpt.runner.checkpoint_flags import checkpointer_from_flags
from jaxckpt.runner.config import plain_settings
from jaxckpt.runner.console import say, say_differences
from jaxckpt.runner.experiment import Experiment
from jaxckpt.runner.results import Interrupted, evaluate
from jaxckpt.runner.start_up import StartUp
from jaxckpt.runner.watchlist import Watchlist
from jaxckpt.storage import locate
from jaxckpt.trackers.group import TrackerGroup

FLAGS = flags.FLAGS


def evaluate_run(kind: type[Experiment[Any]], start_up: StartUp) -> None:
    run = checkpointer_from_flags(read_only=True, replicated=kind.replicated)
    with start_up.handing_over_to(run):
        try:
            _Evaluator(kind, run).follow()
        except Interrupted:
            say("preempted; a restart goes on with the first step that is not evaluated")
            raise Preempted from None


class _Evaluator:
    def __init__(self, kind: type[Experiment[Any]], run: Checkpointer) -> None:
        self._run = run
        self._hosts = Cluster.of_job(FLAGS.host_timeout)
        self._folder = locate(FLAGS.checkpoint_dir)
        self._settings = plain_settings(FLAGS.config, seed=FLAGS.seed)
        self._experiment = kind(FLAGS.config, seed=FLAGS.seed, max_steps=FLAGS.max_steps)
        # Only host 0 uses it, and tells the others.
        self._watchlist = Watchlist(self._folder)
        self._best = BestStep(self._folder / "best", kind, self._hosts)
        self._has_compared_settings = False

    def follow(self) -> None:
        done = self._hosts.from_host_0("read what is evaluated", self._watchlist.open)
        say(f"following {self._folder}" + (f", evaluated up to step {done}" if done else ""))
        state = self._experiment.init()
        with TrackerGroup(
            FLAGS.tracker, FLAGS.checkpoint_dir, job="eval", step=done, config=self._settings
        ) as trackers:
            while (step := self._wait_for_step()) is not None:
                if step <= done:
                    say(f"the run has gone back to step {step}")
                    trackers.resume(max(step - 1, 0))
                state = self._judge(step, state, trackers)
                # Remembered last: a kill before this repeats the evaluation, and loses nothing.
                trackers.flush()
                self._hosts.from_host_0("remember the step", self._watchlist.mark_done)
                done = step
        say(f"the run's last step, {done}, is evaluated")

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

    def _judge(self, step: int, like: Any, trackers: TrackerGroup) -> Any:
        """Evaluates `step`, and returns its state as the next template."""
        if not self._has_compared_settings:
            self._has_compared_settings = True
            self._hosts.from_host_0("compare the settings", self._compare_settings)
        try:
            restored = self._run.restore(like, step=step)
        except NotFoundError:
            restored = None
        except CorruptError as error:
            if self._hosts.from_host_0("judge the damage", self._watchlist.next_is_last):
                raise
            say(f"passing over step {step}: {error}", logging.WARNING)
            return like
        if restored is None:
            say(f"step {step} was deleted before its turn; a larger --keep gives more time")
            return like
        state = restored.state
        scores = evaluate(
            self._experiment, state, step, self._folder, trackers, self._run.preempted
        )
        self._best.offer(restored, scores)
        return state

    def _compare_settings(self) -> None:
        with contextlib.suppress(NotFoundError, CorruptError):
            saved = info(FLAGS.checkpoint_dir).metadata
            say_differences(saved, self._settings, but="max_steps")
