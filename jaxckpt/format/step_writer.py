"""Writes, replaces and deletes one checkpoint, in an order that survives a crash at any point."""

import collections
import contextlib
import itertools
import logging
import time
from collections.abc import Iterable, Iterator, Sequence

from jaxckpt.devices.fetch import HostArray
from jaxckpt.errors import (
    CheckpointError,
    CorruptError,
    NotFoundError,
    StorageError,
    UnsupportedError,
)
from jaxckpt.format import manifest as manifests
from jaxckpt.format import names
from jaxckpt.format.checksums import checksum
from jaxckpt.format.layout import LARGEST_HEADER, ArrayFile, recording, spread, tensors_of
from jaxckpt.format.manifest import FileRecord, Manifest
from jaxckpt.format.step_reader import METADATA_KEY, read_manifest
from jaxckpt.garbage import collection_paused
from jaxckpt.storage import Chunks, Entry, Location, NewFile
from jaxckpt.storage.base import TEMPORARY_NAME
from jaxckpt.threads import run_all

logger = logging.getLogger("jaxckpt")

ABANDONED_AFTER_SECS = 3600
"""Where a rival may still be writing, its files are a crash's leftovers once they are this old."""


def plan_files(token: str, arrays: Sequence[tuple[str, HostArray]]) -> list[ArrayFile]:
    groups = spread(tensors_of(arrays, cut=True))
    return [ArrayFile(names.arrays_file(token, n), group) for n, group in enumerate(groups)]


class Attempt:
    """One try at saving into a folder. Its token keeps its files apart from any other's."""

    def __init__(self, folder: Location, manifest: Manifest) -> None:
        self.folder = folder
        self.manifest = manifest
        self._earlier: list[Entry] | None = None

    def begin(self) -> None:
        if self._earlier is None:
            self.folder.make_folder()
            self._earlier = self.folder.entries()

    def write(self, files: Sequence[ArrayFile], pickled: bytes | None) -> None:
        """Writes the files durably, and records them in the manifest."""
        self.begin()
        new_files = []

        def add(name: str, head: bytes, file: ArrayFile | None = None) -> None:
            size = len(head) + (file.data_size if file else 0)
            self.manifest.files[name] = FileRecord(size, len(head), checksum(head))
            chunks: Chunks = itertools.chain([head], file.chunks(len(head)) if file else ())
            new_files.append(NewFile(name, size, chunks))

        with collection_paused():
            for file in files:
                add(file.name, file.header(), file)
        if pickled is not None:
            self.manifest.objects = names.objects_file(self.manifest.token)
            add(self.manifest.objects, pickled)
        self.folder.write_files(new_files)

    def commit(self, *, replacing: set[str] | None = None) -> None:
        """`replacing` is the payload of the manifest to replace. None refuses to replace one."""
        # A manifest without its files would count as a step, and push a sound one out.
        present = self.folder.entries()
        if lost := self.manifest.payload() - {entry.name for entry in present}:
            raise StorageError(f"{self.folder / min(lost)} was deleted during the save.")
        write_manifest(self.folder, self.manifest, replace=replacing is not None)
        with contextlib.suppress(CheckpointError):  # The step is saved, whatever happens here.
            delete_payload(self.folder, [e for e in present if e.name in (replacing or ())])
            if not has_set_aside(present):  # Else the others are kept for `prune`.
                # An overwrite that races with us can still commit its files.
                earlier = self._earlier or []
                delete_payload(
                    self.folder, earlier if replacing is None else _abandoned(self.folder, earlier)
                )

    def commit_outside_a_run(self, *, overwrite: bool) -> None:
        replaced: set[str] | None = None
        if overwrite:
            replaced = set()
            with contextlib.suppress(NotFoundError, CorruptError):
                replaced = read_manifest(self.folder, with_tree=False).payload()
        self.commit(replacing=replaced)

    @contextlib.contextmanager
    def undone_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:  # Ctrl-C too.
            self.undo()
            raise

    def undo(self) -> None:
        """Removes what was written, unless it turns out to have been committed."""
        token = self.manifest.token
        with contextlib.suppress(CheckpointError):
            with contextlib.suppress(NotFoundError):
                if read_manifest(self.folder, with_tree=False).token == token:
                    return
            delete_payload(self.folder, [e for e in self.folder.entries() if token in e.name])
            self.folder.remove_folder()


def write_manifest(folder: Location, manifest: Manifest, *, replace: bool) -> None:
    (folder / names.MANIFEST).publish_bytes(manifests.dumps(manifest), replace=replace)


def write_one_file(
    location: Location,
    manifest: Manifest,
    arrays: Sequence[tuple[str, HostArray]],
    *,
    replace: bool,
) -> None:
    with collection_paused():
        file = ArrayFile(names.THIS_FILE, tensors_of(arrays, cut=False))
    # The header comes first and holds the checksums, so they take a pass of their own.
    run_all(lambda each: collections.deque(recording(each, file.name, 0), 0), file.tensors)
    manifest.files[file.name] = FileRecord(file.data_size, 0, checksum(file.entries().encode()))
    header = file.header({METADATA_KEY: manifests.dumps(manifest).decode()})
    if len(header) > LARGEST_HEADER:
        raise UnsupportedError(
            f"This state has too many leaves for one file: its header takes {len(header):,} bytes, "
            f"and safetensors allows {LARGEST_HEADER:,}. Save it to a folder."
        )
    chunks: Chunks = itertools.chain([header], *(tensor.chunks() for tensor in file.tensors))
    location.publish(chunks, len(header) + file.data_size, replace=replace)
    with contextlib.suppress(CheckpointError):
        folder = location.parent
        temporary = [entry for entry in folder.entries() if TEMPORARY_NAME.fullmatch(entry.name)]
        delete_payload(folder, _abandoned(folder, temporary))


def delete(folder: Location, manifest: Manifest) -> None:
    # The manifest goes first: a crash halfway then leaves an unfinished step, not a damaged one.
    (folder / names.MANIFEST).delete()
    folder.sync_folder()
    entries = folder.entries()
    if has_set_aside(entries):
        entries = [entry for entry in entries if entry.name in manifest.payload()]
    delete_payload(folder, entries)
    folder.remove_folder()


def set_aside(folder: Location, reason: str) -> None:
    """Makes the step unfinished, and keeps all that is needed to bring it back by hand."""
    if folder.is_link():
        logger.warning("Removing the link %s. The step that it leads to stays as it is.", folder)
        folder.delete()
        folder.parent.sync_folder()
        return
    manifest = folder / names.MANIFEST
    with contextlib.suppress(NotFoundError):
        (folder / names.set_aside_manifest(reason)).publish_bytes(
            manifest.read_bytes(), replace=False
        )
    manifest.delete()
    folder.sync_folder()


def has_set_aside(entries: Iterable[Entry]) -> bool:
    return any(names.SET_ASIDE.fullmatch(entry.name) for entry in entries)


def delete_payload(folder: Location, entries: Iterable[Entry]) -> None:
    """Deletes those of the entries whose names are ours."""
    for entry in entries:
        if names.is_payload(entry.name) and (
            not entry.is_folder or names.SHARDED.fullmatch(entry.name)
        ):
            _delete_tree(folder, entry)


def _abandoned(folder: Location, entries: Iterable[Entry]) -> list[Entry]:
    cutoff = time.time() - ABANDONED_AFTER_SECS
    ours = [entry for entry in entries if names.is_payload(entry.name)]
    return [entry for entry in ours if ((folder / entry.name).written_at() or cutoff) < cutoff]


def _delete_tree(parent: Location, entry: Entry) -> None:
    location = parent / entry.name
    if entry.is_link or not entry.is_folder:
        location.delete()
        return
    for inner in location.entries():
        _delete_tree(location, inner)
    location.remove_folder()
