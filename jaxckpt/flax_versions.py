"""All that differs between the supported versions of Flax. It never imports Flax itself."""

import functools
import operator
import re
import sys
from collections.abc import Callable, Collection
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Path: TypeAlias = tuple[Any, ...]
Answer = TypeVar("Answer")


def _once_for_each_class(question: Callable[[Any], Answer]) -> Callable[[Any], Answer]:
    """A save asks these questions of every node."""
    return functools.lru_cache(maxsize=1024)(question)


def _named(name: str) -> Any:
    """None if NNX lacks it or is not in use. Not `getattr`: a name on its way out warns."""
    nnx = sys.modules.get("flax.nnx")
    return nnx and vars(nnx).get(name)


@_once_for_each_class
def is_graph_class(kind: type) -> bool:
    base = _named("Pytree") or _named("Object")
    return bool(base and issubclass(kind, base))


@_once_for_each_class
def lists_its_data(kind: Any) -> bool:
    """Whether it is an NNX class for which `data_attributes` works. Earlier Flax has none."""
    return (
        is_graph_class(kind)
        and hasattr(_named("graphlib"), "DataElem")
        and getattr(kind, "_pytree__is_pytree", False)
        and hasattr(kind, "_pytree__nodes")
        and hasattr(kind, "_pytree__has_int_keys")
        and kind._graph_node_flatten is _named("Pytree")._graph_node_flatten
    )


def data_attributes(node: Any) -> list[tuple[Any, Any]]:
    """Returns the attributes that `nnx.state` looks into, under the keys that it gives them."""
    is_data = node._pytree__nodes
    attributes = vars(node)
    pairs = [(name, attributes[name]) for name in is_data if is_data[name] and name in attributes]
    if node._pytree__has_int_keys:
        return [(_as_number(name), value) for name, value in pairs]
    return pairs


def _as_number(name: str) -> int | str:
    try:
        return int(name)
    except ValueError:
        return name


def is_state_class(kind: type) -> bool:
    return kind is _named("State")


def is_graph_definition(kind: type) -> bool:
    """Whether it is what `nnx.split` gives beside the state, or a part of that."""
    return kind.__module__.startswith("flax.nnx.graph")


def is_variable(value: Any) -> bool:
    variable = _named("Variable")
    return bool(variable and isinstance(value, variable)) or _is_variable_state(value)


@_once_for_each_class
def is_variable_class(kind: type) -> bool:
    variable = _named("Variable")
    return bool(variable and issubclass(kind, variable))


def _state_class() -> Any:
    """What `nnx.state` holds before Flax 0.11: it is no variable, but names the class of one."""
    found = _named("VariableState")
    return None if found is _named("Variable") else found


def _is_variable_state(value: Any) -> bool:
    return not is_variable_class(type(value)) and type(value) is _state_class()


def raw_value(variable: Any) -> Any:
    """Without the variable's hooks."""
    return _raw_value_getter(type(variable))(variable)


@_once_for_each_class
def _raw_value_getter(kind: Any) -> Any:
    if hasattr(kind, "get_raw_value"):
        return kind.get_raw_value
    return operator.attrgetter("value" if kind is _state_class() else "raw_value")


def variable_class(variable: Any) -> Any:
    return variable.type if _is_variable_state(variable) else type(variable)


def is_transient(variable: Any) -> bool:
    """Whether it is a decode cache or a sown value, which a model has only at times."""
    return _is_transient_class(variable_class(variable))


@_once_for_each_class
def _is_transient_class(kind: type) -> bool:
    return issubclass(kind, (_named("Cache"), _named("Intermediate")))


def is_sown(variable: Any) -> bool:
    return issubclass(variable_class(variable), _named("Intermediate"))


def as_data(value: Any) -> Any:
    """Marks a new attribute of a module as part of its state. Earlier NNX needs no mark."""
    mark = _named("data")
    return mark(value) if mark else value


def clone(module: Any) -> Any:
    """Returns a copy with variables of its own, which an earlier `nnx.clone` may share."""
    nnx = sys.modules["flax.nnx"]
    graph, state = nnx.split(module)
    return nnx.merge(graph, jax.tree.map(lambda leaf: leaf, state))


def update(owner: Any, state: Any) -> None:
    nnx = sys.modules["flax.nnx"]
    nnx.update(owner, state)
    # Before Flax 0.11 a stream counts with a `+=` that NumPy 1 refuses for its dtype.
    for _, node in nnx.iter_graph(owner) if _state_class() else ():
        if isinstance(node, nnx.RngCount) and isinstance(count := raw_value(node), np.ndarray):
            vars(node)["raw_value"] = jnp.asarray(count)


def duplicates(root: Any, only: Callable[[Path, Any], bool]) -> list[list[Path]]:
    """The paths to each module or variable that has several."""
    if find := _named("find_duplicates"):
        return list(find(root, only=only))
    graph = _named("graph")
    paths: dict[int, list[Path]] = {}

    def visit(node: Any, path: Path) -> None:
        if is_variable(node) or graph.is_graph_node(node):
            paths.setdefault(id(node), []).append(path)
            if is_variable(node) or len(paths[id(node)]) > 1:
                return
        if graph.is_node(node):
            for key, child in graph.get_node_impl(node).node_dict(node).items():
                visit(child, (*path, key))

    visit(root, ())
    return [each for each in paths.values() if len(each) > 1]


def changed_subtrees(differing: Collection[str], stored: Collection[str]) -> list[str]:
    """Where all those names lie, if Flax 0.11 accounts for every one of them.

    It took the model out of `nnx.Optimizer`, and gave each layer one random stream of its own in
    place of an `nnx.Rngs` that layers share. Those streams have no counterpart.
    """
    optimizers = {found[1] for name in stored if (found := re.match(r"(.*/|)opt_state/", name))}
    streams = [re.fullmatch(r"(.*rngs)/([^/]+/)?(?:key|count)", name) for name in differing]
    own = {found[1] for found in streams if found and not found[2]}
    shared = {found[1] for found in streams if found and found[2]}
    subtrees = sorted(f"{each}model" for each in optimizers) + sorted(own & shared)
    places = {
        next((each for each in subtrees if name.startswith(f"{each}/")), "") for name in differing
    }
    return [] if "" in places or not _named("Variable") else sorted(places)
