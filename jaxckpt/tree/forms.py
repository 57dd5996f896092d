"""The form of a node: what a template must share with a checkpoint, unless training changed it."""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxckpt.arrays.kinds import describe
from jaxckpt.arrays.spec import ArraySpec
from jaxckpt.tree.flatten import Branch, Flat, Node
from jaxckpt.tree.keys import key_text
from jaxckpt.tree.stored_types import SCALAR_TYPES, class_of

_ORDERED_CLASSES = (dict, OrderedDict, Counter)


class ArrayForm(NamedTuple):
    """The form of an array. A typed key has that of its data."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Container(NamedTuple):
    """The form of a list, a tuple, a dict or an object with fields."""

    is_sequence: bool
    keys: Any
    dict_class: type | None = None
    """The class of a mapping, as training can change the order of a dict's keys."""


Form: TypeAlias = ArrayForm | Container | str
"""The texts are "None", "scalar" and "object"."""
Origin: TypeAlias = dict[str, Any]
"""A form as the manifest records it. Its `kind` is what `kind_of` gives."""


def unwrapped(node: Node) -> Node:
    """Returns what a variable or an object that is restored in place holds."""
    while isinstance(node, Branch) and node.level.kind is None:
        node = node.children[0]
    return node


def form_of(node: Node) -> Form:
    node = unwrapped(node)
    if isinstance(node, Branch):
        assert node.level.kind is not None
        return Container(class_of(node.level.kind) in (list, tuple), node.level.keys)
    return _form_of_value(node.value)


def _form_of_value(value: Any) -> Form:
    if type(value) in SCALAR_TYPES:
        return "None" if value is None else "scalar"
    spec = value if isinstance(value, ArraySpec) else describe(value)
    return ArrayForm(spec.shape, spec.dtype) if spec else "object"


def forms_in(flats: Iterable[Flat]) -> dict[str, Form]:
    """Returns the forms by name, except inside iterators and generators, where any form goes."""
    forms: dict[str, Form] = {}
    # This runs at every save, so arrays of one class, shape and dtype are looked at only once.
    array_classes: set[type] = {np.ndarray}
    known: dict[tuple[Any, Any], Form] = {}
    for flat in flats:
        for leaf in flat.leaves:
            value = leaf.value
            if leaf.held:
                continue
            if type(value) in array_classes:
                key = (value.shape, value.dtype)
                form = known.get(key)
                if form is None:
                    form = known[key] = _form_of_value(value)
            else:
                form = _form_of_value(value)
                if isinstance(value, jax.Array):
                    array_classes.add(type(value))
            forms[leaf.name] = form
        for branch in flat.branches:
            if branch.level.kind is dict:
                forms[branch.name] = Container(False, branch.level.keys, type(branch.value))
            elif branch.level.kind is not None:
                forms[branch.name] = form_of(branch)
    return forms


def kind_of(form: Form) -> str:
    if isinstance(form, Container):
        return "list" if form.is_sequence else "dict"
    return form if isinstance(form, str) else "array"


def origin_of(start: Form, now: Form, has_template: bool) -> Origin | None:
    """Returns what to record of the form at the start, or None if training has not changed it.

    Unless the start was a template, an array of another shape is another model's, if it did not
    begin empty. So is a dict that has lost keys.
    """
    origin: Origin = {"kind": kind_of(start)}
    is_other_kind = kind_of(start) != kind_of(now)
    if isinstance(start, ArrayForm):
        if isinstance(now, ArrayForm):
            has_grown = 0 in start.shape or (has_template and len(start.shape) == len(now.shape))
            if start.shape == now.shape or not has_grown:
                # Without the shape, it holds on another number of replicas too.
                return origin | {"dtype": start.dtype.name} if start.dtype != now.dtype else None
        return origin | {"dtype": start.dtype.name, "shape": start.shape}
    if not isinstance(start, Container):
        return origin if is_other_kind else None
    if start.is_sequence:
        if isinstance(now, Container) and now.is_sequence and len(now.keys) == len(start.keys):
            return None
        return origin | {"length": len(start.keys)}
    if isinstance(now, Container) and not is_other_kind:
        if _is_only_sorted(start, now):
            return None
        first_keys, keys = set(start.keys), set(now.keys)
        if has_template and not first_keys <= keys:
            origin["lost"] = [key_text(key) for key in start.keys if key not in keys]
        elif keys <= first_keys and not (keys == first_keys and _is_reordered(start, now)):
            return None
    return origin | {"keys": [key_text(key) for key in start.keys]}


def _is_only_sorted(start: Container, now: Container) -> bool:
    """`jit` and `jax.tree.map` sort the keys of a plain dict, which is no change of training's."""
    if now.dict_class is not dict:
        return False
    try:
        return bool(now.keys == sorted(start.keys))
    except TypeError:  # JAX cannot sort them either.
        return False


def _is_reordered(start: Container, now: Container) -> bool:
    if now.dict_class is not start.dict_class or now.dict_class not in _ORDERED_CLASSES:
        return False
    return list(now.keys) != list(start.keys)


def is_origin(origin: Origin, form: Form) -> bool:
    """Whether a template's form is the one that the run started with. Any dict is."""
    if origin.get("kind") != kind_of(form):
        return False
    if isinstance(form, ArrayForm):
        has_shape = origin.get("shape", form.shape) == form.shape
        return has_shape and origin.get("dtype") == form.dtype.name
    if isinstance(form, Container) and form.is_sequence:
        return bool(origin.get("length", len(form.keys)) == len(form.keys))
    return True
