"""Finds what a live tree holds under several names, and can give only one value.

One immutable array under two names is no tie: an average often starts as the weights themselves.
"""

import sys
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from jaxckpt import flax_versions
from jaxckpt.arrays.kinds import array_kind
from jaxckpt.tree.flatten import Branch, Flat, Leaf, leaves_of
from jaxckpt.tree.holders import NNX
from jaxckpt.tree.keys import BOXED, join
from jaxckpt.tree.libraries import derives_from
from jaxckpt.tree.named_values import is_named_value


class Tie(NamedTuple):
    leaves: list[Leaf]
    """The live tree's. NNX shows a variable under only one of its names."""
    stored_names: list[str]


def find_ties(flat: Flat, stored_names: Iterable[str], names_agree: bool) -> list[Tie]:
    """`names_agree` says that both trees have the same, which spares a search in a lone model."""
    holders = [branch for branch in flat.branches if branch.level.holder]
    graphs = [branch for branch in holders if branch.level.holder is NNX]
    first_names: dict[str, str] = {}
    for first, *others in (
        *(_shared_in_graphs(graphs) if len(graphs) > names_agree else ()),
        *_repeated((id(each.value), each.name) for each in holders if each.level.holder is not NNX),
        *_repeated(_tensors(holders)),
        *([branch.name for branch in same] for same in shared_variables(flat)),
    ):
        first_names |= dict.fromkeys(others, first)
    if not first_names:
        return []
    ties: dict[str, Tie] = {}
    for leaf in flat.leaves:
        ties.setdefault(_first_name(leaf.name, first_names), Tie([], [])).leaves.append(leaf)
    for name in stored_names:
        first = _first_name(name, first_names)
        unboxed = ties.get(first.removesuffix(f"/{BOXED}")) if first not in ties else None
        tie = unboxed if unboxed and unboxed.leaves else ties.setdefault(first, Tie([], []))
        tie.stored_names.append(name)
    return [
        tie
        for tie in ties.values()
        if len({*tie.stored_names, *(leaf.name for leaf in tie.leaves)}) > 1
    ]


def shared_variables(flat: Flat) -> list[list[Branch]]:
    """The places of each NNX variable that plain containers hold several times."""
    variables = [each for each in flat.branches if _is_variable(each)]
    if len({id(each.value) for each in variables}) == len(variables):
        return []
    return _repeated(_bare_variables(flat.root, set()))


def _is_variable(branch: Branch) -> bool:
    is_wrapper = branch.level.kind is None and branch.level.holder is None
    return is_wrapper and not is_named_value(branch.value)


def _bare_variables(node: Leaf | Branch, seen: set[int]) -> Iterator[tuple[int, Branch]]:
    """Each `nnx.state` of a model has its variables, yet is a value of its own, like an array."""
    if isinstance(node, Leaf) or node.level.holder:
        return
    if _is_variable(node):
        yield id(node.value), node
    elif id(node.value) not in seen and not derives_from(type(node.value), "flax", "State"):
        seen.add(id(node.value))
        for child in node.children:
            yield from _bare_variables(child, seen)


def _shared_in_graphs(graphs: list[Branch]) -> Iterator[list[str]]:
    objects = [branch.value for branch in graphs]
    for paths in flax_versions.duplicates(objects, only=lambda _, node: not array_kind(node)):
        names = []
        for number, *keys in paths:
            names.append(graphs[number].name)
            for key in keys:
                names[-1] = join(names[-1], key)
        yield names


def _tensors(holders: list[Branch]) -> Iterator[tuple[Hashable, str]]:
    """A `state_dict` has a new tensor for each name, over the same memory."""
    for branch in holders if "torch" in sys.modules else ():
        for leaf in leaves_of(branch) if hasattr(branch.value, "named_parameters") else ():
            tensor = leaf.value
            is_dense = array_kind(tensor) == "torch" and str(tensor.layout) == "torch.strided"
            if is_dense and (start := tensor.data_ptr()):
                yield (tensor.device, start, tensor.dtype, tensor.shape, tensor.stride()), leaf.name


def _repeated(pairs: Iterable[tuple[Hashable, Any]]) -> list[list[Any]]:
    groups: dict[Hashable, list[Any]] = {}
    for identity, place in pairs:
        groups.setdefault(identity, []).append(place)
    return [places for places in groups.values() if len(places) > 1]


def _first_name(name: str, first_names: dict[str, str]) -> str:
    """Key by key, as a shared module may itself hold a shared variable, or its own parent."""
    first = ""
    for key in name.split("/"):
        first = f"{first}/{key}" if first else key
        first = first_names.get(first, first)
    return first
