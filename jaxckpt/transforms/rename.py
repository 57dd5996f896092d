"""Moves the leaves of a stored tree to new names."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from jaxckpt.errors import MismatchError
from jaxckpt.tree.containers import assemble
from jaxckpt.tree.flatten import Flat, KeyPath, Leaf, key_text, walk
from jaxckpt.tree.patterns import suggestion
from jaxckpt.tree.stored import Fields, HostValues

Rename: TypeAlias = Mapping[str, str] | Callable[[str], str]


def renamed(tree: Any, rename: Rename | None) -> Any:
    """A stored tree with its leaves moved. Of several matching prefixes, the longest applies."""
    if not rename:
        return tree
    rules = None if callable(rename) else _Rules(rename)
    kept, moved = [], []
    taken: dict[str, str] = {}
    for path, node in walk(Flat(tree).root):
        old = _name(path)
        if rules:
            new = rules.apply(old)
        else:
            new = rename(old) if callable(rename) and isinstance(node, Leaf) else old
        if not isinstance(new, str):
            raise TypeError(f"rename must return a name, but gave {new!r} for {old!r}.")
        if taken.setdefault(new, old) != old and isinstance(node, Leaf):
            raise MismatchError(f"rename gives both {taken[new]!r} and {old!r} the name {new!r}.")
        if new == old:
            kept.append((path, node.value))
        else:
            moved.append((_moved_path(path, new), node.value))
    if rules and rules.unused:
        old = min(rules.unused)
        raise MismatchError(f"The rename rule {old!r} matches nothing. {suggestion(tree, old)}")
    root = _Shoot()
    for path, value in kept + moved:
        root.insert(path, value)
    return root.grown()


class _Rules:
    def __init__(self, rules: Mapping[str, str]) -> None:
        self._new = {old.strip("/"): new.strip("/") for old, new in rules.items()}
        self.unused = set(self._new)

    def apply(self, name: str) -> str:
        for end in _prefix_ends(name):
            if (old := name[:end]) in self._new:
                self.unused.discard(old)
                return "/".join(filter(None, (self._new[old], name[end + 1 if end else 0 :])))
        return name


def _prefix_ends(name: str) -> Iterator[int]:
    end = len(name)
    while end > 0:
        yield end
        end = name.rfind("/", 0, end)
    yield 0


class _NewKey(str):
    """A key that is known only as text, and joins an existing key that reads the same."""

    __slots__ = ()


def _name(path: KeyPath) -> str:
    return "/".join(key_text(key) for key, _ in path)


def _moved_path(path: KeyPath, name: str) -> KeyPath:
    """The path to `name`, with as much of the old path's two ends as still fits."""
    parts = name.split("/") if name else []
    old = list(path)
    head: list[tuple[Any, type]] = []
    tail: list[tuple[Any, type]] = []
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

    kind: type | None = None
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
        if type(value) not in (dict, Fields, list, tuple) or not shoot.value:
            shoot.value = [value]
        for each in passed:
            if (
                each.children
                and each.value
                and type(each.value[0]) not in (dict, Fields, list, tuple)
            ):
                raise MismatchError(f"rename puts {_name(path)!r} where a leaf and a subtree meet.")

    def grown(self) -> Any:
        if not self.children:
            return self.value[0]
        kind = self.kind or dict
        keys = list(self.children)
        if kind in (list, tuple, HostValues):
            numbered = [self.key_of_text.get(str(index)) for index in range(len(keys))]
            kind, keys = (dict, keys) if None in numbered else (kind, numbered)
        return assemble(kind, keys, [self.children[key].grown() for key in keys])
