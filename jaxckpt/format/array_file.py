"""Lays chunks out in safetensors files, and streams those files with their checksums."""

import contextlib
import dataclasses
import functools
import itertools
import json
import math
import struct
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from json.encoder import encode_basestring_ascii as _quoted
from typing import Any, NamedTuple

import numpy as np

from jaxckpt.arrays.boxes import Box
from jaxckpt.arrays.lazy import Request
from jaxckpt.arrays.streaming import Content, Progress, bytes_in_order
from jaxckpt.buffers import DEVICE_ALIGNMENT, PAGE, Bytes, allocate
from jaxckpt.errors import CorruptError
from jaxckpt.format.checksums import LARGEST_BLOCK, ChunkChecksums, checksum, checksums_in
from jaxckpt.format.scanning import Scan, pieces_of
from jaxckpt.storage import Location

LARGEST_HEADER = 100_000_000
"""The safetensors library refuses a longer one."""

SAFETENSORS_DTYPES = {
    "bool": "BOOL", "uint8": "U8", "uint16": "U16", "uint32": "U32", "uint64": "U64",
    "int8": "I8", "int16": "I16", "int32": "I32", "int64": "I64",
    "float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64", "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "float8_e8m0fnu": "F8_E8M0",
    "float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e5m2fnuz": "F8_E5M2FNUZ",
}  # fmt: skip


class Tensor(NamedTuple):
    """One entry of a safetensors file: one chunk of an array."""

    key: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    size: int
    array: int
    """The array's number."""
    chunk: int = 0
    box: Box | None = None
    """None is the whole array."""
    block: int = LARGEST_BLOCK


class Keys:
    """Gives each tensor a key of its own: its leaf's name, and the slices of its chunk."""

    def __init__(self) -> None:
        self._taken = {"__metadata__"}

    def new(self, name: str, shape: tuple[int, ...] = (), box: Box | None = None) -> str:
        key = name if name.isascii() else name.encode(errors="backslashreplace").decode()
        if box is not None:
            spans = list(box)
            while spans[-1] == (0, shape[len(spans) - 1]):
                spans.pop()
            key += f"[{','.join(f'{start}:{stop}' for start, stop in spans)}]"
        while key in self._taken:
            key += "_"
        self._taken.add(key)
        return key


@dataclasses.dataclass(frozen=True)
class ArrayFile:
    """It holds nothing that names its step, so it serves every save of the same tree."""

    tensors: Sequence[Tensor]
    starts: Sequence[int]
    """From the end of the header."""
    data_size: int
    number: int = 0
    """Among its host's files."""
    is_steady: bool = False
    """Its chunks are expected to stay the same."""

    @classmethod
    def of(cls, tensors: Iterable[Tensor]) -> "ArrayFile":
        # Odd sizes go last, so that the others stay aligned and can be read straight into place.
        ordered = sorted(tensors, key=lambda tensor: -math.gcd(tensor.size, DEVICE_ALIGNMENT))
        *starts, size = itertools.accumulate((tensor.size for tensor in ordered), initial=0)
        return cls(ordered, starts, size)

    def new_scan(self) -> Scan:
        return Scan([each.dtype for each in self.tensors], [each.block for each in self.tensors])

    def entries(self) -> str:
        """The header's members that describe tensors."""
        return ",".join(
            f"{_quoted(each.key)}:{{{_type_members(each.dtype, each.shape)},"
            f'"data_offsets":[{start},{start + each.size}]}}'
            for each, start in zip(self.tensors, self.starts, strict=True)
        )

    @functools.cached_property
    def header(self) -> bytes:
        return self.header_with({})

    @functools.cached_property
    def header_checksum(self) -> str:
        return checksum(self.header)

    def header_with(self, metadata: dict[str, str], alignment: int = PAGE) -> bytes:
        """With its length in front, and padded so that the data is aligned."""
        members = [f'"__metadata__":{json.dumps(metadata)}' if metadata else "", self.entries()]
        text = ("{" + ",".join(filter(None, members)) + "}").encode()
        text += b" " * (-(8 + len(text)) % alignment)
        return struct.pack("<Q", len(text)) + text


class FilledFile(NamedTuple):
    layout: ArrayFile
    contents: Sequence[Content]
    """The values of each tensor."""

    @property
    def is_at_hand(self) -> bool:
        """Whether all its values are in host memory."""
        unread = (each for each in self.contents if isinstance(each, Request))
        return all(array.view(box) is not None for array, box in unread)

    def data(self, progress: Progress) -> Generator[Bytes, None, None]:
        """Yields all that follows the header."""
        with contextlib.closing(bytes_in_order(self.contents)) as runs:
            for _, run in runs:
                progress(run.size)
                yield run

    def checked_data(
        self,
        checksums: list[list[str]],
        scan: Scan | None,
        progress: Progress,
        batch_size: int,
        *,
        in_long_runs: bool = False,
    ) -> Generator[Bytes, None, None]:
        """Yields all that follows the header, and meanwhile fills `checksums` and `scan`.

        A piece is yielded while it is still in the cache, unless the taker needs long runs.
        """
        checksums.clear()
        hasher = ChunkChecksums(
            [(each.size, each.block) for each in self.layout.tensors], checksums
        )
        if scan:
            scan.restart()
        with contextlib.closing(bytes_in_order(self.contents, batch_size)) as runs:
            for number, run in runs:
                progress(run.size)
                for piece in pieces_of(run):
                    hasher.add(number, piece)
                    if scan:
                        scan.add(number, piece)
                    if not in_long_runs:
                        yield piece
                if in_long_runs:
                    yield run


class FileChunks(contextlib.ExitStack):
    """A header and its data, for a storage, which may start them again. No read outlasts `with`."""

    def __init__(self, header: bytes, data: Callable[[], Generator[Bytes, None, None]]) -> None:
        super().__init__()
        self._header = header
        self._data = data

    def __iter__(self) -> Iterator[bytes | Bytes]:
        self.close()
        return itertools.chain([self._header], self.enter_context(contextlib.closing(self._data())))


def check_file(
    location: Location, layout: ArrayFile, checksums: Sequence[list[str]], progress: Progress
) -> None:
    """Reads every byte, and raises a `CorruptError` unless the file is as it would be written."""
    head, buffer = len(layout.header), allocate(2 * LARGEST_BLOCK)

    def runs() -> Iterator[Bytes]:
        for start in range(head, source.size, buffer.size):
            source.read_into(start, run := buffer[: source.size - start])
            progress(run.size)
            yield run

    with location.open() as source:
        if (
            source.size != head + layout.data_size
            or source.read(0, head) != layout.header
            or checksums_in(runs(), ((t.size, t.block) for t in layout.tensors)) != list(checksums)
        ):
            raise CorruptError(f"{location} is damaged: it does not match its checksums.")


@functools.lru_cache(maxsize=1024)
def _type_members(dtype: np.dtype[Any], shape: tuple[int, ...]) -> str:
    code = SAFETENSORS_DTYPES.get(dtype.name) if dtype.isnative else None
    if code is None:  # The manifest has the true dtype.
        code, shape = "U8", shape if dtype.itemsize == 1 else (*shape, dtype.itemsize)
    return f'"dtype":"{code}","shape":[{",".join(map(str, shape))}]'
