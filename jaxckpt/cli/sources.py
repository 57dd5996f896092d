"""Finds and opens the checkpoints that a command is given."""

import contextlib
from collections.abc import Iterator
from typing import Any

from jaxckpt.cli.streaming import arrays_in, requests_for, streamed, total_size
from jaxckpt.cli.terminal import progress
from jaxckpt.errors import CorruptError, NotFoundError
from jaxckpt.format.reader import Reader
from jaxckpt.storage import Location
from jaxckpt.store import listing
from jaxckpt.store.choosing import ITSELF, Choice, Step, all_choices
from jaxckpt.store.finding import open_choice, open_exactly


@contextlib.contextmanager
def opened(path: Location, step: Step) -> Iterator[Reader]:
    """One checkpoint. If that is a run's newest step and it is damaged, no older one stands in."""
    try:
        with open_exactly(path, step) as reader:
            yield reader
    except CorruptError as error:
        if step is None and str(path) in str(error) and len(listing.committed_steps(path)) > 1:
            raise CorruptError(
                f"{error}\n`jaxckpt verify` finds the sound steps, and --step takes one of them."
            ) from error
        raise


def all_in(path: Location) -> list[Choice]:
    """Every checkpoint under the path. It raises if there is none."""
    if choices := all_choices(path):
        return choices
    open_choice(path, ITSELF).close()  # It says why there is nothing.
    return [ITSELF]


def own_steps(run: Location) -> list[int]:
    if not (steps := listing.committed_steps(run)):
        raise NotFoundError(f"{run} is not a run's folder: it holds no finished step of jaxckpt's.")
    return steps


def read_every_byte(reader: Reader) -> int:
    """Raises if any is damaged. Returns the size of the arrays."""
    arrays = arrays_in(reader.tree).values()
    with (
        progress(f"checking {reader.location.name}", total_size(arrays)) as bar,
        streamed(reader, requests_for(reader, arrays), bar) as parts,
    ):
        size = sum(part.nbytes for part in parts)
    reader.verify_rest()
    return size


def stored_size(location: Location) -> int:
    """Of a file, or of all the files in a folder."""
    return location.size() or sum(
        stored_size(location / entry.name) for entry in location.entries() if not entry.is_link
    )


def identity(reader: Reader) -> dict[str, Any]:
    return {"path": str(reader.location), "format": reader.format_name, "step": reader.step}


def title(reader: Reader) -> str:
    step = "" if reader.step is None else f", step {reader.step}"
    return f"{reader.location} ({reader.format_name}{step})"
