"""`jaxckpt prune`: deletes what was set aside or left unfinished, and steps that are not wanted."""

import argparse
import contextlib
import dataclasses
from typing import NamedTuple

from jaxckpt.cli import sources
from jaxckpt.cli.tables import table
from jaxckpt.cli.terminal import BAD_INPUT, OK, Report, UsageError, can_ask, confirmed
from jaxckpt.errors import ConflictError, CorruptError, NotFoundError, UnsupportedError
from jaxckpt.format import in_flight, names, pins, removal, writer_claim
from jaxckpt.format.manifest import Manifest
from jaxckpt.policy import Keep, steps_to_keep
from jaxckpt.run import leftovers, listing
from jaxckpt.storage import Entry, Location
from jaxckpt.storage.room import room_freed
from jaxckpt.text import size_text

_NOT_KEPT = "not kept"


class _Waste(NamedTuple):
    """What is to go from one step's folder."""

    step: int
    reason: str
    entries: tuple[Entry, ...]


class _Plan(NamedTuple):
    """What is to go from the run, and the steps of which something stays that might not."""

    waste: list[_Waste]
    being_written: list[int]
    pinned_aside: list[int]
    without_manifest: list[int]


def run(args: argparse.Namespace) -> Report:
    if not args.keep_last and (args.keep_best is not None or args.keep_every_steps):
        raise UsageError("--keep_best and --keep_every_steps need --keep_last.")
    folder = sources.place(args, args.directory)
    if not listing.step_entries(folder):
        sources.own_steps(folder)
    plan, being_written, pinned_aside, without_manifest = _plan(folder, args)
    if any(waste.reason != "unfinished" for waste in plan):
        _check_newest(folder)
    sizes = room_freed(
        [listing.step_location(folder, waste.step) / each.name for each in waste.entries]
        for waste in plan
    )
    size = size_text(sum(sizes))
    rows = (
        [str(waste.step), size_text(each), waste.reason]
        for waste, each in zip(plan, sizes, strict=True)
    )
    lines = table(["step", "size", "why"], rows, numbers=(0, 1)) if plan else []
    done = bool(plan) and args.yes
    if plan and not args.yes and can_ask():
        done = confirmed(f"Delete {size} permanently?", lines)
        lines = []  # They were shown with the question.
    if done:
        # A job may have saved while the question was open.
        if not args.yes and not set(_plan(folder, args).waste).issuperset(plan):
            raise ConflictError(
                f"A job has changed {folder} meanwhile, so nothing was deleted. Try again."
            )
        for waste in plan:
            _delete(folder, waste)
        lines.append(f"Deleted {size} from {folder}.")
    elif plan:
        lines.append(
            f"This would delete {size} from {folder}. Nothing was changed. To act, pass --yes."
        )
    else:
        lines.append(f"Nothing to delete in {folder}.")
    if pinned_aside:
        steps = ", ".join(map(str, pinned_aside))
        lines.append(f"Set aside, but kept until `jaxckpt unpin`: step {steps}.")
    if without_manifest:
        lines.append(leftovers.describe_missing_manifests(without_manifest))
    if being_written:
        lines.append(
            f"A job may be writing step {', '.join(map(str, being_written))}. If none is running, "
            "--unfinished deletes its unfinished files."
        )
    found = [
        {"step": waste.step, "reason": waste.reason, "bytes": each}
        for waste, each in zip(plan, sizes, strict=True)
    ]
    data = {
        "path": str(folder),
        "delete": found,
        "bytes": sum(sizes),
        "left_alone": being_written,
        "without_manifest": without_manifest,
        "done": done,
    }
    return Report(data, lines, BAD_INPUT if plan and not done else OK)


def _check_newest(run: Location) -> None:
    """Older steps, and those set aside, may be all that is left of the run."""
    try:
        with sources.opened(run, sources.own_steps(run)[-1]) as checkpoint:
            sources.read_every_byte(checkpoint)
    except CorruptError as error:
        raise CorruptError(
            f"Nothing was deleted, as the newest step is not sound. {error}\nFirst rewind the run "
            "to a sound step."
        ) from error


def _plan(run: Location, args: argparse.Namespace) -> _Plan:
    newest = listing.newest_step(run)
    plan, finished, pinned = _Plan([], [], [], []), {}, set()
    folders = listing.step_entries(run)
    for step, entry in folders.items():
        folder = listing.step_location(run, step)
        # Listed before the manifest is read: a save that ends in between is then seen as finished.
        entries = sorted(folder.entries())
        if any(each.name == names.PIN_OF_SET_ASIDE for each in entries):
            plan.pinned_aside.append(step)
        needed: frozenset[str] = frozenset()
        try:
            finished[step] = listing.manifest_of(run, step)
            needed = finished[step].payload
        except NotFoundError:
            if leftovers.has_lost_its_manifest(entries):
                plan.without_manifest.append(step)
        except (CorruptError, UnsupportedError):
            continue  # There is no telling which of its files it needs.
        if any(each.name == names.PIN for each in entries):
            pinned.add(step)
        if entry.is_link or pins.has_pin(entries):
            continue
        spare = [each for each in entries if each.name not in needed]
        set_aside = _set_aside(folder, spare)
        unfinished = [each for each in in_flight.marked(spare) if each not in set_aside]
        if unfinished and (newest is None or step >= newest) and not args.unfinished:
            plan.being_written.append(step)
            unfinished = []
        if set_aside or unfinished:
            found = (names.SET_ASIDE.fullmatch(each.name) for each in set_aside)
            reasons = {each[1] for each in found if each} or {"unfinished"}
            plan.waste.append(
                _Waste(step, " and ".join(sorted(reasons)), (*unfinished, *set_aside))
            )
    for step in _unwanted(finished, args):
        if finished[step].step == step and not folders[step].is_link and step not in pinned:
            needed = finished[step].payload | {names.MANIFEST}
            entries = sorted(listing.step_location(run, step).entries())
            plan.waste.append(
                _Waste(step, _NOT_KEPT, tuple(each for each in entries if each.name in needed))
            )
    plan.waste.sort()
    return plan


def _set_aside(folder: Location, entries: list[Entry]) -> list[Entry]:
    """Returns the manifests that were set aside, and their files."""
    manifests = [each for each in entries if names.SET_ASIDE.fullmatch(each.name)]
    named = leftovers.named_by_manifests(folder, manifests)
    if named is None:  # A damaged manifest has all the files that no save has marked.
        return in_flight.unmarked(entries) + manifests
    return [each for each in entries if each.name in named] + manifests


def _unwanted(finished: dict[int, Manifest], args: argparse.Namespace) -> list[int]:
    if not args.keep_last:
        return []
    rule = listing.recorded_rule(finished)
    if args.keep_best and rule is None:
        raise UsageError('--keep_best needs a rule for "best", and this run has recorded none.')
    keep = Keep(last=args.keep_last, every_steps=args.keep_every_steps)
    if rule:
        best = 1 if args.keep_best is None else args.keep_best
        keep = dataclasses.replace(keep, best=best, metric=rule.metric, mode=rule.mode)
    kept = set()
    # Another model's step must not take the place of this model's best.
    for manifests in (finished, listing.of_current_model(finished)):
        kept |= steps_to_keep(keep, [each.summary(step) for step, each in manifests.items()])
    return [step for step in finished if step not in kept]


def _delete(run: Location, waste: _Waste) -> None:
    folder = listing.step_location(run, waste.step)
    if waste.reason == _NOT_KEPT:
        with contextlib.suppress(NotFoundError):  # A running job has deleted it.
            manifest = listing.manifest_of(run, waste.step, with_contents=True)
            if not removal.delete_unless_pinned(folder, manifest):
                raise ConflictError(f"{folder} was pinned meanwhile, so it stays. Try again.")
        writer_claim.revoke(run)
        return
    removal.delete_payload(folder, waste.entries)
    # Manifests that were set aside go last, so that the next prune knows what belonged to them.
    manifests = [each for each in waste.entries if names.SET_ASIDE.fullmatch(each.name)]
    if manifests:
        removal.sync_unless_gone(folder)
    for entry in manifests:
        (folder / entry.name).delete()
    folder.remove_folder()
