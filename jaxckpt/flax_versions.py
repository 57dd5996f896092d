"""All that differs between the supported versions of Flax. It never imports Flax itself."""

import re
import sys
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

Path: TypeAlias = tuple[Any, ...]


def _named(name: str) -> Any:
    """None if NNX lacks it or is not in use. Not `getattr`: a name on its way out warns."""
    nnx = sys.modules.get("flax.nnx")
    return nnx and vars(nnx).get(name)


def is_graph_class(kind: type) -> bool:
    base = _named("Pytree") or _named("Object")
    return bool(base and issubclass(kind, base))


def is_graph_definition(kind: type) -> bool:
    """Whether it is what `nnx.split` gives beside the state, or a part of that."""
    return kind.__module__.startswith("flax.nnx.graph")


def is_variable(value: Any) -> bool:
    variable = _named("Variable")
    return bool(variable and isinstance(value, variable)) or _is_variable_state(value)


def _state_class() -> Any:
    """What `nnx.state` holds before Flax 0.11: it is no variable, but names the class of one."""
    found = _named("VariableState")
    return None if found is _named("Variable") else found


def _is_variable_state(value: Any) -> bool:
    return type(value) is _state_class()


def raw_value(variable: Any) -> Any:
    """Without the variable's hooks."""
    if hasattr(type(variable), "get_raw_value"):
        return variable.get_raw_value()
    return variable.value if _is_variable_state(variable) else variable.raw_value


def variable_class(variable: Any) -> Any:
    return variable.type if _is_variable_state(variable) else type(variable)


def is_transient(variable: Any) -> bool:
    """Whether it is a decode cache or a sown value, which a model has only at times."""
    return issubclass(variable_class(variable), (_named("Cache"), _named("Intermediate")))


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
