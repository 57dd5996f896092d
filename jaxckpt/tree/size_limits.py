"""Checks a tree against the limits on leaves and names, without building a node or a name.

A tree that takes a few megabytes can be far past a limit, because it may hold one container or
one long key many times. Flattening it to find that out would fill the memory first.
"""

import json
from typing import Any

from jaxckpt.errors import UnsupportedError
from jaxckpt.limits import MAX_DEPTH, MAX_LEAVES, MAX_MANIFEST_BYTES, MAX_NAME_BYTES
from jaxckpt.tree.keys import key_text
from jaxckpt.tree.levels import Level, Opener, opener_for

LONG_NAME = 200
"""Names up to this length cannot reach the limit on names before the one on leaves."""

_UNCHECKED_NODES = 250_000
_UNCHECKED_NAME_BYTES = 8 << 20


class SizeGuard:
    """Follows the flattening of one tree, and measures all of the tree once it proves large.

    So an ordinary state is never opened twice, and a refused one has taken little memory.
    """

    def __init__(self, tree: Any, name: str) -> None:
        self._tree = tree
        self._name = name
        self._nodes = 0
        self._name_bytes = 0
        self._has_measured = False

    def add(self, nodes: int = 0, name_bytes: int = 0) -> None:
        """Counts each container's children, and each name that is longer than `LONG_NAME`."""
        self._nodes += nodes
        self._name_bytes += name_bytes
        is_large = self._nodes > _UNCHECKED_NODES or self._name_bytes > _UNCHECKED_NAME_BYTES
        if is_large and not self._has_measured:
            self._has_measured = True
            _Measurement().visit(self._tree, len(self._name), 0)


class _Measurement:
    """Adds up a tree's nodes, names and keys, and raises as soon as one sum is past its limit."""

    def __init__(self) -> None:
        self._openers: dict[type, Opener | None] = {}
        self._nodes = 0
        self._name_bytes = 0
        self._key_bytes = 0

    def visit(self, value: Any, name_length: int, depth: int) -> None:
        opener = self._opener_for(value)
        if opener is None or depth >= MAX_DEPTH:  # Flattening reports the depth, with a name.
            return
        level = opener(value)
        self._nodes += len(level.children)
        if self._nodes > MAX_LEAVES:
            raise UnsupportedError(
                f"The tree has over {MAX_LEAVES:,} leaves and containers. Store long lists as "
                "arrays."
            )
        if level.kind is None:
            self.visit(level.children[0], name_length, depth + 1)
            return
        self._count_name(name_length * len(level.children))
        is_list = type(level.keys) is range
        if is_list and not self._holds_containers(level):
            return
        for key, child in zip(level.keys, level.children, strict=True):
            # A list's positions are short, and take no room in a manifest.
            key_length = 1 if is_list else self._count_key(key)
            self._count_name(key_length)
            self.visit(child, name_length + key_length + len("/"), depth + 1)

    def _holds_containers(self, level: Level) -> bool:
        """Looks at one child of each class, which is quick even for a list of millions."""
        examples = dict(zip(map(type, level.children), level.children, strict=True))
        return any(map(self._opener_for, examples.values()))

    def _opener_for(self, value: Any) -> Opener | None:
        if type(value) not in self._openers:
            self._openers[type(value)] = opener_for(value)
        return self._openers[type(value)]

    def _count_key(self, key: Any) -> int:
        """Returns the key's length in a name."""
        text = key_text(key)
        self._key_bytes += len(text if text.isascii() else json.dumps(text))
        if self._key_bytes > MAX_MANIFEST_BYTES:
            raise UnsupportedError(
                f"The tree's keys, such as {text[:40]!r}, would pass the manifest's limit of "
                f"{MAX_MANIFEST_BYTES >> 20} MiB. Use shorter keys."
            )
        return len(text)

    def _count_name(self, length: int) -> None:
        self._name_bytes += length
        if self._name_bytes > MAX_NAME_BYTES:
            raise UnsupportedError(
                f"The names of the leaves take over {MAX_NAME_BYTES:,} bytes. Use shorter keys."
            )
