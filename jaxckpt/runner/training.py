"""The trainer's loop: resume, step, report, evaluate, save."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from absl import flags
from absl.app import UsageError

from jaxckpt.checkpointer import Checkpointer
from jaxckpt.cluster import Cluster
from jaxckpt.errors import CheckpointError, MismatchError, NotFoundError, Preempted
from jaxckpt.functions import info
from jaxckpt.runner.checkpoint_flags import checkpointer_from_flags, memory_options
from jaxckpt.runner.config import plain_settings
from jaxckpt.runner.console import describe_cost, say, say_differences, show_progress
from jaxckpt.runner.experiment import Experiment
from jaxckpt.runner.results import Interrupted, best_metric_name, evaluate, to_numbers
from jaxckpt.runner.start_up import StartUp
from jaxckpt.storage import locate
from jaxckpt.text import counted
from jaxckpt.trackers.group import TrackerGroup

FLAGS = flags.FLAGS


def train(kind: type[Experiment[Any]], start_up: StartUp) -> None:
    started = time.monotonic()
    checkpointer = checkpointer_from_flags(
        best_metric=best_metric_name(kind), best_mode=kind.best_mode, replicated=kind.replicated
    )

    def say_cost() -> None:
        cost, secs = checkpointer.cost, time.monotonic() - started
        say(describe_cost(cost.saves, cost.bytes, cost.blocked_secs, secs))

    try:
        with start_up.handing_over_to(checkpointer):
            trained = _Trainer(kind, checkpointer).run()
    except Preempted:
        say_cost()
        raise
    if trained:
        say(f"finished at step {FLAGS.max_steps}")
        say_cost()


class _Trainer:
    def __init__(self, kind: type[Experiment[Any]], checkpointer: Checkpointer) -> None:
        self._checkpointer = checkpointer
        self._folder = locate(FLAGS.checkpoint_dir)
        self._settings = plain_settings(FLAGS.config, seed=FLAGS.seed, max_steps=FLAGS.max_steps)
        self._experiment = kind(FLAGS.config, seed=FLAGS.seed, max_steps=FLAGS.max_steps)
        self._state: Any = None
        self._step = 0

    def run(self) -> bool:
        """Returns whether there was anything left to do."""
        owes_evaluation = self._resume()
        if self._step >= FLAGS.max_steps and not owes_evaluation:
            say(f"{self._folder} is finished, at step {self._step}; raise --max_steps to go on")
            return False
        with TrackerGroup(
            FLAGS.tracker, FLAGS.checkpoint_dir, step=self._step, config=self._settings
        ) as trackers:
            if owes_evaluation:
                self._finish_step({}, trackers, with_evaluation=True, is_saved=True)
            self._loop(trackers)
        return True

    def _resume(self) -> bool:
        """Returns whether the evaluation of this step was cut short."""
        fresh = self._experiment.init()
        warm = functools.partial(_warm_start, self._experiment, fresh) if FLAGS.init_from else None
        try:
            self._state, self._step = self._checkpointer.resume(fresh, init=warm)
        except MismatchError:
            # A changed setting is the usual cause.
            with contextlib.suppress(CheckpointError):
                say_differences(info(FLAGS.checkpoint_dir).metadata, self._settings)
            raise
        if self._step == 0:
            say(f"starting a new run in {self._folder}, on {_describe_devices()}")
            return False
        say(f"resumed from step {self._step} of {self._folder}, on {_describe_devices()}")
        saved = Cluster.of_job(FLAGS.host_timeout).from_host_0(
            "read the saved settings", lambda: info(FLAGS.checkpoint_dir, step=self._step).metadata
        )
        say_differences(saved, self._settings)
        return bool(saved.get("owes_evaluation") and FLAGS.eval_interval)

    def _loop(self, trackers: TrackerGroup) -> None:
        last, log_every, eval_every = FLAGS.max_steps, FLAGS.log_interval, FLAGS.eval_interval
        metrics: Mapping[str, Any] = {}
        with show_progress(self._step, last) as progress:
            while self._step < last:
                earlier = metrics
                result = self._experiment.step(self._state, self._step)
                if not (isinstance(result, tuple) and len(result) == 2):
                    raise UsageError("step() must return the new state and a dict of metrics")
                self._state, metrics = result
                self._step += 1
                _wait_for(earlier)
                progress.advance()
                if _is_due(self._step, log_every, last):
                    numbers = to_numbers(metrics)
                    trackers.log(numbers, step=self._step)
                    progress.show(self._step, numbers)
                self._finish_step(metrics, trackers, _is_due(self._step, eval_every, last))

    def _finish_step(
        self,
        metrics: Mapping[str, Any],
        trackers: TrackerGroup,
        with_evaluation: bool,
        is_saved: bool = False,
    ) -> None:
        checkpointer, step, state = self._checkpointer, self._step, self._state
        scores: dict[str, float] = {}
        cut_short, failure = False, None
        if with_evaluation:
            try:
                scores = evaluate(
                    self._experiment, state, step, self._folder, trackers, checkpointer.preempted
                )
            except Interrupted:
                cut_short = True
            except Exception as error:
                # A mistake in the evaluation must not cost the training. A save needs every host.
                if jax.process_count() > 1 and not isinstance(error, UsageError):
                    raise
                cut_short, failure = True, error

        def before_save() -> dict[str, float]:
            # A resume replays only later steps, so the curve must be stored up to this one.
            trackers.flush()
            return to_numbers(metrics) | scores

        metadata = {"settings": self._settings, "owes_evaluation": cut_short}
        is_last = step >= FLAGS.max_steps
        # Only a saved step can be the best one.
        if not (is_last or cut_short or (scores and self._experiment.best_metric)):
            checkpointer.maybe_save(step, state, metrics=_OnDemand(before_save), metadata=metadata)
            return
        # A saved step can differ from the state restored from it, on another number of hosts.
        checkpointer.save(step, state, metrics=before_save(), metadata=metadata, overwrite=is_saved)
        if failure is not None:
            checkpointer.wait()
            say(f"The evaluation failed. Step {step} is saved in {self._folder}.")
            raise failure
        if cut_short or (checkpointer.preempted() and not is_last):
            checkpointer.wait()
            say(f"Stopping on a signal. Step {step} is saved in {self._folder}.")
            raise Preempted(step=step)


class _OnDemand(Mapping[str, float]):
    """Metrics that are made when they are first read, which `maybe_save` does only to save."""

    def __init__(self, make: Callable[[], Mapping[str, float]]) -> None:
        self._make = make

    @functools.cached_property
    def _metrics(self) -> Mapping[str, float]:
        return self._make()

    def __getitem__(self, name: str) -> float:
        return self._metrics[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._metrics)

    def __len__(self) -> int:
        return len(self._metrics)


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


def _warm_start(experiment: Experiment[Any], state: Any) -> Any:
    step = int(FLAGS.init_step) if FLAGS.init_step not in (None, "best") else FLAGS.init_step

    def load_part(like: Any, **options: Any) -> Any:
        options.setdefault("replicated", experiment.replicated)
        skip = options.get("skip", ())
        options["skip"] = [*([skip] if isinstance(skip, str) else skip), *FLAGS.init_skip]
        options.setdefault("step", step)
        # Through a Checkpointer, all hosts take the same step of a run.
        source = Checkpointer(
            FLAGS.init_from, read_only=True, timeout_secs=FLAGS.host_timeout, **memory_options()
        )
        with contextlib.closing(source):
            restored = source.restore(like, **options)
        if restored is None:
            raise NotFoundError(f"--init_from: there is no checkpoint at {FLAGS.init_from}")
        which = "" if restored.step is None else f", step {restored.step}"
        say(f"warm start from {FLAGS.init_from}{which}")
        return restored.state

    return experiment.warm_start(state, load_part)
