"""Opens one level of the containers that live state may hold, beyond the plain ones."""

import argparse
import collections
import copy
import dataclasses
import enum
import functools
import pathlib
import sys
import types
from collections.abc import Mapping
from typing import Any

import jax

from jaxckpt import flax_versions
from jaxckpt.errors import MismatchError
from jaxckpt.jax_versions import REF_CLASS
from jaxckpt.tree import mappings, named_values
from jaxckpt.tree.holders import NNX, REF, Holder, holder_of, registered_holder
from jaxckpt.tree.key_paths import key_of_entry, one_level
from jaxckpt.tree.levels import Build, Level, Opener
from jaxckpt.tree.order import order_of_children
from jaxckpt.tree.per_host import PerHost
from jaxckpt.tree.sparse_arrays import is_sparse_class, sparse_notes
from jaxckpt.tree.stored import Fields, Notes  # From there, as that makes pytrees of them.
from jaxckpt.tree.stored_types import Kind, class_of


def live_opener_for(value: Any) -> Opener | None:
    """How to open values of this one's class; None for a leaf."""
    kind = type(value)
    if isinstance(value, PerHost):
        return None
    if flax_versions.is_variable(value) and not registered_holder(kind):
        return _open_variable
    if holder := holder_of(kind):
        return functools.partial(_open_holder, holder)
    if isinstance(value, enum.Enum | pathlib.PurePath):
        return _open_named_value
    if kind is collections.deque:
        return _open_deque
    if (configs := sys.modules.get("ml_collections")) and isinstance(value, configs.ConfigDict):
        return _open_config
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return _open_named_tuple
    if not jax.tree_util.all_leaves([value]):
        if is_sparse_class(kind):
            return lambda array: _open_pytree(array)._replace(kind=sparse_notes(array, list))
        return _open_mapping if mappings.is_mapping(kind) else _open_pytree
    if dataclasses.is_dataclass(kind):
        return _open_dataclass
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return lambda namespace: _open_attributes(namespace, list(vars(namespace)))
    return _open_dict_subclass if isinstance(value, dict) else None


def _open_holder(holder: Holder, owner: Any) -> Level:
    state, is_held = holder.state_of(owner), holder not in (NNX, REF)
    return Level(None, (None,), [state], lambda _: owner, holder, is_held=is_held)


def _open_named_value(value: enum.Enum | pathlib.PurePath) -> Level:
    """An enum or a path is a wrapper around its text, so the text is the leaf that is stored."""

    def build(new: list[Any]) -> Any:
        if type(new[0]) is not str:  # As where an optional path was saved as None.
            return new[0]
        try:
            return named_values.from_text(type(value), new[0])
        except ValueError as error:
            raise MismatchError(f"The checkpoint does not fit the template: {error}.") from None

    return Level(None, (None,), [named_values.text_of(value)], build)


def _open_deque(items: collections.deque[Any]) -> Level:
    build: Build = functools.partial(collections.deque, maxlen=items.maxlen)
    return Level(list, range(len(items)), list(items), build)


def _open_named_tuple(record: Any) -> Level:
    return Level(Fields, record._fields, record, record._make)


def _open_dict_subclass(mapping: dict[Any, Any]) -> Level:
    keys = list(mapping)

    def build(children: list[Any]) -> Any:
        new = copy.copy(mapping)
        for key, child in zip(keys, children, strict=True):
            new[key] = child
        return new

    return Level(dict, keys, list(mapping.values()), build)


def _open_variable(variable: Any) -> Level:
    value = flax_versions.raw_value(variable)

    def build(new: list[Any]) -> Any:
        # `replace` would copy a Ref, which gets its new value later, in place.
        is_kept = new[0] is value and type(value) is REF_CLASS
        return variable if is_kept else variable.replace(new[0])

    return Level(None, (None,), [value], build, None, flax_versions.is_transient(variable))


def _open_config(config: Any) -> Level:
    keys = list(config.keys())

    def build(children: list[Any]) -> Any:
        new = type(config)(dict(zip(keys, children, strict=True)))
        return new.lock() if config.is_locked and not new.is_locked else new

    return Level(Fields, keys, [config[key] for key in keys], build)


def _open_dataclass(record: Any) -> Level:
    names = [field.name for field in dataclasses.fields(record) if hasattr(record, field.name)]
    return _open_attributes(record, names)


def _open_attributes(record: Any, names: list[str]) -> Level:
    def build(children: list[Any]) -> Any:
        new = copy.copy(record)
        for name, child in zip(names, children, strict=True):
            object.__setattr__(new, name, child)
        return new

    return Level(Fields, names, [getattr(record, name) for name in names], build)


def _open_mapping(mapping: Any) -> Level:
    pairs, structure = one_level(mapping)
    if mappings.names_its_keys(mapping, pairs) or (found := mappings.keyed(mapping)) is None:
        return _level_of(mapping, pairs, structure)
    notes = Notes(positions=found.positions)
    return Level(notes, list(found.children), list(found.children.values()), found.build)


def _open_pytree(node: Any) -> Level:
    return _level_of(node, *one_level(node))


def _level_of(node: Any, pairs: list[tuple[Any, Any]], structure: Any) -> Level:
    entries = [path[0] for path, _ in pairs]
    keys = [
        key if type(key) is str else mappings.lasting_key(key) for key in map(key_of_entry, entries)
    ]
    kind: Kind = Fields
    if isinstance(node, Mapping) or any(isinstance(e, jax.tree_util.DictKey) for e in entries):
        kind = dict
    elif keys and keys == list(range(len(keys))):
        kind = list
    if kind is not Fields and (order := order_of_children(pairs, structure)):
        kind = Notes(class_of(kind), order=order)
    return Level(
        kind, keys, [child for _, child in pairs], lambda new: jax.tree.unflatten(structure, new)
    )
