"""Finds and opens the checkpoints that a command is given."""

import argparse
import collections
import contextlib
import os
from collections.abc import Iterator
from typing import Any

from jaxckpt.arrays.lazy import LazyArray
from jaxckpt.arrays.streaming import parts_of, streamed
from jaxckpt.cli.terminal import UsageError, note, progress
from jaxckpt.errors import CorruptError, NotFoundError
from jaxckpt.format.checkpoint import Checkpoint
from jaxckpt.format.opening import NativeCheckpoint
from jaxckpt.run import listing
from jaxckpt.run.choosing import ITSELF, Choice, Step, all_choices, choose
from jaxckpt.run.finding import open_choice, open_exactly, with_older_step
from jaxckpt.storage import Location, locate
from jaxckpt.transforms.select import leaves_in


def place(args: argparse.Namespace, path: str) -> Location:
    try:
        location = locate(path, args.storage)
    except ValueError as error:
        raise UsageError(str(error)) from error
    if location.local_path and os.path.isdir(f"{location.local_path}.run"):
        note(f"{location}.run holds what the drop-in helper has saved since.")
    return location


@contextlib.contextmanager
def opened(path: Location, step: Step, *, refuse_diverged: bool = False) -> Iterator[Checkpoint]:
    """One checkpoint. If that is a run's newest step and it is damaged, no older one stands in."""
    try:
        with open_exactly(path, step, refuse_diverged=refuse_diverged) as checkpoint:
            yield checkpoint
    except CorruptError as error:
        newest = listing.newest_step(path) if step is None else None
        if newest is not None and str(path) in str(error):
            raise with_older_step(error, path, Choice.of_step(newest)) from error.__cause__
        raise


def all_in(path: Location) -> list[Choice]:
    """Every checkpoint under the path. It raises if there is none."""
    if choices := all_choices(path):
        return choices
    open_choice(path, choose(path, None) or ITSELF).close()  # They say why there is nothing.
    return [ITSELF]


def own_steps(run: Location) -> list[int]:
    if not (steps := listing.committed_steps(run)):
        raise NotFoundError(f"{run} is not a run's folder: it holds no finished step of jaxckpt's.")
    return steps


def own_step(run: Location, step: Step) -> int:
    """The number that `step` stands for. A number need not be that of a finished step."""
    if isinstance(step, int):
        return step
    own_steps(run)
    choice = choose(run, step)
    assert choice is not None and choice.step is not None
    return choice.step


def read_every_byte(checkpoint: Checkpoint, *, accept_spares: bool = False) -> int:
    """Raises if any byte is damaged. Returns the size of the arrays.

    With `accept_spares`, it checks only that the arrays load, perhaps with other steps' blocks.
    """
    arrays = [leaf for leaf in leaves_in(checkpoint.tree).values() if isinstance(leaf, LazyArray)]
    if isinstance(checkpoint, NativeCheckpoint):
        if accept_spares:
            arrays += checkpoint.arrays_outside_the_tree()
        else:
            checkpoint.payload.use_spares(None)
    size, requests = sum(array.nbytes for array in arrays), parts_of(arrays)
    with (
        progress(f"checking {checkpoint.location.name}", size) as bar,
        streamed(requests, bar.update) as parts,
    ):
        collections.deque(parts, 0)
    if not accept_spares:
        checkpoint.verify_rest()
    return size


def identity(checkpoint: Checkpoint) -> dict[str, Any]:
    return {
        "path": str(checkpoint.location),
        "format": checkpoint.format_name,
        "step": checkpoint.step,
    }


def title(checkpoint: Checkpoint) -> str:
    step = "" if checkpoint.step is None else f", step {checkpoint.step}"
    return f"{checkpoint.location} ({checkpoint.format_name}{step})"
