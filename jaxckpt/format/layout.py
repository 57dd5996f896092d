"""Lays arrays out in safetensors files, and streams those files with their checksums."""

import dataclasses
import functools
import json
import math
import struct
from collections.abc import Iterator, Sequence
from json.encoder import encode_basestring_ascii as _quoted
from typing import Any

import numpy as np

from jaxckpt.buffers import DEVICE_ALIGNMENT, MIB, PAGE, Bytes, as_bytes
from jaxckpt.devices.fetch import HostArray
from jaxckpt.format.checksums import BLOCK_SIZE, BlockChecksums, checksum
from jaxckpt.format.manifest import Piece
from jaxckpt.threads import IO_THREADS
from jaxckpt.tree.regions import Region, region_shape, whole

LARGEST_PIECE = 256 * MIB
LARGEST_HEADER = 100_000_000
"""The safetensors library refuses a longer one."""
_SMALLEST_FILE = 8 * MIB
_LARGEST_FILE = 512 * MIB

SAFETENSORS_DTYPES = {
    "bool": "BOOL", "uint8": "U8", "uint16": "U16", "uint32": "U32", "uint64": "U64",
    "int8": "I8", "int16": "I16", "int32": "I32", "int64": "I64",
    "float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64", "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2",
}  # fmt: skip


@dataclasses.dataclass(slots=True)
class Tensor:
    """One entry of a safetensors file: an array, or a run of its rows."""

    key: str
    values: HostArray | Bytes
    rows: Region | None
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    size: int
    pieces: list[Piece]
    """The array's list of pieces, in which this tensor is number `number`."""
    number: int
    start: int = 0
    """From the end of the file's header."""

    def chunks(self) -> Iterator[Bytes]:
        if isinstance(self.values, HostArray):
            return self.values.chunks(self.rows)
        data = self.values
        return (data[start : start + BLOCK_SIZE] for start in range(0, data.size, BLOCK_SIZE))


@dataclasses.dataclass
class ArrayFile:
    name: str
    tensors: list[Tensor]
    data_size: int = 0

    def __post_init__(self) -> None:
        # Odd sizes go last, so that the others stay aligned and can be read straight into place.
        self.tensors.sort(key=lambda tensor: -math.gcd(tensor.size, DEVICE_ALIGNMENT))
        for tensor in self.tensors:
            tensor.start = self.data_size
            self.data_size += tensor.size

    def entries(self) -> str:
        """The header's members that describe tensors."""
        return ",".join(
            f"{_quoted(each.key)}:{{{_type_members(each.dtype, each.shape)},"
            f'"data_offsets":[{each.start},{each.start + each.size}]}}'
            for each in self.tensors
        )

    def header(self, metadata: dict[str, str] | None = None) -> bytes:
        """With its length in front, and padded so that the data starts on a page."""
        members = [f'"__metadata__":{json.dumps(metadata)}' if metadata else "", self.entries()]
        text = ("{" + ",".join(filter(None, members)) + "}").encode()
        text += b" " * (-(8 + len(text)) % PAGE)
        return struct.pack("<Q", len(text)) + text

    def chunks(self, data_start: int) -> Iterator[Bytes]:
        """Yields the data, and records each tensor's piece once its bytes have gone by."""
        for tensor in self.tensors:
            yield from recording(tensor, self.name, data_start)


def recording(tensor: Tensor, file: str, data_start: int) -> Iterator[Bytes]:
    if isinstance(tensor.values, np.ndarray) and 0 < tensor.size <= BLOCK_SIZE:
        checksums = [checksum(tensor.values)]
        yield tensor.values
    else:
        hasher = BlockChecksums()
        for chunk in tensor.chunks():
            hasher.add(chunk)
            yield chunk
        checksums = hasher.finish()
    tensor.pieces[tensor.number] = Piece(file, data_start + tensor.start, tensor.size, checksums)


def tensors_of(arrays: Sequence[tuple[str, HostArray]], *, cut: bool) -> list[Tensor]:
    """Gives each array a list of pieces as its source, which writing the tensors fills in."""
    tensors = []
    keys = {"__metadata__"}
    unwritten = Piece("", 0, 0, [])
    for name, values in arrays:
        array = values.array
        size = array.nbytes
        runs = _row_runs(array.shape, size) if cut and size > LARGEST_PIECE else [None]
        array.source = [unwritten] * len(runs)
        if not name.isascii():
            name = name.encode(errors="backslashreplace").decode()
        for number, rows in enumerate(runs):
            key = name if rows is None else f"{name}[{rows[0][0]}:{rows[0][1]}]"
            while key in keys:
                key += "_"
            keys.add(key)
            shape = array.shape if rows is None else region_shape(rows)
            size = math.prod(shape) * array.dtype.itemsize
            tensors.append(
                Tensor(key, values, rows, shape, array.dtype, size, array.source, number)
            )
    return tensors


def spread(tensors: list[Tensor]) -> list[list[Tensor]]:
    """Groups neighbours into files of about equal size: one for each thread that writes."""
    total = sum(tensor.size for tensor in tensors)
    files = max(1, min(IO_THREADS, total // _SMALLEST_FILE))
    if total > files * _LARGEST_FILE:
        files *= -(-total // (files * _LARGEST_FILE))
    groups: list[list[Tensor]] = []
    filled, header_size, current = 0, 0, -1
    for tensor in tensors:
        share = min(files - 1, (filled + tensor.size // 2) * files // max(total, 1))
        header_size += 12 * len(tensor.key) + 24 * len(tensor.shape) + 100
        if share != current or header_size > LARGEST_HEADER // 2:
            groups.append([])
            current, header_size = share, 0
        groups[-1].append(tensor)
        filled += tensor.size
    return groups


def plain_bytes(tensor: Tensor) -> Bytes | None:
    """A view of the tensor's bytes, if they already lie together in memory."""
    if not isinstance(tensor.values, HostArray):
        return tensor.values
    at, values = tensor.values.parts[0]
    if at is not None or not values.flags.c_contiguous:
        return None
    return as_bytes(values if tensor.rows is None else values[slice(*tensor.rows[0])])


def _row_runs(shape: tuple[int, ...], size: int) -> list[Region | None]:
    runs = min(shape[0], -(-size // LARGEST_PIECE)) if shape else 1
    if runs == 1:
        return [None]
    cuts = [shape[0] * number // runs for number in range(runs + 1)]
    return [((cuts[number], cuts[number + 1]), *whole(shape[1:])) for number in range(runs)]


@functools.lru_cache(maxsize=1024)
def _type_members(dtype: np.dtype[Any], shape: tuple[int, ...]) -> str:
    code = SAFETENSORS_DTYPES.get(dtype.name) if dtype.isnative else None
    if code is None:  # The manifest has the true dtype.
        code, shape = "U8", shape if dtype.itemsize == 1 else (*shape, dtype.itemsize)
    return f'"dtype":"{code}","shape":[{",".join(map(str, shape))}]'
