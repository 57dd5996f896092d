"""Reads YAML as people type it.

PyYAML follows YAML 1.1, in which `1e-3` is text, `010` is 8, `1:30` is 90 and `no` is false, and it
lets a repeated key replace the first. Here a repeated key is an error, and a value without quotes
stays an `Unquoted` until the type of its field says what it means.
"""

import dataclasses
import re
from typing import Any

from jaxckpt.runner.typed_values import QUOTED, check_unquoted, expand_variables

_INTEGER = re.compile(r"[-+]?[0-9][0-9_]*")
_PREFIXED_INTEGER = re.compile(r"[-+]?0(x[0-9a-fA-F_]+|o[0-7_]+|b[01_]+)")
_FLOAT = re.compile(r"[-+]?([0-9][0-9_]*\.?[0-9_]*|\.[0-9][0-9_]*)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|nan)", re.IGNORECASE)
_STARTS_AS_A_NUMBER = re.compile(r"[-+\u2212\u2013]?[.,]?[0-9]")
_LEADING_ZERO = re.compile(r"[-+]?0[0-9_]+")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NULLS = ("", "~", "null", "Null", "NULL")
_MERGE_KEY = "tag:yaml.org,2002:merge"


class LineError(ValueError):
    """A fault in a file, with the number of its line."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


@dataclasses.dataclass(frozen=True)
class Unquoted:
    """A value that was typed without quotes, and so may be a number, a boolean or text."""

    text: str
    line: int

    def meaning(self, default: Any, name: str, *, in_list: bool = False) -> Any:
        """Returns the value for the field `name`. Its `default` is None if no type is known."""
        try:
            return self._meaning(default, name, in_list)
        except ValueError as error:
            raise LineError(self.line, str(error)) from None

    def _meaning(self, default: Any, name: str, in_list: bool) -> Any:
        text = self.text
        if text in _NULLS or (text == "None" and not isinstance(default, str)):
            return None
        quoted = re.fullmatch(QUOTED, text)
        if quoted:  # YAML does not know these quotes, so they are curly ones.
            return quoted["double"] or quoted["single"] or ""
        # A sentence, such as a prompt, is taken as it stands. A path or a name is not.
        if not re.search(r"\s", text):
            check_unquoted(text, name)
            text = expand_variables(text, name)
        value = _number_or_boolean(text)
        if isinstance(default, str):
            # A list may mix types, as [64, pool] does. But 1.10 and no would lose their spelling.
            keeps_its_spelling = str(value).lower() == text.lower()
            return value if in_list and keeps_its_spelling else text
        if default is None and _LEADING_ZERO.fullmatch(text):
            raise ValueError(
                f"{name} could be a number or text. Drop its leading zeros, or put it in quotes"
            )
        is_numeric = type(default) in (int, float)
        if is_numeric and isinstance(value, str) and _STARTS_AS_A_NUMBER.match(text):
            raise ValueError(f"{name} must be a plain number, such as 90, 1.5 or 1e-3")
        return value


def parse_yaml(text: str) -> Any:
    """Returns dicts and lists whose values may be `Unquoted`. A fault is a `LineError`."""
    import yaml

    class Loader(yaml.SafeLoader):  # type: ignore[misc]
        """Marks the values that have neither quotes nor a tag, and checks the keys."""

        def compose_scalar_node(self, anchor: str | None) -> Any:
            is_unquoted = self.peek_event().tag is None and self.peek_event().style is None
            node = super().compose_scalar_node(anchor)
            if is_unquoted and node.tag != _MERGE_KEY:
                node.tag = "!unquoted"
            return node

        def compose_mapping_node(self, anchor: str | None) -> Any:
            # The keys that `<<` merges in are not here yet, so they may be given again.
            node = super().compose_mapping_node(anchor)
            lines: dict[str, int] = {}
            for key, _ in node.value:
                if isinstance(key, yaml.ScalarNode) and key.tag != _MERGE_KEY:
                    note_key(lines, key.value, key.start_mark.line + 1)
            return node

        def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
            fields = super().construct_mapping(node, deep)
            return {_key(key): value for key, value in fields.items()}

    Loader.add_constructor(
        "!unquoted", lambda _, node: Unquoted(node.value, node.start_mark.line + 1)
    )
    try:
        return yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:
        # PyYAML's own message quotes the line, which may hold a secret.
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise LineError(error.problem_mark.line + 1, problem) from None


def note_key(lines: dict[str, int], key: str, line: int) -> None:
    """Adds a key to `lines`, which has those of its mapping so far, and refuses a repeated one."""
    if key in lines:
        raise LineError(
            line,
            f"{key} is already given on line {lines[key]}. Give it once, with all that belongs "
            "to it",
        )
    lines[key] = line


def _key(key: Any) -> Any:
    """A key is a name, even `on` or `010`, unless it is a plain whole number."""
    if not isinstance(key, Unquoted):
        return key
    if re.fullmatch(r"0|-?[1-9][0-9]*", key.text):
        return int(key.text)
    return key.text


def _number_or_boolean(text: str) -> Any:
    """Returns `text` itself if it is neither. Leading zeros do not make a number octal."""
    digits = text.replace("_", "")
    if _INTEGER.fullmatch(text):
        return int(digits)
    if _PREFIXED_INTEGER.fullmatch(text):
        return int(digits, 0)
    if _FLOAT.fullmatch(text):
        return float(digits)
    if _NOT_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    return _BOOLEANS.get(text.lower(), text)
