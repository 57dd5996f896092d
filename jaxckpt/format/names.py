"""The names of a checkpoint's files."""

import re
import secrets
from collections.abc import Iterable

from jaxckpt.storage.base import TEMPORARY_NAME

MANIFEST = "manifest.json"
PIN = "pinned"
PIN_OF_SET_ASIDE = "pinned-aside"
PINS = (PIN, PIN_OF_SET_ASIDE)

TOKEN = re.compile(r"[0-9a-f]{16}")
ARRAYS = re.compile(rf"arrays-{TOKEN.pattern}(?:-[0-9]+){{1,2}}\.safetensors")
INDEX = re.compile(rf"index-{TOKEN.pattern}-[0-9]+\.json")
PROBE = re.compile(rf"probe-{TOKEN.pattern}-[0-9]+")
CLEARING = re.compile(rf"clearing-{TOKEN.pattern}")
IN_FLIGHT = re.compile(rf"in-flight-{TOKEN.pattern}")
OBJECTS = re.compile(rf"objects-{TOKEN.pattern}\.dill")
SHARDED = re.compile(rf"sharded-{TOKEN.pattern}")
"""Format 1's folder of sharded arrays."""
SET_ASIDE = re.compile(rf"manifest-{TOKEN.pattern}\.(damaged|rewound)\.json")
_STEP = re.compile(r"step_([0-9]{8}|[1-9][0-9]{8,29})")


def new_token() -> str:
    return secrets.token_hex(8)


def arrays_file(token: str, host: int, number: int) -> str:
    return f"arrays-{token}-{host:04d}-{number:03d}.safetensors"


def index_file(token: str, host: int) -> str:
    return f"index-{token}-{host:04d}.json"


def objects_file(token: str) -> str:
    return f"objects-{token}.dill"


def probe_file(token: str, host: int) -> str:
    return f"probe-{token}-{host:04d}"


def clearing_notice(token: str) -> str:
    return f"clearing-{token}"


def in_flight_mark(token: str) -> str:
    return f"in-flight-{token}"


def token_in(name: str) -> str:
    """Of a name for which `is_payload` holds."""
    return str(TOKEN.findall(name)[0])


def tokens_in(payload: Iterable[str]) -> set[str]:
    """Returns the tokens in a manifest's file names. In format 1 they need not be its own."""
    return {token_in(name) for name in payload if is_payload(name)}


def set_aside_manifest(reason: str) -> str:
    return f"manifest-{new_token()}.{reason}.json"


def is_content(name: str) -> bool:
    """Whether a file of this name holds a part of a checkpoint."""
    return any(kind.fullmatch(name) for kind in (ARRAYS, INDEX, OBJECTS, SHARDED))


def is_payload(name: str) -> bool:
    """Whether only an attempt to save could have made this name."""
    scratch = (PROBE, CLEARING, IN_FLIGHT, TEMPORARY_NAME)
    return is_content(name) or any(kind.fullmatch(name) for kind in scratch)


def is_ours(name: str) -> bool:
    return name in (MANIFEST, *PINS) or is_payload(name) or SET_ASIDE.fullmatch(name) is not None


def step_folder(step: int) -> str:
    return f"step_{step:08d}"


def step_of(name: str) -> int | None:
    found = _STEP.fullmatch(name)
    return int(found[1]) if found else None
