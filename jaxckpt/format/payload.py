"""The files of an open checkpoint. Each is checked against its record before it is used."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from jaxckpt.arrays.boxes import Box
from jaxckpt.arrays.lazy import LazyArray
from jaxckpt.buffers import Bytes
from jaxckpt.errors import (
    CheckpointError,
    CorruptError,
    NotFoundError,
    StepChangedError,
    StorageError,
)
from jaxckpt.format import values
from jaxckpt.format.checksums import checksum
from jaxckpt.format.index import FileRecord, Index, StoredChunk, decode_index
from jaxckpt.format.one_file import OneFileData
from jaxckpt.storage import Location, Source
from jaxckpt.threads import run_all

_MOST_DESCRIPTORS = 64

IndexSource: TypeAlias = Index | FileRecord | dict[str, Any]
"""An index, the file that holds it, or its JSON."""


class WantedBlock(NamedTuple):
    """A block that could not be read from its own file."""

    file: FileRecord
    array: LazyArray
    chunk: Box
    start: int
    """Its offset in the chunk."""
    checksum: str


class Spares(Protocol):
    """Other places that may hold the same bytes as a checkpoint's files."""

    def could_supply(self, size: int) -> bool:
        """Whether they exist, and hold at least `size` bytes."""

    def read_block(self, wanted: WantedBlock, into: Bytes) -> bool:
        """Fills `into` with bytes that match the checksum. Returns False if there are none."""

    def close(self) -> None: ...


class _MissingFile(Source):
    """Stands for a file that is gone, so that each of its blocks fails and is looked for."""

    def read_into(self, offset: int, buffer: Bytes) -> None:
        raise self.location.missing()

    def close(self) -> None:
        pass


class Payload:
    """Several threads may use it. `indexes` has an item for each host that took part."""

    def __init__(
        self,
        location: Location,
        token: str,
        indexes: Sequence[IndexSource],
        has_changed: Callable[[], bool],
        one_file: OneFileData | None,
    ) -> None:
        self.location = location
        self._token = token
        self._indexes = list(indexes)
        self._has_changed = has_changed
        self._one_file = one_file
        self._open_files: dict[str, Source] = {}
        self._damaged_files: set[str] = set()
        self._spares: Spares | None = None

    def use_spares(self, spares: Spares | None) -> None:
        """Sets where a block that fails is read from. With None, such a block is an error."""
        if self._spares is not None:
            self._spares.close()
        self._spares = spares

    def spares_for(self, file: FileRecord, error: CheckpointError) -> Spares:
        """Returns where to look for the blocks of a file that gave `error`, or raises that."""
        # A disk reports a bad sector as an I/O error. A bucket's errors mean that it is down.
        is_outage = isinstance(error, StorageError) and self.location.local_path is None
        if self._spares is None or is_outage:
            raise error
        if file.name not in self._damaged_files and self._has_changed():
            raise error
        self._damaged_files.add(file.name)
        return self._spares

    @property
    def hosts(self) -> range:
        return range(len(self._indexes))

    def indexes(self, hosts: Iterable[int]) -> list[Index]:
        return run_all(self.index, list(hosts), self.location.requests_at_once)

    def index(self, host: int) -> Index:
        source = self._indexes[host]
        if not isinstance(source, Index):
            where = self.location
            if isinstance(source, FileRecord):
                where /= source.name
                source = values.parse(self.read_head(source), where)
            with values.decoding(where):
                source = self._indexes[host] = decode_index(source, self._token, host)
        return source

    def chunk(self, host: int, array: int, chunk: int, size: int, block: int) -> StoredChunk:
        stored = self.index(host).chunks.get((array, chunk))
        if stored is None or stored[2] != size or len(stored[3]) != -(-size // block):
            raise CorruptError(
                f"{self.location} is not a valid checkpoint: its manifest gives an array a chunk "
                f"that host {host} did not write."
            )
        return stored

    def check_sizes(self, files: Iterable[FileRecord]) -> None:
        """Before anything is allocated. Files that stay open can also be read once pruned."""
        new = sorted(file for file in set(files) if file.name not in self._open_files)
        room = _MOST_DESCRIPTORS - len(self._open_files) if self.location.local_path else len(new)
        to_keep = set(() if self._one_file else new[: max(room, 0)])

        def check(file: FileRecord) -> None:
            with contextlib.ExitStack() as cleanup:
                try:
                    source = cleanup.enter_context(self.open(file))
                except NotFoundError as error:
                    self._check_can_make_up(file, file.size, error)
                    self._open_files[file.name] = _MissingFile(self.location / file.name, 0)
                    return
                if source.size != file.size:
                    wrong_size = CorruptError(
                        f"{source.location} is damaged: it has {source.size:,} bytes, "
                        f"and should have {file.size:,}."
                    )
                    self._check_can_make_up(file, file.size - source.size, wrong_size)
                if file in to_keep and self._open_files.setdefault(file.name, source) is source:
                    cleanup.pop_all()

        run_all(check, new, self.location.requests_at_once)

    def _check_can_make_up(self, file: FileRecord, missing: int, error: CheckpointError) -> None:
        """Memory is taken only for bytes that exist: a forged manifest could declare any size."""
        if not self.spares_for(file, error).could_supply(missing):
            raise error

    def open(self, file: FileRecord) -> contextlib.AbstractContextManager[Source]:
        source = self._one_file or self._open_files.get(file.name)
        return contextlib.nullcontext(source) if source else (self.location / file.name).open()

    def read_head(self, file: FileRecord) -> bytes:
        """What a file holds beside arrays: a header, an index or a pickle."""
        with self.telling_change_from_damage(), self.open(file) as source:
            head = self._one_file.entries() if self._one_file else source.read(0, file.head)
            if source.size != file.size or checksum(head) != file.checksum:
                raise CorruptError(f"{source.location} is damaged: its checksum does not match.")
        return head

    def close(self) -> None:
        self.use_spares(None)
        while self._open_files:
            self._open_files.popitem()[1].close()
        if self._one_file:
            self._one_file.close()

    @contextlib.contextmanager
    def telling_change_from_damage(self) -> Iterator[None]:
        try:
            yield
        except (CorruptError, NotFoundError) as error:
            if isinstance(error, StepChangedError) or self._has_changed():
                raise StepChangedError(
                    f"{self.location} was deleted or replaced while it was read."
                ) from error
            if isinstance(error, NotFoundError):
                raise CorruptError(f"{self.location} is damaged. {error}") from error
            raise
