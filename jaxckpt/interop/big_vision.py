"""big_vision's checkpoints: a folder `NAME-000000010` of arrays, with `~` between their keys.

The file `NAME-LAST` beside the folders holds the ending of the newest finished one. A folder that
ends in `-tmp` is as good as any other, but is deleted once the next one is finished.
"""

import re
from collections.abc import Sequence

from jaxckpt.interop.checkpoint import ForeignCheckpoint
from jaxckpt.interop.trees import nested
from jaxckpt.interop.zarr_chunks import FolderStore
from jaxckpt.interop.zarr_trees import (
    ZarrTool,
    array_paths,
    file_names,
    folder_names,
    is_array,
    leads_to_an_array,
    open_arrays,
)
from jaxckpt.storage import Entry, Location
from jaxckpt.text import decoded

_ENDING = re.compile(r"(?P<step>[0-9]{9,18})(?P<temporary>-tmp)?")
STEP_FOLDER = re.compile(rf"(?P<series>.+)-{_ENDING.pattern}")


def newest_of(series: Location) -> Location | None:
    """Returns the folder that big_vision means by a path such as `workdir/checkpoint.bv`."""
    pointer = series.parent / f"{series.name}-LAST"
    if not pointer.size():
        return None
    with pointer.open() as source:
        ending = decoded(source.read(0, min(source.size, 64)), "replace").strip()
    return series.parent / f"{series.name}-{ending}" if _ENDING.fullmatch(ending) else None


def _matches(folder: Location, entries: Sequence[Entry]) -> bool:
    # T5X's and early Orbax's steps also have a folder for each array, beside this file.
    if "checkpoint" in file_names(entries):
        return False
    if STEP_FOLDER.fullmatch(folder.name):
        return leads_to_an_array(folder, entries)
    joined = [name for name in folder_names(entries) if "~" in name.strip("~")]
    return bool(joined) and is_array((folder / joined[0]).entries())


def _why_unfinished(folder: Location, entries: Sequence[Entry]) -> str | None:
    own = STEP_FOLDER.fullmatch(folder.name)
    if own is None:  # Only a copy has another name.
        return None
    newest = newest_of(folder.parent / own["series"])
    if newest is None:
        return (
            f"No {own['series']}-LAST beside it names a step: its save did not finish, or a copy "
            "left out that file. If the folder is whole, give its own path."
        )
    if newest.name == folder.name:
        return None
    if int(own["step"]) >= _step_of(newest.name):
        return f"Its save did not finish: {own['series']}-LAST names {newest.name}."
    if not own["temporary"]:
        return None
    # It is left over from a save or a deletion that was interrupted, so it may lack arrays.
    is_saved_again = bool((folder.parent / folder.name.removesuffix("-tmp")).entries())
    if is_saved_again or folder_names(entries) != folder_names(newest.entries()):
        return "Its save or its deletion was interrupted."
    return None


def _has_no_pointer(folder: Location) -> bool:
    own = STEP_FOLDER.fullmatch(folder.name)
    return own is None or newest_of(folder.parent / own["series"]) is None


def _step_of(name: str) -> int:
    return int(name.removesuffix("-tmp").rpartition("-")[2])


def _open(folder: Location, entries: Sequence[Entry]) -> ForeignCheckpoint:
    arrays = open_arrays(FolderStore(folder), array_paths(folder, entries))
    if not arrays:
        raise ValueError("its arrays are missing")
    tree = nested({path.replace("~", "/"): array for path, array in arrays.items()})
    step = _step_of(folder.name) if STEP_FOLDER.fullmatch(folder.name) else None
    return ForeignCheckpoint(folder, "big_vision", tree, None, step)


BIG_VISION = ZarrTool(
    title="big_vision",
    matches=_matches,
    why_unfinished=_why_unfinished,
    open=_open,
    may_be_a_copy=_has_no_pointer,
)
