"""What a command prints: tables, notes, progress and JSON."""

import dataclasses
import json
import math
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from tqdm import tqdm

from jaxckpt.errors import ConflictError
from jaxckpt.text import printable, printable_lines

OK, FOUND, BAD_INPUT = 0, 1, 2
"""The exit statuses. `FOUND` is damage, or a difference."""

_WIDEST_COLUMN = 100
_BAR_DELAY_SECS = 0.5


class UsageError(Exception):
    """The command cannot do what it was asked, and has changed nothing."""


def already_exists(target: object) -> ConflictError:
    return ConflictError(f"{target} already exists. To replace it, pass --overwrite.")


@dataclasses.dataclass
class Report:
    """A command's result, for programs and for people."""

    data: dict[str, Any]
    lines: list[str]
    status: int = OK


def note(message: str) -> None:
    """To stderr, so that stdout stays a table or one JSON object."""
    tqdm.write(printable_lines(message), file=sys.stderr)


def table(
    header: Sequence[str], rows: Iterable[Sequence[str]], *, numbers: Iterable[int] = ()
) -> list[str]:
    """`numbers` are the columns to align to the right."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [min(_WIDEST_COLUMN, max(map(_width, column))) for column in zip(*cells, strict=True)]
    to_the_right = set(numbers)

    def padded(column: int, cell: str) -> str:
        space = " " * (widths[column] - _width(cell))
        return space + cell if column in to_the_right else cell + space

    return ["  ".join(padded(*each) for each in enumerate(row)).rstrip() for row in cells]


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(
        0 if unicodedata.combining(each) else 1 + (unicodedata.east_asian_width(each) in "WF")
        for each in text
    )


def age_text(secs: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if secs >= 2 * length:
            return f"{secs // length:.0f} {unit}"
    return f"{max(secs, 0):.0f} s"


def number_text(number: float | None) -> str:
    return "" if number is None else f"{number:.6g}" if isinstance(number, float) else str(number)


def progress(what: str, total: int, unit: str = "B") -> Any:
    """A bar that appears only on a terminal, and only once the work has taken a while."""
    return tqdm(
        desc=printable(what),
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        disable=None,
        leave=False,
        delay=_BAR_DELAY_SECS,
        dynamic_ncols=True,
    )


def confirmed(question: str, lines: Iterable[str]) -> bool:
    """Only a person at a terminal can confirm: a script's input is not an answer."""
    if sys.stdin is None or not sys.stdin.isatty():
        return False
    for line in lines:
        note(printable(line))
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def to_json(data: dict[str, Any]) -> str:
    return json.dumps(plain(data), allow_nan=False, indent=2)


def plain(value: Any) -> Any:
    """What strict JSON has no form for becomes text, such as "NaN"."""
    if isinstance(value, dict):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if (
        isinstance(value, int) and value.bit_length() > 4096
    ):  # Python refuses to write it in decimal.
        return hex(value)
    return value if isinstance(value, str | int | float | None) else repr(value)
