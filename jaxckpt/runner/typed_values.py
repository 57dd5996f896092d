"""Reads a value as the person who typed it into a file meant it: with its quotes and variables.

Each function raises a `ValueError` where the meaning is in doubt. Its message never repeats the
value, which may be a secret; the caller adds the file and the line.
"""

import os
import re

from jaxckpt.redaction import is_secret

DOUBLE_QUOTES = '"\u201c\u201d\u201e\u00ab\u00bb'
SINGLE_QUOTES = "'\u2018\u2019\u201a"
"""The straight quote, and those that word processors and chat programs put in its place."""

QUOTED = (
    f'[{DOUBLE_QUOTES}](?P<double>(?:(?<=")[^"]*|[^{DOUBLE_QUOTES}]*))[{DOUBLE_QUOTES}]'
    f"|[{SINGLE_QUOTES}](?P<single>(?:(?<=')[^']*|[^{SINGLE_QUOTES}]*))[{SINGLE_QUOTES}]"
)
"""A pattern for text in quotes. Inside straight quotes, curly ones are part of the text."""

_VARIABLE = re.compile(
    r"\\\$|\$(?P<bare>[A-Za-z_]\w*)|\$\{(?P<braced>[A-Za-z_]\w*)\}|\$[({]|`.*`", re.ASCII
)
# An apostrophe, which follows a letter, is no quote.
_CURLY_QUOTE = re.compile(f"[{DOUBLE_QUOTES[1:]}]|(?<!\\w)[{SINGLE_QUOTES[1:]}]")
_INVISIBLE = re.compile("[\u00ad\u200b\u2060\ufeff]")


def expand_variables(text: str, name: str) -> str:
    """Replaces `$NAME` and `${NAME}` in the value of the setting `name`, as a shell would."""
    literally = "put the value in single quotes to keep it as it is"

    def value_of(found: re.Match[str]) -> str:
        if found[0] == "\\$":
            return "$"
        variable = found["bare"] or found["braced"]
        if variable is None:
            raise ValueError(
                f"{name} needs a shell, as only $NAME and ${{NAME}} are replaced here. "
                f"Write the result, or {literally}"
            )
        # An empty variable would turn $SCRATCH/runs into /runs.
        if not os.environ.get(variable):
            may_be_secret = found[0] != text and is_secret(name, text)
            shown = "a variable" if may_be_secret else f"${variable}"
            raise ValueError(f"{name} uses {shown}, which is not set. Export it, or {literally}")
        return os.environ[variable]

    return _VARIABLE.sub(value_of, text)


def check_unquoted(text: str, name: str) -> None:
    """Refuses characters that come from pasting, and that no one means to be in a bare value."""
    if text.startswith(tuple(DOUBLE_QUOTES + SINGLE_QUOTES)) and text.count(text[0]) % 2:
        raise ValueError(f"the value of {name} has a quote that is not closed")
    if _CURLY_QUOTE.search(text):
        raise ValueError(
            f"the value of {name} has curly quotes. Type straight ones, or put the whole value "
            "in straight quotes to keep them"
        )
    invisible = _INVISIBLE.search(text)
    if invisible:
        raise ValueError(
            f"the value of {name} has the invisible character {invisible[0]!a}. Type it again"
        )
