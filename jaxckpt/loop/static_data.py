"""Copies the parts of a pytree's static data that a program can change in place.

A field with `pytree_node=False` can hold a list that training appends to. A checkpoint stores such
values, so a capture must not share them with the live state.
"""

import argparse
import collections
import copy
import dataclasses
import operator
import random
import types
from typing import Any

import numpy as np

from jaxckpt.tree.libraries import derives_from

SMALL_ARRAY_BYTES = 64 << 10
"""A NumPy array up to this size is always copied."""
_DICTS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
_SCALARS = frozenset({type(None), bool, int, float, str})


def copied(value: Any) -> Any:
    """Returns the value itself if no part of it can change. A large array counts as a constant."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind is list:
        return [copied(item) for item in value]
    if kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_make")):
        items = [copied(item) for item in value]
        if all(map(operator.is_, items, value)):
            return value
        return getattr(kind, "_make", tuple)(items)
    if kind in _DICTS:
        mapping = value.copy()
        for key, item in value.items():
            mapping[key] = copied(item)
        return mapping
    if kind in (set, bytearray, collections.deque):
        return copy.copy(value)
    if kind is np.ndarray and value.nbytes <= SMALL_ARRAY_BYTES:
        return value.copy()
    if is_generator(kind):
        return copy.deepcopy(value)
    if not is_hashable(value):
        return _copied_record(value)
    return value


def is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def is_generator(kind: type) -> bool:
    """Tells whether the class is a random generator, whose state is small and quick to get."""
    generators = np.random.Generator | np.random.BitGenerator | np.random.RandomState
    return (
        issubclass(kind, generators | random.Random)
        or derives_from(kind, "haiku", "PRNGSequence")
        or derives_from(kind, "torch", "Generator")
    )


def _copied_record(value: Any) -> Any:
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        names = list(vars(value))
    elif dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    else:
        return value
    record = copy.copy(value)
    for name in names:
        object.__setattr__(record, name, copied(getattr(value, name)))
    return record
