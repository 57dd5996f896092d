"""Writes or replaces one checkpoint, in an order that survives a crash at any point."""

import collections
import contextlib
import itertools
from collections.abc import Iterator, Sequence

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
from jaxckpt.format.removal import abandoned, delete_payload, has_set_aside
from jaxckpt.format.step_reader import METADATA_KEY, read_manifest
from jaxckpt.garbage import collection_paused
from jaxckpt.storage import Chunks, Entry, Location, NewFile
from jaxckpt.storage.base import TEMPORARY_NAME
from jaxckpt.threads import run_all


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
                    self.folder, earlier if replacing is None else abandoned(self.folder, earlier)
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
        delete_payload(folder, abandoned(folder, temporary))
