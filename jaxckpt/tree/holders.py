"""Objects that hold state, and are restored in place."""

import contextvars
import random
import sys
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import numpy as np


class Holder(NamedTuple):
    """How to take the state out of one class of objects, and put it back.

    `fixed` is what a checkpoint must share with a fresh object's state. A model's names never
    change; an optimizer may add entries as it runs; an iterator's state is its own affair.
    """

    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]
    fixed: Literal["names", "shapes", "nothing"]

    def state_of(self, owner: Any) -> Any:
        known = _known_states.get() or {}
        return known[id(owner)] if id(owner) in known else self.get(owner)


_known_states = contextvars.ContextVar[Mapping[int, Any] | None]("known_states", default=None)


def knowing(states: Mapping[int, Any]) -> contextvars.Context:
    """A context in which the objects with these `id`s are not asked for their state."""
    context = contextvars.copy_context()
    context.run(_known_states.set, states)
    return context


def _by_methods(getter: str, setter: str, fixed: Literal["names", "shapes", "nothing"]) -> Holder:
    return Holder(
        lambda owner: getattr(owner, getter)(),
        lambda owner, state: getattr(owner, setter)(state),
        fixed,
    )


def _nnx_state(owner: Any) -> Any:
    # New variables: those of `nnx.state` are the object's own, and change with it.
    return jax.tree.map(lambda leaf: leaf, sys.modules["flax.nnx"].state(owner))


def _nnx_update(owner: Any, state: Any) -> None:
    sys.modules["flax.nnx"].update(owner, state)


NNX = Holder(_nnx_state, _nnx_update, "names")
_NUMPY_GENERATOR = Holder(
    lambda owner: owner.bit_generator.state,
    lambda owner, state: setattr(owner.bit_generator, "state", state),
    "nothing",
)
_BIT_GENERATOR = Holder(
    lambda owner: owner.state, lambda owner, state: setattr(owner, "state", state), "nothing"
)


def holder_of(kind: type) -> Holder | None:
    def has(*methods: str) -> bool:
        return all(callable(getattr(kind, method, None)) for method in methods)

    nnx = sys.modules.get("flax.nnx")
    if nnx and issubclass(kind, nnx.Pytree):
        return NNX
    if issubclass(kind, np.random.Generator):
        return _NUMPY_GENERATOR
    if issubclass(kind, np.random.BitGenerator):
        return _BIT_GENERATOR
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return _by_methods("getstate", "setstate", "nothing")
    if has("state_dict", "load_state_dict"):
        is_model = has("named_parameters")
        return _by_methods("state_dict", "load_state_dict", "names" if is_model else "shapes")
    if has("get_state", "set_state"):
        return _by_methods("get_state", "set_state", "nothing")
    if has("to_dict", "load_dict"):
        return _by_methods("to_dict", "load_dict", "nothing")
    return None
