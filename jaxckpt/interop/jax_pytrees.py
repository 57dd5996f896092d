"""The folders of JAX's `pytree_serialization`.

`pytreedef.json` holds the tree's structure, as a FlatBuffer in Base64, and describes each leaf.
The arrays are in the OCDBT database `array_store`, each under the number of its leaf.
"""

import base64
import json
import struct
from collections.abc import Iterator, Sequence
from typing import Any

from jaxckpt import limits
from jaxckpt.interop.checkpoint import ForeignCheckpoint
from jaxckpt.interop.names import step_in
from jaxckpt.interop.problems import Refusal, too_deep, too_long, too_many
from jaxckpt.interop.trees import read_json_file
from jaxckpt.interop.zarr_chunks import OcdbtStore
from jaxckpt.interop.zarr_trees import ZarrTool, file_names, folder_names, open_arrays
from jaxckpt.storage import Entry, Location
from jaxckpt.tree.stored_types import Fields

_STRUCTURE = "pytreedef.json"
_ARRAYS = "array_store"

# The kinds of node and the fields of a node, in the order of JAX's schema for a `PyTreeDef`.
_LEAF, _NONE, _TUPLE, _LIST, _DICT, _CUSTOM = range(6)
_KIND, _CHILDREN, _KEYS, _CLASS_NAME, _AUX_DATA = range(5)


def _matches(folder: Location, entries: Sequence[Entry]) -> bool:
    return _STRUCTURE in file_names(entries) or folder_names(entries) == [_ARRAYS]


def _why_unfinished(folder: Location, entries: Sequence[Entry]) -> str | None:
    """JAX writes no mark at the end of a save. Whatever is missing is found to be damage."""
    return None


def _open(folder: Location, entries: Sequence[Entry]) -> ForeignCheckpoint:
    match read_json_file(folder / _STRUCTURE):
        case {"__jax_pytreedef_repr": str(encoded), "__jax_leaf_ids": list(descriptions)}:
            pass
        case _:
            raise ValueError(f"its {_STRUCTURE} describes no tree")
    numbers = [str(n) for n, each in enumerate(descriptions) if each not in (None, "null")]
    arrays = open_arrays(OcdbtStore(folder / _ARRAYS), numbers) if numbers else {}
    leaves = iter([arrays.get(str(number)) for number in range(len(descriptions))])
    try:
        tree = _Structure(base64.b64decode(encoded), leaves).tree()
    except (struct.error, StopIteration):
        raise ValueError(f"the tree in its {_STRUCTURE} is unreadable") from None
    if list(leaves):
        raise ValueError(f"its {_STRUCTURE} lists more leaves than its tree has")
    return ForeignCheckpoint(folder, "jax-pytree", tree, None, step_in(folder.name))


class _Structure:
    """Builds the tree that a serialized `PyTreeDef` describes, with none of its classes.

    JAX's own reader needs each class to be registered, and needs the `flatbuffers` package.
    """

    def __init__(self, data: bytes, leaves: Iterator[Any]) -> None:
        self._data = data
        self._leaves = leaves
        # Nodes can share their children and keys, so a small file could describe a huge tree.
        self._nodes_left = limits.MAX_LEAVES
        self._text_left = limits.MAX_MANIFEST_BYTES

    def tree(self) -> Any:
        return self._node(self._follow(0), depth=0)

    def _node(self, table: int, depth: int) -> Any:
        self._nodes_left -= 1
        if self._nodes_left < 0:
            raise too_many()
        if depth > limits.MAX_DEPTH:
            raise too_deep()
        kind_at = self._field(table, _KIND)
        kind = _LEAF if kind_at is None else self._number("b", kind_at)
        if kind == _LEAF:
            return next(self._leaves)
        if kind == _NONE:
            return None
        children = [self._node(each, depth + 1) for each in self._vector(table, _CHILDREN)]
        if kind == _TUPLE:
            return tuple(children)
        if kind == _LIST:
            return children
        if kind == _DICT:
            keys = [self._bytes(each).decode() for each in self._vector(table, _KEYS)]
            if not len(set(keys)) == len(keys) == len(children):
                raise ValueError("a dict in its tree has the wrong number of keys")
            return dict(zip(keys, children, strict=True))
        if kind == _CUSTOM:
            return self._custom_node(table, children)
        raise Refusal(f"has a node of kind {kind}, which jaxckpt does not know")

    def _custom_node(self, table: int, children: list[Any]) -> Any:
        """A NamedTuple or an `OrderedDict` has its keys as JSON. Others have only positions."""
        aux_at = self._field(table, _AUX_DATA)
        aux_data = b"" if aux_at is None else self._bytes(self._follow(aux_at))
        try:
            keys = json.loads(aux_data)
        except ValueError:
            return tuple(children)
        are_names = isinstance(keys, list) and all(isinstance(key, str) for key in keys)
        if are_names and len(set(keys)) == len(keys) == len(children):
            return Fields(zip(keys, children, strict=True))
        return tuple(children)

    def _number(self, code: str, at: int) -> int:
        if at < 0:  # `struct` would count from the end.
            raise struct.error
        return int(struct.unpack_from(f"<{code}", self._data, at)[0])

    def _follow(self, at: int) -> int:
        """A reference is the distance from itself to its target."""
        return at + self._number("I", at)

    def _field(self, table: int, field: int) -> int | None:
        """Returns where a field is, or None if it was left out."""
        offsets = table - self._number("i", table)
        slot = 4 + 2 * field  # After the sizes of the offsets and of the table.
        if slot >= self._number("H", offsets):
            return None
        offset = self._number("H", offsets + slot)
        return table + offset if offset else None

    def _vector(self, table: int, field: int) -> Iterator[int]:
        """Yields the target of each reference in a field."""
        at = self._field(table, field)
        if at is not None:
            start = self._follow(at)
            for index in range(self._number("I", start)):
                yield self._follow(start + 4 + 4 * index)

    def _bytes(self, start: int) -> bytes:
        size = self._number("I", start)
        if start + 4 + size > len(self._data):
            raise struct.error
        self._text_left -= size + 1
        if self._text_left < 0:
            raise too_long()
        return self._data[start + 4 : start + 4 + size]


JAX_PYTREE = ZarrTool(
    title="pytree_serialization", matches=_matches, why_unfinished=_why_unfinished, open=_open
)
