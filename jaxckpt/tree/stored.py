"""The stored tree: what a checkpoint holds, in a form that needs none of the user's classes.

Its containers are exactly `dict`, `list`, `tuple`, `Fields` and `HostValues`. Its leaves are None,
`bool`, `int`, `float`, `complex`, `str`, `bytes`, `LazyArray` and `Opaque`.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax

SCALAR_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes})


@dataclasses.dataclass(frozen=True)
class Opaque:
    """Stands for an object that only running code from the file could bring back."""

    description: str
    index: int | None = None
    """Its place among the pickled objects of one of our own checkpoints."""


class Fields(dict[Any, Any]):
    """The fields of an object whose class is not at hand. Keys also read as attributes."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        # A field named "values" or "items" must not hide the methods that make this a dict.
        if name not in _DICT_ATTRIBUTES and name in self:
            return self[name]
        return super().__getattribute__(name)


class HostValues(list[Any]):
    """The value of a `PerHost` on each host, in the order of the hosts."""

    __slots__ = ()


def _flatten_fields(fields: Fields) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
    return [(jax.tree_util.DictKey(key), value) for key, value in fields.items()], tuple(fields)


def _unflatten_fields(keys: tuple[Any, ...], values: Iterable[Any]) -> Fields:
    return Fields(zip(keys, values, strict=True))


_DICT_ATTRIBUTES = frozenset(dir(Fields))
jax.tree_util.register_pytree_with_keys(Fields, _flatten_fields, _unflatten_fields)
