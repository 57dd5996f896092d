"""Checks a parsed tree against the limits, and finishes it as a stored tree."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from jaxckpt import limits
from jaxckpt.arrays.lazy import Explaining, LazyArray, ParsedArray
from jaxckpt.errors import CorruptError
from jaxckpt.interop.problems import Refusal, too_deep, too_long, too_many
from jaxckpt.interop.spans import ClosedSource, Span
from jaxckpt.storage import Location
from jaxckpt.tree.keys import key_text
from jaxckpt.tree.stored_types import Fields

_JSON_VALUES_PER_LEAF = 16


class ObjectFields(Fields):
    """An object's attributes. The file does not say which of them were pytree leaves."""

    __slots__ = ()


class Setting(Fields):
    """An object that only ever was a static field, such as a Flax module."""

    __slots__ = ()


class Settled(NamedTuple):
    tree: Any
    optional_names: set[str]


class _Measure(NamedTuple):
    nodes: int
    depth: int
    name_bytes: int
    array_bytes: int
    has_arrays: bool


_PLAIN_LEAF = _Measure(1, 0, 0, 0, False)


def settle(tree: Any, file_bytes: int | None, explaining: Explaining) -> Settled:
    """Gives each place in `tree`, which may share parts, a container or array of its own.

    A small file can describe a huge tree by sharing, so the size is worked out before copying.
    """
    measures: dict[int, _Measure] = {}
    total = _measure(tree, 0, measures)
    if total.name_bytes > limits.MAX_NAME_BYTES:
        raise Refusal(f"has over {limits.MAX_NAME_BYTES:,} bytes of leaf names, which is the limit")
    if file_bytes is not None and total.array_bytes > limits.most_expanded(file_bytes):
        raise Refusal(
            f"declares {total.array_bytes:,} bytes of arrays in {file_bytes:,} bytes; "
            f"the limit is {limits.MAX_EXPANSION:,} times as many"
        )
    optional: set[str] = set()
    path: list[Any] = []

    def is_static(value: Any) -> bool:
        if isinstance(value, LazyArray):
            return False
        return isinstance(value, Setting) or not measures.get(id(value), _PLAIN_LEAF).has_arrays

    def copy(node: Any, within_optional: bool) -> Any:
        if isinstance(node, ParsedArray):
            return dataclasses.replace(node, explaining=explaining)
        if not isinstance(node, dict | list | tuple):
            return node
        children = []
        for key, child in _children(node):
            path.append(key)
            marked = not within_optional and isinstance(node, ObjectFields) and is_static(child)
            if marked:
                optional.add("/".join(map(key_text, path)))
            children.append(copy(child, within_optional or marked))
            path.pop()
        if isinstance(node, dict):
            return (Fields if isinstance(node, Fields) else dict)(zip(node, children, strict=True))
        return tuple(children) if isinstance(node, tuple) else children

    return Settled(copy(tree, False), optional)


def _children(node: Any) -> Iterable[tuple[Any, Any]]:
    return node.items() if isinstance(node, dict) else enumerate(node)


def _measure(node: Any, depth: int, known: dict[int, _Measure]) -> _Measure:
    if isinstance(node, LazyArray):
        return _Measure(1, 0, 0, node.nbytes, True)
    if not isinstance(node, dict | list | tuple):
        return _PLAIN_LEAF
    if id(node) not in known:
        if depth >= limits.MAX_DEPTH:
            raise too_deep()
        nodes, below, name_bytes, array_bytes, has_arrays = 1, 0, 0, 0, False
        for key, value in _children(node):
            child = _measure(value, depth + 1, known)
            nodes += child.nodes
            below = max(below, child.depth)
            name_bytes += child.name_bytes + child.nodes * (len(str(key)) + 1)
            array_bytes += child.array_bytes
            has_arrays |= child.has_arrays
            if nodes > limits.MAX_LEAVES:
                raise too_many()
            if name_bytes > limits.MAX_NAME_BYTES:
                break
        known[id(node)] = _Measure(nodes, below + 1, name_bytes, array_bytes, has_arrays)
    if depth + known[id(node)].depth > limits.MAX_DEPTH:
        raise too_deep()
    return known[id(node)]


def nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Splits names at "/", unless that would lose one, as with `a` beside `a/b`."""
    root: dict[str, Any] = {}
    branches = {id(root)}
    for name, value in flat.items():
        if name.count("/") >= limits.MAX_DEPTH:
            raise too_deep()
        *parents, last = name.split("/")
        node = root
        for parent in parents:
            if parent not in node:
                node[parent] = {}
                branches.add(id(node[parent]))
            node = node[parent]
            if id(node) not in branches:
                return dict(flat)
        if last in node:
            return dict(flat)
        if len(branches) > limits.MAX_LEAVES:
            raise too_many()
        node[last] = value
    return root


def read_json_file(file: Location) -> Any:
    return read_json(Span.of(ClosedSource(file)))


def json_if_readable(file: Location) -> Any:
    """Returns None for a file that is missing or damaged, for a look that must not fail."""
    try:
        return read_json_file(file)
    except (ValueError, RecursionError, Refusal, CorruptError):
        return None


def read_json(span: Span) -> Any:
    if span.size > limits.MAX_MANIFEST_BYTES:
        raise too_long()
    data = span.read_bytes()
    # Parsed, three bytes of "[]," take sixty.
    if sum(map(data.count, (b",", b"[", b"{"))) > _JSON_VALUES_PER_LEAF * limits.MAX_LEAVES:
        raise too_many()
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        name = span.source.location.name
        raise ValueError(f"the JSON in {name} is cut off or changed ({error})") from None
