"""Expands `--flagfile`, also for files as editors and shell habits leave them.

absl takes each line as one argument, byte for byte: a byte order mark hides the first flag, and
quotes, a comment or a `$VARIABLE` become part of a path.
"""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from absl.app import UsageError

from jaxckpt.runner.typed_values import (
    DOUBLE_QUOTES,
    QUOTED,
    SINGLE_QUOTES,
    check_unquoted,
    expand_variables,
)
from jaxckpt.text import decoded

# Word processors turn two hyphens into an en dash or an em dash.
_LONG_DASH = "[\u2013\u2014]-?"
_NEXT_FLAG = rf"--\w|{_LONG_DASH}[A-Za-z]"
_VALUE = rf"""
    (?:\s*(?:{QUOTED})(?P<tail>[^\s{DOUBLE_QUOTES}{SINGLE_QUOTES}]*)    # as in "$SCRATCH"/runs
     |(?P<bare>.*?))
"""
_END = rf"(?:\s+(?={_NEXT_FLAG})|\s+\#.*|$)"
_FLAG = re.compile(
    rf"""(?P<name>(?:--?|{_LONG_DASH})[\w.?-]+(?:\[[0-9]+\][\w.]*)*)
         (?:(?:\s*=|\s+(?=[^\s\#])(?!{_NEXT_FLAG}))     # an equals sign, or a space before a value
            {_VALUE})?
         {_END}                                         # up to the next flag, a comment or the end
    """,
    re.VERBOSE,
)
_LONE_VALUE = re.compile(_VALUE + _END, re.VERBOSE)


def read_text(path: Path) -> str:
    try:
        return decoded(path.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise UsageError(f"{path} is not UTF-8 text: {error}") from error


def replace_file_flag(
    args: Sequence[str], flag: str, replacement: Callable[[str], list[str]]
) -> list[str]:
    """Puts `replacement(FILE)` in the place of each `--flag=FILE` and `--flag FILE`."""
    replaced = []
    rest = iter(args)
    for arg in rest:
        name, equals, value = arg.partition("=")
        if name not in (f"--{flag}", f"-{flag}"):
            replaced.append(arg)
        elif equals or (value := next(rest, "")):
            replaced += replacement(value)
        else:
            raise UsageError(f"--{flag} needs the name of a file")
    return replaced


def expand_flagfiles(args: Sequence[str], _open: tuple[Path, ...] = ()) -> list[str]:
    """Puts the flags of each file in the place of its `--flagfile`."""

    def flags_in(name: str) -> list[str]:
        if not name:  # absl's way to say "none"
            return []
        path = Path(name).expanduser()
        if path.resolve() in _open:
            raise UsageError(f"the flag file {path} includes itself")
        found: list[str] = []
        for number, line in enumerate(read_text(path).splitlines(), 1):
            try:
                _add_arguments(line, found)
            except ValueError as error:
                raise UsageError(f"{path}, line {number}: {error}") from error
        return expand_flagfiles(found, (*_open, path.resolve()))

    return replace_file_flag(args, "flagfile", flags_in)


def _add_arguments(line: str, args: list[str]) -> None:
    """Appends the arguments on one line to `args`, which holds those of the lines before it."""
    line = re.sub(r"(^|\s+)\\$", "", line.strip())
    if line.startswith(("#", "//")):
        return
    while line:
        found = _FLAG.match(line)
        if found:
            name = re.sub(f"^{_LONG_DASH}", "--", found["name"])
            value = _value_in(found, name)
            args.append(name if value is None else f"{name}={value}")
        elif args and args[-1].startswith("-") and "=" not in args[-1]:
            found = _LONE_VALUE.match(line)
            assert found is not None, "any text is a value"
            args.append(_value_in(found, args[-1]) or "")
        else:
            raise ValueError("this is not a flag; flags look like --name=value")
        line = line[found.end() :]


def _value_in(found: re.Match[str], flag: str) -> str | None:
    """As in a shell, variables are replaced everywhere but between single quotes."""
    if found["bare"] is not None:
        bare = found["bare"].strip()
        check_unquoted(bare, flag)
        return expand_variables(bare, flag)
    if found["double"] is not None:
        return expand_variables(found["double"], flag) + expand_variables(found["tail"], flag)
    if found["single"] is not None:
        return found["single"] + expand_variables(found["tail"], flag)
    return None
