"""One host's index: its files, where its chunks are in them, and its `PerHost` values."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

from jaxckpt.format import names
from jaxckpt.format.array_file import ArrayFile
from jaxckpt.format.values import count, expect
from jaxckpt.health import NonFinite


class FileRecord(NamedTuple):
    name: str
    size: int
    head: int
    """How many bytes at the start belong to no array."""
    checksum: str
    """Of those bytes."""


StoredChunk: TypeAlias = tuple[FileRecord, int, int, list[str]]
"""Its file, offset, size and checksums."""


class Index(NamedTuple):
    files: Sequence[FileRecord]
    chunks: Mapping[tuple[int, int], StoredChunk]
    """By the number of the array, and that of the chunk."""
    own: Any = None
    """The `PerHost` values, still as JSON."""


class WrittenFile(NamedTuple):
    """A file of this save, with what was learned from its bytes."""

    layout: ArrayFile
    head: int
    checksum: str
    checksums: Sequence[list[str]]
    """For each tensor."""
    nonfinite: Mapping[int, NonFinite] = MappingProxyType({})
    """The tensors that hold NaN or infinity, by their place in the file."""
    is_reused: bool = False

    @classmethod
    def of(
        cls, layout: ArrayFile, checksums: Sequence[list[str]], nonfinite: Mapping[int, NonFinite]
    ) -> "WrittenFile":
        """For a file that starts with its layout's own header, as those in a folder do."""
        return cls(layout, len(layout.header), layout.header_checksum, checksums, nonfinite)

    @property
    def size(self) -> int:
        return self.head + self.layout.data_size


def encode_index(files: Sequence[WrittenFile], own: Any) -> dict[str, Any]:
    chunks = [
        [tensor.array, tensor.chunk, number, file.head + start, tensor.size, checksums]
        for number, file in enumerate(files)
        for tensor, start, checksums in zip(
            file.layout.tensors, file.layout.starts, file.checksums, strict=True
        )
    ]
    records = [[file.size, file.head, file.checksum] for file in files]
    return {"files": records, "chunks": chunks, "own": own}


def decode_index(encoded: Any, token: str, host: int) -> Index:
    files = [
        FileRecord(names.arrays_file(token, host, n), count(size), count(head), expect(str, check))
        for n, (size, head, check) in enumerate(expect(list, encoded["files"]))
    ]
    claims = Claims(files)
    chunks = {
        (array, chunk): claims.chunk(file, offset, size, checksums)
        for array, chunk, file, offset, size, checksums in expect(list, encoded["chunks"])
    }
    return Index(files, chunks, encoded["own"])


class Claims:
    """Chunks that overlap could ask for any amount of memory from one small file."""

    def __init__(self, files: Sequence[FileRecord]) -> None:
        self._files = files
        self._unclaimed = [file.size for file in files]

    def chunk(self, number: Any, offset: Any, size: Any, checksums: Any) -> StoredChunk:
        is_counted = (
            type(number) is type(offset) is type(size) is int and min(number, offset, size) >= 0
        )
        if not is_counted or type(checksums) is not list:
            raise ValueError("a chunk of the wrong form")
        file = self._files[number]
        self._unclaimed[number] -= size
        if self._unclaimed[number] < 0 or offset + size > file.size:
            raise ValueError(f"arrays that do not fit into {file.name}")
        return file, offset, size, checksums
