"""The names of a checkpoint's files."""

import re
import secrets

from jaxckpt.storage.base import TEMPORARY_NAME

MANIFEST = "manifest.json"
THIS_FILE = ""
"""How the manifest of a one-file checkpoint names the file that holds it."""

TOKEN = re.compile(r"[0-9a-f]{16}")
ARRAYS = re.compile(rf"arrays-{TOKEN.pattern}-[0-9]+\.safetensors")
OBJECTS = re.compile(rf"objects-{TOKEN.pattern}\.dill")
SHARDED = re.compile(rf"sharded-{TOKEN.pattern}")
SET_ASIDE = re.compile(rf"manifest-{TOKEN.pattern}\.(damaged|rewound)\.json")
_STEP = re.compile(r"step_([0-9]{8}|[1-9][0-9]{8,29})")


def new_token() -> str:
    return secrets.token_hex(8)


def arrays_file(token: str, number: int) -> str:
    return f"arrays-{token}-{number:03d}.safetensors"


def objects_file(token: str) -> str:
    return f"objects-{token}.dill"


def sharded_folder(token: str) -> str:
    return f"sharded-{token}"


def set_aside_manifest(reason: str) -> str:
    return f"manifest-{new_token()}.{reason}.json"


def is_payload(name: str) -> bool:
    """Whether only an attempt to save could have made this name."""
    return any(kind.fullmatch(name) for kind in (ARRAYS, OBJECTS, SHARDED, TEMPORARY_NAME))


def step_folder(step: int) -> str:
    return f"step_{step:08d}"


def step_of(name: str) -> int | None:
    found = _STEP.fullmatch(name)
    return int(found[1]) if found else None
