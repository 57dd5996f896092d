"""Stored trees as strict JSON, exactly.

None, booleans, text, small integers, finite floats and dicts with text keys are themselves. All
else is a JSON list that starts with a tag.
"""

import base64
import contextlib
import functools
import json
import math
import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxckpt.arrays.dtypes import dtype_named, holds_numbers, stand_in
from jaxckpt.arrays.spec import ArraySpec, SpecMembers
from jaxckpt.errors import CorruptError, UnsupportedError
from jaxckpt.gc_pause import collection_paused
from jaxckpt.limits import MAX_DEPTH, MAX_LEAVES, MAX_MANIFEST_BYTES
from jaxckpt.tree.stored_types import (
    SCALAR_TYPES,
    Fields,
    HostValues,
    NotedDict,
    NotedList,
    Notes,
    Opaque,
)

_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, struct.error)
_MOST_VALUES = 16 * MAX_LEAVES
_SCALAR_TAGS = ("int", "float", "complex", "bytes", "str")
_EXACT_INTEGERS = 1 << 53
_SEQUENCE_TAGS: dict[type, str] = {list: "list", tuple: "tuple", HostValues: "hosts"}
_SEQUENCES = {tag: kind for kind, tag in _SEQUENCE_TAGS.items()}
_MAPPINGS: dict[str, type] = {"dict": dict, "fields": Fields}
_KINDS = ("numpy", "scalar", "jax", "torch")


def text_of(document: Any) -> bytes:
    with collection_paused():
        return json.dumps(
            document, separators=(",", ":"), allow_nan=False, check_circular=False
        ).encode()


def within_limits(data: bytes, where: object) -> bytes:
    if len(data) > MAX_MANIFEST_BYTES:
        raise UnsupportedError(
            f"{where} has {len(data):,} bytes, and the limit is {MAX_MANIFEST_BYTES:,}. "
            "Large lists, strings and bytes belong in arrays."
        )
    # Parsed, three bytes of "[]," take sixty. Counting first keeps that from filling the memory.
    if len(data) > _MOST_VALUES and sum(map(data.count, (b",", b"[", b"{"))) > _MOST_VALUES:
        raise UnsupportedError(f"{where} holds more than {MAX_LEAVES:,} leaves can need.")
    return data


def parse(data: bytes, where: object) -> Any:
    within_limits(data, where)
    with decoding(where):
        return json.loads(data, parse_constant=_refuse)


@contextlib.contextmanager
def decoding(where: object) -> Iterator[None]:
    """Names the file in what decoding raises for JSON of the wrong form."""
    try:
        with collection_paused():
            yield
    except RecursionError:
        raise UnsupportedError(f"{where} is nested over {MAX_DEPTH} deep.") from None
    except UnsupportedError as error:
        raise UnsupportedError(f"Cannot read {where}. {error}") from None
    except _MALFORMED as error:
        raise CorruptError(f"{where} is not a valid manifest or index: {error!r:.200}.") from error


def _refuse(what: Any, *_: Any) -> Any:
    raise ValueError(f"{what!r:.40} where it cannot be")


def encode(value: Any, special: Callable[[Any], list[Any]] = _refuse) -> Any:
    """`special` gives the tag and the body of an array, or of whatever else stands in the tree."""
    kind = type(value)
    if kind in SCALAR_TYPES:
        return _encode_scalar(value)
    if kind is dict and _has_text_keys(value):
        return {key: encode(child, special) for key, child in value.items()}
    if kind is dict or kind is Fields:
        children = [encode(child, special) for child in value.values()]
        return ["dict" if kind is dict else "fields", [encode(key) for key in value], children]
    if kind in _SEQUENCE_TAGS:
        return [_SEQUENCE_TAGS[kind], [encode(child, special) for child in value]]
    if kind is NotedDict:
        return ["dict", *encode(Fields(value), special)[1:], _encode_notes(value.notes)]
    if kind is NotedList:
        return [*encode(list(value), special), _encode_notes(value.notes)]
    if kind is Opaque:
        return ["object", encode(value.description), value.index]
    return special(value)


def decode(value: Any, special: Callable[[Any, Any], Any] = _refuse, depth: int = 0) -> Any:
    kind = type(value)
    if kind is not list and kind is not dict:
        return value
    # Tuple keys and the list of hosts add levels that a tree's own depth does not count.
    if depth > 2 * MAX_DEPTH:
        raise UnsupportedError(f"The tree is nested over {MAX_DEPTH} deep.")
    if kind is dict:
        return {key: decode(child, special, depth + 1) for key, child in value.items()}
    tag = value[0]
    if tag in _SEQUENCES:
        make = _decode_notes(list, value[2]) if tag == "list" and value[2:] else _SEQUENCES[tag]
        return make([decode(each, special, depth + 1) for each in expect(list, value[1])])
    if tag in _MAPPINGS:
        keys = [decode(key, _refuse, depth + 1) for key in expect(list, value[1])]
        children = [decode(child, special, depth + 1) for child in expect(list, value[2])]
        make = _decode_notes(dict, value[3]) if tag == "dict" and value[3:] else _MAPPINGS[tag]
        return make(zip(keys, children, strict=True))
    if tag == "object":
        index = None if value[2] is None else count(value[2])
        return Opaque(expect(str, decode(value[1], depth=depth + 1)), index)
    return (
        _decode_scalar(tag, expect(str, value[1]))
        if tag in _SCALAR_TAGS
        else special(tag, value[1])
    )


def encode_array_type(array: ArraySpec) -> dict[str, Any]:
    encoded = {"dtype": _encode_dtype(array.dtype), "shape": array.shape, "kind": array.kind}
    if array.weak:
        encoded["weak"] = True
    if array.key_impl:
        encoded["key_impl"] = array.key_impl
    return encoded


def decode_array_type(encoded: dict[str, Any]) -> SpecMembers:
    shape, dtype, kind = tuple(encoded["shape"]), _decode_dtype(encoded["dtype"]), encoded["kind"]
    _check_shape(dtype.itemsize, *shape)
    key_impl = encoded.get("key_impl")
    if kind not in _KINDS or (kind == "scalar" and shape):
        raise ValueError(f"an array of kind {kind!r}")
    if key_impl is not None and (type(key_impl) is not str or dtype != np.uint32 or not shape):
        raise ValueError("PRNG keys of the wrong form")
    return shape, dtype, kind, encoded.get("weak") is True, key_impl


def expect(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise TypeError(f"a {type(value).__name__} in place of a {kind.__name__}")
    return value


def count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 1 << 63:
        raise ValueError("a size or position that is no whole number")
    return value


@functools.lru_cache(maxsize=1024, typed=True)
def _check_shape(itemsize: int, *shape: Any) -> None:
    if len(shape) > 64:
        raise ValueError("an array of over 64 axes")
    count(math.prod(max(count(size), 1) for size in shape) * max(itemsize, 1))


def _has_text_keys(mapping: dict[Any, Any]) -> bool:
    return set(map(type, mapping)) <= {str} and _is_text("".join(mapping))


def _is_text(text: str) -> bool:
    """Half a surrogate pair is a Python string, but not text that JSON can carry."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def _encode_notes(notes: Notes) -> dict[str, Any]:
    members = {
        "positions": dict(notes.positions),
        "caches": list(notes.caches),
        "sparse": list(notes.sparse),
        "strings": dict(notes.strings),
        "order": list(notes.order),
    }
    return {name: encode(member) for name, member in members.items() if member}


def _decode_notes(base: type, encoded: Any) -> Notes:
    def member(name: str, kind: type) -> Any:
        return expect(kind, decode(encoded[name])) if name in expect(dict, encoded) else kind()

    positions, strings = member("positions", dict), member("strings", dict)
    caches, sparse, order = (member(name, list) for name in ("caches", "sparse", "order"))
    for text in (*positions, *positions.values(), *caches, *sparse, *order):
        expect(str, text)
    if strings.keys() - {"na_object", "coerce"} or {*map(type, strings.values())} - SCALAR_TYPES:
        raise ValueError("an unknown StringDType")
    return Notes(
        base, (*positions.items(),), (*caches,), (*sparse,), (*strings.items(),), (*order,)
    )


def _encode_scalar(value: Any) -> Any:
    kind = type(value)
    if kind is int and abs(value) > _EXACT_INTEGERS:
        return ["int", hex(value)]
    if kind is float and not math.isfinite(value):
        return ["float", struct.pack(">d", value).hex()]
    if kind is complex:
        return ["complex", struct.pack(">dd", value.real, value.imag).hex()]
    if kind is bytes:
        return ["bytes", base64.b64encode(value).decode()]
    if kind is str and not _is_text(value):
        return ["str", value.encode(errors="surrogatepass").hex()]
    return value


def _decode_scalar(tag: Any, text: str) -> Any:
    match tag:
        case "int":
            return int(text, 16)
        case "float":
            return struct.unpack(">d", bytes.fromhex(text))[0]
        case "complex":
            return complex(*struct.unpack(">dd", bytes.fromhex(text)))
        case "bytes":
            return base64.b64decode(text, validate=True)
    return bytes.fromhex(text).decode(errors="surrogatepass")


@functools.lru_cache(maxsize=256)
def _encode_dtype(dtype: np.dtype[Any]) -> Any:
    if dtype.isnative and holds_numbers(dtype):
        return dtype.name
    if dtype.names is None and dtype.subdtype is None:
        return {"numpy": dtype.str}
    if dtype.subdtype is not None:
        return {"base": _encode_dtype(dtype.base), "shape": dtype.shape}
    fields: Any = dtype.fields
    members = [
        [name, _encode_dtype(fields[name][0]), fields[name][1]] for name in dtype.names or ()
    ]
    return {"fields": members, "itemsize": dtype.itemsize}


def _decode_dtype(encoded: Any, depth: int = 0) -> np.dtype[Any]:
    dtype: np.dtype[Any] | None
    if type(encoded) is str:
        if not depth and (dtype := stand_in(encoded)) is not None:
            return dtype
        if (dtype := dtype_named(encoded)) is None:
            raise UnsupportedError(f"The dtype {encoded[:40]!r} is unknown here. Upgrade JAX.")
        return dtype
    if depth > 16:
        raise ValueError("a dtype nested too deep")
    if "numpy" in encoded:
        text = expect(str, encoded["numpy"])
        # Never "O": bytes from a file must not become pointers.
        if text[1] not in "biufcSUVMm" or not text[2:].replace("[", "").rstrip("]").isalnum():
            raise ValueError("an unknown dtype")
        return np.dtype(str(text))
    if "base" in encoded and depth:
        return np.dtype((_decode_dtype(encoded["base"], depth + 1), tuple(encoded["shape"])))
    members = expect(list, encoded["fields"])
    layout: Any = {
        "names": [expect(str, member[0]) for member in members],
        "formats": [_decode_dtype(member[1], depth + 1) for member in members],
        "offsets": [count(member[2]) for member in members],
        "itemsize": count(encoded["itemsize"]),
    }
    return np.dtype(layout)  # type: ignore[no-any-return]
