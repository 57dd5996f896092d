"""Finds the static values of a live tree: those of its attributes that are no leaves."""

import collections
import dataclasses
import enum
import pathlib
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from jaxckpt import flax_versions
from jaxckpt.tree import mappings
from jaxckpt.tree.flatten import Branch, Flat
from jaxckpt.tree.holders import NNX
from jaxckpt.tree.key_paths import key_of_entry, one_level
from jaxckpt.tree.keys import join, key_text
from jaxckpt.tree.libraries import derives_from
from jaxckpt.tree.sparse_arrays import is_sparse_class
from jaxckpt.tree.static_values import UNSTORABLE, Encoder
from jaxckpt.tree.stored_types import SCALAR_TYPES, Fields, NotedDict, NotedList

PLAIN_CONTAINERS = frozenset({dict, list, tuple, Fields, NotedDict, NotedList})
_NEVER_NODES = SCALAR_TYPES | {types.FunctionType}
_FLAX_BOOKKEEPING = ("_pytree__", "_object__")


class Owner(NamedTuple):
    """An object in a tree, with its static values by attribute."""

    name: str
    value: Any
    statics: dict[str, Any]
    branch: Branch | None
    """That of a pytree or dataclass. None for a part of an NNX object, which changes in place."""


def owners_in(flat: Flat) -> Iterator[Owner]:
    """Yields the pytrees that have static values, and every container inside an NNX object."""
    seen: set[int] = set()
    for branch in flat.branches:
        if type(branch.value) in PLAIN_CONTAINERS:
            continue
        if branch.level.holder is NNX:
            yield from _owners_in_graph(branch.name, branch.value, branch.level.children[0], seen)
        elif branch.level.kind is not None and (statics := _statics_of(branch)):
            yield Owner(branch.name, branch.value, statics, branch)


def stored_statics(owners: Iterable[Owner]) -> dict[str, dict[str, Any]]:
    """Returns the values that can be stored, by the name of their owner and then by attribute."""
    encoder = Encoder()
    found: dict[str, dict[str, Any]] = {}
    for owner in owners:
        if owner.statics or flax_versions.is_graph_class(type(owner.value)):
            stored = found.setdefault(owner.name, {})
            for attribute, value in owner.statics.items():
                encoded = encoder.encode(attribute, value)
                if encoded is not UNSTORABLE:
                    stored[attribute] = encoded
    return found


def _statics_of(branch: Branch) -> dict[str, Any]:
    value, kind = branch.value, type(branch.value)
    if kind is collections.deque:
        return {"maxlen": value.maxlen}
    # A box's axis names say how to shard, which may change. A sparse array has notes of its own.
    if derives_from(kind, "flax", "AxisMetadata") or is_sparse_class(kind):
        return {}
    if isinstance(value, tuple) or flax_versions.is_graph_definition(kind):
        return {}
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
        if jax.tree_util.all_leaves([value]):
            names = list(getattr(value, "__dict__", ()))
        keys = set(branch.level.keys)
        if keys <= set(names):
            return {n: getattr(value, n) for n in names if n not in keys and hasattr(value, n)}
    if jax.tree_util.all_leaves([value]):
        return {}
    return _attributes_in_static_data(value)


def _attributes_in_static_data(node: Any) -> dict[str, Any]:
    """For a class with its own `flatten`: the attributes that it hands to JAX as static data."""
    attributes = dict(getattr(node, "__dict__", ()))
    for name in getattr(type(node), "__slots__", ()):
        if hasattr(node, name) and not name.startswith("__"):
            attributes[name] = getattr(node, name)
    if mappings.is_mapping(type(node)):  # Its sequences hold its keys, whose order is free.
        attributes = {name: each for name, each in attributes.items() if _is_simple(each)}
    if not attributes:
        return {}
    parts = list(_parts_of(one_level(node)[1].node_data()[1], 3))
    return {
        name: value
        for name, value in attributes.items()
        if any(_is_or_copies(part, value) for part in parts)
    }


def _is_simple(value: Any) -> bool:
    return type(value) in SCALAR_TYPES or isinstance(value, enum.Enum | pathlib.PurePath)


def _parts_of(static_data: Any, depth: int) -> Iterator[Any]:
    yield static_data
    if depth and isinstance(static_data, tuple | list | dict):
        for part in static_data.values() if isinstance(static_data, dict) else static_data:
            yield from _parts_of(part, depth - 1)


def _is_or_copies(part: Any, value: Any) -> bool:
    """Static data must be hashable, so a list usually goes into it as a tuple."""
    if type(part) is tuple and type(value) is list:
        return len(part) == len(value) and all(a is b for a, b in zip(part, value, strict=True))
    return part is value


def _owners_in_graph(name: str, node: Any, state: Any, seen: set[int]) -> Iterator[Owner]:
    """`state` is the node's part of `nnx.state`. An attribute that is not in it is static."""
    is_module = flax_versions.is_graph_class(type(node))
    if is_module:
        if id(node) in seen:
            return
        seen.add(id(node))
    has_attributes = is_module or dataclasses.is_dataclass(type(node))
    parts = {k if type(k) is str else key_text(k): part for k, part in state.items()}
    statics = {}
    for key, child in children_in_graph(node).items():
        if key in parts:
            if isinstance(parts[key], dict) and not _is_nnx_state(child):
                yield from _owners_in_graph(join(name, key), child, parts[key], seen)
        elif type(child) not in _NEVER_NODES and _holds_nodes(child, 8):
            if not flax_versions.is_variable(child):
                yield from _owners_in_graph(join(name, key), child, {}, seen)
        elif has_attributes:
            statics[key] = child
    yield Owner(name, node, statics, None)


def children_in_graph(node: Any) -> dict[str, Any]:
    """Returns the attributes or items of a part of an NNX object, by their keys as text."""
    if flax_versions.is_graph_class(type(node)):
        return {k: each for k, each in vars(node).items() if not k.startswith(_FLAX_BOOKKEEPING)}
    if isinstance(node, Mapping):
        return {key_text(mappings.lasting_key(key)): child for key, child in node.items()}
    if dataclasses.is_dataclass(type(node)):
        return {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
    return {key_text(key_of_entry(path[0])): child for path, child in one_level(node)[0] if path}


def _is_nnx_state(value: Any) -> bool:
    """An optimizer's moments are one, with as many parts as the model and no static value."""
    return derives_from(type(value), "flax", "State")


def _holds_nodes(value: Any, depth: int) -> bool:
    """Whether a value with no state of its own is, or holds, a module or a shared variable."""
    kind = type(value)
    if kind is dict or kind is list or kind is tuple:
        items = value.values() if kind is dict else value
        return depth > 0 and any(
            type(item) not in SCALAR_TYPES and _holds_nodes(item, depth - 1) for item in items
        )
    return flax_versions.is_graph_class(kind) or flax_versions.is_variable_class(kind)
