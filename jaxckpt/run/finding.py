"""Opens the checkpoint that a path and a step mean. Only `use_sound` falls back past damage."""

import contextlib
import logging
import shlex
from collections.abc import Callable
from typing import TypeVar

from jaxckpt import interop
from jaxckpt.cluster import Cluster
from jaxckpt.errors import (
    CheckpointError,
    ConflictError,
    CorruptError,
    NotFoundError,
    StepChangedError,
    StorageError,
)
from jaxckpt.format import names
from jaxckpt.format.checkpoint import Checkpoint
from jaxckpt.format.manifest import read_manifest
from jaxckpt.format.opening import NativeCheckpoint, open_one_file
from jaxckpt.format.spares import RunSpares
from jaxckpt.gc_pause import collection_paused
from jaxckpt.run import listing
from jaxckpt.run.choosing import ITSELF, Choice, Step, choose
from jaxckpt.run.health import check_not_diverged
from jaxckpt.storage import Location
from jaxckpt.wording import worded

logger = logging.getLogger("jaxckpt")

Result = TypeVar("Result")

_OUR_HEADER = b'"__metadata__":{"jaxckpt"'


def open_choice(
    path: Location,
    choice: Choice,
    *,
    allow_pickle: bool = False,
    on_damage: Callable[[], None] = lambda: None,
) -> Checkpoint:
    """`on_damage` is called when a block is damaged, and is read from another step instead."""
    location = choice.under(path)
    if choice.kind == "step":
        assert choice.step is not None
        try:
            checkpoint: Checkpoint = NativeCheckpoint(
                location, listing.manifest_of(path, choice.step, with_contents=True)
            )
        except NotFoundError as error:
            raise StepChangedError(f"{location} was deleted before it could be read.") from error
    else:
        checkpoint = _open_single(location, allow_pickle)
    if choice.kind != "single":
        checkpoint.step = choice.step
    elif choice.step is not None and checkpoint.step != choice.step:
        checkpoint.close()
        raise NotFoundError(f"{location} is one checkpoint, and not step {choice.step}.")
    if isinstance(checkpoint, NativeCheckpoint) and names.step_of(location.name) is not None:
        checkpoint.payload.use_spares(RunSpares(checkpoint, on_damage))
    return checkpoint


def open_exactly(path: Location, step: Step, *, refuse_diverged: bool = False) -> Checkpoint:
    """Opens what `load(path, step=step)` would read.

    With `refuse_diverged`, a run's newest checkpoint must not have diverged, unless it is named.
    """
    for _ in range(listing.MOST_LOOKS):
        choice = choose(path, step) or ITSELF
        if refuse_diverged and step is None:
            check_not_diverged(path, choice)
        with contextlib.suppress(StepChangedError):
            return open_choice(path, choice)
    raise _pruned_too_fast(path)


def use_checkpoint(
    path: Location, step: Step, use: Callable[[Checkpoint], Result], *, allow_pickle: bool = False
) -> Result:
    """Calls `use` on the checkpoint that `path` and `step` mean, in this process alone.

    It never falls back to an older step, because the caller could not tell that it had.
    """
    for _ in range(listing.MOST_LOOKS):
        choice = choose(path, step)
        if choice is None:
            raise nothing_there(path)
        try:
            with collection_paused(), open_choice(path, choice, allow_pickle=allow_pickle) as found:
                return use(found)
        except StepChangedError:
            continue
        except CorruptError as error:
            if step is None:
                raise with_older_step(error, path, choice) from error.__cause__
            raise
    raise _pruned_too_fast(path)


def with_older_step(error: CorruptError, path: Location, newest: Choice) -> CorruptError:
    """Adds to the error of a run's newest checkpoint which step the user can take instead."""
    if newest.kind == "single":
        return error
    older = choose(path, None, below=newest.step)
    if older is None:
        return error
    argument = worded(f"step={older.step}", cli=f"--step {older.step}")
    return CorruptError(
        f"{error}\nThat is step {newest.step}, the newest in {path}. The one before it is step "
        f"{older.step}: to take that, pass {argument}. `jaxckpt verify` checks all the steps."
    )


def use_sound(
    cluster: Cluster,
    path: Location,
    step: Step,
    use: Callable[[Choice], Result],
    *,
    ours_only: bool = False,
    refuse_diverged: bool = False,
    may_fall_back: Callable[[], bool] = lambda: True,
) -> tuple[Result, Choice, list[int]] | None:
    """Calls `use` on the newest checkpoint that proves sound. Also returns the damaged steps.

    With `refuse_diverged`, that checkpoint must not have diverged, unless `step` names it.
    """
    damaged: dict[int, CorruptError] = {}

    def newest_untried() -> Choice | None:
        choice = choose(path, step, below=min(damaged, default=None), ours_only=ours_only)
        if choice is None and damaged:
            # While we fell back, a writer may have committed a new step and pruned the old ones.
            newest = listing.newest_step(path)
            if newest is not None and newest > max(damaged):
                return Choice.of_step(newest)
            raise _all_damaged(path, damaged)
        return choice

    def next_choice() -> Choice | None:
        choice = newest_untried()
        if refuse_diverged and step is None and choice is not None:
            check_not_diverged(path, choice)
        return choice

    changes = 0
    while changes < listing.MOST_LOOKS:
        chosen = cluster.from_host_0("choose a step", next_choice)
        if chosen is None:
            return None
        choice = Choice(*chosen)
        try:
            with collection_paused():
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
    raise _pruned_too_fast(path)


def _all_damaged(path: Location, damaged: dict[int, CorruptError]) -> CorruptError:
    causes = "".join(f"\n  {error}" for error in damaged.values())
    other = listing.newest_step(path, below=min(damaged))
    if other is None:
        return CorruptError(f"Every step in {path} is damaged:{causes}")
    return CorruptError(
        f"Every step of the current model in {path} is damaged:{causes}\nThe steps up to {other} "
        "are another model's. To start anew, use another folder. To go on from that other model, "
        f"run: jaxckpt rewind {shlex.quote(str(path))} {other} --yes"
    )


def _pruned_too_fast(path: Location) -> StorageError:
    advice = worded("Keep more.", runner="Raise the trainer's --keep.")
    return StorageError(f"The steps in {path} are pruned faster than they can be read. {advice}")


def check_host_0_sees_the_run(cluster: Cluster, run: Location) -> None:
    """After a restart, process 0 can be another machine, on whose own disk the run is not."""

    def newest() -> int:
        if cluster.index and run.local_path:
            with contextlib.suppress(StorageError):  # Only host 0 needs the folder.
                return _newest_or_less(run)
        return -1

    def compare(seen: list[int]) -> None:
        if (step := max(seen)) >= 0 and step > (own := _newest_or_less(run)):
            raise ConflictError(
                f"Host {seen.index(step)} sees step {step} in {run}, but host 0 sees "
                f"{'no step' if own < 0 else f'only step {own}'}: process 0 may now be another "
                "machine. Copy the folder to host 0, or use one that all hosts share. To start "
                "from what host 0 has, delete the other copy."
            )

    cluster.together("look for the run", newest, compare)


def _newest_or_less(run: Location) -> int:
    return -1 if (step := listing.newest_step(run)) is None else step


def _open_single(location: Location, allow_pickle: bool) -> Checkpoint:
    checkpoint: Checkpoint | None
    if location.size() is not None:
        checkpoint = open_one_file(location)
        if checkpoint is None and _starts_like_ours(location):
            raise CorruptError(f"{location} is damaged: it is cut short, or its start is changed.")
    elif (location / names.MANIFEST).size() is not None:
        try:
            checkpoint = NativeCheckpoint(location, read_manifest(location))
        except CorruptError:
            if not interop.is_laid_out_as_one(location):  # Levanter has a file of that name too.
                raise
            checkpoint = None
    else:
        checkpoint = None
    checkpoint = checkpoint or interop.open_checkpoint(location, allow_pickle=allow_pickle)
    if checkpoint is None:
        raise nothing_there(location)
    return checkpoint


def _starts_like_ours(file: Location) -> bool:
    with file.open() as source:
        return source.read(0, min(source.size, 9 + len(_OUR_HEADER)))[9:] == _OUR_HEADER


def nothing_there(path: Location) -> CheckpointError:
    """Returns the error that explains why no checkpoint was found at `path`."""
    entries = path.entries()
    if any(names.is_payload(each.name) or names.step_of(each.name) is not None for each in entries):
        return NotFoundError(f"{path} holds no finished checkpoint: {names.MANIFEST} is missing.")
    if refusal := interop.unread_checkpoint_at(path):
        return refusal
    unread = interop.why_unreadable(path) if entries else None
    return NotFoundError(f"There is no checkpoint at {path}.{f' {unread}' if unread else ''}")
