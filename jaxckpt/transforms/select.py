"""Picks parts of a stored tree by name: the options `rename`, `only` and `skip`, in that order."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxckpt.errors import MismatchError
from jaxckpt.transforms.rename import Rename, renamed, renamed_with_provenance
from jaxckpt.tree.flatten import Branch, Flat, Leaf, Node, named_leaves
from jaxckpt.tree.keys import join
from jaxckpt.tree.patterns import Subtrees, is_within, root_of, subtree
from jaxckpt.tree.positions import name_by_key, warn_of_two_meanings
from jaxckpt.tree.provenance import Provenance
from jaxckpt.tree.stored_types import HostValues, class_of
from jaxckpt.wording import option

_LEFT_OUT = object()


def narrowed(tree: Any, only: str | None, rename: Rename | None = None) -> Any:
    """The subtree that a template stands for. What it skips, it keeps, so `skip` is not applied."""
    tree, root = renamed(tree, rename), root_of(only)
    if any(key.isdigit() for key in root.split("/")):
        warn_of_two_meanings("only", Flat(tree), lambda name, _: is_within(root, {name}))
    try:
        return subtree(tree, root)
    except MismatchError:
        if (by_key := name_by_key(Flat(tree), root)) == root:
            raise
    return subtree(tree, by_key)


def without(node: Node, skipped: Subtrees, stand_ins: Mapping[str, Any] | None = None) -> Any:
    """The stored tree under a node. A skipped leaf is left out, unless it has a stand-in."""
    return None if (tree := _kept(node, skipped, stand_ins or {})) is _LEFT_OUT else tree


def _kept(node: Node, skipped: Subtrees, stand_ins: Mapping[str, Any]) -> Any:
    if node.name in skipped and (node.name or isinstance(node, Leaf)):
        return stand_ins.get(node.name, _LEFT_OUT)
    if isinstance(node, Branch):
        kind: Any = node.level.kind
        nodes = dict(zip(node.level.keys, node.children, strict=True))
    elif isinstance(node.value, HostValues):
        kind = HostValues
        nodes = {}
        for host, value in enumerate(node.value):
            skipped.learn_positions(flat := Flat(value, join(node.name, host)))
            nodes[host] = flat.root
    else:
        return node.value
    children = {key: _kept(child, skipped, stand_ins) for key, child in nodes.items()}
    if issubclass(class_of(kind), dict):
        return kind(pair for pair in children.items() if pair[1] is not _LEFT_OUT)
    return kind(None if each is _LEFT_OUT else each for each in children.values())  # In its place.


def selected(tree: Any, only: str | None, skip: Sequence[str], rename: Rename | None = None) -> Any:
    """With no template. A `skip` that matches nothing, or everything, is an error."""
    tree, root = narrowed(tree, only, rename), root_of(only)
    if not skip:
        return tree
    flat = Flat(tree, root)
    skipped = Subtrees("skip", skip, root).learn_positions(flat)
    kept = without(flat.root, skipped)
    _left_by(skipped, [name for name, _ in named_leaves(tree, root)])
    return kept


def selected_provenance(
    tree: Any, recorded: dict[str, Any], only: str | None, rename: Rename | None
) -> dict[str, Any]:
    """Returns a checkpoint's provenance under the names that its tree has after `selected`."""
    if not (recorded and (only or rename)):
        return recorded
    _, provenance = renamed_with_provenance(tree, Provenance.from_plain(recorded), rename)
    return provenance.moved({root_of(only): ""}).to_plain()


def not_skipped(names: Sequence[str], skip: Sequence[str], root: str) -> list[str]:
    return _left_by(Subtrees("skip", skip, root), names)


def _left_by(skipped: Subtrees, names: Sequence[str]) -> list[str]:
    left = [name for name in names if name not in skipped]
    if skipped and not left:
        raise MismatchError(f"The selection is empty: {option('skip')} leaves nothing.")
    if skipped.unused:
        raise MismatchError(f"{option('skip', min(skipped.unused))} matches nothing.")
    return left


def leaves_in(tree: Any, only: str | None = None) -> dict[str, Any]:
    """By name. None stands for nothing, as it does in a template."""
    return {name: leaf for name, leaf in named_leaves(tree, root_of(only)) if leaf is not None}
