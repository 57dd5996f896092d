"""The parts of a template that the checkpoint does not fill: they stay, or come from `init`."""

from typing import Any

import jax

from jaxckpt.restoring.fresh import FreshState
from jaxckpt.tree.flatten import Branch, Leaf, Node, leaves_of


class Unloaded:
    """Maps each such node of the template to the node whose value it gets."""

    def __init__(self, fresh: FreshState | None, root: str) -> None:
        self._fresh = fresh
        self._root = root
        self._sources: dict[Node, Node] = {}

    def add(self, node: Node) -> None:
        self._sources[node] = node

    @property
    def needs_init(self) -> bool:
        """Whether `init` will have to run beside the caller's template."""
        return bool(self._sources and self._fresh and not self._fresh.is_the_template)

    def take_from_init(self) -> None:
        """Is called before anything is read, so that the rest of its state is gone by then."""
        if self._fresh is None:
            return
        if self.needs_init:
            self._find_sources(self._fresh)
        self._fresh.let_go(self._leaves())

    def _find_sources(self, fresh: FreshState) -> None:
        flat = fresh.flat(self._root)
        holders: list[Node] = [each for each in flat.branches if each.level.holder]
        nodes = {(each.name, isinstance(each, Branch)): each for each in [*flat.leaves, *holders]}
        for node in self._sources:
            self._sources[node] = nodes.get((node.name, isinstance(node, Branch)), node)

    def value_of(self, node: Node) -> Any:
        value = self._sources[node].value
        return self._fresh.value_of(value) if self._fresh else value

    @property
    def placeholders(self) -> list[str]:
        """Abstract leaves that are left in the result."""
        names = []
        for leaf in self._leaves():
            value = self._fresh.value_of(leaf.value) if self._fresh else leaf.value
            if isinstance(value, jax.ShapeDtypeStruct):
                names.append(leaf.name)
        return names

    def _leaves(self) -> list[Leaf]:
        return [leaf for node in self._sources.values() for leaf in leaves_of(node)]
