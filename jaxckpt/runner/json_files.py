"""Reads JSON, and refuses a repeated key, of which `json` would silently keep the last."""

import json
import re
from typing import Any

from jaxckpt.runner.yaml_files import LineError, note_key

_TOKEN = re.compile(r'(?P<string>"(?:[^"\\]|\\.)*")(?=(?P<colon>\s*:)?)|[{}\n]')


def parse_json(text: str) -> Any:
    """Returns the file's value. A fault is a `LineError`."""
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise LineError(error.lineno, f"{error.msg} (column {error.colno})") from None
    # `json` tells no hook where a key stands, so the text, now known to be valid, is scanned.
    open_objects: list[dict[str, int]] = []
    line = 1
    for token in _TOKEN.finditer(text):
        if token[0] == "\n":
            line += 1
        elif token[0] == "{":
            open_objects.append({})
        elif token[0] == "}":
            open_objects.pop()
        elif token["colon"]:
            note_key(open_objects[-1], json.loads(token["string"]), line)
    return value
