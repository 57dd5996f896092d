"""Whether a checkpoint is healthy, as pure functions."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple


class StepSummary(NamedTuple):
    step: int
    saved_at: float
    metrics: Mapping[str, float]
    nan_in: str | None = None
    """An array in whose sample there was a NaN."""

    @property
    def ailment(self) -> str | None:
        """Why the step is unhealthy, if it is."""
        return next(iter(self.symptoms), None)

    @property
    def symptoms(self) -> list[str]:
        return [
            f"its metric {name!r} is {value}"
            for name, value in self.metrics.items()
            if isinstance(value, float) and not math.isfinite(value)
        ] + ([] if self.nan_in is None else [f"its array {self.nan_in!r} holds NaN"])


def healthiest(saved: Iterable[StepSummary]) -> StepSummary | None:
    """The newest healthy step. In a run that always had some symptom, the newest with fewest."""
    newest_first = sorted(saved, key=lambda each: each.step, reverse=True)
    # Every save asks, and seldom has to look past the newest of the run's steps.
    healthy = next((each for each in newest_first if not each.symptoms), None)
    return healthy or min(newest_first, key=lambda each: len(each.symptoms), default=None)
