"""The tree of a format 1 manifest. Its pieces are chunks, so the same reader serves them."""

import itertools
import math
import re
from collections.abc import Callable
from typing import Any

from jaxckpt.arrays.lazy import LazyArray
from jaxckpt.arrays.placement import on_host
from jaxckpt.format import values
from jaxckpt.format.checksums import LARGEST_BLOCK
from jaxckpt.format.chunks import ChunkedArray
from jaxckpt.format.contents import Contents
from jaxckpt.format.grid import Grid
from jaxckpt.format.index import Claims, FileRecord, Index, StoredChunk
from jaxckpt.format.manifest import Manifest
from jaxckpt.format.orbax_shards import OrbaxShardsArray
from jaxckpt.format.payload import Payload
from jaxckpt.format.values import count, expect


def decode_version_1(manifest: Manifest, payload_of: Callable[[list[Index]], Payload]) -> Contents:
    members = manifest.contents
    files = [
        FileRecord(each["name"], each["size"], count(each["head"]), expect(str, each["checksum"]))
        for each in members["files"]
    ]
    chunks: dict[tuple[int, int], StoredChunk] = {}
    payload, claims = payload_of([Index(files, chunks)]), Claims(files)
    block, numbers = count(members["block_size"]), itertools.count()
    if not 0 < block <= 16 * LARGEST_BLOCK:
        raise ValueError("blocks of an impossible size")

    def array(tag: Any, encoded: Any) -> LazyArray:
        if tag != "array":
            raise ValueError("a value of an unknown kind")
        spec = values.decode_array_type(encoded)
        shape, ones = spec[0], (1,) * len(spec[0])
        if "sharded" in encoded:
            key, checksums = (
                encoded["sharded"]["key"],
                expect(list, encoded["sharded"]["checksums"]),
            )
            grid = Grid(shape, on_host(0, ones), _cuts(shape, encoded["sharded"]["edges"]), block)
            if members["sharded"] is None or not re.fullmatch(r"a[0-9]+", key):
                raise ValueError("a sharded array with no place")
            if len(checksums) != math.prod(grid.cuts):
                raise ValueError("the wrong number of checksums")
            folder = members["sharded"]
            return OrbaxShardsArray(
                *spec, payload=payload, folder=folder, key=key, grid=grid, checksums=checksums
            )
        number, pieces = next(numbers), expect(list, encoded["pieces"])
        chunks.update({(number, n): claims.chunk(*piece) for n, piece in enumerate(pieces)})
        if not 0 < len(pieces) <= max((*shape[:1], 1)):
            raise ValueError("an array whose pieces do not add up to its shape")
        grid = Grid(shape, on_host(0, ones), (len(pieces), *ones[1:])[: len(shape)], block)
        return ChunkedArray(*spec, payload=payload, number=number, grid=grid)

    object_arrays = [array("array", each) for each in expect(list, members["object_arrays"])]
    objects = members["objects"] and {file.name: file for file in files}[members["objects"]]
    return Contents(payload, values.decode(members["tree"], array), object_arrays, objects or None)


def _cuts(shape: tuple[int, ...], edges: Any) -> tuple[int, ...]:
    for size, starts in zip(shape, edges, strict=True):
        cuts = len(starts) - 1
        if not 0 < cuts <= size or size % cuts or starts != list(range(0, size + 1, size // cuts)):
            raise ValueError("blocks that do not cover their array")
    return tuple(len(starts) - 1 for starts in edges)
