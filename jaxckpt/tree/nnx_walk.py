"""Finds the variables of an ordinary NNX object, several times as fast as `nnx.state` does.

`nnx.state` also builds a graph definition, which a checkpoint has no use for. An object is
*ordinary* if its data are modules, variables that each hold a JAX array, and plain containers, and
if none of those is shared. Any other object is left to `nnx.state`, which has the rules for it.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import jax

from jaxckpt import flax_versions
from jaxckpt.arrays.kinds import is_concrete_jax
from jaxckpt.tree.key_paths import one_level
from jaxckpt.tree.libraries import derives_from

_Items: TypeAlias = Callable[[Any], Iterable[tuple[Any, Any]]]


class _NotOrdinary(Exception):
    """The walk has met something that only `nnx.state` can judge."""


def ordinary_state(owner: Any) -> dict[Any, Any] | None:
    """Returns the object's own variables as `nnx.state` nests them; None if it is not ordinary."""
    if not flax_versions.lists_its_data(type(owner)):
        return None
    try:
        return _state_of(owner, set())
    except (_NotOrdinary, RecursionError):
        return None


def _state_of(node: Any, seen: set[int]) -> dict[Any, Any]:
    kind: Any = type(node)
    items = _items_function(kind)
    if items is None:
        raise _NotOrdinary
    if items is flax_versions.data_attributes:
        _note_once(node, seen)
    state = {}
    for key, child in items(node):
        if type(key) is not str and type(key) is not int:
            raise _NotOrdinary
        if flax_versions.is_variable_class(type(child)):
            _note_once(child, seen)
            if not is_concrete_jax(flax_versions.raw_value(child)):
                raise _NotOrdinary
            state[key] = child
        elif is_concrete_jax(child):
            state[key] = child
        elif child is not None:
            inner = _state_of(child, seen)
            if inner:
                state[key] = inner
    try:
        return {key: state[key] for key in sorted(state)}
    except TypeError:  # Numbers beside names.
        raise _NotOrdinary from None


def _note_once(node: Any, seen: set[int]) -> None:
    if id(node) in seen:
        raise _NotOrdinary
    seen.add(id(node))


@functools.lru_cache(maxsize=1024)
def _items_function(kind: Any) -> _Items | None:
    """Returns how to list the keys and children of a node of that class, if it is ordinary."""
    if kind is dict:
        return dict.items
    if kind is list or kind is tuple:
        return enumerate
    if flax_versions.lists_its_data(kind):
        return flax_versions.data_attributes
    if flax_versions.is_state_class(kind):
        return lambda state: state.raw_mapping.items()
    if derives_from(kind, "flax", "PytreeState"):  # NNX's bookkeeping, in every module.
        return lambda _: ()
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return _fields_of
    return None


def _fields_of(record: Any) -> Iterable[tuple[str, Any]]:
    """A named tuple may be registered with JAX under other keys, or with static fields."""
    pairs, _ = one_level(record)
    if not all(path and type(path[0]) is jax.tree_util.GetAttrKey for path, _ in pairs):
        raise _NotOrdinary
    return [(path[0].name, child) for path, child in pairs]
