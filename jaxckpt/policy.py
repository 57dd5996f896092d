"""When to save and what to keep, as pure functions."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxckpt.health import StepSummary, healthiest
from jaxckpt.metric_names import Mode, mode_of


class BestRule(NamedTuple):
    metric: str
    mode: Mode


def check_count(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def check_secs(name: str, value: Any, *, zero_allowed: bool = False) -> None:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not (value > 0 or (zero_allowed and value == 0)):
        bound = "0 or more" if zero_allowed else "more than 0"
        raise ValueError(f"{name} must be a number of seconds, {bound}, not {value!r}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Keep:
    """Which steps stay: those of any rule here, the newest, the last healthy one, and pinned ones.

    What an earlier job kept by `every_steps`, `every_secs` or `best` stays, unless that rule is set
    here. `jaxckpt prune --keep_last` removes such steps.

    Args:
        last: The newest this many steps. None keeps all.
        every_steps: For good, the first step at or after each multiple of this. Step 0 counts only
            if it is saved itself.
        every_secs: For good, the first step, and the first after each multiple of this on the
            clock: 3600 keeps one from each hour.
        best: This many steps with the best `metric`. NaN is never best, and the earlier wins a tie.
        metric: The metric that `best` and `load(step="best")` go by.
        mode: "min" or "max": whether the lowest or the highest value is best. It may be left out
            for a well-known name, such as "val/loss", "fid", "accuracy" or "episode_return".

    Raises:
        ValueError: A number is out of range, `best` has no `metric`, or `metric` needs a `mode`.

    Example:
        >>> import jaxckpt
        >>> keep = jaxckpt.Keep(last=1, best=1, metric="loss")
        >>> with jaxckpt.Checkpointer("runs/kept", keep=keep) as ckpt:
        ...     for step, loss in [(1, 0.9), (2, 0.4), (3, 0.6), (4, 0.7)]:
        ...         ckpt.save(step, {"step": step}, metrics={"loss": loss})
        >>> jaxckpt.steps("runs/kept")
        [2, 4]
    """

    last: int | None = 2
    every_steps: int | None = None
    every_secs: float | None = None
    best: int = 0
    metric: str | None = None
    mode: Mode | None = None

    def __post_init__(self) -> None:
        if self.last is not None:
            check_count("Keep.last", self.last, 0)
        if self.every_steps is not None:
            check_count("Keep.every_steps", self.every_steps, 1)
        if self.every_secs is not None:
            check_secs("Keep.every_secs", self.every_secs)
        check_count("Keep.best", self.best, 0)
        if (self.best or self.metric is not None) and not isinstance(self.metric, str):
            raise ValueError('Keep(best=...) needs the name of a metric, such as metric="loss".')
        if self.mode not in (None, "min", "max"):
            raise ValueError(f'Keep.mode must be "min" or "max", not {self.mode!r}.')
        best_rule(self)  # It raises if the mode cannot be told.


class Lasting(NamedTuple):
    """One rule that keeps steps for good, and the last step that was saved under it."""

    rule: Mapping[str, Any]
    """As arguments of `Keep`."""
    until: int


def lasting_rules(keep: Keep, step: int, earlier: Iterable[Lasting]) -> tuple[Lasting, ...]:
    """Those of `keep`, for a save of `step`, and the earlier ones that it does not replace."""
    rules: list[dict[str, Any]] = []
    if keep.every_steps:
        rules.append({"every_steps": int(keep.every_steps)})
    if keep.every_secs:
        rules.append({"every_secs": float(keep.every_secs)})
    if keep.best and (best := best_rule(keep)):
        rules.append({"best": int(keep.best), **best._asdict()})
    return (*(Lasting(rule, step) for rule in rules), *_left_unset(keep, earlier))


def best_rule(keep: Keep) -> BestRule | None:
    if keep.metric is None:
        return None
    mode = keep.mode or mode_of(keep.metric)
    if mode is None:
        raise ValueError(
            f"Keep cannot tell from the name {keep.metric!r} whether the lowest or the highest "
            'value is best. Pass mode="min" or mode="max".'
        )
    return BestRule(keep.metric, mode)


def best_first(rule: BestRule, saved: Iterable[StepSummary]) -> list[int]:
    """The steps that have a value for the metric, best first. The earlier step wins a tie."""
    sign = 1 if rule.mode == "min" else -1
    scores = [(sign * each.metrics.get(rule.metric, math.nan), each.step) for each in saved]
    return [step for _, step in sorted(pair for pair in scores if pair[0] == pair[0])]


def steps_to_keep(
    keep: Keep, saved: Sequence[StepSummary], earlier: Iterable[Lasting] = ()
) -> set[int]:
    """The union of the rules. The newest step and the newest healthy one are always in it."""
    saved = sorted(saved, key=lambda each: each.step)
    newest = saved if keep.last is None else saved[-max(keep.last, 1) :]
    kept = {each.step for each in newest} | _kept_for_good(keep, saved)
    if fallback := healthiest(saved):
        kept.add(fallback.step)
    for rule, until in _left_unset(keep, earlier):
        kept |= _kept_for_good(Keep(**rule), [each for each in saved if each.step <= until])
    return kept


def _left_unset(keep: Keep, rules: Iterable[Lasting]) -> list[Lasting]:
    replaced = {name for name in ("every_steps", "every_secs", "best") if getattr(keep, name)}
    return [each for each in rules if replaced.isdisjoint(each.rule)]


def _kept_for_good(keep: Keep, saved: Sequence[StepSummary]) -> set[int]:
    kept = set()
    if steps := keep.every_steps:
        # Step 1 has passed no multiple; step 0 is one.
        candidates = [each for each in saved if each.step == 0 or each.step >= steps]
        kept |= _first_of_each_period(candidates, lambda each: each.step // steps)
    if secs := keep.every_secs:
        kept |= _first_of_each_period(saved, lambda each: each.saved_at // secs)
    if rule := best_rule(keep):
        kept.update(best_first(rule, saved)[: keep.best])
    return kept


def next_multiple(step: int, every_steps: int | None) -> float:
    """The first step after `step` at which a save is due."""
    return math.inf if every_steps is None else (step // every_steps + 1) * every_steps


def _first_of_each_period(
    saved: Sequence[StepSummary], period: Callable[[StepSummary], float]
) -> set[int]:
    return set({period(each): each.step for each in reversed(saved)}.values())
