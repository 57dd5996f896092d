"""From a path and a step to an open checkpoint, falling back past damage."""

import contextlib
import logging
import shlex
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias, TypeVar

from jaxckpt import foreign
from jaxckpt.cluster import Cluster
from jaxckpt.errors import (
    ConflictError,
    CorruptError,
    NotFoundError,
    StepChangedError,
    StorageError,
)
from jaxckpt.format import names
from jaxckpt.format.reader import Reader
from jaxckpt.format.step_reader import StepReader, open_one_file, read_manifest
from jaxckpt.policy import StepSummary, best_first
from jaxckpt.storage import Location
from jaxckpt.store import listing

logger = logging.getLogger("jaxckpt")

Step: TypeAlias = int | Literal["best"] | None
Result = TypeVar("Result")

_OUR_HEADER = b'"__metadata__":{"jaxckpt"'


class Choice(NamedTuple):
    """One checkpoint under a path. It travels between hosts as JSON."""

    kind: Literal["step", "foreign step", "single"]
    name: str
    """Within the path; empty for the path itself."""
    step: int | None

    @classmethod
    def of_step(cls, step: int) -> "Choice":
        return cls("step", names.step_folder(step), step)


def open_choice(path: Location, choice: Choice, *, allow_pickle: bool = False) -> Reader:
    location = path / choice.name if choice.name else path
    if choice.kind == "step":
        assert choice.step is not None
        try:
            reader: Reader = StepReader(
                location, listing.manifest_of(path, choice.step, with_tree=True)
            )
        except NotFoundError as error:
            raise StepChangedError(f"{location} was deleted before it could be read.") from error
    else:
        reader = _open_single(location, allow_pickle)
    if choice.kind != "single":
        reader.step = choice.step
    elif choice.step is not None and reader.step != choice.step:
        reader.close()
        raise NotFoundError(f"{location} is one checkpoint, and not step {choice.step}.")
    return reader


def choose(
    path: Location, step: Step, *, below: int | None = None, ours_only: bool = False
) -> Choice | None:
    """None if nothing was ever saved there, or nothing below `below`."""
    if step == "best":
        step = _best_step(path)
    assert not isinstance(step, str)
    if step is not None and listing.is_committed(path, step):
        return Choice.of_step(step)
    if (newest := listing.newest_step(path, below=below)) is not None:
        if step is not None:
            raise _no_such_step(path, step, listing.committed_steps(path))
        return Choice.of_step(newest)
    if below is not None and listing.newest_step(path) is not None:
        return None
    if ours_only:
        _refuse_to_start_over(path)
        choice = None
    else:
        choice = _choose_other(path, step, below)
    if choice is None and step is not None:
        raise _no_such_step(path, step, [])
    return choice


def open_exactly(path: Location, step: Step) -> Reader:
    """What `load` would try first. Unlike `load`, it never goes on to an older step."""
    return open_choice(path, choose(path, step) or Choice("single", "", None))


def use_sound(
    cluster: Cluster,
    path: Location,
    step: Step,
    use: Callable[[Choice], Result],
    *,
    ours_only: bool = False,
    may_fall_back: Callable[[], bool] = lambda: True,
) -> tuple[Result, Choice, list[int]] | None:
    """Calls `use` on the newest checkpoint that proves sound. Also returns the damaged steps."""
    damaged: dict[int, CorruptError] = {}

    def next_choice() -> Choice | None:
        choice = choose(path, step, below=min(damaged, default=None), ours_only=ours_only)
        if choice is None and damaged:
            # While we fell back, a writer may have committed a new step and pruned the old ones.
            newest = listing.newest_step(path)
            if newest is not None and newest > max(damaged):
                return Choice.of_step(newest)
            causes = "".join(f"\n  {error}" for error in damaged.values())
            raise CorruptError(f"Every step in {path} is damaged:{causes}")
        return choice

    changes = 0
    while changes < listing.MOST_LOOKS:
        chosen = cluster.from_host_0("choose a step", next_choice)
        if chosen is None:
            return None
        choice = Choice(*chosen)
        try:
            return use(choice), choice, [each for each in damaged if each > (choice.step or 0)]
        except StepChangedError:
            changes += 1
        except CorruptError as error:
            if (
                step is not None
                or choice.kind == "single"
                or choice.step is None
                or not may_fall_back()
            ):
                raise
            damaged[choice.step] = error
            if cluster.index == 0:
                logger.warning("Step %d is damaged; trying the one before. %s", choice.step, error)
    raise StorageError(f"The steps in {path} are pruned faster than they can be read. Keep more.")


def use_checkpoint(
    path: Location,
    step: Step,
    use: Callable[[Reader], Result],
    *,
    allow_pickle: bool = False,
    may_fall_back: Callable[[], bool] = lambda: True,
) -> Result:
    """Calls `use` on what `load(path, step=step)` would read, in this process alone."""

    def open_and_use(choice: Choice) -> Result:
        with open_choice(path, choice, allow_pickle=allow_pickle) as reader:
            return use(reader)

    found = use_sound(Cluster(), path, step, open_and_use, may_fall_back=may_fall_back)
    if found is None:
        raise _nothing_there(path)
    return found[0]


def _open_single(location: Location, allow_pickle: bool) -> Reader:
    reader: Reader | None
    if location.size() is not None:
        reader = open_one_file(location)
        if reader is None and _starts_like_ours(location):
            raise CorruptError(f"{location} is damaged: it is cut short, or its start is changed.")
    elif (location / names.MANIFEST).size() is not None:
        reader = StepReader(location, read_manifest(location))
    else:
        reader = None
    reader = reader or foreign.open_checkpoint(location, allow_pickle=allow_pickle)
    if reader is None:
        raise _nothing_there(location)
    return reader


def _starts_like_ours(file: Location) -> bool:
    with file.open() as source:
        return source.read(0, min(source.size, 9 + len(_OUR_HEADER)))[9:] == _OUR_HEADER


def _choose_other(path: Location, step: int | None, below: int | None) -> Choice | None:
    if path.size() is not None or (path / names.MANIFEST).size() is not None:
        return Choice("single", "", step) if below is None else None
    # An unfinished save's arrays are safetensors files too, but a part, and with no checksums.
    if any(names.ARRAYS.fullmatch(entry.name) for entry in path.entries()):
        return None
    if below is None and (reader := foreign.open_checkpoint(path)) is not None:
        reader.close()
        return Choice("single", "", step)
    if steps := foreign.find_steps(path):
        if step is None:
            step = max((each for each in steps if below is None or each < below), default=None)
        elif step not in steps:
            raise _no_such_step(path, step, sorted(steps))
        return None if step is None else Choice("foreign step", _within(path, steps[step]), step)
    unnumbered = foreign.find_any(path) if below is None else []
    if len(unnumbered) > 1:
        found = ", ".join(each.name for each in unnumbered[:10])
        raise NotFoundError(
            f"{path} holds several checkpoints with no step numbers. Name one: {found}."
        )
    return Choice("single", _within(path, unnumbered[0]), step) if unnumbered else None


def _within(folder: Location, location: Location) -> str:
    return str(location)[len(str(folder)) :].lstrip("/")


def _refuse_to_start_over(run: Location) -> None:
    """A run's folder with no step of ours must not look new if it holds someone's work."""
    if run.size() is not None:
        raise StorageError(f"{run} is a file, and a run needs a folder.")
    with contextlib.suppress(NotFoundError, CorruptError):  # Users have files of that name too.
        read_manifest(run, with_tree=False)
        raise ConflictError(
            f"{run} is one checkpoint, not a run's folder. To start a new run from it, load it, "
            "or open it with read_only=True."
        )
    steps = foreign.find_steps(run)
    others = [steps[max(steps)]] if steps else foreign.find_any(run)
    if not others and (reader := foreign.open_checkpoint(run)) is not None:
        reader.close()
        others = [run]
    if others:
        step = max(steps, default=0)
        is_taken = bool(listing.step_location(run, step).entries())
        folder = run.parent / f"{run.name}-jaxckpt" if is_taken else run
        target = listing.step_location(folder, step)
        raise ConflictError(
            f"{run} holds another tool's checkpoints, and none of jaxckpt's. To go on from the "
            f"newest{f' in {folder}' * is_taken}, run: jaxckpt convert "
            f"{shlex.join([str(others[-1]), str(target)])} --to jaxckpt"
        )
    if unfinished := list(listing.step_entries(run)):
        logger.warning(
            "Starting from step 0: no step in %s has a %s. What is left of steps %s is deleted "
            "once a later step is saved.", run, names.MANIFEST, unfinished[-10:],
        )  # fmt: skip


def _best_step(run: Location) -> int:
    for _ in range(listing.MOST_LOOKS):
        steps = listing.committed_steps(run)
        manifests = listing.sound_manifests(run, steps)
        if len(manifests) == len(steps) or steps == listing.committed_steps(run):
            break
    rule = next((each.best for each in reversed(manifests.values()) if each.best), None)
    hint = f" An evaluator keeps its best in {run / 'best'}." if (run / "best").entries() else ""
    if not steps:
        raise NotFoundError(f"{run} holds no steps of jaxckpt's, so none is best.")
    if rule is None:
        raise NotFoundError(
            f'{run} has no rule for "best". A run records one with Keep(metric=...).{hint}'
        )
    saved = [StepSummary(step, each.saved_at, each.metrics) for step, each in manifests.items()]
    if not (ranked := best_first(rule, saved)):
        raise NotFoundError(
            f"No step in {run} has a value for {rule.metric!r}, so none is best.{hint}"
        )
    return ranked[0]


def _no_such_step(path: Location, step: int, steps: list[int]) -> NotFoundError:
    shown = ", ".join(map(str, steps[-10:]))
    there = f"Its steps are {'..., ' * (len(steps) > 10)}{shown}." if steps else "It has no steps."
    return NotFoundError(f"{path} has no step {step}. {there}")


def _nothing_there(path: Location) -> NotFoundError:
    entries = path.entries()
    if any(names.is_payload(each.name) or names.step_of(each.name) is not None for each in entries):
        return NotFoundError(f"{path} holds no finished checkpoint: {names.MANIFEST} is missing.")
    return NotFoundError(f"There is no checkpoint at {path}.")
