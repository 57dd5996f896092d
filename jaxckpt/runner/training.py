"""The trainer's loop: resume, step, report, evaluate, save."""

import functools
import time
from collections.abc import Mapping
from typing import Any

import jax
from absl import flags
from absl.app import UsageError

from jaxckpt.cluster import Cluster
from jaxckpt.errors import Preempted
from jaxckpt.functions import info
from jaxckpt.run.saves import Saved
from jaxckpt.runner.checkpoint_flags import checkpointer_from_flags
from jaxckpt.runner.console import describe_cost, say, show_progress
from jaxckpt.runner.experiment import Experiment
from jaxckpt.runner.record import Record, read_record
from jaxckpt.runner.results import Interrupted, best_metric_name, best_mode, evaluate, to_numbers
from jaxckpt.runner.settings import (
    TRAINER_FLAGS,
    CommandLine,
    Settings,
    agree,
    check_same_config,
    inherit,
    say_changes,
)
from jaxckpt.runner.start_up import StartUp
from jaxckpt.runner.warm_start import warm_start
from jaxckpt.storage import locate
from jaxckpt.text import counted
from jaxckpt.trackers.group import TrackerGroup
from jaxckpt.trackers.values import named_values

FLAGS = flags.FLAGS


def train(kind: type[Experiment[Any]], command_line: CommandLine, start_up: StartUp) -> None:
    started = time.monotonic()
    record, settings = _decide_settings(kind, command_line)
    trainer = _Trainer(kind, settings)

    def say_cost() -> None:
        cost, secs = trainer.checkpointer.cost, time.monotonic() - started
        say(describe_cost(cost.saves, cost.bytes, cost.blocked_secs, secs))

    try:
        with start_up.handing_over_to(trainer.checkpointer):
            trained = trainer.run(record)
    except Preempted:
        say_cost()
        raise
    if trained:
        say(f"finished at step {FLAGS.max_steps}")
        say_cost()


def _decide_settings(
    kind: type[Experiment[Any]], command_line: CommandLine
) -> tuple[Record | None, Settings]:
    """Returns the record of the run's newest checkpoint, and this job's settings."""
    hosts = Cluster.of_job(FLAGS.host_timeout)
    record = read_record(kind, hosts)
    earlier = record.given if record else {}
    settings = agree(hosts, inherit(kind, command_line, earlier, TRAINER_FLAGS, record))
    if record:
        say_changes(record.settings, settings)
        if record.step >= FLAGS.max_steps:
            check_same_config(record, settings)
    return record, settings


class _Trainer:
    """One job's training, from its resume to its last step."""

    def __init__(self, kind: type[Experiment[Any]], settings: Settings) -> None:
        self.checkpointer = checkpointer_from_flags(
            best_metric=best_metric_name(kind),
            best_mode=best_mode(kind),
            replicated=kind.replicated,
            on_saved=self._flush_after_save,
        )
        self._kind = kind
        self._hosts = Cluster.of_job(FLAGS.host_timeout)
        self._folder = locate(FLAGS.checkpoint_dir)
        self._settings = settings
        self._experiment: Experiment[Any]
        self._trackers: TrackerGroup
        self._state: Any = None
        self._step = 0
        self._flushed_step = 0

    def run(self, record: Record | None) -> bool:
        """Returns whether there was anything left to do."""
        self._experiment = self._kind(FLAGS.config, seed=FLAGS.seed, max_steps=FLAGS.max_steps)
        owes_evaluation = self._resume(record)
        if self._step >= FLAGS.max_steps and not owes_evaluation:
            say(f"{self._folder} is finished, at step {self._step}; raise --max_steps to go on")
            return False
        self._trackers = TrackerGroup(
            FLAGS.tracker, FLAGS.checkpoint_dir, step=self._step, config=self._settings.plain
        )
        with self._trackers:
            if owes_evaluation:
                self._evaluate_and_save({}, is_saved=True)
            self._loop()
        return True

    def _resume(self, record: Record | None) -> bool:
        """Returns whether the evaluation of this step was cut short."""
        resume = functools.partial(self.checkpointer.resume, init=self._experiment.init)
        if FLAGS.init_from and not self.checkpointer.steps():
            # Later jobs have the fresh state as their template, so the run must start from it too.
            fresh = self._experiment.init()
            warm = functools.partial(warm_start, self._experiment, fresh, self._hosts)
            resume = functools.partial(self.checkpointer.resume, fresh, init=warm)
        if record and record.step >= FLAGS.max_steps and not record.owes_evaluation:
            # A job that trains nothing has no use for each host's own values.
            self._state, self._step = resume(on_resize="first")
            if self._step != record.step:  # That checkpoint was damaged, so there may be work left.
                self._state = None  # The devices may have no room for two states.
                self._state, self._step = resume(on_resize=FLAGS.on_resize)
        else:
            self._state, self._step = resume(on_resize=FLAGS.on_resize)
        if self._step == 0:
            say(f"starting a new run in {self._folder}, on {_describe_devices()}")
            return False
        say(f"resumed from step {self._step} of {self._folder}, on {_describe_devices()}")
        owes_evaluation = self._hosts.from_host_0(
            "ask whether the step is evaluated",
            lambda: info(FLAGS.checkpoint_dir, step=self._step).metadata.get("owes_evaluation"),
        )
        return bool(owes_evaluation and FLAGS.eval_interval)

    def _loop(self) -> None:
        last, log_every, eval_every = FLAGS.max_steps, FLAGS.log_interval, FLAGS.eval_interval
        metrics: dict[str, Any] = {}
        with show_progress(self._step, last) as progress:
            while self._step < last:
                earlier, metrics = metrics, self._take_step()
                _wait_for(earlier)
                progress.advance()
                if _is_due(self._step, log_every, last):
                    numbers = to_numbers(metrics, self._hosts)
                    self._trackers.log(numbers, step=self._step)
                    progress.show(self._step, numbers)
                if _is_due(self._step, eval_every, last):
                    self._evaluate_and_save(metrics)
                elif self._step == last:
                    self._save(metrics)
                else:
                    self._maybe_save(metrics)

    def _take_step(self) -> dict[str, Any]:
        """Returns the step's metrics by their names. They stay on the devices."""
        result = self._experiment.step(self._state, self._step)
        if not (isinstance(result, tuple) and len(result) == 2 and hasattr(result[1], "items")):
            raise UsageError("step() must return the new state and a dict of metrics")
        self._state, metrics = result
        self._step += 1
        return named_values(metrics)

    def _evaluate_and_save(self, metrics: dict[str, Any], *, is_saved: bool = False) -> None:
        checkpointer, step = self.checkpointer, self._step
        # A signal during a long evaluation then saves this step, without waiting for the scores.
        metadata = self._metadata(owes_evaluation=True)
        checkpointer._controller.remember(step, self._state, metrics, metadata)
        scores, failure = self._try_to_evaluate()
        metrics = metrics | (scores or {})
        is_last, is_cut_short = step >= FLAGS.max_steps, scores is None
        # Only a saved step can be the best one.
        if not (is_last or is_cut_short or self._kind.best_metric):
            self._maybe_save(metrics)
            return
        # A saved step can differ from the state restored from it, on another number of hosts.
        self._save(metrics, owes_evaluation=is_cut_short, overwrite=is_saved)
        if failure is not None:
            checkpointer.wait()
            say(f"The evaluation failed. Step {step} is saved in {self._folder}.")
            raise failure
        if is_cut_short or (checkpointer.preempted() and not is_last):
            checkpointer.wait()
            say(f"Stopping on a signal. Step {step} is saved in {self._folder}.")
            raise Preempted(step=step)

    def _try_to_evaluate(self) -> tuple[dict[str, float] | None, Exception | None]:
        """Returns the scores, or None if a signal came or it failed; and the failure."""
        try:
            scores = evaluate(
                self._experiment,
                self._state,
                self._step,
                self._folder,
                self._trackers,
                self._hosts,
                self.checkpointer.preempted,
            )
        except Interrupted:
            return None, None
        except Exception as error:
            # A mistake in the evaluation must not cost the training. A save needs every host.
            if self._hosts.count > 1 and not isinstance(error, UsageError):
                raise
            return None, error
        return scores, None

    def _maybe_save(self, metrics: dict[str, Any]) -> None:
        if self.checkpointer.due(self._step):
            self._flush()
        metadata = self._metadata(owes_evaluation=False)
        self.checkpointer.maybe_save(self._step, self._state, metrics=metrics, metadata=metadata)

    def _save(
        self, metrics: dict[str, Any], *, owes_evaluation: bool = False, overwrite: bool = False
    ) -> None:
        self._flush()
        metadata = self._metadata(owes_evaluation=owes_evaluation)
        self.checkpointer.save(
            self._step, self._state, metrics=metrics, metadata=metadata, overwrite=overwrite
        )

    def _metadata(self, *, owes_evaluation: bool) -> dict[str, Any]:
        return {
            "settings": self._settings.plain,
            "given": self._settings.given,
            "owes_evaluation": owes_evaluation,
        }

    def _flush(self) -> None:
        """A resume replays only later steps, so the curve must be stored up to the saved one."""
        self._trackers.flush()
        self._flushed_step = self._step

    def _flush_after_save(self, saved: Saved) -> None:
        """Covers the save that follows a signal while the loop hangs, and so cannot flush."""
        if saved.step > self._flushed_step:
            self._trackers.flush_unless_busy()


def _is_due(step: int, interval: int, last: int) -> bool:
    return interval > 0 and (step % interval == 0 or step == last)


def _wait_for(metrics: Mapping[str, Any]) -> None:
    """Keeps the host one step ahead of the devices: further, and a preemption waits for them."""
    for leaf in jax.tree.leaves(metrics):
        if isinstance(leaf, jax.Array) and not leaf.is_deleted():
            leaf.block_until_ready()
            return


def _describe_devices() -> str:
    devices, hosts = jax.device_count(), jax.process_count()
    text = counted(devices, f"{jax.default_backend()} device")
    return text if hosts == 1 else f"{text} of {hosts} hosts"
