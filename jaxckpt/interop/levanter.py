"""Levanter's checkpoints: a folder `step-N`, in which `metadata.json` is written last.

Earlier versions nest a folder for each key. Later ones keep the same paths in one OCDBT database,
and the latest also list them in a `manifest.json`, which has only its name in common with ours.
"""

import re
from collections.abc import Sequence

from jaxckpt.interop.checkpoint import ForeignCheckpoint
from jaxckpt.interop.names import step_in
from jaxckpt.interop.trees import json_if_readable, nested, read_json_file
from jaxckpt.interop.zarr import DESCRIPTIONS
from jaxckpt.interop.zarr_chunks import OCDBT_MANIFEST, FolderStore, OcdbtStore, Store
from jaxckpt.interop.zarr_trees import (
    ZarrTool,
    array_paths,
    file_names,
    leads_to_an_array,
    open_arrays,
)
from jaxckpt.storage import Entry, Location

_METADATA = "metadata.json"
_ARRAY_LIST = "manifest.json"
_STEP_FOLDER = re.compile(r"step-\d+")
_ORBAX_NAMES = frozenset({"checkpoint", "_sharding", "ocdbt.process_0"})


def _matches(folder: Location, entries: Sequence[Entry]) -> bool:
    files = file_names(entries)
    if any(each.name in _ORBAX_NAMES for each in entries):
        return False
    if not _STEP_FOLDER.fullmatch(folder.name):
        # A run's folder may have a file of that name too, beside its steps.
        has_steps = any(_STEP_FOLDER.fullmatch(each.name) for each in entries)
        if _METADATA not in files or has_steps or not _records_a_step(folder):
            return False
    return OCDBT_MANIFEST in files or leads_to_an_array(folder, entries)


def _why_unfinished(folder: Location, entries: Sequence[Entry]) -> str | None:
    if _METADATA in file_names(entries):
        return None
    return f"It has no {_METADATA}: its save did not finish, or a copy left out that file."


def _open(folder: Location, entries: Sequence[Entry]) -> ForeignCheckpoint:
    metadata = read_json_file(folder / _METADATA)
    if not isinstance(metadata, dict):
        raise ValueError(f"its {_METADATA} is not a JSON object")
    store: Store
    if OCDBT_MANIFEST in file_names(entries):
        store = database = OcdbtStore(folder)
        parts = (key.rpartition("/") for key in database.keys_in_order())
        paths = [path for path, _, name in parts if name in DESCRIPTIONS]
    else:
        store, paths = FolderStore(folder), array_paths(folder, entries)
    if _ARRAY_LIST in file_names(entries):
        paths = sorted({*paths, *_listed_paths(folder)})
    if not paths:
        raise ValueError("its arrays are missing")
    step = metadata.get("step")
    if type(step) is not int:
        step = step_in(folder.name)
    tree = nested(open_arrays(store, paths))
    checkpoint = ForeignCheckpoint(folder, "levanter", tree, None, step)
    checkpoint.metadata = metadata
    return checkpoint


def _records_a_step(folder: Location) -> bool:
    metadata = json_if_readable(folder / _METADATA)
    return isinstance(metadata, dict) and type(metadata.get("step")) is int


def _listed_paths(folder: Location) -> list[str]:
    match read_json_file(folder / _ARRAY_LIST):
        case {"arrays": list(arrays)} if all(isinstance(each, dict) for each in arrays):
            return [str(each.get("path")) for each in arrays]
    raise ValueError(f"its {_ARRAY_LIST} lists no arrays")


LEVANTER = ZarrTool(title="Levanter", matches=_matches, why_unfinished=_why_unfinished, open=_open)
