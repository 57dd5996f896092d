"""Saves one checkpoint that belongs to no run, in the calling process."""

import time
from typing import Any

from jaxckpt.cluster import job_size
from jaxckpt.errors import ConflictError, UnsupportedError
from jaxckpt.format import names, step_writer
from jaxckpt.format.manifest import Manifest
from jaxckpt.garbage import collection_paused
from jaxckpt.saving.draft import Draft
from jaxckpt.storage import Location
from jaxckpt.text import listing
from jaxckpt.tree.select import Replicated


def save_single(
    location: Location,
    state: Any,
    *,
    replicated: Replicated,
    metadata: dict[str, Any],
    overwrite: bool,
    allow_pickle: bool,
    one_file: bool,
) -> None:
    if one_file and allow_pickle:
        raise UnsupportedError("One file cannot hold pickled objects. Save to a folder.")
    process, hosts = job_size()
    with collection_paused():
        draft = Draft(state, replicated, allow_pickle, host=0, process=process)
        if draft.sharded:
            raise UnsupportedError(
                f"save acts in one process, which does not hold all of "
                f"{listing([each.name for each in draft.sharded])}. Use a Checkpointer."
            )
        if is_taken(location, one_file=one_file) and not overwrite:
            raise ConflictError(f"{location} already exists. To replace it, pass overwrite=True.")
        draft.check_replicas()
        arrays = draft.fetch()
    manifest = Manifest(
        token=names.new_token(),
        step=names.step_of(location.name),
        saved_at=time.time(),
        hosts=hosts,
        metadata=metadata,
        object_arrays=draft.object_arrays,
        tree=draft.tree,
    )
    if one_file:
        location.parent.make_folder()
        step_writer.write_one_file(location, manifest, arrays, replace=overwrite)
    else:
        attempt = step_writer.Attempt(location, manifest)
        with attempt.undone_on_failure():
            attempt.write(step_writer.plan_files(manifest.token, arrays), draft.pickled)
            attempt.commit_outside_a_run(overwrite=overwrite)


def is_taken(location: Location, *, one_file: bool) -> bool:
    """Whether a save would replace a checkpoint. It raises if none can be saved there."""
    entries = location.entries()
    if one_file and entries:
        raise ConflictError(f"{location} is a folder, so a file cannot be saved there.")
    if not one_file and location.size() is not None:
        raise ConflictError(f"{location} is a file, and a checkpoint of this name is a folder.")
    if not one_file and any(names.step_of(entry.name) is not None for entry in entries):
        raise ConflictError(f"{location} is a run's folder. Save into a folder of its own.")
    return (location if one_file else location / names.MANIFEST).size() is not None
