"""Whether a checkpoint is healthy, and which ones a run can go back to. Nothing here does I/O.

A leaf that holds NaN or infinity counts only if it was finite in an earlier checkpoint. So a mask
of `-inf`, or a best score that starts as NaN, neither makes a step unhealthy nor hides anything.
"""

import math
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import NamedTuple


class NonFinite(NamedTuple):
    """How much of one leaf is NaN or infinite. A Python number is one block."""

    nan_blocks: int
    infinite_blocks: int
    """Blocks that hold an infinity, and no NaN."""
    was_finite: bool = False
    """An earlier checkpoint of the run had this leaf, with only finite values."""


class StepSummary(NamedTuple):
    """What retention and `jaxckpt ls` need to know of one checkpoint."""

    step: int
    saved_at: float
    metrics: Mapping[str, float]
    unhealthy_leaves: Mapping[str, NonFinite] = MappingProxyType({})
    """The leaves that were finite before, and no longer are."""

    @property
    def first_problem(self) -> str | None:
        """Why the step is unhealthy, if it is."""
        return next(iter(self.problems), None)

    @property
    def problems(self) -> list[str]:
        found = []
        for name, value in self.metrics.items():
            if isinstance(value, float) and not math.isfinite(value):
                found.append(f"its metric {name!r} is {value}")
        for name, leaf in self.unhealthy_leaves.items():
            found.append(f"its leaf {name!r} holds {'NaN' if leaf.nan_blocks else 'infinity'}")
        return found

    @property
    def unhealthy_blocks(self) -> int:
        leaves = self.unhealthy_leaves.values()
        return sum(leaf.nan_blocks + leaf.infinite_blocks for leaf in leaves)


def healthiest(saved: Iterable[StepSummary]) -> StepSummary | None:
    """Returns the newest healthy step. If there is none, the newest with the fewest problems."""
    newest_first = sorted(saved, key=lambda each: each.step, reverse=True)
    return min(newest_first, key=lambda each: len(each.problems), default=None)


class RecoveryPoints:
    """Follows a run's steps, oldest first, and tells which ones it may need to go back to.

    One is the last healthy step. But a stray NaN, as in a history, makes every later step
    unhealthy, and the run may train well for days. So the other is the last step before the
    unhealthy blocks at least doubled.
    """

    def __init__(self, saved: Iterable[StepSummary] = ()) -> None:
        self.last_healthy: StepSummary | None = None
        self.before_spread: StepSummary | None = None
        self._newest: StepSummary | None = None
        for summary in sorted(saved, key=lambda each: each.step):
            self.add(summary)

    def add(self, summary: StepSummary) -> set[int]:
        """Takes the next newer step, and returns the steps that are no longer needed."""
        needed_before = self._steps()
        self.last_healthy = healthiest([summary, self.last_healthy or summary])
        earlier = [each for each in (self._newest, self.before_spread) if each is not None]
        self._newest, self.before_spread = summary, None
        for candidate in earlier:
            if summary.unhealthy_blocks >= max(1, 2 * candidate.unhealthy_blocks):
                self.before_spread = candidate
                break
        return needed_before - self._steps()

    def _steps(self) -> set[int]:
        """The newest step is needed too, as the next one may be unhealthy."""
        points = (self.last_healthy, self.before_spread, self._newest)
        return {each.step for each in points if each is not None}
