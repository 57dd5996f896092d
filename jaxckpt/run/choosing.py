"""Which checkpoint a path and a step mean."""

import contextlib
import re
import shlex
from typing import Literal, NamedTuple, TypeAlias

from jaxckpt import interop
from jaxckpt.errors import (
    ConflictError,
    CorruptError,
    NotFoundError,
    StorageError,
    UnsupportedError,
)
from jaxckpt.format import names
from jaxckpt.format.manifest import read_manifest
from jaxckpt.run import leftovers, listing
from jaxckpt.storage import Location
from jaxckpt.wording import worded

Step: TypeAlias = int | Literal["best"] | None


class Choice(NamedTuple):
    """One checkpoint under a path. It travels between hosts as JSON."""

    kind: Literal["step", "foreign step", "single"]
    name: str
    """Within the path; empty for the path itself."""
    step: int | None

    @classmethod
    def of_step(cls, step: int) -> "Choice":
        return cls("step", names.step_folder(step), step)

    def under(self, path: Location) -> Location:
        return path / self.name if self.name else path


ITSELF = Choice("single", "", None)


def choose(
    path: Location, step: Step, *, below: int | None = None, ours_only: bool = False
) -> Choice | None:
    """None if nothing was ever saved there, or nothing of the current model below `below`."""
    if step == "best":
        # If a writer has pruned that step since, opening it fails, and the caller looks again.
        return Choice.of_step(_best_step(path))
    assert not isinstance(step, str)
    if step is not None and listing.is_committed(path, step):
        return Choice.of_step(step)
    if below is not None and listing.newest_step(path) is not None:
        older = [each for each in listing.current_steps(path) if each < below]
        return Choice.of_step(older[-1]) if older else None
    if (newest := listing.newest_step(path, below=below)) is not None:
        if step is not None:
            raise _no_such_step(path, step, listing.committed_steps(path))
        return Choice.of_step(newest)
    if ours_only:
        if advice := _misnamed_step(path):
            raise ConflictError(advice)
        _refuse_to_start_over(path)
        choice = None
    else:
        choice = _choose_other(path, step, below)
        if choice is None and below is None and (advice := _misnamed_step(path)):
            raise NotFoundError(advice)
    if choice is None and step is not None:
        raise _no_such_step(path, step, [])
    return choice


def all_choices(path: Location) -> list[Choice]:
    """Each step of a run, each checkpoint of another tool in a folder, or the path itself."""
    if steps := listing.committed_steps(path):
        return [Choice.of_step(step) for step in steps]
    try:
        if _is_file_or_ours(path) or interop.is_checkpoint(path):
            return [ITSELF]
    except CorruptError:
        return [ITSELF]
    numbered = {place.name: step for step, place in interop.find_steps(path).items()}
    others = [each.name for each in interop.find_any(path) if each.name not in numbered]
    choices = [Choice("foreign step", name, step) for name, step in numbered.items()]
    return choices + [Choice("single", name, None) for name in others]


def _choose_other(path: Location, step: int | None, below: int | None) -> Choice | None:
    if _is_file_or_ours(path):
        return Choice("single", "", step) if below is None else None
    # An unfinished save's arrays are safetensors files too, but a part, and with no checksums.
    if any(names.ARRAYS.fullmatch(entry.name) for entry in path.entries()):
        return None
    if below is None and interop.is_laid_out_as_one(path):
        return Choice("single", "", step)
    steps = interop.find_steps(path)
    if step is None:
        _refuse_unreadable(path, steps)
    if steps:
        if step is None:
            step = max((each for each in steps if below is None or each < below), default=None)
        elif step not in steps:
            raise _no_such_step(path, step, sorted(steps))
        return None if step is None else Choice("foreign step", _within(path, steps[step]), step)
    unnumbered = interop.find_any(path) if below is None else []
    if len(unnumbered) > 1:
        found = ", ".join(each.name for each in unnumbered[:10])
        raise NotFoundError(
            f"{path} holds several checkpoints with no step numbers. Name one: {found}."
        )
    return Choice("single", _within(path, unnumbered[0]), step) if unnumbered else None


def _misnamed_step(run: Location) -> str | None:
    """Says what to do, if a checkpoint of ours was meant as a step but is not named as one."""
    typed = (re.fullmatch(r"(?:step[_-]?)?([0-9]{1,20})", entry.name) for entry in run.entries())
    for step, name in sorted(((int(each[1]), each[0]) for each in typed if each), reverse=True):
        with contextlib.suppress(NotFoundError, CorruptError):  # Other tools have that name too.
            if name != names.step_folder(step) and read_manifest(run / name).step in (None, step):
                return (
                    f"{run / name} is a checkpoint, but not a step of {run}. To make it one, "
                    f"rename it to {names.step_folder(step)}."
                )
    return None


def _is_file_or_ours(path: Location) -> bool:
    return path.size() is not None or (path / names.MANIFEST).size() is not None


def _within(folder: Location, location: Location) -> str:
    return str(location)[len(str(folder)) :].lstrip("/")


def _refuse_to_start_over(run: Location) -> None:
    """A run's folder with no step of ours must not look new if it holds someone's work."""
    if run.size() is not None:
        raise StorageError(f"{run} is a file, and a run needs a folder.")
    with contextlib.suppress(NotFoundError, CorruptError):  # Users have files of that name too.
        read_manifest(run, with_contents=False)
        raise ConflictError(
            f"{run} is one checkpoint, not a run's folder. To start a new run from it, "
            + worded(
                "load it, or open it with read_only=True.",
                runner="pass it as --init_from, with another --checkpoint_dir.",
            )
        )
    refuse_other_tools_run(run)
    leftovers.refuse_if_manifests_are_missing(run)


def own_steps(run: Location) -> list[int]:
    """Lists the finished steps. Another tool's run must not pass for a new one, so that raises."""
    steps = listing.committed_steps(run)
    if not steps:
        refuse_other_tools_run(run)
        leftovers.refuse_if_manifests_are_missing(run)
    return steps


def refuse_other_tools_run(run: Location) -> None:
    """Raises if a folder that has no step of ours holds another tool's checkpoints."""
    steps = interop.find_steps(run)
    _refuse_unreadable(run, steps)
    others = [steps[max(steps)]] if steps else interop.find_any(run, with_copies=False)
    step = max(steps, default=0)
    if not others and (itself := interop.open_checkpoint(run)):
        with itself:
            others, step = [itself.location], itself.step or 0
    if others:
        # Steps inside a checkpoint would be hidden by it: `load` would still read the old values.
        is_taken = others[-1] == run or bool(listing.step_location(run, step).entries())
        folder = run.parent / f"{run.name}-jaxckpt" if is_taken else run
        where = f" in {folder}" if is_taken else ""
        target = listing.step_location(folder, step)
        raise ConflictError(
            f"{run} holds another tool's checkpoints, and none of jaxckpt's. To go on from the "
            f"newest{where}, run: jaxckpt convert "
            f"{shlex.join([str(others[-1]), str(target)])} --to jaxckpt"
        )


def _refuse_unreadable(folder: Location, readable: dict[int, Location]) -> None:
    if newest := interop.newest_unreadable(folder, readable):
        older = f" To take the older one, name it: {readable[max(readable)]}" if readable else ""
        advice = interop.why_unreadable(newest) or "Unpack or convert it, or move it away."
        raise UnsupportedError(
            f"The newest checkpoint in {folder} is {newest.name}, in a form that jaxckpt cannot "
            f"read. {advice}{older}"
        )


def _best_step(run: Location) -> int:
    for _ in range(listing.MOST_LOOKS):
        steps = listing.committed_steps(run)
        manifests = listing.sound_manifests(run, steps)
        if len(manifests) == len(steps) or steps == listing.committed_steps(run):
            break
    rule = listing.recorded_rule(manifests)
    unreadable = [step for step in listing.current_among(steps, manifests) if step not in manifests]
    hint = f" An evaluator keeps its best in {run / 'best'}." if (run / "best").entries() else ""
    if not steps:
        raise NotFoundError(f"{run} holds no steps of jaxckpt's, so none is best.")
    if rule is None:
        by_number = "Give the step's number instead."
        advice = worded("A run records one with Keep(metric=...).", cli=by_number, runner=by_number)
        raise NotFoundError(f'{run} has no rule for "best". {advice}{hint}')
    ranked = listing.ranked_by(rule, manifests)
    if not ranked:
        raise NotFoundError(
            f"No step in {run} has a value for {rule.metric!r}, so none is best.{hint}"
        )
    if unreadable:
        argument = worded(f"step={ranked[0]}", cli=f"--step {ranked[0]}")
        raise CorruptError(
            f"{listing.step_location(run, unreadable[-1]) / names.MANIFEST} is damaged, and that "
            f"step may be the best. Of the other steps, {ranked[0]} is best: to take that, pass "
            f"{argument}."
        )
    return ranked[0]


def _no_such_step(path: Location, step: int, steps: list[int]) -> NotFoundError:
    shown = ", ".join(map(str, steps[-10:]))
    there = f"Its steps are {'..., ' * (len(steps) > 10)}{shown}." if steps else "It has no steps."
    return NotFoundError(f"{path} has no step {step}. {there}")
