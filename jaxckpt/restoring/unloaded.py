"""The parts of a template that the checkpoint does not fill: they stay, or come from `init`."""

from collections.abc import Callable
from typing import Any

import jax

from jaxckpt.errors import CorruptError, MismatchError, StepChangedError
from jaxckpt.tree.flatten import Branch, Flat, Node, leaves_of


class Unloaded:
    def __init__(self, init: Callable[[], Any] | None, root: str) -> None:
        self._init = init
        self._root = root
        self._sources: dict[Node, Node] = {}

    def add(self, node: Node) -> None:
        self._sources[node] = node

    def take_from_init(self) -> None:
        """Before anything is read, so that the rest of its state is gone by then."""
        if not (self._init and self._sources):
            return
        try:
            flat = Flat(self._init(), self._root)
        except (CorruptError, StepChangedError) as error:  # It is no reason to leave this step.
            raise MismatchError(f"init failed. {error}") from error
        holders: list[Node] = [each for each in flat.branches if each.level.holder]
        fresh = {(each.name, isinstance(each, Branch)): each for each in [*flat.leaves, *holders]}
        for node in self._sources:
            self._sources[node] = fresh.get((node.name, isinstance(node, Branch)), node)

    def value_of(self, node: Node) -> Any:
        return self._sources[node].value

    @property
    def placeholders(self) -> list[str]:
        """Abstract leaves that are left in the result."""
        leaves = (leaf for node in self._sources.values() for leaf in leaves_of(node))
        return [leaf.name for leaf in leaves if isinstance(leaf.value, jax.ShapeDtypeStruct)]
