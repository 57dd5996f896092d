"""Checks that a step has the metric by which its run keeps the best checkpoints."""

import difflib
import logging
from collections.abc import Collection, Mapping
from typing import Any

from jaxckpt.metric_names import other_spelling
from jaxckpt.policy import BestRule, Keep
from jaxckpt.text import listing, shown
from jaxckpt.tree.flatten import Flat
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
        if not is_last_chance:
            _refuse_other_spelling(rule.metric, metrics)
        if self._has_warned:
            return
        self._has_warned = True
        message = (
            f"{_subject()} {rule.metric!r}. This step lacks it, so it cannot be the best. Its "
            f"metrics are: {listing([shown(name) for name in metrics]) or 'none'}."
        )
        for near in difflib.get_close_matches(rule.metric, metrics, 1):
            message += f" Did you mean {near!r}?"
        logger.warning("%s", message)


def refuse_misspelt(keep: Keep, metrics: Mapping[str, Any]) -> None:
    """Checks a loop's first metrics, by their names alone, before there is any training to lose."""
    if keep.metric is not None:
        _refuse_other_spelling(keep.metric, [leaf.name for leaf in Flat(dict(metrics)).leaves])


def _refuse_other_spelling(metric: str, names: Collection[str]) -> None:
    given = other_spelling(metric, names)
    if given is not None:
        raise ValueError(
            f"{_subject()} {metric!r}, but this step has {given!r}, so it could never be the "
            f"best. Name the metric {metric!r}, or go by {given!r}."
        )


def _subject() -> str:
    return worded("Keep goes by the metric", runner="The experiment's best_metric is")
