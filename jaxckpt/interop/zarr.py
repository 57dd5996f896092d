"""Zarr arrays, as Orbax and JAX's `array_serialization` write them.

TensorStore does the decoding, but only ever of bytes that we fetch and hand it in memory. So every
storage works, and nothing outside the checkpoint is opened. A missing chunk is damage if the writer
stores every chunk; otherwise it reads as the fill value.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from jaxckpt import limits
from jaxckpt.arrays.boxes import Box, box_index, box_shape, copy_overlap, volume, whole
from jaxckpt.arrays.dtypes import in_native_order
from jaxckpt.arrays.lazy import Arrivals, ParsedArray
from jaxckpt.arrays.spec import ArrayKind
from jaxckpt.buffers import Array, new_array
from jaxckpt.interop.arrays import checked_shape, parse_dtype
from jaxckpt.interop.box_reads import boxes_by_array, read_boxes
from jaxckpt.interop.problems import Refusal
from jaxckpt.interop.spans import Span
from jaxckpt.interop.trees import read_json
from jaxckpt.interop.zarr_chunks import Store, decoding, import_tensorstore
from jaxckpt.threads import threads_within

DESCRIPTIONS = (".zarray", "zarr.json")
"""The file that describes an array, in version 2 of Zarr and in version 3."""
_MAX_ZSTD_RATIO = 1 << 16
_MAX_UNWRITTEN_BYTES = 1 << 36

_Position: TypeAlias = tuple[int, ...]
"""Of a chunk in the grid of chunks."""


@dataclasses.dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class ZarrArray(ParsedArray):
    """Only the chunks that a box needs are fetched, so a host can read just its shards."""

    store: Store
    name: str
    metadata_key: str
    metadata: bytes
    chunk_shape: tuple[int, ...]
    key_prefix: tuple[str, ...]
    separator: str
    is_dense: bool
    """Whether even a chunk of zeros was written."""

    @property
    def reads_parts(self) -> bool:
        return False  # Each part would fetch and decode the chunks that it shares with others.

    def read_cost(self, wanted: Iterable[Box]) -> int:
        with self.explaining():
            positions = {position for box in wanted for position in self._positions(box)}
        chunks = (self._part_needed(position, [whole(self.shape)]) for position in positions)
        return sum(map(volume, chunks)) * self.dtype.itemsize

    def read_many(self, requests: Sequence[Any], memory: int | None) -> Arrivals:
        tasks = []
        for array, wanted in boxes_by_array(requests).items():
            with array.explaining():
                tasks += [(array, group) for group in array._sharing_chunks(wanted)]
        # A thread holds a chunk as it is stored, as it is decoded, and perhaps a copy to share out.
        each = 3 * max(array._chunk_bytes for array, _ in tasks)
        yield from read_boxes(ZarrArray._read_boxes, tasks, threads_within(memory, each))

    def read(self) -> Array:
        return self._read_boxes([whole(self.shape)])[0]

    @property
    def _chunk_bytes(self) -> int:
        return math.prod(self.chunk_shape) * self.dtype.itemsize

    def _positions(self, box: Box) -> Iterator[_Position]:
        """Yields the chunks that a box overlaps."""
        if not volume(box):
            return
        grid = [
            range(start // size, -(-stop // size))
            for (start, stop), size in zip(box, self.chunk_shape, strict=True)
        ]
        if math.prod(map(len, grid)) > limits.MAX_LEAVES:
            raise Refusal(f"cuts {self.name!r:.200} into over {limits.MAX_LEAVES:,} chunks")
        yield from itertools.product(*grid)

    def _sharing_chunks(self, wanted: dict[int, Box]) -> list[dict[int, Box]]:
        """Divides numbered boxes into groups, so that no two groups need the same chunk."""
        groups: list[tuple[set[_Position], dict[int, Box]]] = []
        for number, box in wanted.items():
            positions, members = set(self._positions(box)), {number: box}
            apart = []
            for other_positions, other_members in groups:
                if positions.isdisjoint(other_positions):
                    apart.append((other_positions, other_members))
                else:
                    positions |= other_positions
                    members |= other_members
            groups = [*apart, (positions, members)]
        return [members for _, members in groups]

    def _read_boxes(self, boxes: list[Box]) -> list[Array]:
        """Fetches and decodes each chunk once, however many of the boxes overlap it."""
        readers: dict[_Position, list[int]] = {}
        for number, box in enumerate(boxes):
            for position in self._positions(box):
                readers.setdefault(position, []).append(number)
        stored = self._find(readers)
        results = [new_array(box_shape(box), self.dtype) for box in boxes]
        for position, numbers in readers.items():
            key, data = stored[position]
            part = self._part_needed(position, [boxes[number] for number in numbers])
            if len(numbers) == 1:
                (number,) = numbers
                self._decode(key, data, part, results[number][box_index(part, boxes[number])])
                continue
            decoded = new_array(box_shape(part), self.dtype)
            self._decode(key, data, part, decoded)
            for number in numbers:
                copy_overlap(results[number], boxes[number], decoded, part)
        return results

    def _find(self, positions: Iterable[_Position]) -> dict[_Position, tuple[str, Span | None]]:
        """Returns each chunk's key and bytes. It runs before anything is allocated for them."""
        found, unwritten = {}, 0
        for position in positions:
            key = self.separator.join([*self.key_prefix, *map(str, position)]) or "0"
            data = self.store.get(_path(self.name, key))
            most_bytes = 0 if data is None else data.size * _MAX_ZSTD_RATIO
            if self.is_dense and most_bytes < self._chunk_bytes:
                raise ValueError(f"chunk {key} of {self.name!r:.200} is missing or too short")
            unwritten += max(0, self._chunk_bytes - most_bytes)
            if unwritten > _MAX_UNWRITTEN_BYTES:
                raise Refusal(f"holds almost none of the bytes of {self.name!r:.200}")
            found[position] = key, data
        return found

    def _part_needed(self, position: _Position, boxes: list[Box]) -> Box:
        """Returns the smallest box within a chunk that covers what the boxes need of it."""
        part = []
        for axis, (at, size) in enumerate(zip(position, self.chunk_shape, strict=True)):
            start = max(at * size, min(box[axis][0] for box in boxes))
            stop = min((at + 1) * size, max(box[axis][1] for box in boxes))
            part.append((start, stop))
        return tuple(part)

    def _decode(self, key: str, data: Span | None, part: Box, into: Array) -> None:
        tensorstore = import_tensorstore()
        context, in_memory = tensorstore.Context(), {"driver": "memory"}
        memory = tensorstore.KvStore.open(in_memory, context=context).result()
        memory[self.metadata_key] = self.metadata
        if data is not None:
            memory[key] = data.read_bytes()
        driver = "zarr" if self.metadata_key == ".zarray" else "zarr3"
        with decoding(self.name):
            # Through the context, as TensorStore 0.1.74 takes no open store here.
            spec = {"driver": driver, "kvstore": in_memory}
            array = tensorstore.open(spec, context=context, read=True).result()
            target = tensorstore.array(into, copy=False, write=True)
            target.write(array[box_index(part)].translate_to[0] if part else array).result()


def zarr_array(store: Store, name: str, kind: ArrayKind, *, dense: bool = False) -> ZarrArray:
    """`dense` says that the writer is known to have written every chunk."""
    for key in DESCRIPTIONS:
        if (span := store.get(_path(name, key))) is not None:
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
    return ZarrArray(
        dims, dtype, kind, store=store, name=name, metadata_key=key, metadata=span.read_bytes(),
        chunk_shape=chunk_shape, key_prefix=prefix, separator=separator, is_dense=dense,
    )  # fmt: skip


def _path(name: str, key: str) -> str:
    """A tree that is one array gives it no name."""
    return f"{name}/{key}" if name else key
