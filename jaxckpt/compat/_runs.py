"""What the adapters share: finding a sound checkpoint, and saving as the old helpers did."""

import logging
import re
import shlex
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import numpy as np

import jaxckpt
from jaxckpt.format.names import MANIFEST
from jaxckpt.run.listing import step_location
from jaxckpt.storage import Location, Path

logger = logging.getLogger("jaxckpt")

Result = TypeVar("Result")


class BesideOldFiles(jaxckpt.Checkpointer):
    """Saves into a folder that holds the old helper's files, which a `Checkpointer` refuses."""

    def __init__(self, directory: Path, **options: Any) -> None:
        super().__init__(directory, coordinate=False, **options)
        self._writer.allow_other_tools_files()


def beside(old_file: Location) -> Location:
    """Where our checkpoints go when an old helper's file has the name."""
    return old_file.parent / f"{old_file.name}.run"


def is_ours(checkpoint: Location) -> bool:
    """Only our own folders are unpickled. Code in an old helper's file never runs."""
    return (checkpoint / MANIFEST).size() is not None


def newest_first(run: Location, old_name: str) -> list[Location]:
    """The run's steps; if it has none, the old helper's files. `old_name` captures their step."""
    if steps := jaxckpt.steps(str(run)):
        return [step_location(run, step) for step in reversed(steps)]
    matches = filter(None, (re.fullmatch(old_name, entry.name) for entry in run.entries()))
    return [run / found[0] for found in sorted(matches, key=lambda each: -int(each[1]))]


def first_sound(
    checkpoints: Iterable[Location], use: Callable[[Location], Result]
) -> Result | None:
    """Passes over damaged ones with a warning. None only if there are none at all."""
    errors: list[jaxckpt.CheckpointError] = []
    for checkpoint in checkpoints:
        try:
            return use(checkpoint)
        except jaxckpt.CorruptError as error:
            logger.warning("Passing over a damaged checkpoint. %s", error)
            errors.append(error)
    if errors:
        raise jaxckpt.CorruptError(
            "Every checkpoint is damaged:" + "".join(f"\n  {each}" for each in errors)
        )
    return None


def save_anew(
    checkpointer: jaxckpt.Checkpointer, run: Location, step: Any, state: Any, **labels: Any
) -> None:
    """Saves a step, also in place of the newest one, whichever process saved that."""
    try:
        checkpointer.save(step, state, overwrite=True, **labels)
        return
    except jaxckpt.ConflictError:
        number, steps = step_number(step), checkpointer.steps()
        if not steps or number > steps[-1]:
            raise
    # A Checkpointer replaces only a step that it has loaded. Loading also sets damaged steps aside.
    newest = checkpointer.restore(replicated=False, allow_pickle=False)
    if newest is not None and number < newest.step:
        raise jaxckpt.ConflictError(
            f"Cannot save step {number}: {run} already has step {newest.step}. Load that to go on "
            f"from it. To go back, first run: jaxckpt rewind {shlex.quote(str(run))} STEP"
        )
    checkpointer.save(step, state, overwrite=True, **labels)


def step_number(step: Any) -> int:
    """Of a step that a `Checkpointer` has accepted, which may have a device axis."""
    step = jax.device_get(step)  # Unlike `tolist`, that passes a transfer guard.
    return int(np.max(step.tolist()) if hasattr(step, "tolist") else step)
