"""Picks parts of a stored tree by name: `only`, `skip` and `replicated`."""

import difflib
import re
from collections.abc import Container, Iterable, Sequence
from typing import Any, TypeAlias

from jaxckpt.errors import MismatchError
from jaxckpt.text import shown
from jaxckpt.tree.flatten import Flat
from jaxckpt.tree.keys import key_text, moved
from jaxckpt.tree.positions import names_by_position, warn_of_two_meanings
from jaxckpt.wording import option

Replicated: TypeAlias = bool | str | Sequence[str]


class Subtrees:
    """Subtrees given by name. `*` stands for any part of a key, and `**` for any number of keys."""

    def __init__(
        self,
        option: str,
        patterns: bool | str | Iterable[str],
        root: str = "",
        exact: frozenset[str] = frozenset(),
    ) -> None:
        """Under `root`, a pattern may leave out the root's own name. `exact` are no patterns."""
        self._exact = exact
        self._option, self._root = option, root
        self._all = patterns is True
        if isinstance(patterns, bool | str):
            patterns = [patterns] if isinstance(patterns, str) else []
        patterns = list(patterns) if isinstance(patterns, Iterable) else [patterns]
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise TypeError(f"{option} takes names of subtrees, not {patterns!r}.")
        start = f"(?:{re.escape(root)}/)?" if root else ""
        self._patterns = {each: re.compile(start + _regex(each), re.DOTALL) for each in patterns}
        self.unused = set(patterns)
        """The patterns that no name has matched so far."""
        self._by_position: dict[str, str] = {}
        self._warned: set[str] = set()

    def learn_positions(self, flat: Flat) -> "Subtrees":
        """From now on, a pattern may also name the values of that tree's mappings by position."""
        if self._patterns:
            self._by_position = names_by_position(flat, self._by_position)
            warn_of_two_meanings(self._option, flat, self._newly_tells_apart)
        return self

    def _newly_tells_apart(self, name: str, other: str) -> bool:
        starts = {name, name.removeprefix(f"{self._root}/")}
        tells_apart = name not in self._warned and any(
            is_within(pattern.strip("/"), starts) or (regex.match(name) and not regex.match(other))
            for pattern, regex in self._patterns.items()
        )
        if tells_apart:
            self._warned.add(name)
        return tells_apart

    def note_matches(self, names: Iterable[str]) -> None:
        """Takes the patterns that match any of the names out of `unused`."""
        for name in names:
            if not self.unused:
                return
            self.__contains__(name)

    def __bool__(self) -> bool:
        return self._all or bool(self._patterns or self._exact)

    def __contains__(self, name: str) -> bool:
        is_named = bool(self._exact) and is_within(name, self._exact)
        if not self._patterns:
            return self._all or is_named
        matched = [pattern for pattern, regex in self._patterns.items() if regex.match(name)]
        if self._by_position and (other := moved(name, self._by_position)) != name:
            matched += [pattern for pattern, regex in self._patterns.items() if regex.match(other)]
        self.unused.difference_update(matched)
        return is_named or bool(matched)


def _regex(pattern: str) -> str:
    wildcards = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*"}
    parts = re.split(r"(\*\*/|\*\*|\*)", pattern.strip("/"))
    return "".join(wildcards.get(part) or re.escape(part) for part in parts) + r"(?:/|\Z)"


def is_within(name: str, subtrees: Container[str]) -> bool:
    """Whether the name, or one that leads to it, is among those exact names."""
    while name and name not in subtrees:
        name = name.rpartition("/")[0]
    return name in subtrees


def root_of(only: str | None) -> str:
    """The name at which the subtree that `only` selects stands."""
    return (only or "").strip("/")


def subtree(tree: Any, name: str) -> Any:
    """The part of a stored tree under `name`. Flat keys such as "a/b" count as nested."""
    if not name:
        return tree
    exact: list[Any] = []
    below: dict[str, Any] = {}

    def search(node: Any, rest: str) -> None:
        for key, child in _items(node):
            text = key_text(key)
            if text == rest:
                exact.append(child)
            elif rest.startswith(text + "/"):
                search(child, rest[len(text) + 1 :])
            elif text.startswith(rest + "/"):
                below[text[len(rest) + 1 :]] = child

    search(tree, name)
    if len(exact) > 1:
        raise MismatchError(
            f"{option('only', name)} is ambiguous: {len(exact)} subtrees have that name."
        )
    if not exact and not below:
        raise MismatchError(f"{option('only', name)} matches nothing. {suggestion(tree, name)}")
    return exact[0] if exact else below


def _items(node: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(node, dict):
        return node.items()
    return enumerate(node) if isinstance(node, list | tuple) else ()


def suggestion(tree: Any, name: str) -> str:
    tops = [key_text(key) for key, _ in _items(tree)]
    deeper = (
        f"{key_text(key)}/{key_text(inner)}"
        for key, child in _items(tree)
        for inner, _ in _items(child)
    )
    near = [each for each, _ in zip(deeper, range(2000), strict=False)]
    guesses = [each for each in near if each.endswith("/" + name)]
    guesses += difflib.get_close_matches(name, tops[:2000] + near, 1)
    if guesses:
        return f"Did you mean {guesses[0]!r}?"
    return f"The checkpoint holds: {', '.join(map(shown, tops[:20])) or 'one value'}."
