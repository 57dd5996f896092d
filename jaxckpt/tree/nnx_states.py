"""Takes the state out of an NNX object, and puts it back."""

import dataclasses
import functools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from jaxckpt import flax_versions
from jaxckpt.jax_versions import REF_CLASS
from jaxckpt.tree import mappings, nnx_walk
from jaxckpt.tree.key_paths import key_of_entry, one_level
from jaxckpt.tree.keys import key_text
from jaxckpt.tree.order import order_of_children
from jaxckpt.tree.sparse_arrays import is_sparse_class, sparse_notes
from jaxckpt.tree.stored_types import Kind, NotedDict, Notes


def state_of(owner: Any) -> Any:
    """Returns new variables: those of `nnx.state` are the object's own, and change with it."""
    ordinary = nnx_walk.ordinary_state(owner)
    if ordinary is not None:
        return jax.tree.map(lambda leaf: leaf, ordinary)
    state = jax.tree.map(lambda leaf: leaf, sys.modules["flax.nnx"].state(owner))
    return _by_key(getattr(state, "raw_mapping", state), owner)


def view_of(owner: Any) -> Any:
    """As `state_of`, but the variables may be the object's own."""
    ordinary = nnx_walk.ordinary_state(owner)
    return state_of(owner) if ordinary is None else ordinary


@dataclasses.dataclass(frozen=True)
class Added:
    """In a restored state: an attribute or item that training added, and the object lacks."""

    value: Any


def update(owner: Any, state: Any) -> None:
    additions = list(_additions(state, ()))
    flax_versions.update(owner, as_nnx_has_it(state, with_refs=False))
    for (*path, key), value in additions:
        parent = functools.reduce(_child, path, owner)
        if flax_versions.is_graph_class(type(parent)):
            setattr(parent, str(key), flax_versions.as_data(value))
        elif type(parent) is list:
            parent.extend([None] * (key + 1 - len(parent)))
            parent[key] = value
        elif isinstance(parent, Mapping):
            parent[key] = value  # type: ignore[index]
        else:
            setattr(parent, key, value)


def _additions(state: Mapping[Any, Any], path: tuple[Any, ...]) -> Iterator[tuple[Any, Any]]:
    for key, child in state.items():
        if type(child) is Added:
            yield (*path, key), child.value
        elif isinstance(child, dict):
            yield from _additions(child, (*path, key))


def _child(node: Any, key: Any) -> Any:
    has_items = isinstance(node, Mapping) or type(key) is int
    if has_items and not flax_versions.is_graph_class(type(node)):
        return node[key]
    return getattr(node, str(key))


def as_nnx_has_it(state: Mapping[Any, Any], *, with_refs: bool) -> dict[Any, Any]:
    """A Ref gets its value by itself, and cannot be written into itself."""
    positions = dict(state.notes.positions) if type(state) is NotedDict else {}
    return {
        int(positions.get(key_text(key), key)) if positions else key: (
            as_nnx_has_it(child, with_refs=with_refs) if isinstance(child, dict) else child
        )
        for key, child in state.items()
        if type(child) is not Added and (with_refs or not _is_ref(child))
    }


def _is_ref(value: Any) -> bool:
    raw = flax_versions.raw_value(value) if flax_versions.is_variable(value) else value
    return type(raw) is REF_CLASS


def _by_key(state: dict[Any, Any], node: Any) -> Any:
    """NNX numbers the values of a registered mapping, as JAX does. This gives them their keys."""
    kind: Kind = dict
    if flax_versions.is_graph_class(type(node)):
        children = vars(node)
    elif found := keyed(node):
        keys = {key_text(key): key for key in found.children}
        key_at = {position: keys[name] for name, position in found.positions}
        state = {key_at.get(str(at), str(at)): child for at, child in state.items()}
        kind = Notes(positions=found.positions)
        children = {key_text(key): child for key, child in found.children.items()}
    else:
        pairs, structure = one_level(node)
        if is_sparse_class(type(node)):
            kind = sparse_notes(node, dict)
        elif order := order_of_children(pairs, structure):
            kind = Notes(order=order)
        children = {key_text(key_of_entry(path[0])): child for path, child in pairs if path}
    return kind(
        (key, _by_key(child, children.get(key_text(key))) if type(child) is dict else child)
        for key, child in state.items()
    )


def keyed(node: Any) -> mappings.Keyed | None:
    """Only where each value is one child for JAX, and so for NNX."""
    if type(node) is dict or not mappings.is_mapping(type(node)):
        return None
    pairs, _ = one_level(node)
    is_leaf = any(not path for path, _ in pairs)  # JAX does not know this class.
    if is_leaf or mappings.names_its_keys(node, pairs):
        return None
    found = mappings.keyed(node)
    keys = {key_text(key) for key in found.children} if found else set()
    return found if found and all(n in keys and at.isdigit() for n, at in found.positions) else None
