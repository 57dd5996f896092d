"""Reads one of our own checkpoints: a folder, or one file."""

import contextlib
import json
import struct
from collections.abc import Generator, Iterable, Iterator, Sequence

from jaxckpt.buffers import Array
from jaxckpt.errors import CorruptError, NotFoundError, StepChangedError
from jaxckpt.format import manifest as manifests
from jaxckpt.format import names
from jaxckpt.format.blocks import read_blocks
from jaxckpt.format.checksums import checksum
from jaxckpt.format.layout import LARGEST_HEADER
from jaxckpt.format.manifest import Grid, Manifest
from jaxckpt.format.reader import Reader, Request
from jaxckpt.limits import MAX_MANIFEST_BYTES
from jaxckpt.storage import Location, Source
from jaxckpt.threads import run_all

METADATA_KEY = "jaxckpt"
_MOST_OPEN_FILES = 64


def read_manifest(folder: Location, *, with_tree: bool = True) -> Manifest:
    """Raises NotFoundError if the checkpoint is not there, or is unfinished."""
    location = folder / names.MANIFEST
    return manifests.loads(location.read_bytes(MAX_MANIFEST_BYTES), location, with_tree=with_tree)


def has_token(folder: Location, token: str) -> bool:
    """Whether the manifest says that it is of that attempt. It may still be damaged."""
    start = (folder / names.MANIFEST).read_bytes(MAX_MANIFEST_BYTES)[:200]
    return f'"token":"{token}"'.encode() in start


def open_one_file(location: Location) -> "StepReader | None":
    """None if the file is not one of ours."""
    with contextlib.ExitStack() as cleanup:
        source = cleanup.enter_context(location.open())
        start = source.read(0, min(source.size, 64))
        length = struct.unpack("<Q", start[:8].ljust(8, b"\0"))[0]
        if not start[8:].startswith(b"{") or not 0 < length <= min(LARGEST_HEADER, source.size - 8):
            return None
        header = source.read(8, length)
        # By the manifest's own text too: one flipped bit must not make it a file with no checksums.
        if b'{"jaxckpt":' not in header and rb"\"format\":\"jaxckpt\"" not in header:
            return None
        try:
            entries = json.loads(header)
            text = entries["__metadata__"][METADATA_KEY].encode()
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise CorruptError(f"{location} is damaged: its header cannot be read.") from error
        manifest = manifests.loads(text, location)
        if set(manifest.files) != {names.THIS_FILE} or manifest.sharded:
            raise CorruptError(f"{location} is not a valid checkpoint: it names other files.")
        cleanup.pop_all()
    return StepReader(location, manifest, _Data(source, 8 + length, text.decode()))


class _Data(Source):
    """A one-file checkpoint after its header. The manifest in the header counts from here."""

    def __init__(self, file: Source, start: int, manifest: str) -> None:
        super().__init__(file.location, file.size - start)
        self._file = file
        self._start = start
        self._manifest = manifest

    def entries(self) -> bytes:
        """What is left of the header without the manifest: see `ArrayFile.entries`."""
        header = self._file.read(8, self._start - 8).rstrip(b" ")
        metadata = '{"__metadata__":' + json.dumps({METADATA_KEY: self._manifest})
        return header.removeprefix(metadata.encode()).removeprefix(b",").removesuffix(b"}")

    def read_into(self, offset: int, buffer: Array) -> None:
        self._file.read_into(self._start + offset, buffer)

    def close(self) -> None:
        self._file.close()


class StepReader(Reader):
    def __init__(self, location: Location, manifest: Manifest, data: Source | None = None) -> None:
        super().__init__(location, "jaxckpt", manifest.tree, manifest.step)
        if data is None and names.THIS_FILE in manifest.files:
            raise CorruptError(f"{location / names.MANIFEST} names a file that has no name.")
        self.manifest = manifest
        self.saved_at = manifest.saved_at
        self.metrics = manifest.metrics
        self.metadata = manifest.metadata
        self.identity = manifest.token
        self.hosts = manifest.hosts
        self.object_arrays = manifest.object_arrays
        self._is_one_file = data is not None
        self._open_files = {names.THIS_FILE: data} if data else {}

    def read(self, requests: Sequence[Request]) -> Generator[tuple[int, Array], None, None]:
        numbered = list(enumerate(requests))
        plain = [each for each in numbered if not isinstance(each[1].array.source, Grid)]
        with self._telling_change_from_damage():
            self._check_sizes({piece.file for _, (array, _) in plain for piece in array.source})
            yield from read_blocks(plain, self.manifest.block_size, self._open)
            if len(plain) < len(numbered):
                from jaxckpt.format.sharded_read import read_sharded

                folder = str(self.manifest.sharded)
                for name in manifests.SHARDED_INDEX_FILES:
                    self._read_head(f"{folder}/{name}")
                sharded = [each for each in numbered if isinstance(each[1].array.source, Grid)]
                yield from read_sharded(self.location / folder, sharded)

    def pickled(self) -> bytes | None:
        if self.manifest.objects is None:
            return None
        with self._telling_change_from_damage():
            return self._read_head(self.manifest.objects)

    def reads_rows_cheaply(self, request: Request) -> bool:
        is_large = request.array.nbytes > 2 * self.manifest.block_size
        return is_large and not isinstance(request.array.source, Grid)

    def verify_rest(self) -> None:
        with self._telling_change_from_damage():
            for name in self.manifest.files:
                self._read_head(name)
            for _ in self.read([Request(array) for array in self.object_arrays]):
                pass

    def close(self) -> None:
        while self._open_files:
            self._open_files.popitem()[1].close()

    def _check_sizes(self, files: Iterable[str]) -> None:
        """Before anything is allocated. Files that are open can also be read once pruned."""
        files = sorted(files)
        room = _MOST_OPEN_FILES - len(self._open_files)
        to_keep = set([name for name in files if name not in self._open_files][:room])

        def check(name: str) -> None:
            if name in to_keep:
                self._open_files[name] = (self.location / name).open()
            with self._open(name) as source:
                if source.size != (expected := self.manifest.files[name].size):
                    raise CorruptError(
                        f"{source.location} is damaged: it has {source.size:,} bytes, "
                        f"and should have {expected:,}."
                    )

        run_all(check, files)

    def _read_head(self, name: str) -> bytes:
        if name not in self.manifest.files:
            raise CorruptError(f"{self.location / names.MANIFEST} has no record of {name}.")
        self._check_sizes([name])
        record = self.manifest.files[name]
        with self._open(name) as source:
            head = source.entries() if isinstance(source, _Data) else source.read(0, record.head)
            if checksum(head) != record.checksum:
                raise CorruptError(f"{source.location} is damaged: its checksum does not match.")
        return head

    def _open(self, name: str) -> contextlib.AbstractContextManager[Source]:
        source = self._open_files.get(name)
        return contextlib.nullcontext(source) if source else (self.location / name).open()

    @contextlib.contextmanager
    def _telling_change_from_damage(self) -> Iterator[None]:
        try:
            yield
        except (CorruptError, NotFoundError) as error:
            if self._has_changed():
                raise StepChangedError(
                    f"{self.location} was deleted or replaced while it was read."
                ) from error
            if isinstance(error, NotFoundError):
                raise CorruptError(f"{self.location} is damaged. {error}") from error
            raise

    def _has_changed(self) -> bool:
        try:
            if not self._is_one_file:
                return read_manifest(self.location, with_tree=False).token != self.manifest.token
            if (again := open_one_file(self.location)) is None:
                return False
            with again:
                return again.manifest.token != self.manifest.token
        except NotFoundError:
            return True
        except CorruptError:
            return False
