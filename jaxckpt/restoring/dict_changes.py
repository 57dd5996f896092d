"""Takes the keys that training deleted out of a restored dict, and gives it the saved order."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

from jaxckpt.tree import forms
from jaxckpt.tree.counterparts import Counterparts
from jaxckpt.tree.flatten import Branch, Node, leaves_of
from jaxckpt.tree.keys import key_text
from jaxckpt.tree.patterns import is_within


def deleted_entries(
    node: Branch,
    stored: Branch,
    origin: forms.Origin,
    pairs: Counterparts,
    is_skipped: Callable[[str], bool],
) -> dict[Any, Node]:
    """Returns the template's children that training has deleted from a dict, by their keys.

    A job that saves only a part of its state lacks keys too. It says so with a `skip`, or else it
    lacks only what needs no saving, such as a cache or the second name of a tied weight.
    """
    gone = set(origin.get("lost", ())) - set(map(key_text, stored.level.keys))
    if not gone or node.level.kind is None or not isinstance(node.value, dict):
        return {}
    children = dict(zip(node.level.keys, node.children, strict=True))
    entries = {key: child for key, child in children.items() if key_text(key) in gone}
    names = {key: [leaf.name for leaf in leaves_of(child)] for key, child in entries.items()}
    if any(is_skipped(name) for key in entries for name in [entries[key].name, *names[key]]):
        return {}
    # An object that is restored in place would keep the entry all the same.
    if is_within(node.name, {each.name for each in pairs.live.branches if each.level.holder}):
        return {}
    if node is pairs.live.root:
        if len(entries) == len(children) and stored.children:  # The job saved another tree.
            return {}
        # Such as the state of plain SGD, which a job may leave out as it holds nothing.
        entries = {key: child for key, child in entries.items() if _holds_values(child)}
    optional = pairs.live_caches | _tied_names(pairs)
    return {key: child for key, child in entries.items() if optional.isdisjoint(names[key])}


def without_entries(container: dict[Any, Any], keys: Sequence[Any]) -> dict[Any, Any]:
    """Deletes from a dict that has just been built."""
    for key in keys:
        del container[key]
    return container


def in_saved_order(container: Any, stored: Branch, origin: forms.Origin) -> Any:
    """Reorders a dict that has just been built. Keys that were not saved go last."""
    if not isinstance(container, dict):
        return container
    order = [key_text(key) for key in stored.level.keys]
    if "order" in origin and set(origin["order"]) == set(order):  # This host's own.
        order = origin["order"]
    places = {text: place for place, text in enumerate(order)}
    for key in sorted(container, key=lambda key: places.get(key_text(key), len(places))):
        if isinstance(container, collections.OrderedDict):
            container.move_to_end(key)
        else:
            dict.__setitem__(container, key, dict.pop(container, key))
    return container


def _holds_values(node: Node) -> bool:
    return any(leaf.value is not None for leaf in leaves_of(node))


def _tied_names(pairs: Counterparts) -> set[str]:
    return {leaf.name for tie in pairs.ties if tie.stored_names for leaf in tie.leaves}
