"""Moves the leaves of a stored tree to new names."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from jaxckpt.errors import MismatchError
from jaxckpt.tree.flatten import Flat, KeyPath, Leaf, walk
from jaxckpt.tree.keys import key_text, longest_prefix, moved
from jaxckpt.tree.levels import assemble
from jaxckpt.tree.patterns import is_within, suggestion
from jaxckpt.tree.positions import names_by_position, warn_of_two_meanings
from jaxckpt.tree.provenance import Provenance, prefixes_of
from jaxckpt.tree.stored_types import Fields, Kind, NotedDict, NotedList, class_of
from jaxckpt.wording import worded

Rename: TypeAlias = Mapping[str, str] | Callable[[str], str]
_CONTAINERS = (dict, Fields, list, tuple, NotedDict, NotedList)


def renamed(tree: Any, rename: Rename | None) -> Any:
    """A stored tree with its leaves moved. Of several matching prefixes, the longest applies."""
    return _renamed(tree, rename)[0] if rename else tree


def renamed_with_provenance(
    tree: Any, provenance: Provenance, rename: Rename | None
) -> tuple[Any, Provenance]:
    """As `renamed`. What is recorded of a container moves with its leaves."""
    if not rename:
        return tree, provenance
    tree, moves = _renamed(tree, rename)
    prefixes = {"": ""} | prefixes_of(moves)
    if not callable(rename):  # A module may have static values and no leaf.
        prefixes |= {old.strip("/"): new.strip("/") for old, new in rename.items()}
    return tree, provenance.moved(prefixes)


def _renamed(tree: Any, rename: Rename) -> tuple[Any, list[tuple[str, str]]]:
    """Also returns the old and the new name of each leaf."""
    rules = None if callable(rename) else _Rules(rename)
    kept, shifted = [], []
    taken: dict[str, str] = {}
    flat = Flat(tree)
    positions = names_by_position(flat, {})
    if rules:
        warn_of_two_meanings(_spelled(), flat, lambda name, _: rules.reach_into(name))
    for path, node in walk(flat.root):
        new = old = _name(path)
        by_position = moved(old, positions) if positions else old
        if rules:
            new = rules.apply(old, by_position)
        elif callable(rename) and isinstance(node, Leaf):
            new = _called(rename, old, by_position)
        if not isinstance(new, str):
            raise TypeError(f"rename must return a name, but gave {new!r} for {old!r}.")
        if taken.setdefault(new, old) != old and isinstance(node, Leaf):
            raise MismatchError(
                f"{_spelled()} gives both {taken[new]!r} and {old!r} the name {new!r}."
            )
        if new == old:
            kept.append((path, node.value))
        else:
            shifted.append((_moved_path(path, new), node.value))
    if rules and rules.unused:
        old = min(rules.unused)
        raise MismatchError(
            f"The {_spelled()} rule {old!r} matches nothing. {suggestion(tree, old)}"
        )
    root = _Shoot()
    for path, value in kept + shifted:
        root.insert(path, value)
    return root.grown(), [(old, new) for new, old in taken.items()]


class _Rules:
    def __init__(self, rules: Mapping[str, str]) -> None:
        self._new = {old.strip("/"): new.strip("/") for old, new in rules.items()}
        self.unused = set(self._new)

    def reach_into(self, name: str) -> bool:
        return any(is_within(old, {name}) for old in self._new)

    def apply(self, name: str, by_position: str) -> str:
        """The rule that reaches deepest applies, to whichever of the two names it is for."""
        fitting = [
            (old.count("/") + bool(old), each is name, old, each)
            for each in ((name,) if by_position == name else (name, by_position))
            if (old := longest_prefix(each, self._new)) is not None
        ]
        if not fitting:
            return name
        *_, old, chosen = max(fitting)
        self.unused.discard(old)
        return moved(chosen, self._new)


def _called(rename: Callable[[str], str], name: str, by_position: str) -> str:
    """A function that leaves the name by key alone may be meant for the one by position."""
    new = rename(name)
    if new == name != by_position and (other := rename(by_position)) != by_position:
        return other
    return new


class _NewKey(str):
    """A key that is known only as text, and joins an existing key that reads the same."""

    __slots__ = ()


def _spelled() -> str:
    return worded("rename", cli="--rename")


def _name(path: KeyPath) -> str:
    return "/".join(key_text(key) for key, _ in path)


def _moved_path(path: KeyPath, name: str) -> KeyPath:
    """The path to `name`, with as much of the old path's two ends as still fits."""
    parts = name.split("/") if name else []
    old = list(path)
    head: list[tuple[Any, Kind]] = []
    tail: list[tuple[Any, Kind]] = []
    while old and parts[-len(words := key_text(old[-1][0]).split("/")) :] == words:
        tail.insert(0, old.pop())
        del parts[-len(words) :]
    while old and parts[: len(words := key_text(old[0][0]).split("/"))] == words:
        head.append(old.pop(0))
        del parts[: len(words)]
    kinds = [kind for _, kind in old[: len(parts)]] + [dict] * len(parts)
    return (*head, *zip(map(_NewKey, parts), kinds, strict=False), *tail)


@dataclasses.dataclass
class _Shoot:
    """A container of the renamed tree, while it grows."""

    kind: Kind | None = None
    children: dict[Any, "_Shoot"] = dataclasses.field(default_factory=dict)
    key_of_text: dict[str, Any] = dataclasses.field(default_factory=dict)
    value: list[Any] = dataclasses.field(default_factory=list)

    def insert(self, path: KeyPath, value: Any) -> None:
        shoot, passed = self, [self]
        for key, kind in path:
            shoot.kind = shoot.kind or kind
            if isinstance(key, _NewKey):
                key = shoot.key_of_text.get(key, str.__str__(key))
            shoot.key_of_text.setdefault(key_text(key), key)
            shoot = shoot.children.setdefault(key, _Shoot())
            passed.append(shoot)
        if type(value) not in _CONTAINERS or not shoot.value:
            shoot.value = [value]
        for each in passed:
            if each.children and each.value and type(each.value[0]) not in _CONTAINERS:
                raise MismatchError(
                    f"{_spelled()} puts {_name(path)!r} where a leaf and a subtree meet."
                )

    def grown(self) -> Any:
        if not self.children:
            return self.value[0]
        kind = self.kind or dict
        keys = list(self.children)
        if not issubclass(class_of(kind), dict):
            numbered = [self.key_of_text.get(str(index)) for index in range(len(keys))]
            kind, keys = (dict, keys) if None in numbered else (kind, numbered)
        return assemble(kind, keys, [self.children[key].grown() for key in keys])
