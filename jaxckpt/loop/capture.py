"""Records a state cheaply, so that it can still be saved after the program has moved on.

Keeping the caller's object would not do: a dict or an NNX module that is updated in place would be
saved a step ahead. So a capture takes every container apart, and treats each leaf by its kind:

- A JAX array never changes, so a weak reference is enough. If the array has since been freed or
  donated, the capture is lost.
- A NumPy array or a PyTorch tensor is copied, and a generator or an iterator is asked for its
  state. Where that can be slow, it happens only within a `TimeBudget`.

This runs at every step, so it builds plain tuples, and does not use `tree.flatten`.
"""

import collections
import copy
import enum
import functools
import os
import types
import weakref
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxckpt import flax_versions, jax_versions
from jaxckpt.arrays.kinds import array_kind
from jaxckpt.devices.sending import alias
from jaxckpt.loop import static_data
from jaxckpt.loop.static_data import SMALL_ARRAY_BYTES, is_generator
from jaxckpt.tree import holders
from jaxckpt.tree.levels import opener_for
from jaxckpt.tree.libraries import derives_from
from jaxckpt.tree.per_host import PerHost

_SHARE_OF_THE_LOOP = 0.009
_HEAD_START_SECS = 0.05
"""A short loop has earned almost no time, but would not notice this much either."""
_BYTES_COPIED_PER_SEC = 2e9
_IMMUTABLE_PACKAGES = ("builtins", "functools", "jax", "jaxlib", "flax", "optax", "jaxckpt")
"""Their objects that are not containers are functions, dtypes and other constants."""

Node: TypeAlias = Any
"""A weak reference to a JAX array, a dict of nodes, a tuple `(rebuild, details, children)`, or else
the value itself."""

_EMPTY_SLOT = object()
_flatten_one_level: Any = jax.tree_util.default_registry.flatten_one_level


class CaptureLost(Exception):
    """The values are no longer at hand. The text says why, as a clause."""


class Rebuilt(NamedTuple):
    """A copy of a captured tree."""

    tree: Any
    held_states: dict[int, Any]
    """For `holders.knowing`. The tree has the live iterators, as those cannot be copied."""


class TimeBudget:
    """Lets the slow parts of captures take just under 1% of the loop's time."""

    def __init__(self) -> None:
        self._credit_secs = _HEAD_START_SECS
        self._earned_at = perf_counter()
        self._spent_secs = 0.0
        self._expected_secs = 0.0

    def begin_capture(self) -> None:
        self._spent_secs = 0.0

    def spend(self, work: Callable[[], Any], size: int = 0) -> Any:
        """Returns `work()`, which copies about `size` bytes, or raises `CaptureLost`."""
        started = perf_counter()
        if not self._spent_secs:
            earned = (started - self._earned_at) * _SHARE_OF_THE_LOOP
            self._credit_secs = min(self._credit_secs, _HEAD_START_SECS) + earned
            self._earned_at = started
        # Half a capture is of no use, so one starts only if the credit covers what the previous one
        # took. Full credit always allows a new try, as that one may have been slow by chance.
        expected = min(self._expected_secs, _HEAD_START_SECS)
        needed = max(expected, self._spent_secs + size / _BYTES_COPIED_PER_SEC)
        if needed - self._spent_secs > self._credit_secs:
            self._expected_secs = needed
            raise CaptureLost("copying its NumPy arrays or iterators at each step takes too long")
        try:
            return work()
        finally:
            secs = perf_counter() - started
            self._spent_secs += secs
            self._credit_secs -= secs

    def end_capture(self) -> None:
        self._expected_secs = self._spent_secs


class Capturer:
    """Captures one tree after another, and remembers how to treat each class.

    Args:
        budget: For large NumPy arrays, iterators and the like.
        allow_pickle: Unknown objects will be pickled, so they must be copied too.
        holds_small_arrays: Keep small JAX arrays alive. A metric is often made just for the call.
    """

    def __init__(
        self, budget: TimeBudget, *, allow_pickle: bool = False, holds_small_arrays: bool = False
    ) -> None:
        self._budget = budget
        self._allow_pickle = allow_pickle
        self._holds_small_arrays = holds_small_arrays
        self._method_for = _ByClass(self._choose_method)
        self._method_for.update({dict: self._dict, list: self._sequence, tuple: self._sequence})
        self._seen: dict[int, tuple[Any, Node]] = {}

    def capture(self, tree: Any) -> Node:
        """Never raises: a tree that cannot be captured gives a node whose `rebuild` does."""
        self._budget.begin_capture()
        try:
            node = self._method_for[type(tree)](tree)
        except CaptureLost as reason:
            return lost(str(reason))
        except Exception as error:  # It must not end a loop in which no save is due.
            return lost(f"reading it raised {error!r}")
        finally:
            self._seen.clear()
        self._budget.end_capture()
        return node

    def _choose_method(self, value: Any) -> Callable[[Any], Node]:
        """The order is that of `tree.containers`, so that a save opens the copy in the same way."""
        kind = type(value)
        if array_kind(value) == "jax":
            return self._small_or_weak if self._holds_small_arrays else weakref.ref
        if isinstance(value, np.ndarray | np.void):
            return self._numpy_array
        if array_kind(value) == "torch":
            return self._tensor
        if array_kind(value) or isinstance(value, enum.Enum | os.PathLike):
            return _constant
        if derives_from(kind, "flax", "PytreeState"):  # NNX's bookkeeping, in every module.
            return _constant
        if isinstance(value, PerHost):  # A save takes it for a leaf, but its value can change.
            return self._pytree
        if kind is collections.deque and not holders.registered_holder(kind):
            return self._deque
        if opener_for(value) is None:
            return self._method_for_leaf(kind)
        holder = holders.holder_of(kind)
        if holder is holders.REF:
            return _ref
        is_variable = flax_versions.is_variable(value) and not holders.registered_holder(kind)
        if holder is holders.NNX or is_variable:
            return functools.partial(self._object, _layout_of(kind))
        if holder:
            return functools.partial(self._stateful, holder, is_generator(kind))
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return self._named_tuple
        if not jax.tree_util.all_leaves([value]):
            _, static = _flatten_one_level(value)
            if static_data.copied(static) is not static:
                return self._pytree_with_mutable_data
            return self._pytree
        if isinstance(value, dict):
            return functools.partial(self._dict_subclass, _layout_of(kind))
        return functools.partial(self._object, _layout_of(kind))

    def _method_for_leaf(self, kind: type) -> Callable[[Any], Node]:
        if kind is weakref.ref:  # It must not be taken for one of ours.
            return lambda reference: (_rebuild_constant, reference, ())
        if kind in (set, bytearray):
            return copy.copy
        if self._allow_pickle and kind.__module__.partition(".")[0] not in _IMMUTABLE_PACKAGES:
            return lambda value: self._budget.spend(lambda: copy.deepcopy(value))
        return _constant

    def _dict(self, mapping: dict[Any, Any]) -> Node:
        method_for, children = self._method_for, mapping.copy()
        for key, child in mapping.items():
            children[key] = method_for[type(child)](child)
        return children

    def _captured_in_place(self, children: dict[Any, Any]) -> dict[Any, Node]:
        method_for = self._method_for
        for key, child in children.items():
            method = method_for[type(child)]
            if method is not _constant:  # Most attributes of a module are, so spare the call.
                children[key] = method(child)
        return children

    def _each(self, values: Any) -> list[Node]:
        method_for, children = self._method_for, []
        for child in values:  # Before Python 3.12, this is faster than a comprehension.
            children.append(method_for[type(child)](child))
        return children

    def _sequence(self, items: Any) -> Node:
        return _rebuild_by_calling, type(items), self._each(items)

    def _named_tuple(self, record: Any) -> Node:
        return _rebuild_by_calling, record._make, self._each(record)

    def _deque(self, items: collections.deque[Any]) -> Node:
        make: Callable[..., Any] = functools.partial(collections.deque, maxlen=items.maxlen)
        return _rebuild_by_calling, make, self._each(items)

    def _pytree(self, node: Any) -> Node:
        children, static = _flatten_one_level(node)
        if not static_data.is_hashable(static):  # This is far quicker than looking at each part.
            static = static_data.copied(static)
        return _rebuild_pytree, (type(node), static), self._each(children)

    def _pytree_with_mutable_data(self, node: Any) -> Node:
        children, static = _flatten_one_level(node)
        return _rebuild_pytree, (type(node), static_data.copied(static)), self._each(children)

    def _object(self, layout: "_Layout", owner: Any) -> Node:
        """For NNX objects and variables, dataclasses and namespaces, which can be shared."""
        seen = self._seen.get(id(owner))
        if seen:
            return seen[1]
        has_dict, slots = layout
        attributes = owner.__dict__.copy() if has_dict else {}
        for name in slots:
            attributes[name] = getattr(owner, name, _EMPTY_SLOT)
        node = _rebuild_object, type(owner), attributes
        self._seen[id(owner)] = owner, node  # First, as an attribute may lead back to it.
        self._captured_in_place(attributes)
        return node

    def _dict_subclass(self, layout: "_Layout", mapping: Any) -> Node:
        parts = [self._object(layout, mapping), self._captured_in_place(dict(mapping))]
        return _rebuild_by_calling, _filled_with_items, parts

    def _stateful(self, holder: holders.Holder, is_quick: bool, owner: Any) -> Node:
        if is_quick:
            return _rebuild_stateful, owner, self._each([holder.get(owner)])
        state = self._budget.spend(lambda: holder.get(owner))
        return _rebuild_stateful, owner, self._each([state])

    def _numpy_array(self, array: Any) -> Node:
        if array.nbytes <= SMALL_ARRAY_BYTES:
            return array.copy()
        if _is_read_only(array):
            return _rebuild_read_only, weakref.ref(array), ()
        return self._budget.spend(array.copy, array.nbytes)

    def _tensor(self, tensor: Any) -> Node:
        if tensor.nbytes <= SMALL_ARRAY_BYTES:
            return tensor.detach().clone()
        return self._budget.spend(tensor.detach().clone, tensor.nbytes)

    def _small_or_weak(self, array: jax.Array) -> Node:
        if array.size * array.dtype.itemsize <= SMALL_ARRAY_BYTES:
            return _rebuild_held_array, array, ()
        return weakref.ref(array)


class _ByClass(dict[type, Callable[[Any], Node]]):
    """A method for each class, which is chosen when the first value of that class comes."""

    def __init__(self, choose: Callable[[Any], Callable[[Any], Node]]) -> None:
        self._choose = choose

    def __missing__(self, kind: type) -> Callable[[Any], Node]:
        def choose_and_call(value: Any) -> Node:
            self[kind] = self._choose(value)
            return self[kind](value)

        return choose_and_call


def lost(reason: str) -> Node:
    """A capture that cannot be rebuilt."""
    return _rebuild_lost, reason, ()


def rebuild(node: Node) -> Rebuilt:
    """Raises `CaptureLost` unless every value is as it was when it was captured."""
    rebuilder = _Rebuilder()
    try:
        return Rebuilt(rebuilder.value_of(node), rebuilder.held_states)
    except CaptureLost:
        raise
    except Exception as error:  # A class may refuse to be built from its parts.
        raise CaptureLost(f"copying it raised {error!r}") from error


class _Rebuilder:
    """What the nodes of one capture share while they are rebuilt."""

    def __init__(self) -> None:
        self.held_states: dict[int, Any] = {}
        self.objects: dict[int, Any] = {}
        """By the `id` of their nodes' attributes."""

    def value_of(self, node: Node) -> Any:
        if type(node) is weakref.ref:
            return _alive(node())
        if type(node) is dict:
            return {key: self.value_of(child) for key, child in node.items()}
        if type(node) is tuple:
            rebuild_node, details, children = node
            return rebuild_node(self, details, children)
        return node

    def values_of(self, nodes: list[Node]) -> list[Any]:
        return [self.value_of(node) for node in nodes]


def _rebuild_by_calling(
    rebuilder: _Rebuilder, make: Callable[[list[Any]], Any], children: list[Node]
) -> Any:
    return make(rebuilder.values_of(children))


def _rebuild_pytree(rebuilder: _Rebuilder, details: tuple[type, Any], children: list[Node]) -> Any:
    return jax_versions.pytree_from(*details, rebuilder.values_of(children))


def _rebuild_object(rebuilder: _Rebuilder, kind: Any, attributes: dict[str, Node]) -> Any:
    if id(attributes) not in rebuilder.objects:
        new = rebuilder.objects[id(attributes)] = kind.__new__(kind)
        for name, node in attributes.items():
            if node is not _EMPTY_SLOT:
                object.__setattr__(new, name, rebuilder.value_of(node))
    return rebuilder.objects[id(attributes)]


def _filled_with_items(parts: list[Any]) -> Any:
    mapping, items = parts
    for key, value in items.items():
        mapping[key] = value
    return mapping


def _rebuild_stateful(rebuilder: _Rebuilder, owner: Any, children: list[Node]) -> Any:
    rebuilder.held_states[id(owner)] = rebuilder.value_of(children[0])
    return owner


def _rebuild_constant(rebuilder: _Rebuilder, value: Any, children: object) -> Any:
    return value


def _rebuild_held_array(rebuilder: _Rebuilder, array: jax.Array, children: object) -> Any:
    return _alive(array)


def _rebuild_ref(rebuilder: _Rebuilder, details: tuple[list[Any], Any], children: object) -> Any:
    arrays, _ = details
    return _alive(arrays[0] if arrays else None)


def _rebuild_read_only(rebuilder: _Rebuilder, reference: Any, children: object) -> Any:
    array = reference()
    if array is None or not _is_read_only(array):
        raise CaptureLost("one of its NumPy arrays has been freed or changed since")
    return array


def _rebuild_lost(rebuilder: _Rebuilder, reason: str, children: object) -> Any:
    raise CaptureLost(reason)


def _alive(array: Any) -> Any:
    if array is None or array.is_deleted():
        raise CaptureLost("one of its arrays has been freed or donated since")
    return array


def _constant(value: Any) -> Node:
    return value


def _ref(ref: Any) -> Node:
    """A write gives a `Ref`'s array object new values, so that object is no record of the old."""
    arrays = [alias(holders.REF.get(ref))]
    return _rebuild_ref, (arrays, weakref.ref(ref, lambda _: arrays.clear())), ()


def _is_read_only(array: Any) -> bool:
    """Whether the array and all that it is a view of refuse writes, as a JAX array's view does."""
    while isinstance(array, np.ndarray):
        if array.flags.writeable:
            return False
        array = array.base
    return array is None or type(array) is bytes or getattr(array, "readonly", False)


class _Layout(NamedTuple):
    """Where the objects of one class keep their attributes."""

    has_dict: bool
    slots: tuple[str, ...]


def _layout_of(kind: type) -> _Layout:
    # Ask the class: an NNX variable answers for `__dict__` with that of its value.
    has_dict = any("__dict__" in vars(base) for base in kind.__mro__)
    members = (member for base in kind.__mro__ for member in vars(base).values())
    slots = (each.__name__ for each in members if isinstance(each, types.MemberDescriptorType))
    return _Layout(has_dict, tuple(name for name in slots if not name.startswith("__")))
