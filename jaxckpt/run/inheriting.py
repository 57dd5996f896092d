"""Works out the retention rules of a job, from those that it gives and those of its run."""

import contextlib
import dataclasses
import re

from jaxckpt.arrays.lazy import LazyArray
from jaxckpt.errors import UNREADABLE
from jaxckpt.format import names
from jaxckpt.format.keep_rules import NO_RULES, RunRules
from jaxckpt.format.manifest import Manifest, read_manifest_file
from jaxckpt.format.opening import NativeCheckpoint
from jaxckpt.metric_names import mode_of
from jaxckpt.policy import DEFAULT_LAST, INHERIT, Keep, best_rule, lasting_rules, left_unset
from jaxckpt.run import listing
from jaxckpt.storage import Location
from jaxckpt.threads import run_all
from jaxckpt.transforms.select import leaves_in


def rules_for_job(run: Location, given: Keep, newest: int, folders: list[int]) -> RunRules:
    """Returns the rules for the saves after step `newest`. `folders` are the run's, in order.

    There are three cases:
    - The job gives rules. They apply to all steps, but an earlier job's permanent rule still keeps
      the steps that were saved under it, unless the job gives one of the same kind.
    - The job gives none, and inherits those that the run has recorded.
    - The job gives none, and the run has recorded none. Then the steps that are there all stay, and
      the default applies to the later ones.
    """
    recorded = _last_saved_by_a_job(run, [step for step in folders if step <= newest])
    earlier, recorded_step = NO_RULES, newest
    if recorded is not None:
        earlier, recorded_step = recorded.rules, recorded.step or 0
    keep, unruled_until = given, -1
    if given.last == INHERIT:
        inherited = _rules_in_force(run, recorded, [step for step in folders if step > newest])
        unruled_until = earlier.unruled_until
        if earlier.keep.last == INHERIT:
            unruled_until = newest
        keep = _inherit(given, inherited)
    ended = left_unset(keep, lasting_rules(earlier.keep, recorded_step, earlier.ended))
    return RunRules(keep, ended, unruled_until, earlier.other_model_until)


def holds_same_model(run: Location, newest: int, folder: Location, manifest: Manifest) -> bool:
    """Whether the run's newest sound step has the names and shapes of the save in `folder`."""
    step: int | None = newest
    while step is not None:
        with contextlib.suppress(*UNREADABLE):
            earlier = listing.manifest_of(run, step, with_contents=True)
            shapes = _leaf_shapes(listing.step_location(run, step), earlier)
            return shapes == _leaf_shapes(folder, manifest)
        step = listing.newest_step(run, below=step)
    return False


def _inherit(given: Keep, inherited: Keep) -> Keep:
    keep = dataclasses.replace(
        inherited,
        last=DEFAULT_LAST if inherited.last == INHERIT else inherited.last,
        every_steps=given.every_steps or inherited.every_steps,
        every_secs=given.every_secs or inherited.every_secs,
    )
    if given.metric is None:
        return keep
    best = given.best
    if best_rule(given) == best_rule(inherited):
        best = max(best, inherited.best)
    return dataclasses.replace(keep, best=best, metric=given.metric, mode=given.mode)


def _last_saved_by_a_job(run: Location, steps: list[int]) -> Manifest | None:
    """Skips the steps that `save` or `convert` put into the run, as they record no rules."""

    def read(step: int) -> Manifest | None:
        with contextlib.suppress(*UNREADABLE):
            return listing.manifest_of(run, step)
        return None

    end, count = len(steps), 1
    while end > 0:
        batch = steps[max(0, end - count) : end]
        for manifest in reversed(run_all(read, batch, run.requests_at_once)):
            # A job of format 1 or 2 may have recorded no rule, but only a job sets `follows`.
            if manifest and (manifest.follows or manifest.rules.keep != NO_RULES.keep):
                return manifest
        end, count = end - count, 2 * count
    return None


def _rules_in_force(run: Location, recorded: Manifest | None, later_folders: list[int]) -> Keep:
    """Returns those that a job gave last. A rewind takes the steps back, but not the rules."""
    manifests = [each for step in later_folders for each in _set_aside_manifests(run, step)]
    manifests = [each for each in manifests if each.rules.keep.last != INHERIT]
    if recorded is not None:
        manifests.append(recorded)
    if not manifests:
        return NO_RULES.keep
    latest = max(manifests, key=lambda each: each.saved_at)
    keep = latest.rules.keep
    if keep.last == INHERIT and latest.best:
        # Formats 1 and 2 recorded "min" wherever no mode was given, for an accuracy too.
        metric, mode = latest.best
        if mode_of(metric) == "max":
            mode = "max"
        keep = dataclasses.replace(keep, metric=metric, mode=mode)
    return keep


def _set_aside_manifests(run: Location, step: int) -> list[Manifest]:
    folder, manifests = listing.step_location(run, step), []
    for entry in folder.entries():
        if names.SET_ASIDE.fullmatch(entry.name):
            with contextlib.suppress(*UNREADABLE):
                manifests.append(read_manifest_file(folder / entry.name))
    return manifests


def _leaf_shapes(folder: Location, manifest: Manifest) -> dict[str, tuple[int, ...]]:
    """Returns each leaf's shape. A list of Python values, such as a history, may grow."""
    shapes = {}
    with NativeCheckpoint(folder, manifest) as checkpoint:
        for name, leaf in leaves_in(checkpoint.tree).items():
            if isinstance(leaf, LazyArray):
                shapes[name] = tuple(leaf.shape)
            elif not re.search(r"(^|/)[0-9]+(/|$)", name):
                shapes[name] = ()
    return shapes
