"""Gives a checkpoint's leaves the template's names, where the tool that wrote it spells them apart.

big_vision numbers the fields of a NamedTuple, such as an optimizer's state. Levanter names the
array inside a wrapper, such as Haliax's `NamedArray`, by the wrapper alone.
"""

from collections.abc import Container
from typing import Any

from jaxckpt.format import origin
from jaxckpt.format.checkpoint import Checkpoint
from jaxckpt.tree.flatten import Flat, Leaf
from jaxckpt.tree.keys import join, moved


def with_template_names(checkpoint: Checkpoint, tree: Any, like: Any) -> Any:
    """Returns the stored tree to match with `like`. It is flat if any name had to change."""
    tool = origin.first_format(checkpoint.format_name, checkpoint.metadata)
    if tool not in ("big_vision", "levanter"):
        return tree
    stored = {leaf.name: leaf.value for leaf in Flat(tree).leaves}
    template = Flat(like)
    if tool == "big_vision":
        new_names = _numbered_fields(template)
    else:
        new_names = _wrapped_arrays(template, stored)
    changes = {old: new for old, new in new_names.items() if old in stored and new not in stored}
    if not changes:
        return tree
    return {changes.get(name, name): value for name, value in stored.items()}


def _numbered_fields(template: Flat) -> dict[str, str]:
    """Maps big_vision's name for each of the template's leaves to the template's."""
    prefixes: dict[str, str] = {}
    for branch in sorted(template.branches, key=lambda each: len(each.name)):  # Parents first.
        if isinstance(branch.value, tuple) and hasattr(branch.value, "_fields"):
            start = moved(branch.name, prefixes)
            for position, field in enumerate(branch.value._fields):
                prefixes[join(branch.name, field)] = join(start, str(position))
    return {moved(leaf.name, prefixes): leaf.name for leaf in template.leaves}


def _wrapped_arrays(template: Flat, stored: Container[str]) -> dict[str, str]:
    """Maps the name of each wrapper of one array to the name of that array."""
    names = {}
    for branch in template.branches:
        is_wrapper = len(branch.children) == 1 and not isinstance(branch.value, dict | list | tuple)
        if is_wrapper and isinstance(branch.children[0], Leaf) and branch.name in stored:
            names[branch.name] = branch.children[0].name
    return names
