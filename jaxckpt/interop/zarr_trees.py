"""What the tools that are built on JAX's `array_serialization` have in common.

Each array is a Zarr array whose path is its name. The tools differ in how they spell those paths,
and in how they mark a finished save. Each has a module that defines one `ZarrTool`.
"""

import dataclasses
from collections.abc import Callable, Sequence

from jaxckpt import limits
from jaxckpt.interop.checkpoint import ForeignCheckpoint
from jaxckpt.interop.problems import too_deep, too_many
from jaxckpt.interop.zarr import DESCRIPTIONS, ZarrArray, zarr_array
from jaxckpt.interop.zarr_chunks import Store
from jaxckpt.storage import Entry, Location
from jaxckpt.threads import run_all

_MOST_LOOKS = 64
"""How many folders are listed in search of a first array."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ZarrTool:
    """One tool's layout. Each function takes the folder of one checkpoint and its listing."""

    title: str
    """Names the tool in errors."""
    matches: Callable[[Location, Sequence[Entry]], bool]
    """Says whether this tool wrote the folder, finished or not."""
    why_unfinished: Callable[[Location, Sequence[Entry]], str | None]
    """Returns None for a finished save, or else sentences that say what is lacking."""
    open: Callable[[Location, Sequence[Entry]], ForeignCheckpoint]
    may_be_a_copy: Callable[[Location], bool] = lambda folder: False
    """Says whether the mark of its end lay outside the folder, and is gone. It opens if named."""


def file_names(entries: Sequence[Entry]) -> set[str]:
    """Leaves out hidden files, which a file manager may have added."""
    return {each.name for each in entries if not each.is_folder and not each.name.startswith(".")}


def folder_names(entries: Sequence[Entry]) -> list[str]:
    return sorted(each.name for each in entries if each.is_folder and not each.name.startswith("."))


def is_array(entries: Sequence[Entry]) -> bool:
    return any(each.name in DESCRIPTIONS for each in entries)


def leads_to_an_array(folder: Location, entries: Sequence[Entry]) -> bool:
    """Whether a Zarr array lies below the folder, with nothing but folders on the way to it."""
    waiting = [folder / name for name in reversed(folder_names(entries))]
    for _ in range(_MOST_LOOKS):
        if not waiting:
            break
        place = waiting.pop()
        listing = place.entries()
        if is_array(listing):
            return True
        if not file_names(listing):
            waiting += [place / name for name in reversed(folder_names(listing))]
    return False


def array_paths(folder: Location, entries: Sequence[Entry]) -> list[str]:
    """Returns the relative path of each Zarr array below the folder."""
    found: list[str] = []
    level, visited = folder_names(entries), 0
    for _ in range(limits.MAX_DEPTH):
        visited += len(level)
        if visited > limits.MAX_LEAVES:
            raise too_many()
        listings = run_all(lambda path: (folder / path).entries(), level, folder.requests_at_once)
        below = []
        for path, listing in zip(level, listings, strict=True):
            # An array that has lost its description is damage, and must not pass for absent.
            if is_array(listing) or _holds_chunks(listing):
                found.append(path)
            else:
                below += [f"{path}/{name}" for name in folder_names(listing)]
        if not below:
            return sorted(found)
        level = below
    raise too_deep()


def open_arrays(store: Store, paths: Sequence[str]) -> dict[str, ZarrArray]:
    if len(paths) > limits.MAX_LEAVES:
        raise too_many()
    arrays = run_all(lambda path: zarr_array(store, path, "jax"), paths)
    return dict(zip(paths, arrays, strict=True))


def _holds_chunks(entries: Sequence[Entry]) -> bool:
    """A chunk's file is named for its place in the grid, as in `0.3`."""
    return any(name.replace(".", "").isdecimal() for name in file_names(entries))
