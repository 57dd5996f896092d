"""Zarr arrays, as Orbax writes them.

TensorStore does the decoding, but only ever of bytes that we fetch and hand it in memory. So every
storage works, nothing outside the checkpoint is opened, and a missing chunk never reads as zeros.
"""

import dataclasses
import itertools
import math
from collections.abc import Generator, Sequence
from typing import Any

from jaxckpt import limits
from jaxckpt.buffers import DEVICE_ALIGNMENT, Array, allocate, as_array
from jaxckpt.foreign.arrays import checked_shape, parse_dtype
from jaxckpt.foreign.problems import Refusal, explained
from jaxckpt.foreign.reader import FileReader
from jaxckpt.foreign.spans import Span
from jaxckpt.foreign.stores import Store, decoding, import_tensorstore
from jaxckpt.foreign.trees import read_json
from jaxckpt.format.reader import Request
from jaxckpt.threads import as_finished
from jaxckpt.tree.dtypes import in_native_order
from jaxckpt.tree.regions import Region, region_index, region_shape, whole
from jaxckpt.tree.stored import ArrayKind, StoredArray

_MAX_ZSTD_RATIO = 1 << 16
_MAX_UNWRITTEN_BYTES = 1 << 36


@dataclasses.dataclass(frozen=True)
class _Zarr:
    store: Store
    name: str
    metadata_key: str
    metadata: bytes
    shape: tuple[int, ...]
    dtype: Any
    chunk_shape: tuple[int, ...]
    key_prefix: tuple[str, ...]
    separator: str
    is_dense: bool
    """Whether even a chunk of zeros was written."""

    def __call__(self, region: Region | None = None) -> Array:
        region = region or whole(self.shape)
        shape = region_shape(region)
        chunks = self._chunks(region) if math.prod(shape) else []
        size = math.prod(shape) * self.dtype.itemsize
        values = as_array(allocate(size, alignment=DEVICE_ALIGNMENT), self.dtype, shape)
        for key, data, part in chunks:
            self._decode(key, data, part, values[region_index(part, region)])
        return values

    def _chunks(self, region: Region) -> list[tuple[str, Span | None, Region]]:
        """Finds every chunk before anything is allocated for them."""
        grid = [
            range(start // size, -(-stop // size))
            for (start, stop), size in zip(region, self.chunk_shape, strict=True)
        ]
        if math.prod(map(len, grid)) > limits.MAX_LEAVES:
            raise Refusal(f"cuts {self.name!r:.200} into over {limits.MAX_LEAVES:,} chunks")
        chunk_bytes = math.prod(self.chunk_shape) * self.dtype.itemsize
        chunks, unwritten = [], 0
        for index in itertools.product(*grid):
            key = self.separator.join([*self.key_prefix, *map(str, index)]) or "0"
            data = self.store.get(f"{self.name}/{key}")
            if self.is_dense and (data is None or data.size * _MAX_ZSTD_RATIO < chunk_bytes):
                raise ValueError(f"chunk {key} of {self.name!r:.200} is missing or too short")
            unwritten += max(0, chunk_bytes - (data.size * _MAX_ZSTD_RATIO if data else 0))
            if unwritten > _MAX_UNWRITTEN_BYTES:
                raise Refusal(f"holds almost none of the bytes of {self.name!r:.200}")
            part = tuple(
                (max(start, at * size), min(stop, (at + 1) * size))
                for (start, stop), at, size in zip(region, index, self.chunk_shape, strict=True)
            )
            chunks.append((key, data, part))
        return chunks

    def _decode(self, key: str, data: Span | None, part: Region, into: Array) -> None:
        tensorstore = import_tensorstore()
        memory = tensorstore.KvStore.open({"driver": "memory"}).result()
        memory[self.metadata_key] = self.metadata
        if data is not None:
            memory[key] = data.read_bytes()
        driver = "zarr" if self.metadata_key == ".zarray" else "zarr3"
        with decoding(self.name):
            array = tensorstore.open({"driver": driver}, kvstore=memory, read=True).result()
            target = tensorstore.array(into, copy=False, write=True)
            target.write(array[region_index(part)].translate_to[0] if part else array).result()


def zarr_array(store: Store, name: str, kind: ArrayKind, *, dense: bool = False) -> StoredArray:
    """`dense` says that the writer is known to have written every chunk."""
    for key in (".zarray", "zarr.json"):
        if (span := store.get(f"{name}/{key}")) is not None:
            break
    else:
        raise ValueError(f"its array {name!r:.200} is missing")
    prefix: tuple[str, ...] = ()
    match read_json(span):
        case {"shape": shape, "chunks": chunks, "dtype": code, **rest} if key == ".zarray":
            separator = rest.get("dimension_separator", ".")
            dense = dense or rest.get("fill_value") is None
        case {
            "shape": shape,
            "data_type": code,
            "chunk_grid": {"configuration": {"chunk_shape": chunks}},
            "chunk_key_encoding": {"name": scheme, **rest},
        }:
            prefix, separator = (("c",), "/") if scheme == "default" else ((), ".")
            match rest:
                case {"configuration": {"separator": separator}}:
                    pass
        case _:
            raise ValueError(f"the description of {name!r:.200} is unreadable")
    dtype = in_native_order(parse_dtype(code))
    if dtype.char in "SUMm" or (isinstance(code, str) and code[1:2] == "V"):
        raise Refusal(f"holds {name!r:.200} as {code!r}, a dtype that jaxckpt does not read there")
    dims, chunk_shape = checked_shape(shape, dtype.itemsize), checked_shape(chunks, dtype.itemsize)
    if len(dims) != len(chunk_shape) or 0 in chunk_shape or separator not in (".", "/"):
        raise ValueError(f"the chunks of {name!r:.200} do not fit its shape")
    zarr = _Zarr(
        store, name, key, span.read_bytes(), dims, dtype, chunk_shape, prefix, separator, dense
    )
    return StoredArray(dims, dtype, kind, source=zarr)


class ChunkedReader(FileReader):
    """Fetches only the chunks that a request needs, so a host can read just its shards."""

    def read(self, requests: Sequence[Request]) -> Generator[tuple[int, Array], None, None]:
        def read_one(number: int) -> tuple[int, Array]:
            array, region = requests[number]
            if not isinstance(array.source, _Zarr):
                values = self.read_array(array)
                return number, values if region is None else values[region_index(region)].copy()
            with explained(self.location, f"{self.format_name} checkpoint"):
                return number, array.source(region)

        yield from as_finished(read_one, range(len(requests)), self.threads)
