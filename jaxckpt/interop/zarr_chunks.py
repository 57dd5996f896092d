"""Where the chunks of Zarr arrays are kept: in a folder, or in an OCDBT database."""

import contextlib
import re
import urllib.parse
from collections.abc import Iterator
from typing import Any, Protocol

from jaxckpt import limits
from jaxckpt.errors import UnsupportedError
from jaxckpt.interop.problems import too_long, too_many
from jaxckpt.interop.spans import ClosedSource, MemorySource, Span, inside
from jaxckpt.storage import Location

OCDBT_MANIFEST = "manifest.ocdbt"
_MAX_BTREE_HEIGHT = 64


class Store(Protocol):
    def get(self, key: str) -> Span | None: ...


class FolderStore:
    def __init__(self, folder: Location) -> None:
        self._folder = folder

    def get(self, key: str) -> Span | None:
        place = inside(self._folder, key)
        return None if place.size() is None else Span.of(ClosedSource(place))


class OcdbtStore:
    """The newest version of an OCDBT database: a B-tree of keys over a few large files."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._files: dict[str, Span] = {}
        self._values: dict[bytes, bytes | str] = {}
        self._visited: set[str] = set()
        versions = _dump(OCDBT_MANIFEST, self._file(OCDBT_MANIFEST), None)["versions"]
        if versions and (root := versions[-1]["root"].get("location")):
            self._add(root, b"", 0)

    def get(self, key: str) -> Span | None:
        value = self._values.get(key.encode("utf-8", "surrogatepass"))
        if isinstance(value, bytes):
            return Span.of(MemorySource(self._folder / OCDBT_MANIFEST, value))
        return None if value is None else self._find(value)[1]

    def keys_in_order(self) -> list[str]:
        return sorted(key.decode() for key in self._values)

    def _add(self, reference: str, prefix: bytes, depth: int) -> None:
        if reference in self._visited or depth > _MAX_BTREE_HEIGHT:
            raise ValueError("its index runs in a circle")
        self._visited.add(reference)
        path, node = self._find(reference)
        # A node's own references are relative to the file that it was found in.
        moved = f"{reference.rsplit(':', 2)[0]}:0:{node.size}"
        for entry in _dump(path, node, moved)["entries"]:
            if "location" in entry:
                self._add(entry["location"], prefix + entry["subtree_common_prefix"], depth + 1)
            else:
                value = entry.get("inline_value", entry.get("indirect_value"))
                self._values[prefix + entry["key"]] = value
        if len(self._values) > 4 * limits.MAX_LEAVES:
            raise too_many()

    def _find(self, reference: str) -> tuple[str, Span]:
        _, base, relative, offset, size = reference.split(":")
        path = urllib.parse.unquote(base + relative)
        return path, self._file(path).part(int(offset), int(size))

    def _file(self, path: str) -> Span:
        if path not in self._files:
            self._files[path] = Span.of(ClosedSource(inside(self._folder, path)))
        return self._files[path]


def import_tensorstore() -> Any:
    try:
        import tensorstore
    except ImportError as error:
        raise UnsupportedError(
            "Reading Zarr arrays needs TensorStore: pip install tensorstore"
        ) from error
    return tensorstore


@contextlib.contextmanager
def decoding(what: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, IndexError, TypeError) as error:
        reason = re.split(r" \[(?:source locations|tensorstore_spec)", str(error))[0]
        raise ValueError(f"{what!r:.200} is unreadable ({reason})") from error


def _dump(path: str, data: Span, reference: str | None) -> Any:
    if data.size > limits.MAX_MANIFEST_BYTES:
        raise too_long()
    tensorstore, content = import_tensorstore(), data.read_bytes()
    memory = tensorstore.KvStore.open({"driver": "memory"}).result()
    with decoding(path):
        memory[path] = content
        return tensorstore.ocdbt.dump(memory, reference).result()
