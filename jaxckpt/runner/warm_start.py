"""Fills a new run's state from `--init_from`."""

import contextlib
import functools
from typing import Any

from absl import flags

from jaxckpt.checkpointer import Checkpointer
from jaxckpt.cluster import Cluster
from jaxckpt.errors import ConflictError, CorruptError, NotFoundError
from jaxckpt.run.choosing import Step, choose
from jaxckpt.run.health import check_not_diverged
from jaxckpt.runner.checkpoint_flags import memory_options
from jaxckpt.runner.console import say
from jaxckpt.runner.experiment import Experiment
from jaxckpt.storage import locate

FLAGS = flags.FLAGS

_ADVICE = "To start from a certain step of that run, give its number as --init_step."


def warm_start(experiment: Experiment[Any], state: Any, hosts: Cluster) -> Any:
    """Returns the state for step 0, which the experiment's own `warm_start` puts together."""

    @functools.cache
    def step_to_load() -> Step:
        """Is chosen once, so that all parts come from the same step of a run that still trains."""
        if FLAGS.init_step is not None:
            return "best" if FLAGS.init_step == "best" else int(FLAGS.init_step)
        newest: int | None = hosts.from_host_0("choose the step to start from", _newest_step)
        return newest

    def load_part(like: Any, **options: Any) -> Any:
        options.setdefault("replicated", experiment.replicated)
        skip = options.get("skip") or ()
        options["skip"] = [*([skip] if isinstance(skip, str) else skip), *FLAGS.init_skip]
        if "step" not in options:
            options["step"] = step_to_load()
        return _restore(like, options)

    return experiment.warm_start(state, load_part)


def _newest_step() -> int | None:
    """Returns None unless `--init_from` is a run.

    The step is named so that the restore does not fall back to an older one if it is damaged.
    """
    source = locate(FLAGS.init_from)
    newest = choose(source, None)
    if newest is None or newest.kind == "single":
        return None
    try:
        check_not_diverged(source, newest)
    except ConflictError as error:
        raise ConflictError(f"{error}\n{_ADVICE}") from None
    return newest.step


def _restore(like: Any, options: dict[str, Any]) -> Any:
    source = Checkpointer(
        FLAGS.init_from, read_only=True, timeout_secs=FLAGS.host_timeout, **memory_options()
    )
    try:
        with contextlib.closing(source):
            restored = source.restore(like, **options)
    except CorruptError as error:
        if options["step"] is None or FLAGS.init_step is not None:
            raise
        raise CorruptError(f"{error}\n{_ADVICE}") from None
    if restored is None:
        raise NotFoundError(f"--init_from: there is no checkpoint at {FLAGS.init_from}")
    which = "" if restored.step is None else f", step {restored.step}"
    say(f"warm start from {FLAGS.init_from}{which}")
    return restored.state
