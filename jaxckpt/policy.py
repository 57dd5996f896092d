"""When to save and what to keep. Nothing here touches a file or the clock."""

import bisect
import collections
import dataclasses
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Final, Literal, NamedTuple, Protocol

from jaxckpt.health import RecoveryPoints, StepSummary
from jaxckpt.metric_names import Mode, mode_of

INHERIT: Final = "inherit"
DEFAULT_LAST = 2


class BestRule(NamedTuple):
    """The metric that ranks a run's steps, and whether its lowest or highest value is best."""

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
    here. So do converted steps. `jaxckpt prune --keep_last` removes such steps.

    Args:
        last: The newest this many steps. None keeps all. "inherit" takes this number from the run,
            with each other rule that is not set here, as a job that gives no `keep` does.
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

    last: int | Literal["inherit"] | None = DEFAULT_LAST
    every_steps: int | None = None
    every_secs: float | None = None
    best: int = 0
    metric: str | None = None
    mode: Mode | None = None

    def __post_init__(self) -> None:
        if self.last not in (None, INHERIT):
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
    """One rule that keeps steps permanently, and the last step that was saved under it."""

    rule: Mapping[str, Any]
    """As arguments of `Keep`."""
    until: int


def lasting_rules(keep: Keep, step: int, earlier: Iterable[Lasting] = ()) -> tuple[Lasting, ...]:
    """Returns the rules of `keep` for a save of `step`, and the earlier ones that it leaves."""
    rules: list[dict[str, Any]] = []
    if keep.every_steps:
        rules.append({"every_steps": int(keep.every_steps)})
    if keep.every_secs:
        rules.append({"every_secs": float(keep.every_secs)})
    if keep.best and (best := best_rule(keep)):
        rules.append({"best": int(keep.best), **best._asdict()})
    return (*(Lasting(rule, step) for rule in rules), *left_unset(keep, earlier))


def left_unset(keep: Keep, rules: Iterable[Lasting]) -> tuple[Lasting, ...]:
    """Returns the rules that `keep` does not replace by one of the same kind."""
    replaced = {name for name in ("every_steps", "every_secs", "best") if getattr(keep, name)}
    return tuple(each for each in rules if replaced.isdisjoint(each.rule))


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
    ranks = filter(None, (_rank(rule, each) for each in saved))
    return [step for _, step in sorted(ranks)]


def next_multiple(step: int, every_steps: int | None) -> float:
    """The first step after `step` at which a save is due."""
    return math.inf if every_steps is None else (step // every_steps + 1) * every_steps


def steps_to_keep(keep: Keep, saved: Iterable[StepSummary]) -> set[int]:
    """Returns the union of the rules, which always has the newest step and the last healthy one."""
    selection = Selection(keep)
    in_order = sorted(saved, key=lambda each: each.step)
    unwanted = {step for each in in_order for step in selection.add(each)}
    return {each.step for each in in_order} - unwanted


class Selection:
    """Applies a run's rules to its steps one by one, so a step costs the same in a long run."""

    def __init__(self, keep: Keep, ended: Iterable[Lasting] = ()) -> None:
        """`ended` are the earlier jobs' rules that `keep` does not replace."""
        self.recovery = RecoveryPoints()
        own = [_Newest(keep.last), *_permanent_rules(keep)]
        self._rules: list[tuple[_Rule, float]] = [(rule, math.inf) for rule in own]
        """Each with the last step to which it applies."""
        for arguments, until in ended:
            self._rules += [(rule, until) for rule in _permanent_rules(Keep(**arguments))]
        self._holders: collections.Counter[int] = collections.Counter()
        """For each step, the number of rules that keep it."""

    def add(self, summary: StepSummary) -> list[int]:
        """Takes the next newer step, and returns the steps that no rule keeps any longer."""
        self._holders[summary.step] += 1  # For `recovery`, which always keeps the newest step.
        rules = [rule for rule, until in self._rules if summary.step <= until]
        return self._offer(summary, rules) + self._release(self.recovery.add(summary))

    def add_metrics(self, summary: StepSummary) -> list[int]:
        """Takes the newest step again, with more metrics and the same health, as `add` does."""
        rules = [rule for rule, until in self._rules if summary.step <= until]
        return self._offer(summary, [rule for rule in rules if isinstance(rule, _Best)])

    def _offer(self, summary: StepSummary, rules: Sequence["_Rule"]) -> list[int]:
        self._holders[summary.step] += len(rules)
        released = [rule.add(summary) for rule in rules]
        return self._release(step for step in released if step is not None)

    def _release(self, steps: Iterable[int]) -> list[int]:
        unwanted = []
        for step in steps:
            self._holders[step] -= 1
            if self._holders[step] == 0:
                del self._holders[step]
                unwanted.append(step)
        return unwanted


class _Rule(Protocol):
    """One reason to keep a step."""

    def add(self, summary: StepSummary) -> int | None:
        """Takes the next newer step, and returns the step that it lets go, which may be this."""


class _Newest:
    """Keeps the newest steps."""

    def __init__(self, count: int | str | None) -> None:
        assert not isinstance(count, str), "The run's rules are inherited before they are applied."
        self._count = math.inf if count is None else max(count, 1)
        self._steps: collections.deque[int] = collections.deque()

    def add(self, summary: StepSummary) -> int | None:
        self._steps.append(summary.step)
        if len(self._steps) > self._count:
            return self._steps.popleft()
        return None


class _FirstOfEachPeriod:
    """Keeps one step for each value of `period_of`. A step without a period is not kept."""

    def __init__(self, period_of: Callable[[StepSummary], float | None]) -> None:
        self._period_of = period_of
        self._taken: set[float] = set()

    def add(self, summary: StepSummary) -> int | None:
        period = self._period_of(summary)
        if period is None or period in self._taken:
            return summary.step
        self._taken.add(period)
        return None


class _Best:
    """Keeps the best steps."""

    def __init__(self, rule: BestRule, count: int) -> None:
        self._rule = rule
        self._count = count
        self._ranked: list[tuple[float, int]] = []
        self._newest_ranked = -1

    def add(self, summary: StepSummary) -> int | None:
        rank = _rank(self._rule, summary)
        if rank is None or summary.step == self._newest_ranked:
            return summary.step
        self._newest_ranked = summary.step
        bisect.insort(self._ranked, rank)
        if len(self._ranked) > self._count:
            return self._ranked.pop()[1]
        return None


def _permanent_rules(keep: Keep) -> list[_Rule]:
    rules: list[_Rule] = []
    steps, secs, best = keep.every_steps, keep.every_secs, best_rule(keep)
    if steps:
        # Step 1 has passed no multiple; step 0 is one.
        rules.append(_FirstOfEachPeriod(lambda s: None if 0 < s.step < steps else s.step // steps))
    if secs:
        rules.append(_FirstOfEachPeriod(lambda each: each.saved_at // secs))
    if best and keep.best:
        rules.append(_Best(best, keep.best))
    return rules


def _rank(rule: BestRule, summary: StepSummary) -> tuple[float, int] | None:
    """Returns a key that sorts the best step first, or None if the step has no value."""
    value = summary.metrics.get(rule.metric, math.nan)
    if isinstance(value, float) and math.isnan(value):
        return None
    return value if rule.mode == "min" else -value, summary.step
