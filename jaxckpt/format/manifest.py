"""The manifest: all that describes one checkpoint. docs/format.md is its specification."""

import dataclasses
import itertools
import json
import math
import re
from typing import Any, NamedTuple

from jaxckpt.errors import CorruptError, UnsupportedError
from jaxckpt.format import names, values
from jaxckpt.format.checksums import BLOCK_SIZE, checksum
from jaxckpt.format.values import count, expect
from jaxckpt.garbage import collection_paused
from jaxckpt.limits import MAX_DEPTH, MAX_LEAVES, MAX_MANIFEST_BYTES
from jaxckpt.policy import BestRule, StepSummary
from jaxckpt.tree.stored import StoredArray

VERSION = 1
SHARDED_INDEX_FILES = ("manifest.ocdbt", "_METADATA")
_SEAL = re.compile(rb'\{"checksum":"([0-9a-f]{32})",')
_LARGEST_BLOCK = 16 * BLOCK_SIZE
_MOST_VALUES = 16 * MAX_LEAVES


class Piece(NamedTuple):
    """A run of an array's bytes in one file. An array's `source` is its list of these."""

    file: str
    offset: int
    size: int
    checksums: list[str]


class Grid(NamedTuple):
    """The `source` of an array in the Orbax folder, whose blocks are boxes."""

    key: str
    edges: list[list[int]]
    """For each axis, where each block starts, and then the length of the axis."""
    checksums: list[str]
    """In C order of the blocks."""


class FileRecord(NamedTuple):
    size: int
    head: int
    """How many bytes at the start belong to no array."""
    checksum: str
    """Of those bytes."""


@dataclasses.dataclass(kw_only=True)
class Manifest:
    token: str
    step: int | None
    saved_at: float
    hosts: int = 1
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)
    best: BestRule | None = None
    block_size: int = BLOCK_SIZE
    files: dict[str, FileRecord] = dataclasses.field(default_factory=dict)
    objects: str | None = None
    object_arrays: list[StoredArray] = dataclasses.field(default_factory=list)
    """Arrays that were found inside pickled objects."""
    sharded: str | None = None
    tree: Any = None

    def payload(self) -> set[str]:
        """The names in the checkpoint's folder that belong to this manifest."""
        return {name.partition("/")[0] for name in self.files}

    def summary(self, step: int) -> StepSummary:
        """`step` is its folder's number: a checkpoint that was moved there may have none."""
        return StepSummary(step, self.saved_at, self.metrics)


def seal(body: bytes) -> bytes:
    """Puts a JSON object's checksum in as its first member. No later version may change this."""
    return b'{"checksum":"%s",%s' % (checksum(body[1:]).encode(), body[1:])


def dumps(manifest: Manifest) -> bytes:
    file_numbers = {name: number for number, name in enumerate(manifest.files)}

    def encode_array(array: StoredArray) -> dict[str, Any]:
        encoded = values.encode_array_type(array)
        if isinstance(array.source, Grid):
            encoded["sharded"] = array.source._asdict()
        else:
            encoded["pieces"] = [(file_numbers[piece[0]], *piece[1:]) for piece in array.source]
        return encoded

    with collection_paused():
        document = {
            "format": "jaxckpt",
            "version": VERSION,
            **vars(manifest),
            "metrics": values.encode(manifest.metrics),
            "metadata": values.encode(manifest.metadata),
            "best": manifest.best and manifest.best._asdict(),
            "files": [{"name": name, **file._asdict()} for name, file in manifest.files.items()],
            "object_arrays": [encode_array(array) for array in manifest.object_arrays],
            "tree": values.encode(manifest.tree, encode_array),
        }
        text = json.dumps(document, separators=(",", ":"), allow_nan=False, check_circular=False)
    data = seal(text.encode())
    _check_limits(data, "The manifest")
    return data


def loads(data: bytes, where: object, *, with_tree: bool = True) -> Manifest:
    """Parses a manifest that anyone may have written. `where` names it in errors."""
    _check_limits(data, where)
    # An editor may add a byte-order mark or a last newline, and change nothing else.
    data = data.removeprefix(b"\xef\xbb\xbf").rstrip(b" \t\r\n")
    sealed = _SEAL.match(data)
    if not sealed or checksum(memoryview(data)[sealed.end() :]) != sealed[1].decode():
        raise CorruptError(f"{where} is damaged, or was edited: its checksum does not match.")
    try:
        with collection_paused():
            document = json.loads(data, parse_constant=_refuse_constant)
            if count(document["version"]) > VERSION:
                raise UnsupportedError(
                    f"It has format version {document['version']}, and this jaxckpt reads up to "
                    f"version {VERSION}. Upgrade jaxckpt."
                )
            return _decode(document, with_tree)
    except RecursionError:
        raise UnsupportedError(f"{where} is nested over {MAX_DEPTH} deep.") from None
    except UnsupportedError as error:
        raise UnsupportedError(f"Cannot read {where}. {error}") from None
    except values.MALFORMED as error:
        raise CorruptError(f"{where} is not a valid manifest: {error!r:.200}.") from error


def _check_limits(data: bytes, where: object) -> None:
    if len(data) > MAX_MANIFEST_BYTES:
        raise UnsupportedError(
            f"{where} has {len(data):,} bytes, and the limit is {MAX_MANIFEST_BYTES:,}. "
            "Large lists, strings and bytes belong in arrays."
        )
    # Parsed, three bytes of "[]," take sixty. Counting first keeps that from filling the memory.
    if len(data) > _MOST_VALUES and sum(map(data.count, (b",", b"[", b"{"))) > _MOST_VALUES:
        raise UnsupportedError(f"{where} holds more than {MAX_LEAVES:,} leaves can need.")


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _decode(document: dict[str, Any], with_tree: bool) -> Manifest:
    best = document["best"]
    manifest = Manifest(
        token=_named(names.TOKEN, document["token"]),
        step=None if document["step"] is None else count(document["step"]),
        saved_at=float(document["saved_at"]),
        hosts=count(document["hosts"]),
        metrics=expect(dict, values.decode(document["metrics"])),
        metadata=expect(dict, values.decode(document["metadata"])),
        best=None if best is None else BestRule(expect(str, best["metric"]), best["mode"]),
        block_size=count(document["block_size"]),
        objects=None if document["objects"] is None else _named(names.OBJECTS, document["objects"]),
        sharded=None if document["sharded"] is None else _named(names.SHARDED, document["sharded"]),
    )
    for file in expect(list, document["files"]):
        record = FileRecord(count(file["size"]), count(file["head"]), expect(str, file["checksum"]))
        manifest.files[_file_name(manifest, file["name"])] = record
    if not (
        document["format"] == "jaxckpt"
        and 0 <= manifest.saved_at < 1e11
        and 0 < manifest.block_size <= _LARGEST_BLOCK
        and (best is None or best["mode"] in ("min", "max"))
        and (manifest.objects is None or manifest.objects in manifest.files)
        and all(type(k) is str and type(v) in (int, float) for k, v in manifest.metrics.items())
    ):
        raise ValueError("a field is out of range")
    if with_tree:
        arrays = _ArrayDecoder(manifest)
        manifest.object_arrays = [arrays(each) for each in expect(list, document["object_arrays"])]
        manifest.tree = values.decode(document["tree"], arrays)
    return manifest


def _named(pattern: re.Pattern[str], name: Any) -> str:
    if not pattern.fullmatch(name):
        raise ValueError(f"the name {name!r}")
    return str(name)


def _file_name(manifest: Manifest, name: Any) -> str:
    folder, _, inner = name.partition("/")
    if name in (names.THIS_FILE, manifest.objects) or (
        folder == manifest.sharded and inner in SHARDED_INDEX_FILES
    ):
        return str(name)
    return _named(names.ARRAYS, name)


class _ArrayDecoder:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._names = list(manifest.files)
        self._unclaimed = {name: file.size for name, file in manifest.files.items()}

    def __call__(self, encoded: dict[str, Any]) -> StoredArray:
        array = values.decode_array_type(encoded)
        if "sharded" in encoded:
            array.source = self._grid(array, encoded["sharded"])
            return array
        array.source = [self._piece(*piece) for piece in encoded["pieces"]]
        if sum(piece.size for piece in array.source) != array.nbytes:
            raise ValueError("an array whose pieces do not add up to its shape")
        return array

    def _piece(self, file: Any, offset: Any, size: Any, checksums: Any) -> Piece:
        name = self._names[count(file)]
        # Arrays that overlap could ask for any amount of memory from one small file.
        self._unclaimed[name] -= count(size)
        if self._unclaimed[name] < 0 or count(offset) + size > self._manifest.files[name].size:
            raise ValueError(f"arrays that do not fit into {name}")
        if len(expect(list, checksums)) != -(-size // self._manifest.block_size):
            raise ValueError("the wrong number of checksums")
        return Piece(name, offset, size, checksums)

    def _grid(self, array: StoredArray, encoded: dict[str, Any]) -> Grid:
        key, edges, checksums = encoded["key"], encoded["edges"], encoded["checksums"]
        for cuts, size in zip(expect(list, edges), array.shape, strict=True):
            rising = all(count(start) < count(stop) for start, stop in itertools.pairwise(cuts))
            if not (rising and cuts[0] == 0 and cuts[-1] == size > 0):
                raise ValueError("blocks that do not cover their array")
        blocks = math.prod(len(cuts) - 1 for cuts in edges)
        if self._manifest.sharded is None or not re.fullmatch(r"a[0-9]+", key):
            raise ValueError("a sharded array with no place")
        if len(expect(list, checksums)) != blocks:
            raise ValueError("the wrong number of checksums")
        return Grid(key, edges, checksums)
