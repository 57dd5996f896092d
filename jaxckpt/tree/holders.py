"""Objects that hold state, and are restored in place."""

import contextvars
import random
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from jaxckpt import flax_versions
from jaxckpt.arrays.kinds import is_array_class
from jaxckpt.jax_versions import REF_CLASS
from jaxckpt.tree import generators, nnx_states, tf_iterators
from jaxckpt.tree.libraries import derives_from
from jaxckpt.tree.stored_types import SCALAR_TYPES

Owner = TypeVar("Owner")


class Holder(NamedTuple):
    """How to take the state out of one class of objects, and put it back.

    `fixed` is what a checkpoint must share with a fresh object's state. A model's names never
    change; an optimizer may add entries as it runs; an iterator's state is its own affair.
    """

    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]
    fixed: Literal["names", "shapes", "nothing"]
    view: Callable[[Any], Any] | None = None
    """A cheaper `get`, whose result may change with the object."""

    def state_of(self, owner: Any) -> Any:
        """Returns a state that is to be taken apart at once. Use `get` for one to keep."""
        known = _known_states.get() or {}
        return known[id(owner)] if id(owner) in known else (self.view or self.get)(owner)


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


_registered: dict[type, Holder] = {}


def register(
    cls: type[Owner], get_state: Callable[[Owner], Any], set_state: Callable[[Owner, Any], object]
) -> None:
    """Lets states hold objects of a class, or of its subclasses. They are restored in place.

    Call it in each program that saves or restores them. A later call for the class replaces this
    one, and the nearest registered base class goes before all other ways to save an object.

    Args:
        cls: The class.
        get_state: From an object to its state, which is anything that can be saved.
        set_state: Takes an object and such a state, and changes the object. The state may have
            another size than the object's own.

    Raises:
        TypeError: `cls` is no class, or a plain container, scalar or array; or a function is none.

    Example:
        >>> import jaxckpt
        >>> class Reader:
        ...     row = 0
        ...     def seek(self, row):
        ...         self.row = row
        >>> jaxckpt.register(Reader, lambda reader: reader.row, Reader.seek)
        >>> reader = Reader()
        >>> reader.seek(40)
        >>> jaxckpt.save("reading", reader)
        >>> jaxckpt.load("reading", Reader()).row
        40
    """
    if not (isinstance(cls, type) and callable(get_state) and callable(set_state)):
        raise TypeError(
            f"register takes a class and two functions, not {cls!r}, {get_state!r} and "
            f"{set_state!r}."
        )
    if cls in (object, dict, list, tuple, *SCALAR_TYPES) or is_array_class(cls):
        raise TypeError(f"{cls.__name__} cannot be registered. Register a class of your own.")

    def set_in_place(owner: Owner, state: Any) -> None:
        result = set_state(owner, state)
        if result is not owner and isinstance(result, cls):
            raise TypeError("set_state must change the object, and it returned a new one.")

    _registered[cls] = Holder(get_state, set_in_place, "nothing")


def registered_holder(kind: type) -> Holder | None:
    return next((_registered[base] for base in kind.__mro__ if base in _registered), None)


NNX = Holder(nnx_states.state_of, nnx_states.update, "names", nnx_states.view_of)
# `ref[...]` would copy the array, commit it to its device, and fail under another mesh.
REF = Holder(lambda ref: ref._refs._buf, lambda ref, array: ref.__setitem__(..., array), "names")
_TF_ITERATOR = Holder(tf_iterators.position_of, tf_iterators.seek, "nothing")
_HAIKU_KEYS = Holder(
    lambda owner: owner.internal_state,
    lambda owner, state: owner.replace_internal_state(state),
    "nothing",
)
_NUMPY_GENERATOR = Holder(
    lambda owner: generators.state_of(owner.bit_generator),
    lambda owner, state: generators.set_state(owner.bit_generator, state),
    "nothing",
)
_BIT_GENERATOR = Holder(generators.state_of, generators.set_state, "nothing")
_SEED_SEQUENCE = Holder(generators.seeds_state, generators.set_seeds_state, "nothing")


def holder_of(kind: type) -> Holder | None:
    def has(*methods: str) -> bool:
        return all(callable(getattr(kind, method, None)) for method in methods)

    if holder := registered_holder(kind):
        return holder
    if flax_versions.is_graph_class(kind):
        return NNX
    if kind is REF_CLASS:
        return REF
    if tf_iterators.is_iterator_class(kind):
        return _TF_ITERATOR
    if derives_from(kind, "haiku", "PRNGSequence"):
        return _HAIKU_KEYS
    if issubclass(kind, np.random.Generator):
        return _NUMPY_GENERATOR
    if issubclass(kind, np.random.BitGenerator):
        return _BIT_GENERATOR
    if issubclass(kind, np.random.SeedSequence):
        return _SEED_SEQUENCE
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
