"""The evaluator's copy of the best step."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

from jaxckpt.cluster import Cluster
from jaxckpt.errors import CorruptError, NotFoundError
from jaxckpt.format.removal import set_aside
from jaxckpt.functions import info, steps
from jaxckpt.policy import Keep
from jaxckpt.restoring.options import Restored
from jaxckpt.run.listing import step_location
from jaxckpt.runner.checkpoint_flags import checkpointer_from_flags
from jaxckpt.runner.console import say
from jaxckpt.runner.experiment import Experiment
from jaxckpt.runner.results import best_metric_name, best_mode
from jaxckpt.storage import Location


class BestStep:
    """A run's folder of its own, whose one step also records the score to beat."""

    def __init__(self, folder: Location, kind: type[Experiment[Any]], hosts: Cluster) -> None:
        self._folder = folder
        self._kind = kind
        self._mode = best_mode(kind)
        self._hosts = hosts

    def offer(self, restored: Restored, scores: Mapping[str, float]) -> None:
        """Saves the step, durably, if its score is the best so far."""
        metric, step = best_metric_name(self._kind), restored.step
        if metric is None or step is None:
            return
        if not self._hosts.from_host_0(
            "compare with the best", lambda: self._make_way(step, metric, scores[metric])
        ):
            return
        best = checkpointer_from_flags(
            directory=str(self._folder),
            keep=Keep(last=1, metric=metric, mode=self._mode),
            replicated=self._kind.replicated,
        )
        with contextlib.closing(best):
            metrics = {**restored.metrics, **scores}
            best.save(step, restored.state, metrics=metrics, metadata=restored.metadata)
        say(f"step {step} is the best so far, and is kept in {self._folder}")

    def _make_way(self, step: int, metric: str, score: float) -> bool:
        try:
            to_beat = info(str(self._folder)).metrics.get(metric, math.nan)
        except (NotFoundError, CorruptError):
            to_beat = math.nan
        is_no_better = score >= to_beat if self._mode == "min" else score <= to_beat
        if math.isnan(score) or is_no_better:
            return False
        # After a rewind the old best can be a later step, which no save may undercut.
        for later in steps(str(self._folder)):
            if later >= step:
                set_aside(step_location(self._folder, later), "rewound")
        return True
