"""The parts of a template that the checkpoint does not fill: they stay, or come from `init`."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxckpt.tree.flatten import Branch, Flat, Node, leaves_of


class Unloaded:
    def __init__(self, init: Callable[[], Any] | None, root: str) -> None:
        self.placeholders: list[str] = []
        """Abstract leaves that are left in the result."""
        self._init = init
        self._root = root

    def value_of(self, node: Node) -> Any:
        """`init` is called once, and only if something is needed of it."""
        found = self._fresh.get((node.name, isinstance(node, Branch)), node)
        self.placeholders += [
            leaf.name for leaf in leaves_of(found) if isinstance(leaf.value, jax.ShapeDtypeStruct)
        ]
        return found.value

    @functools.cached_property
    def _fresh(self) -> dict[tuple[str, bool], Node]:
        if self._init is None:
            return {}
        flat = Flat(self._init(), self._root)
        holders: list[Node] = [each for each in flat.branches if each.level.holder]
        return {(each.name, isinstance(each, Branch)): each for each in [*flat.leaves, *holders]}
