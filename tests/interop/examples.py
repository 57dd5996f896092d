"""Values of every kind that a pickle may hold, each with what it should read as."""

import argparse
import array
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import pathlib
import pickle
import types
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np


class Pair(NamedTuple):
    left: Any
    right: Any


@dataclasses.dataclass
class Point:
    x: Any
    items: Any


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value

    def __getstate__(self):
        return None, {"value": self.value}


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: Any


class Attributes(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


class Table(dict):
    pass


class Row(list):
    pass


class Colour(enum.Enum):
    RED = 1


GRID = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
_RECORDS = np.array([(1, (2.5, 3), b"ab")], [("a", "i1"), ("b", "f4", 2), ("c", "S2")])
_DTYPES = ["?", "i1", "u2", "i8", "f2", "f8", "c8", "M8[ms]", "m8[5s]", "U3", "S2"]
_DTYPES += [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.int4]

UNCHANGED = {
    "scalars": [None, True, False, 0, 1, 300, -7, 2**31, -(2**80), 0.1, 2 - 3j],
    "text": ["", "é\n\\€\r", b"", b"\0\xff\n"],
    "containers": [(), [], {}, (1,), (1, 2), (1, 2, 3), (1, 2, 3, 4), {1: 2, (3, "a"): 4, None: 5}],
    "dtypes": [np.arange(3).astype(dtype) for dtype in _DTYPES],
    "layouts": [GRID, GRID.T, GRID.transpose(1, 2, 0), GRID[:, ::2], GRID[:0], np.array(2.0)],
    "numpy scalars": [np.float32(1.5), np.bool_(True), np.str_("ab"), ml_dtypes.bfloat16(2)],
    "records": _RECORDS,
}
CHANGED = {
    "OrderedDict": (collections.OrderedDict(b=1, a=GRID), {"b": 1, "a": GRID}),
    "defaultdict": (collections.defaultdict(list, a=[1]), {"a": [1]}),
    "Counter": (collections.Counter("aab"), {"a": 2, "b": 1}),
    "deque": (collections.deque([1, 2], 5), [1, 2]),
    "UserDict": (collections.UserDict(a=1), {"a": 1}),
    "UserList": (collections.UserList([1]), [1]),
    "ChainMap": (collections.ChainMap({"a": 1}, {"a": 2, "b": 3}), {"a": 1, "b": 3}),
    "sets": ([{"b", "a"}, frozenset({2, 1}), set()], [["a", "b"], [1, 2], []]),
    "bytearray": ([bytearray(b"\xffa"), bytearray()], [b"\xffa", b""]),
    "array": (array.array("h", [1, -2]), [1, -2]),
    "range": (range(1, 9, 2), {"start": 1, "stop": 9, "step": 2}),
    "paths": ([pathlib.PurePosixPath("/a/b"), pathlib.Path("a/b")], ["/a/b", "a/b"]),
    "numbers": ([decimal.Decimal("1.50"), fractions.Fraction(1, 3)], ["1.50", "1/3"]),
    "datetime": (datetime.datetime(2022, 3, 4, 5, 6), "2022-03-04T05:06:00"),
    "Namespace": (argparse.Namespace(lr=0.5), {"lr": 0.5}),
    "SimpleNamespace": (types.SimpleNamespace(w=GRID), {"w": GRID}),
    "NamedTuple": (Pair(GRID, 2), {"left": GRID, "right": 2}),
    "dataclass": (Point(GRID, 2), {"x": GRID, "items": 2}),
    "slots": (Slotted(GRID), {"value": GRID}),
    "frozen slots": (Frozen(GRID), {"x": GRID}),
    "attribute dict": (Attributes(a=1), {"a": 1}),
    "subclasses": ([Table(a=1), Row([1])], [{"a": 1}, [1]]),
    "enum": (Colour.RED, {"args": (1,)}),
    "numpy keys": ({np.int64(3): 1, np.str_("a"): 2}, {3: 1, "a": 2}),
    "big-endian": (GRID.astype(">f4"), GRID),
    "objects": (np.array([[{"a": 1}, None]], object), [[{"a": 1}, None]]),
    "masked": (
        np.ma.array([1, 2], mask=[0, 1]),
        {"data": np.array([1, 2]), "mask": np.eye(2)[1] > 0},
    ),
}


def small_pickles():
    values = [*UNCHANGED.values(), *(value for value, _ in CHANGED.values())]
    return [pickle.dumps(value, protocol) for value in values for protocol in (0, 2, 5)]
