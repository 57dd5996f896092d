"""Tells a static value that the weights depend on from a setting that a program may change.

Weights that were trained with one permutation, or one order of labels, are wrong with another.
"""

import re
from collections.abc import Iterator
from typing import Any

from jaxckpt.text import listing, shown
from jaxckpt.tree.keys import join
from jaxckpt.tree.order import is_reordered
from jaxckpt.tree.static_values import array_in, is_same, tag_of

_MOST_NUMBERS_IN_A_SETTING = 4
"""Strides, paddings and Adam's betas are settings."""
_SHARDING = re.compile("shard|mesh|partition", re.IGNORECASE)


def conflicts(name: str, saved: Any, live: Any) -> Iterator[tuple[str, str]]:
    """Compares two stored static values. Yields a name and a line for each conflict."""
    if saved == live or is_same(saved, live):
        return
    if tag_of(saved) == tag_of(live) == "record":
        saved, live = saved["fields"], live["fields"]
    elif line := _conflict(name, saved, live):
        yield name, line
        return
    if type(saved) is dict and type(live) is dict:
        for key in saved:
            if key in live:
                yield from conflicts(join(name, key), saved[key], live[key])


def _conflict(name: str, saved: Any, live: Any) -> str | None:
    digests = [each for each in (saved, live) if tag_of(each) == "digest"]
    if digests:
        if saved is None or live is None or not any(each["is_table"] for each in digests):
            return None
        return "a large static table, which was saved with other values"
    numbers, live_numbers = _numbers_in(saved), _numbers_in(live)
    if numbers is not None and live_numbers is not None:
        is_table = max(len(numbers), len(live_numbers)) > _MOST_NUMBERS_IN_A_SETTING
        if is_table and not is_same(numbers, live_numbers):
            return f"a static table, saved as {_listed(numbers)}; template {_listed(live_numbers)}"
        return None
    names, live_names = list(_names_in(saved)), list(_names_in(live))
    if _has_moved(names, live_names) and not _SHARDING.search(name.rpartition("/")[2]):
        return f"static names, saved in the order {_listed(names)}; template {_listed(live_names)}"
    return None


def _has_moved(saved: list[str], live: list[str]) -> bool:
    if is_reordered(saved, live):
        return True
    places = {name: place for place, name in enumerate(saved)}
    are_unique = len(places) == len(saved) == len(live) == len(set(live))
    return are_unique and any(places.get(name, at) != at for at, name in enumerate(live))


def _numbers_in(stored: Any) -> list[Any] | None:
    """Returns the numbers of a table in their order, or None if the value is no table."""
    if type(stored) in (bool, int, float, complex):
        return [stored]
    if tag_of(stored) == "array":
        return list(array_in(stored).reshape(-1).tolist())
    if tag_of(stored) in ("set", "frozenset", "deque"):
        stored = stored["of"]
    elif type(stored) is dict and all(type(key) is int for key in stored):
        stored = sorted(stored.items())
    if type(stored) not in (list, tuple):
        return None
    numbers = []
    for item in stored:
        part = _numbers_in(item)
        if part is None:
            return None
        numbers += part
    return numbers


def _names_in(stored: Any) -> Iterator[str]:
    """A dict counts as names if it numbers them, as `{"cat": 0, "dog": 1}` or its reverse."""
    if type(stored) is str:
        yield stored
    elif tag_of(stored) == "named":
        yield stored["text"]
    elif tag_of(stored) == "record":  # Such as an axis with a name and a size.
        yield from _names_in(stored["fields"].get("name"))
    elif tag_of(stored) == "ordered":
        yield from _names_in([key for key, _ in stored["of"]])
    elif type(stored) in (list, tuple):
        for item in stored:
            yield from ["None"] if item is None else _names_in(item)
    elif type(stored) is dict and _are_indexes(list(stored)):
        yield from _names_in([stored[index] for index in sorted(stored)])
    elif type(stored) is dict and _are_indexes(list(stored.values())):
        yield from _names_in(sorted(stored, key=stored.__getitem__))


def _are_indexes(items: list[Any]) -> bool:
    if not items or any(type(item) is not int for item in items):
        return False
    return min(items) in (0, 1) and sorted(items) == list(range(min(items), max(items) + 1))


def _listed(items: list[Any]) -> str:
    return listing([shown(str(item)) for item in items], 8) or "empty"
