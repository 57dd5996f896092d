"""Turns a static value into plain values for the manifest, and back.

A static value is one that is no leaf: a static field of a pytree, or a plain attribute of an NNX
module. Scalars, lists, tuples and dicts are stored as themselves. All else that can be stored is a
`Fields` with a `tag`. A *record* is an object with named fields, such as a config dataclass.

Of a function only the name is stored, which shows if training has put another in its place.
A secret, such as a config's `hf_token`, is stored as `REDACTED`, and stays the template's.
"""

import argparse
import collections
import copy
import dataclasses
import enum
import functools
import pathlib
import re
import types
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xxhash

from jaxckpt import flax_versions
from jaxckpt.arrays.dtypes import dtype_named, holds_numbers, in_native_order
from jaxckpt.redaction import REDACTED, redact, redact_text
from jaxckpt.text import shown
from jaxckpt.tree import named_values, tf_iterators
from jaxckpt.tree.holders import holder_of
from jaxckpt.tree.keys import join, plain_key
from jaxckpt.tree.libraries import derives_from
from jaxckpt.tree.stored_types import SCALAR_TYPES, Fields

UNSTORABLE = object()
"""What `encode` gives for a class, a mesh, a lock or any other piece of the program."""
SMALL = 1024
"""A value of more items is only compared, by its digest, unless training has changed it."""
LARGE = 4_000_000
"""The most items of changed values that one checkpoint stores."""

_MODE = re.compile(
    r"(^|_)(deterministic|running_average|decode|inference|train(ing)?|eval(uating)?|test(ing)?)"
    r"(_mode)?$"
)
_MOST_SETTINGS = 256
_MAX_DEPTH = 16
_BYTES_PER_ITEM = 8
_PLAIN = SCALAR_TYPES - {str, bytes}
_SETS: dict[str, type] = {"set": set, "frozenset": frozenset}


class CannotDecode(Exception):
    """A stored static value cannot be brought back. The text says why."""


def tag_of(stored: Any) -> str | None:
    return stored.get("tag") if type(stored) is Fields else None


def is_same(one: Any, other: Any) -> bool:
    """Compares two stored values. NaN equals NaN."""
    return bool(one == other) or repr(one) == repr(other)


def different_fields(
    owner: str, old: dict[str, Any], new: dict[str, Any]
) -> Iterator[tuple[str, Any]]:
    """Compares the stored static values of one object. Yields each name with its new value.

    Each field of a record counts by itself, so that the others stay the template's.
    """
    for field in old.keys() | new.keys():
        name = join(owner, field)
        if field not in old or field not in new:
            yield name, new.get(field, UNSTORABLE)
        elif tag_of(old[field]) == tag_of(new[field]) == "record":
            yield from different_fields(name, old[field]["fields"], new[field]["fields"])
        elif not is_same(old[field], new[field]):
            yield name, new[field]


def is_mode(attribute: str, stored: Any) -> bool:
    """Whether it is a flag that switches a model between training and evaluation."""
    return (stored is None or type(stored) is bool) and bool(_MODE.search(attribute))


class Encoder:
    """Encodes static values. One that several modules share is encoded once."""

    def __init__(self, limit: int = SMALL) -> None:
        self.size = 0
        """The items of the value that was encoded last."""
        self._limit = limit
        self._known: dict[tuple[str, Any], tuple[Any, Any]] = {}

    def encode(self, name: str, value: Any) -> Any:
        """Returns the stored value, its digest if it is over the limit, or `UNSTORABLE`."""
        kind = type(value)
        if kind is bool or kind is float or value is None:
            return value
        # Each layer has its own tuple for a shape that many of them share.
        is_shape = kind is tuple and set(map(type, value)) == {int}
        key = (name, value if is_shape else id(value))
        if key not in self._known:  # It holds the value too, so that no other takes its id.
            self._known[key] = value, self._whole(name, value, 0)
        return self._known[key][1]

    def _whole(self, name: str, value: Any, depth: int) -> Any:
        self.size = 0
        try:
            stored = self._part(value, depth)
            if tag_of(stored) in ("record", "digest", "function"):
                return stored
            if self.size > self._limit:
                return self._in_short(name, value, stored, depth)
            # A vocabulary may well have the word "password".
            is_vocabulary = type(stored) is dict and set(map(type, stored.values())) == {int}
            public = value if is_vocabulary else redact(value, name)
            if public is value:
                return stored
            self.size = 0
            return self._part(public, depth)
        except Exception:  # Also from the value's own methods: a static value never fails a save.
            return UNSTORABLE

    def _in_short(self, name: str, value: Any, stored: Any, depth: int) -> Any:
        """A dict of settings is shortened entry by entry, as one may change beside a table."""
        size = self.size
        if type(stored) is dict and len(stored) <= _MOST_SETTINGS and all(map(_is_text, stored)):
            entries = value.items()
            short = {key: self._whole(f"{name}.{key}", each, depth + 1) for key, each in entries}
            self.size = size
            return {key: each for key, each in short.items() if each is not UNSTORABLE}
        text = repr(stored).encode(errors="backslashreplace")
        return _digest(text, is_table=type(stored) not in (str, bytes))

    def _part(self, value: Any, depth: int) -> Any:
        kind = type(value)
        self.size += 1
        if depth > _MAX_DEPTH or self.size > 4 * LARGE:
            raise ValueError("The value is too large, or contains itself.")
        if kind in _PLAIN:
            return value
        if kind is str or kind is bytes:
            self.size += len(value) // _BYTES_PER_ITEM
            return value
        if kind is types.FunctionType:
            return Fields(tag="function", of=value.__name__)
        if kind is list or kind is tuple:
            return kind(self._items(value, depth))
        if isinstance(value, enum.Enum | pathlib.PurePath):
            text = redact_text(named_values.text_of(value))
            return Fields(tag="named", of=named_values.class_name(kind), text=text)
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            return self._array(value)
        if isinstance(value, np.dtype | type):
            return _dtype(value)
        if kind is set or kind is frozenset:
            return Fields(tag=kind.__name__, of=sorted(self._items(value, depth), key=repr))
        if kind is collections.deque:
            return Fields(tag="deque", of=self._items(value, depth), maxlen=value.maxlen)
        if kind is collections.OrderedDict:
            return Fields(tag="ordered", of=self._items(value.items(), depth))
        fields = fields_of(value)
        if fields is not None and not flax_versions.is_graph_definition(kind):
            return self._record(kind, fields, depth)
        if isinstance(value, Mapping):
            keys = [plain_key(key) for key in value]
            return dict(zip(keys, self._items(value.values(), depth), strict=True))
        holder = holder_of(kind)
        if holder and holder.fixed == "nothing" and not tf_iterators.is_iterator_class(kind):
            return Fields(tag="state", of=self._part(holder.state_of(value), depth + 1))
        if callable(value):  # Such as `jax.nn.relu`, or a method. Without a name, this raises.
            return Fields(tag="function", of=str(value.__name__))
        raise TypeError("The value is part of the program.")

    def _items(self, items: Any, depth: int) -> list[Any]:
        if set(map(type, items)) <= _PLAIN:
            self.size += len(items)
            return list(items)
        return [self._part(item, depth + 1) for item in items]

    def _array(self, array: Any) -> Any:
        if not holds_numbers(array.dtype):
            raise TypeError("The array holds no numbers.")
        kind = "scalar" if isinstance(array, np.generic) else "numpy"
        if isinstance(array, jax.Array):
            kind, array = "jax", jax.device_get(array)  # That passes a transfer guard.
        values = np.asarray(array, in_native_order(array.dtype), order="C")
        self.size += values.nbytes // _BYTES_PER_ITEM
        if values.nbytes // _BYTES_PER_ITEM > self._limit:
            return _digest(values.reshape(-1).view(np.uint8), is_table=True)
        dtype, shape = values.dtype.name, values.shape
        return Fields(tag="array", kind=kind, dtype=dtype, shape=shape, data=values.tobytes())

    def _record(self, kind: type, fields: dict[str, Any], depth: int) -> Fields:
        """A field that cannot be stored is left out, and does not spoil the others."""
        stored, size = {}, self.size
        for name, value in fields.items():
            if size > 4 * LARGE:
                raise ValueError("The value is too large.")
            part = self._whole(name, value, depth + 1)
            size += self.size
            if part is not UNSTORABLE:
                stored[name] = part
        self.size = size
        return Fields(tag="record", of=named_values.class_name(kind), fields=stored)


def fields_of(value: Any) -> dict[str, Any] | None:
    """Returns the fields of a record, or None if the value is no record."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if dataclasses.is_dataclass(type(value)):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return dict(vars(value))
    if derives_from(type(value), "ml_collections", "ConfigDict"):
        return dict(value.items())
    return None


def with_fields(record: Any, fields: dict[str, Any]) -> Any:
    """Returns a copy of a record, with those fields replaced."""
    if isinstance(record, tuple):
        return record._replace(**fields)  # type: ignore[attr-defined]
    if derives_from(type(record), "ml_collections", "ConfigDict"):
        return type(record)(dict(record.items()) | fields)
    new = copy.copy(record)
    for name, value in fields.items():
        object.__setattr__(new, name, value)
    return new


def new_record(kind: Any, fields: dict[str, Any]) -> Any:
    """Makes a record without running its `__init__`, which has done its work already."""
    if kind is argparse.Namespace or kind is types.SimpleNamespace:
        return kind(**fields)
    if derives_from(kind, "ml_collections", "ConfigDict"):
        return kind(fields)
    if issubclass(kind, tuple) and set(getattr(kind, "_fields", ())) == set(fields):
        return kind._make(fields[name] for name in kind._fields)
    if dataclasses.is_dataclass(kind) and {f.name for f in dataclasses.fields(kind)} <= set(fields):
        record: Any = object.__new__(kind)  # type: ignore[arg-type]
        for name, value in fields.items():
            object.__setattr__(record, name, value)
        return record
    raise CannotDecode(f"a {kind.__name__} cannot be made from the saved values alone")


class Decoder:
    """Brings static values back. It changes no object: it lists the changes in `effects`."""

    def __init__(self, classes: named_values.LoadedClasses) -> None:
        self.effects: list[Callable[[], object]] = []
        self._classes = classes

    def decode(self, stored: Any, like: Any = None) -> Any:
        """`like` is the template's value, which lends its class and what could not be stored."""
        try:
            return self._decode(stored, like)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise CannotDecode(str(error)) from error

    def _decode(self, stored: Any, like: Any) -> Any:
        kind = type(stored)
        if kind is str and (stored == REDACTED or (REDACTED in stored and type(like) is str)):
            return like
        if kind in SCALAR_TYPES:
            return stored
        if kind is Fields:
            return self._tagged(stored, like)
        if kind is dict:
            return self._mapping(stored, like)
        likes = list(like) if isinstance(like, list | tuple) else []
        likes += [None] * (len(stored) - len(likes))
        return kind(self._decode(*pair) for pair in zip(stored, likes, strict=False))

    def _mapping(self, stored: dict[Any, Any], like: Any) -> Any:
        if not isinstance(like, Mapping):
            like = {}
        items = {key: self._decode(value, like.get(key)) for key, value in stored.items()}
        if not isinstance(like, MutableMapping):
            return type(like)(items)
        new = copy.copy(like)  # It keeps a defaultdict's factory.
        new.clear()
        new.update(items)
        return new

    def _tagged(self, stored: Fields, like: Any) -> Any:
        match stored["tag"]:
            case "named" if REDACTED in stored["text"]:
                return like
            case "named":
                return named_values.from_text(self._class(stored["of"], like), stored["text"])
            case "array":
                values = array_in(stored)
                if stored["kind"] == "jax":
                    return jnp.asarray(values)
                return values[()] if stored["kind"] == "scalar" else values.copy()
            case "dtype":
                return _dtype_in(stored)
            case "set" | "frozenset":
                return _SETS[stored["tag"]](self._decode(stored["of"], None))
            case "deque":
                return collections.deque(self._decode(stored["of"], None), stored["maxlen"])
            case "function":
                if getattr(like, "__name__", None) != stored["of"]:
                    raise CannotDecode(f"the template lacks the function {shown(stored['of'])}")
                return like
            case "ordered":
                pairs = list(like.items()) if isinstance(like, Mapping) else None
                return collections.OrderedDict(self._decode(stored["of"], pairs))
            case "record":
                return self._record(stored, like)
            case "state":
                holder = holder_of(type(like))
                if holder is None:
                    raise CannotDecode("it is an object's state, and the template has no object")
                state = self._decode(stored["of"], holder.get(like))
                self.effects.append(functools.partial(holder.set, like, state))
                return like
        raise CannotDecode("it was too large to store")

    def _record(self, stored: Fields, like: Any) -> Any:
        kind = self._class(stored["of"], like)
        likes = fields_of(like) if type(like) is kind else None
        fields = {
            name: self._decode(value, (likes or {}).get(name))
            for name, value in stored["fields"].items()
        }
        return new_record(kind, fields) if likes is None else with_fields(like, fields)

    def _class(self, name: str, like: Any) -> type:
        """The template's class goes first: it may have moved to another module."""
        if named_values.class_name(type(like)).rpartition(":")[2] == name.rpartition(":")[2]:
            return type(like)
        kind = self._classes.find(name)
        if kind is None:
            raise CannotDecode(f"this program has not defined its class, {name}")
        return kind


def array_in(stored: Fields) -> np.ndarray[Any, Any]:
    return np.frombuffer(stored["data"], dtype_named(stored["dtype"])).reshape(stored["shape"])


def _is_text(key: Any) -> bool:
    return type(key) is str


def _digest(data: Any, *, is_table: bool) -> Fields:
    return Fields(tag="digest", of=xxhash.xxh3_128_hexdigest(data), is_table=is_table)


def _dtype(value: Any) -> Fields:
    if isinstance(value, np.dtype):
        library = "dtype"
    elif issubclass(value, np.generic):
        library = "numpy"
    elif type(value) is type(jnp.float32):
        library = "jax"
    else:
        raise TypeError("A class is part of the program.")
    return Fields(tag="dtype", of=np.dtype(value).name, library=library)


def _dtype_in(stored: Fields) -> Any:
    dtype = dtype_named(stored["of"])
    if dtype is None:
        raise CannotDecode(f"the dtype {stored['of']} is unknown here")
    if stored["library"] == "jax":
        return getattr(jnp, dtype.name)
    return dtype.type if stored["library"] == "numpy" else dtype
