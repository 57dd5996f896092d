"""The stored tree: what a checkpoint holds, in a form that needs none of the user's classes.

Its containers are exactly `dict`, `list`, `tuple`, `Fields`, `HostValues`, `NotedDict` and
`NotedList`. Its leaves are None, `bool`, `int`, `float`, `complex`, `str`, `bytes`, `LazyArray` and
`Opaque`.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any, TypeAlias

SCALAR_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes})


@dataclasses.dataclass(frozen=True)
class Opaque:
    """Stands for an object that only a template or code from the file could bring back."""

    description: str
    index: int | None = None
    """Its place among the pickled objects of one of our own checkpoints."""


class Placeholder:
    """A leaf that stands in a stored tree only on its way to or from a file."""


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


@dataclasses.dataclass(frozen=True)
class Notes:
    """What a dict or list stood for. It serves as a kind of container: calling it makes one."""

    base: type = dict
    positions: tuple[tuple[str, str], ...] = ()
    """Of a registered mapping: the name of each part by key, and its name by position."""
    caches: tuple[str, ...] = ()
    """The keys of the `nnx.Cache` and `nnx.Intermediate` variables."""
    sparse: tuple[str, ...] = ()
    """Of a sparse array: its class and shape, and then what it promises of its indices."""
    strings: tuple[tuple[str, Any], ...] = ()
    """Of an array of NumPy's `StringDType`: the arguments of that dtype."""
    order: tuple[str, ...] = ()
    """Of a pytree that is stored by position: what may be its keys, in their order."""

    def __call__(self, items: Iterable[Any]) -> "NotedDict | NotedList":
        container = NotedDict(items) if self.base is dict else NotedList(items)
        container.notes = self
        return container


class NotedDict(dict[Any, Any]):
    notes = Notes(dict)


class NotedList(list[Any]):
    notes = Notes(list)


Kind: TypeAlias = type | Notes
"""Of a stored container."""


def class_of(kind: Kind) -> type:
    return kind.base if isinstance(kind, Notes) else kind


_DICT_ATTRIBUTES = frozenset(dir(Fields))

# Unpickling then imports the module that makes pytrees of them, which this one must not.
for _kind in (Opaque, Fields, HostValues, Notes, NotedDict, NotedList):
    _kind.__module__ = "jaxckpt.tree.stored"
