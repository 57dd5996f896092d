"""Recognises a `rename` function that an earlier `resume` has applied.

A function's name says nothing, as all lambdas share one, and its code differs between versions of
Python. So a checkpoint records what the function did to the names that it met, and a later
function is the same if it does the same to those names.
"""

import json
from collections.abc import Callable, Iterable
from typing import Any

from jaxckpt.errors import CorruptError, MismatchError
from jaxckpt.tree.flatten import Flat
from jaxckpt.tree.keys import moved
from jaxckpt.tree.patterns import is_within
from jaxckpt.tree.positions import names_by_position
from jaxckpt.tree.provenance import Provenance

RULE_START = "function "

Function = Callable[[str], str]
Table = dict[str, str]
"""The new name for each name that a function was asked about, also where that is the same."""


def names_in(tree: Any, root: str = "") -> set[str]:
    """Returns the names that a `rename` function would be asked about in that tree."""
    if tree is None:
        return set()
    flat = Flat(tree, root)
    positions = names_by_position(flat, {})
    names = {leaf.name for leaf in flat.leaves}
    return names | {moved(name, positions) for name in names}


def rule_for(function: Function, names: set[str]) -> str:
    """Returns the text that records what the function does to those names."""
    table = _table_of(function, names)
    record = {
        "moved": _moves_in(table),
        "kept": [name for name, new in table.items() if new == name],
    }
    return RULE_START + json.dumps(record, separators=(",", ":"))


def recognise(
    function: Function, stored_names: set[str], saved: Provenance, where: object
) -> set[str] | None:
    """Returns the names for which the function is on record, or None if it is a new one.

    Raises:
        MismatchError: It is new, and would repeat a move that the checkpoint has had.
    """
    tables = _tables_in(saved.applied, where)
    moves = _moves_in(_table_of(function, stored_names))
    for table in tables:
        if not table:  # The run began with this function, and with no template to try it on.
            return stored_names
        # A record in which nothing moved fits most functions, so it must also cover their moves.
        is_telling = bool(_moves_in(table)) or all(is_within(n, saved.started_as) for n in moves)
        if is_telling and _table_of(function, table) == table:
            return set(table)
    for old, new in moves.items():
        if any(table.get(old) == new for table in tables):
            raise MismatchError(
                f"{where} was saved after another rename function had moved {old!r} to {new!r}, "
                "and this one would do so again. Pass a function that makes only the new moves. "
                "To repeat a move on purpose, pass rename as a dict."
            )
    return None


def _table_of(function: Function, names: Iterable[str]) -> Table:
    return {name: _new_name(function, name) for name in sorted(names)}


def _new_name(function: Function, name: str) -> str:
    try:
        new = function(name)
    except Exception:  # It need only know the old names. Renaming reports what matters.
        return name
    return new if isinstance(new, str) else name


def _moves_in(table: Table) -> Table:
    return {old: new for old, new in table.items() if new != old}


def _tables_in(rules: Iterable[str], where: object) -> list[Table]:
    """A function's record grows with the template, so only the largest of each is returned."""
    tables = [_parsed(rule, where) for rule in sorted(rules) if rule.startswith(RULE_START)]
    return [each for each in tables if not any(each.items() < other.items() for other in tables)]


def _parsed(rule: str, where: object) -> Table:
    try:
        record = json.loads(rule.removeprefix(RULE_START))
        pairs = [*record["moved"].items(), *((name, name) for name in record["kept"])]
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise CorruptError(f"{where} has no valid manifest: its applied is malformed.") from error
    return {str(old): str(new) for old, new in pairs}
