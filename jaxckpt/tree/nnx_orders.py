"""Finds the keys that `nnx.state`, and so an `nnx.Optimizer`, has replaced by their positions.

NNX numbers the values of a registered mapping. The state has no link to its module, and looks the
same as that of a list. So the keys are taken from the module: from one in the same tree if there is
one, and otherwise from those that the program has in memory.
"""

import gc
from collections.abc import Iterable
from typing import Any

from jaxckpt import flax_versions
from jaxckpt.tree import mappings, nnx_states
from jaxckpt.tree.flatten import Branch, Flat
from jaxckpt.tree.holders import NNX
from jaxckpt.tree.keys import key_text
from jaxckpt.tree.libraries import derives_from
from jaxckpt.tree.order import is_reordered
from jaxckpt.tree.patterns import is_within
from jaxckpt.tree.statics import children_in_graph, owners_in
from jaxckpt.tree.stored_types import Notes

_LIBRARIES = {
    "builtins", "collections", "equinox", "flax", "jax", "jaxckpt", "ml_collections", "orbax",
}  # fmt: skip
"""Their mappings name their keys, or are never part of a model."""


def orders_in(flat: Flat) -> dict[str, list[list[str]]]:
    """Returns the possible orders of the keys, by the name of each mapping in NNX's keeping."""
    roots = {
        branch.name
        for branch in flat.branches
        if branch.level.holder is NNX or derives_from(type(branch.value), "flax", "State")
    }
    if not roots or not _has_own_mappings():
        return {}
    orders = {
        branch.name: [_order(notes.positions)]
        for branch, notes in flat.noted
        if notes.positions and is_within(branch.name, roots)
    }
    numbered = [each for each in flat.branches if is_numbered(each) and is_within(each.name, roots)]
    if not numbered:
        return orders
    containers = {owner.name: owner.value for owner in owners_in(flat)}
    states = [branch for branch in numbered if branch.name not in containers]
    in_tree = _Mappings(containers.values())
    in_memory = None
    for branch in states:
        candidates = in_tree.orders_for(branch)
        if candidates is None:
            in_memory = in_memory or _mappings_in_memory()
            candidates = in_memory.orders_for(branch)
        if candidates:
            orders[branch.name] = candidates
    return orders


def is_numbered(branch: Branch) -> bool:
    """Whether it is a dict whose keys may be positions."""
    kind, keys = branch.level.kind, branch.level.keys
    is_dict = kind is dict or (isinstance(kind, Notes) and kind.base is dict and not kind.positions)
    return is_dict and bool(keys) and all(type(key) is int for key in keys)


class _Mappings:
    """The registered mappings that some modules hold, by the name of the attribute."""

    def __init__(self, nodes: Iterable[Any]) -> None:
        self._attributes: dict[str, list[Any]] = {}
        for node in nodes:
            for attribute, child in children_in_graph(node).items():
                self._attributes.setdefault(attribute, []).append(child)

    def orders_for(self, branch: Branch) -> list[list[str]] | None:
        """Returns None if no module has an attribute of that name."""
        children = self._attributes.get(branch.name.rpartition("/")[2])
        if children is None:
            return None
        found = [each for each in map(nnx_states.keyed, children) if each is not None]
        # The state of a module has the module's own variables, which settles the matter.
        variables = {id(each) for each in branch.level.children}
        own = [each for each in found if variables & set(map(id, each.children.values()))]
        orders = {tuple(_order(each.positions)) for each in own or found}
        return [list(order) for order in sorted(orders)]

    def is_ambiguous(self) -> bool:
        for children in self._attributes.values():
            found = (each for each in map(nnx_states.keyed, children) if each is not None)
            orders = {tuple(_order(each.positions)) for each in found}
            if any(is_reordered(one, other) for one in orders for other in orders):
                return True
        return False


def _mappings_in_memory() -> _Mappings:
    found = _Mappings(_modules_in_memory())
    if found.is_ambiguous():  # A model that the program has dropped may still be there.
        del found
        gc.collect()
        found = _Mappings(_modules_in_memory())
    return found


def _modules_in_memory() -> list[Any]:
    objects = gc.get_objects()
    classes = {kind for kind in set(map(type, objects)) if flax_versions.is_graph_class(kind)}
    return [each for each in objects if type(each) in classes]


def _has_own_mappings() -> bool:
    """Few programs register a mapping, and the others are spared the search."""
    from jax._src import tree_util  # JAX has no public list of its registered classes.

    return any(
        kind.__module__.partition(".")[0] not in _LIBRARIES
        and mappings.is_mapping(kind)
        and not flax_versions.is_graph_class(kind)
        for kind in list(tree_util._registry)
    )


def _order(positions: Iterable[tuple[str, str]]) -> list[str]:
    by_position = sorted(positions, key=lambda pair: (len(pair[1]), pair[1]))
    return [key_text(key) for key, _ in by_position]
