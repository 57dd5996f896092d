"""Tells what a crashed save left in a step's folder from weights that have lost their manifest.

Only files that are marked as in flight are cleared away, but a live rival's look just the same. So
the clearer writes a notice for each attempt, and only then decides that it is not committed. A
writer looks for that notice and for its files after its commit. One of them sees the other.
"""

import contextlib
from collections.abc import Container, Iterable

from jaxckpt import interop, text
from jaxckpt.errors import UNREADABLE, ConflictError, StorageError
from jaxckpt.format import in_flight, names, pins, removal
from jaxckpt.format.manifest import read_manifest_file
from jaxckpt.run import listing
from jaxckpt.storage import Entry, Location
from jaxckpt.threads import run_all


def clear_dead_attempts(folder: Location, own_token: str) -> None:
    entries = folder.entries()
    suspects = {each for each in strays(folder, entries) if own_token not in each.name}
    if not suspects:
        return
    # A job that has just committed may still have its mark, and must not take its step back.
    committed = names.tokens_in(e.name for e in entries if e not in suspects)
    tokens = names.tokens_in(entry.name for entry in suspects) - committed
    notices = {names.clearing_notice(token) for token in tokens}
    for name in notices:
        with contextlib.suppress(StorageError):  # On a full disk, the space matters more.
            (folder / name).write([], 0)
    dead = suspects.intersection(strays(folder, folder.entries()))
    removal.delete_payload(folder, [entry for entry in dead if entry.name not in notices])
    for name in notices:
        (folder / name).delete()


def strays(folder: Location, entries: list[Entry]) -> list[Entry]:
    """Returns the files that are marked as in flight and that no manifest names, with the marks."""
    marked = in_flight.marked(entries)
    if not marked or pins.has_pin(entries):
        return []
    needed = named_by_manifests(folder, entries)
    # With a file missing, the manifest may be the stray, and the other files the step.
    if needed is None or not needed <= {entry.name for entry in entries}:
        return []
    return [entry for entry in marked if entry.name not in needed]


def named_by_manifests(folder: Location, entries: Iterable[Entry]) -> set[str] | None:
    """Returns the files of the step and of those set aside, or None if a manifest is unreadable."""
    needed: set[str] = set()
    for name, *_ in entries:
        if name == names.MANIFEST or names.SET_ASIDE.fullmatch(name):
            try:
                needed |= read_manifest_file(folder / name).payload
            except UNREADABLE:
                return None
    return needed


def has_lost_its_manifest(entries: list[Entry]) -> bool:
    """Whether a step's folder holds weights that neither a crash nor a rewind explains."""
    if any(entry.name == names.MANIFEST for entry in entries) or removal.has_set_aside(entries):
        return False
    return bool(in_flight.unmarked(entries))


def steps_without_manifest(run: Location, steps: Iterable[int]) -> list[int]:
    """Returns those of the steps for which `has_lost_its_manifest` holds."""

    def look(step: int) -> bool:
        return has_lost_its_manifest(listing.step_location(run, step).entries())

    steps = list(steps)
    states = run_all(look, steps, run.requests_at_once)
    return [step for step, state in zip(steps, states, strict=True) if state]


def unlisted_steps(run: Location, listed: Container[int | None]) -> list[int]:
    """Returns our other step folders. AXLearn and Orbax can name theirs as we do."""
    steps = [step for step in listing.step_entries(run) if step not in listed]
    folders = [listing.step_location(run, step) for step in steps]
    are_foreign = run_all(interop.is_laid_out_as_one, folders, run.requests_at_once)
    return [step for step, is_foreign in zip(steps, are_foreign, strict=True) if not is_foreign]


def describe_missing_manifests(steps: list[int]) -> str:
    return (
        f"The weights of step {text.listing([str(step) for step in steps])} have no "
        f"{names.MANIFEST}, so they cannot be resumed. jaxckpt never deletes them."
    )


def refuse_if_manifests_are_missing(run: Location) -> None:
    """Keeps a run with no finished step from starting anew, if it holds someone's weights."""
    steps = steps_without_manifest(run, listing.step_entries(run))
    if steps:
        raise ConflictError(
            f"{listing.step_location(run, steps[-1])} holds weights, but no {names.MANIFEST}, and "
            f"no step of {run} has one. If the run is being copied, let the copy finish, with its "
            "*.json files. Otherwise `load` opens each *.safetensors file by itself. To start a "
            "new run, use another folder, or move these steps out of this one."
        )
