"""The part of a format 2 manifest that describes the tree, its grids and its writers."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from jaxckpt.arrays.lazy import LazyArray
from jaxckpt.arrays.placement import Placement, on_host
from jaxckpt.arrays.spec import SpecMembers
from jaxckpt.format import names, values
from jaxckpt.format.checksums import LARGEST_BLOCK
from jaxckpt.format.chunks import ChunkedArray
from jaxckpt.format.grid import Grid
from jaxckpt.format.host_values import BLOB_TAGS, Blob, PerHostSlot, UnreadHostValues
from jaxckpt.format.index import FileRecord
from jaxckpt.format.manifest import Manifest
from jaxckpt.format.payload import IndexSource, Payload
from jaxckpt.format.scopes import Scope
from jaxckpt.format.values import count, expect
from jaxckpt.limits import MAX_LEAVES

Grids: TypeAlias = Mapping[LazyArray, tuple[int, Grid]]
"""The number and the grid of each array."""


class Contents(NamedTuple):
    payload: Payload
    tree: Any
    object_arrays: list[LazyArray]
    objects: FileRecord | None


def _encoded(trees: Mapping[str, Any], grids: Grids, host: int) -> tuple[dict[str, Any], list[Any]]:
    """The JSON of each tree, and of the placements that they share. `host` is describing them."""
    placements: dict[Placement, int] = {}

    def encode_array(array: LazyArray) -> dict[str, Any]:
        number, grid = grids[array]
        encoded = values.encode_array_type(array)
        encoded["number"], encoded["block"] = number, grid.block
        if grid.placement.holders != ((host,),):
            encoded["placement"] = placements.setdefault(grid.placement, len(placements))
        if math.prod(grid.cuts) > 1:
            encoded["cuts"] = grid.cuts
        if grid.turn:
            encoded["turn"] = grid.turn
        return encoded

    def special(value: Any) -> list[Any]:
        if isinstance(value, PerHostSlot):
            return ["own", values.encode(value.name)]
        if isinstance(value, Blob):
            return [value.tag, encode_array(value.array)]
        return ["array", encode_array(value)]

    members = {name: values.encode(tree, special) for name, tree in trees.items()}
    return members, [{"shards": each.shards, "holders": each.holders} for each in placements]


def encode_common(
    tree: Any, object_arrays: Any, grids: Grids, scopes: Sequence[Scope] = ()
) -> dict[str, Any]:
    trees = {"object_arrays": object_arrays, "tree": tree}
    if scopes:
        trees["scopes"] = [scope.encoded() for scope in scopes]
    members, placements = _encoded(trees, grids, 0)
    return {"placements": placements, **members}


def encode_own(trees: Mapping[str, Any], grids: Grids, host: int) -> dict[str, Any] | None:
    members, placements = _encoded(trees, grids, host)
    pairs = [[values.encode(name), each] for name, each in members.items()]
    return {"placements": placements, "values": pairs} if trees else None


def index_sources(manifest: Manifest) -> list[IndexSource]:
    return [
        _whole_file(names.index_file(manifest.token, host), index)
        if type(index := writer["index"]) is list
        else expect(dict, index)
        for host, writer in enumerate(manifest.contents["writers"])
    ]


def decode_contents(manifest: Manifest, payload: Payload) -> Contents:
    members = manifest.contents
    decoder = _Decoder(payload, members["placements"], 0, is_index=False)
    object_arrays = expect(list, values.decode(members["object_arrays"], decoder))
    objects = members["objects"] and _whole_file(
        names.objects_file(manifest.token), members["objects"]
    )
    return Contents(
        payload,
        values.decode(members["tree"], decoder),
        [expect(ChunkedArray, each) for each in object_arrays],
        objects or None,
    )


def decode_scopes(manifest: Manifest, contents: Contents) -> list[Scope]:
    """Returns the nodes that differed between hosts or replicas. It reads no host's index."""
    members = manifest.contents
    if "scopes" not in members:
        return []
    decoder = _Decoder(contents.payload, members["placements"], 0, is_index=False)
    scopes = expect(list, values.decode(members["scopes"], decoder))
    return [Scope.decoded(each, contents.tree) for each in scopes]


def _whole_file(name: str, record: Any) -> FileRecord:
    size, checksum = record
    return FileRecord(name, count(size), size, expect(str, checksum))


class _Decoder:
    def __init__(self, payload: Payload, placements: Any, host: int, *, is_index: bool) -> None:
        self._payload = payload
        self._placements = [self._placement(each) for each in expect(list, placements)]
        self._host = host
        self._is_index = is_index
        self._numbers: set[int] = set()
        self._grids: dict[Any, Grid] = {}
        self._last_of_shape: dict[Any, tuple[Any, SpecMembers, Grid]] = {}

    def __call__(self, tag: Any, body: Any) -> Any:
        if tag == "own" and not self._is_index:
            payload, where = self._payload, self._payload.location
            own_tree = functools.partial(_own_tree, payload, expect(str, values.decode(body)))
            return UnreadHostValues(len(payload.hosts), own_tree, where, where.requests_at_once)
        if tag in BLOB_TAGS and self._is_index:
            return Blob(tag, self._array(body))
        if tag != "array":
            raise ValueError("a value of an unknown kind")
        return self._array(body)

    def _array(self, encoded: Any) -> ChunkedArray:
        number = count(encoded["number"])
        if number in self._numbers:  # They could ask for any amount of memory from one small file.
            raise ValueError("two arrays in one place")
        self._numbers.add(number)
        # Arrays of one shape are usually alike in all but their number.
        shape, form = tuple(encoded["shape"]), encoded | {"number": None}
        last = self._last_of_shape.get(shape)
        if last is None or last[0] != form:
            last = self._last_of_shape[shape] = form, *self._members_and_grid(encoded)
        _, members, grid = last
        return ChunkedArray(*members, payload=self._payload, number=number, grid=grid)

    def _members_and_grid(self, encoded: Any) -> tuple[SpecMembers, Grid]:
        members = values.decode_array_type(encoded)
        cuts, turn = tuple(encoded.get("cuts", ())), encoded.get("turn", 0)
        key = members[0], encoded.get("placement"), cuts, encoded["block"], turn
        return members, self._grids.get(key) or self._grids.setdefault(key, self._new_grid(*key))

    def _new_grid(self, shape: tuple[int, ...], at: Any, cuts: Any, block: Any, turn: Any) -> Grid:
        ones = (1,) * len(shape)
        placement = on_host(self._host, ones) if at is None else self._placements[count(at)]
        for size, shards, pieces in zip(shape, placement.shards, cuts or ones, strict=True):
            if size % shards or not 0 < count(pieces) <= max(size // shards, 1):
                raise ValueError("chunks that do not cover their array")
        if (
            math.prod(cuts) * len(placement.holders) > MAX_LEAVES
            or not 0 < count(block) <= LARGEST_BLOCK
        ):
            raise ValueError("chunks or blocks of an impossible size")
        return Grid(shape, placement, cuts or ones, block, count(turn))

    def _placement(self, encoded: Any) -> Placement:
        shards = tuple(map(count, encoded["shards"]))
        holders = tuple(tuple(map(count, hosts)) for hosts in encoded["holders"])
        placement = Placement(shards, holders)
        if (
            len(holders) != math.prod(shards)
            or not all(holders)
            or max(placement.hosts) not in self._payload.hosts
        ):
            raise ValueError("a shard that no host wrote")
        return placement


def _own_tree(payload: Payload, name: str, host: int) -> Any:
    own = payload.index(host).own
    with values.decoding(payload.location):
        encoded = {values.decode(key): each for key, each in own["values"]}[name]
        return values.decode(encoded, _Decoder(payload, own["placements"], host, is_index=True))
