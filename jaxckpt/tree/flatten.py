"""Takes a tree apart into named leaves. It serves live state, templates and stored trees alike."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from jaxckpt.errors import UnsupportedError
from jaxckpt.limits import MAX_DEPTH
from jaxckpt.tree.keys import join, key_text, moved, plain_key
from jaxckpt.tree.levels import Level, Opener, assemble, opener_for
from jaxckpt.tree.size_limits import LONG_NAME, SizeGuard
from jaxckpt.tree.stored_types import HostValues, Kind, Notes


class Leaf:
    __slots__ = ("held", "name", "value")

    def __init__(self, name: str, value: Any, held: bool) -> None:
        self.name = name
        self.value = value
        self.held = held
        """Part of an iterator's or a generator's state, which never has a device axis."""


class Branch:
    __slots__ = ("children", "level", "name", "value")

    def __init__(self, name: str, value: Any, level: Level, children: list["Node"]) -> None:
        self.name = name
        self.value = value
        self.level = level
        self.children = children


Node: TypeAlias = Leaf | Branch
_UNSEEN = object()


class Flat:
    """A tree's nodes. `PerHost` and `HostValues` are leaves here, to be flattened in their turn."""

    def __init__(self, tree: Any, name: str = "") -> None:
        self.leaves: list[Leaf] = []
        self.branches: list[Branch] = []
        self._openers: dict[type, Opener | None] = {}
        self._guard = SizeGuard(tree, name)
        self._nodes: dict[str, Node] = {}
        self.root = self._visit(tree, name, f"{name}/" if name else "", 0, False)
        if len({leaf.name for leaf in self.leaves}) < len(self.leaves):
            self._tell_apart()

    @functools.cached_property
    def noted(self) -> list[tuple[Branch, Notes]]:
        """The containers that have notes, the outer before the inner."""
        kinds = ((branch, branch.level.kind) for branch in reversed(self.branches))
        return [(branch, kind) for branch, kind in kinds if type(kind) is Notes]

    def node(self, name: str) -> Node | None:
        """The outermost, as a wrapper and its content share a name."""
        if not self._nodes:
            nodes: list[Node] = [*self.leaves, *self.branches]
            self._nodes = {node.name: node for node in nodes}
        return self._nodes.get(name)

    def move(self, prefixes: Mapping[str, str]) -> None:
        """Gives the nodes under those names other names. The containers keep their keys."""
        nodes: list[Node] = [*self.leaves, *self.branches]
        for node in nodes:
            node.name = moved(node.name, prefixes)
        self._nodes = {}

    def _visit(self, value: Any, name: str, prefix: str, depth: int, held: bool) -> Node:
        try:
            opener = self._openers[type(value)]
        except KeyError:
            opener = self._openers[type(value)] = opener_for(value)
        if opener is None:
            leaf = Leaf(name, value, held)
            self.leaves.append(leaf)
            return leaf
        level = opener(value)
        if depth >= MAX_DEPTH:
            raise UnsupportedError(
                f"{name[:80]}... is nested over {MAX_DEPTH} deep, or contains itself."
            )
        self._guard.add(nodes=len(level.children))
        held = held or level.is_held
        children: list[Node] = []
        if level.kind is None:
            children.append(self._visit(level.children[0], name, prefix, depth + 1, held))
        else:
            for key, child in zip(level.keys, level.children, strict=True):
                inner = prefix + (key if type(key) is str else key_text(key))
                if len(inner) > LONG_NAME:
                    self._guard.add(name_bytes=len(inner))
                if (
                    self._openers.get(type(child), _UNSEEN) is None
                ):  # Most are leaves: spare a call.
                    children.append(leaf := Leaf(inner, child, held))
                    self.leaves.append(leaf)
                else:
                    children.append(self._visit(child, inner, inner + "/", depth + 1, held))
        branch = Branch(name, value, level, children)
        self.branches.append(branch)
        return branch

    def _tell_apart(self) -> None:
        """Adds the exact keys to every name that two leaves share, such as `{1: x, "1": y}`.

        All of them get the suffix, so that a template with only one matches none by mistake.
        """
        counts = Counter(leaf.name for leaf in self.leaves)
        taken = set(counts)
        for path, node in walk(self.root):
            if isinstance(node, Leaf) and counts[node.name] > 1:
                name = node.name + "@" + "".join(f"[{plain_key(key)!r}]" for key, _ in path)
                while name in taken:
                    name += "@"
                taken.add(name)
                node.name = name


KeyPath: TypeAlias = tuple[tuple[Any, Kind], ...]
"""The keys that lead to a node, each with the kind of container that holds it."""


def walk(node: Node, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Node]]:
    """Yields each leaf and each empty container."""
    if isinstance(node, Leaf) or not node.children:
        yield path, node
        return
    kind = node.level.kind
    for key, child in zip(node.level.keys, node.children, strict=True):
        yield from walk(child, path if kind is None else (*path, (key, kind)))


def leaves_of(node: Node) -> list[Leaf]:
    return [each for _, each in walk(node) if isinstance(each, Leaf)]


def named_leaves(tree: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of a stored tree, each host's values included."""
    for leaf in Flat(tree, name).leaves:
        if isinstance(leaf.value, HostValues):
            for host, value in enumerate(leaf.value):
                yield from named_leaves(value, join(leaf.name, host))
        else:
            yield leaf.name, leaf.value


def fold(
    node: Node, on_leaf: Callable[[Leaf], Any], on_branch: Callable[[Branch, list[Any]], Any]
) -> Any:
    """Builds a new tree from the leaves up."""
    if isinstance(node, Leaf):
        return on_leaf(node)
    children = []
    for child in node.children:  # Most are leaves, and this spares two calls for each.
        children.append(on_leaf(child) if type(child) is Leaf else fold(child, on_leaf, on_branch))
    return on_branch(node, children)


def map_leaves(tree: Any, change: Callable[[str, Any], Any], name: str = "") -> Any:
    """A copy of a stored tree with `change(name, leaf)` in place of each leaf."""

    def on_leaf(leaf: Leaf) -> Any:
        if not isinstance(leaf.value, HostValues):
            return change(leaf.name, leaf.value)
        hosts = enumerate(leaf.value)
        return HostValues(map_leaves(part, change, join(leaf.name, host)) for host, part in hosts)

    def on_branch(branch: Branch, children: list[Any]) -> Any:
        assert branch.level.kind is not None
        return assemble(branch.level.kind, branch.level.keys, children)

    return fold(Flat(tree, name).root, on_leaf, on_branch)
