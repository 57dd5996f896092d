"""Enums and paths, which are stored as text, and the names under which classes are recorded."""

import enum
import functools
import operator
import pathlib
from typing import Any

PATH = "path"
"""The recorded class of every path, as `pathlib`'s own classes move between Python versions."""


def is_named_value(value: Any) -> bool:
    return isinstance(value, (enum.Enum, pathlib.PurePath))


def text_of(value: enum.Enum | pathlib.PurePath) -> str:
    """Returns a path's text or a member's name. Its value could change as members are added."""
    if isinstance(value, pathlib.PurePath):
        return str(value)
    if isinstance(value, enum.Flag):
        return value.name or str(value.value)
    return value.name


def from_text(kind: Any, text: str) -> Any:
    """Undoes `text_of`. Raises ValueError if the enum has no such member."""
    if issubclass(kind, pathlib.PurePath):
        return kind(text)
    if text in kind.__members__:
        return kind[text]
    if issubclass(kind, enum.Flag):
        parts = [kind.__members__.get(part) or kind(int(part, 0)) for part in text.split("|")]
        return functools.reduce(operator.or_, parts)
    raise ValueError(f"{kind.__name__} has no member {text!r}")


def class_name(kind: type) -> str:
    if issubclass(kind, pathlib.PurePath):
        return PATH
    return f"{kind.__module__}:{kind.__qualname__}"


class LoadedClasses:
    """Finds a class by its `class_name`. It imports nothing, as a file chooses the name."""

    def find(self, name: str) -> type | None:
        if name == PATH:
            return pathlib.Path
        return self._by_name.get(name)

    @functools.cached_property
    def _by_name(self) -> dict[str, type]:
        """Of several classes with one name, as a function makes them, the last one counts."""
        classes: list[type] = [object]
        seen: set[int] = set()
        for kind in classes:
            subclasses: list[type] = type.__subclasses__(kind)
            new = [each for each in subclasses if id(each) not in seen]
            seen.update(map(id, new))
            classes += new
        return {f"{getattr(kind, '__module__', '')}:{kind.__qualname__}": kind for kind in classes}
