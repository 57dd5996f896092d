"""AXLearn's checkpoints: a folder that is named like one of our steps, with its arrays in `gda`.

The file `index` is written last. It is a JSON list of pairs: the step, and then each leaf's path
with an array's shape and dtype, an iterator's class, or a plain value.
"""

from collections.abc import Sequence
from typing import Any

from jaxckpt.format.names import step_of
from jaxckpt.interop.checkpoint import ForeignCheckpoint
from jaxckpt.interop.trees import nested, read_json_file
from jaxckpt.interop.zarr_chunks import FolderStore
from jaxckpt.interop.zarr_trees import ZarrTool, file_names, folder_names, open_arrays
from jaxckpt.storage import Entry, Location
from jaxckpt.tree.stored_types import Opaque

_INDEX = "index"
_ARRAYS = "gda"


def _matches(folder: Location, entries: Sequence[Entry]) -> bool:
    has_index, has_arrays = _INDEX in file_names(entries), _ARRAYS in folder_names(entries)
    if step_of(folder.name) is None:
        return has_index and has_arrays
    return has_index or has_arrays


def _why_unfinished(folder: Location, entries: Sequence[Entry]) -> str | None:
    if _INDEX in file_names(entries):
        return None
    return f"It has no file `{_INDEX}`: its save did not finish, or a copy left out that file."


def _open(folder: Location, entries: Sequence[Entry]) -> ForeignCheckpoint:
    match read_json_file(folder / _INDEX):
        case [["step", int(step)], *pairs]:
            listed = dict(map(_parse_pair, pairs))
        case _:
            raise ValueError(f"its {_INDEX} does not start with its step")
    paths = [path for path, value in listed.items() if isinstance(value, dict)]
    arrays = open_arrays(FolderStore(folder / _ARRAYS), paths)
    for path, array in arrays.items():
        if listed[path].get("shape") != str(array.shape):
            raise ValueError(f"its array {path!r:.200} has another shape than its {_INDEX} lists")
    return ForeignCheckpoint(folder, "axlearn", nested(listed | arrays), None, step)


def _parse_pair(pair: Any) -> tuple[str, Any]:
    match pair:
        case [str(path), str(text)] if text.startswith("<class '"):
            # Each host wrote its iterator's state to files that only the iterator can read.
            return path, Opaque(f"AXLearn's iterator {text[:200]}")
        case [str(path), value]:
            return path, value
    raise ValueError(f"an entry of its {_INDEX} is unreadable")


AXLEARN = ZarrTool(title="AXLearn", matches=_matches, why_unfinished=_why_unfinished, open=_open)
