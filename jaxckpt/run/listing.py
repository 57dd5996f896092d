"""Looks at a run's folder while a writer may be changing it."""

import itertools
from collections.abc import Iterable

from jaxckpt.errors import CorruptError, NotFoundError, StorageError
from jaxckpt.format import names
from jaxckpt.format.manifest import Manifest, has_token, read_manifest
from jaxckpt.policy import BestRule, best_first
from jaxckpt.storage import Entry, Location
from jaxckpt.threads import run_all

MOST_LOOKS = 100
"""How often a reader starts again because a writer changed what it was looking at."""
DAMAGED = "damaged"
"""Stands for the token of a step whose manifest is damaged."""


def step_location(run: Location, step: int) -> Location:
    return run / names.step_folder(step)


def step_entries(run: Location) -> dict[int, Entry]:
    """The folders that are named like steps, finished or not, in order."""
    return steps_among(run.entries())


def steps_among(entries: Iterable[Entry]) -> dict[int, Entry]:
    found = {names.step_of(entry.name): entry for entry in entries if entry.is_folder}
    return {step: found[step] for step in sorted(step for step in found if step is not None)}


def above(entries: dict[int, Entry], step: int) -> list[int]:
    """Returns the later steps of a listing, in order, without going through the earlier ones."""
    return list(itertools.takewhile(lambda each: each > step, reversed(entries)))[::-1]


def is_committed(run: Location, step: int) -> bool:
    return (step_location(run, step) / names.MANIFEST).size() is not None


def committed_among(run: Location, steps: Iterable[int]) -> list[int]:
    steps = list(steps)
    states = run_all(lambda step: is_committed(run, step), steps)
    return [step for step, state in zip(steps, states, strict=True) if state]


def committed_steps(run: Location) -> list[int]:
    newest = newest_step(run)
    if newest is None:
        return []
    return committed_among(run, step_entries(run)) or [newest]


def newest_step(run: Location, *, below: int | None = None) -> int | None:
    """None only if there is no such step.

    A writer can commit one step and prune another between two of our looks, so that we miss both.
    So "none" counts only when a second look finds the same.
    """
    before = None
    for _ in range(MOST_LOOKS):
        steps = [step for step in step_entries(run) if below is None or step < below]
        for step in reversed(steps):
            if is_committed(run, step):
                return step
        if steps == before:
            return None
        before = steps
    raise StorageError(f"{run} changes too fast to be listed.")


def manifest_of(run: Location, step: int, *, with_contents: bool = False) -> Manifest:
    location = step_location(run, step)
    manifest = read_manifest(location, with_contents=with_contents)
    if manifest.step not in (None, step):
        raise CorruptError(
            f"{location / names.MANIFEST} is that of step {manifest.step}, not {step}. To start "
            "a run from a copy, load it by its path, or give the folder back its own name."
        )
    return manifest


def token_of(run: Location, step: int, likely: str | None = None) -> str | None:
    """None if the step is not finished. A `likely` token that is right spares the parsing."""
    try:
        if likely and has_token(step_location(run, step), likely):
            return likely
        return manifest_of(run, step).token
    except NotFoundError:
        return None
    except CorruptError:
        return DAMAGED


def sound_manifests(run: Location, steps: Iterable[int]) -> dict[int, Manifest]:
    """Without their trees. Unfinished steps and damaged manifests are left out."""

    def read(step: int) -> Manifest | None:
        try:
            return manifest_of(run, step)
        except (NotFoundError, CorruptError):
            return None

    steps = list(steps)
    return {step: each for step, each in zip(steps, run_all(read, steps), strict=True) if each}


def recorded_rule(manifests: dict[int, Manifest]) -> BestRule | None:
    """The run's rule for "best": that of its newest step which has one."""
    return next((each.best for each in reversed(manifests.values()) if each.best), None)


def current_among(steps: Iterable[int], manifests: dict[int, Manifest]) -> list[int]:
    """Leaves out the steps that, by the run's manifests, another model left in its folder.

    Whatever picks a step for the user must pick from these.
    """
    boundary = max((each.rules.other_model_until for each in manifests.values()), default=-1)
    return [step for step in steps if step > boundary]


def current_steps(run: Location) -> list[int]:
    """Returns the finished steps of the model that was saved last, damaged ones included."""
    steps = committed_steps(run)
    return current_among(steps, sound_manifests(run, steps))


def of_current_model(manifests: dict[int, Manifest]) -> dict[int, Manifest]:
    return {step: manifests[step] for step in current_among(manifests, manifests)}


def ranked_by(rule: BestRule, manifests: dict[int, Manifest]) -> list[int]:
    """Returns the current model's steps that have a value for the metric, best first."""
    current = of_current_model(manifests)
    return best_first(rule, (each.summary(step) for step, each in current.items()))
