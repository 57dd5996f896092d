"""Checks that a step has the metric by which its run keeps the best checkpoints."""

import difflib
import logging
from collections.abc import Collection

from jaxckpt.metric_names import other_spelling
from jaxckpt.policy import BestRule
from jaxckpt.text import listing, shown
from jaxckpt.wording import worded

logger = logging.getLogger("jaxckpt")


class MetricCheck:
    """Refuses a misspelt metric. A step may lack the metric, as not every step is evaluated."""

    def __init__(self) -> None:
        self._has_warned = False

    def check(self, rule: BestRule | None, metrics: Collection[str], is_last_chance: bool) -> None:
        """Never raises for the last save of a job that is ending."""
        if rule is None or rule.metric in metrics:
            return
        subject = worded("Keep goes by the metric", runner="The experiment's best_metric is")
        given = other_spelling(rule.metric, metrics)
        if given is not None:
            message = (
                f"{subject} {rule.metric!r}, but this step has {given!r}, so it could never be "
                f"the best. Use one name for both, as in Keep(best=1, metric={given!r})."
            )
            if not is_last_chance:
                raise ValueError(message)
            logger.warning("The job is ending, so the step is saved all the same. %s", message)
        elif not self._has_warned:
            self._has_warned = True
            message = (
                f"{subject} {rule.metric!r}. This step lacks it, so it cannot be the best. Its "
                f"metrics are: {listing([shown(name) for name in metrics]) or 'none'}."
            )
            for near in difflib.get_close_matches(rule.metric, metrics, 1):
                message += f" Did you mean {near!r}?"
            logger.warning("%s", message)
