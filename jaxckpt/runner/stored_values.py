"""Stores a setting's value in a checkpoint's metadata, so that a later job can rebuild it exactly.

Numbers, text, None and lists stand for themselves. Any other value becomes a dict with one key,
which names its kind. Rebuilding a value imports nothing and runs no code that the checkpoint names.
"""

import enum
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from jaxckpt.redaction import REDACTED, redact

NOT_STORED = {"not stored": None}
"""Stands for a value that cannot be rebuilt, such as a function."""

_SCALARS = (type(None), bool, int, float, str)


def to_stored(value: Any, name: str) -> Any:
    """Returns the stored form of the setting `name`. A URL loses its credentials."""
    try:
        return _encode(redact(value, name))
    except (TypeError, ValueError):
        return NOT_STORED


def from_stored(stored: Any, default: Any) -> Any:
    """Rebuilds a value, or raises a `ValueError`. An enum's class comes from `default`."""
    match stored:
        case list(items):
            first = default[0] if isinstance(default, list | tuple) and default else None
            return [from_stored(item, first) for item in items]
        case {"tuple": list(items)}:
            return tuple(from_stored(items, default))
        case {"dict": list(pairs)}:
            return {from_stored(key, None): from_stored(item, None) for key, item in pairs}
        case {"path": str(text)}:
            return Path(text)
        case {"dtype": str(name)}:
            return jnp.dtype(name)
        case {"numpy type": str(name)}:
            return jnp.dtype(name).type
        case {"jax type": str(name)}:
            return getattr(jnp, jnp.dtype(name).name)
        case {"enum": str(name)} if (
            isinstance(default, enum.Enum) and name in type(default).__members__
        ):
            return type(default)[name]
        case str() if REDACTED in stored:
            raise ValueError("the value held a secret")
        case dict():
            raise ValueError("the value was not stored in a form that can be rebuilt")
    return stored


def is_all_secret(redacted: Any) -> bool:
    """Whether `redact` has left none of a setting's text. Such a setting is never handed on."""
    if isinstance(redacted, list):
        texts = [item for item in redacted if isinstance(item, str | list)]
        return bool(texts) and all(map(is_all_secret, texts))
    return bool(redacted == REDACTED)


def without_credentials(text: str) -> str:
    """Drops the parts of the URLs in `text` that `redact` has marked."""
    text = text.replace(f"{REDACTED}@", "")
    text = re.sub(rf"(?<=[?&])[\w.-]+={REDACTED}&", "", text)
    return re.sub(rf"[?&][\w.-]+={REDACTED}", "", text)


def _encode(value: Any) -> Any:
    if type(value) is str:
        text = without_credentials(value)
        if REDACTED in text:
            raise ValueError("the value holds a secret")
        return text
    if type(value) in _SCALARS:
        return value
    if type(value) is list:
        return [_encode(item) for item in value]
    if type(value) is tuple:
        return {"tuple": [_encode(item) for item in value]}
    if isinstance(value, Mapping | ConfigDict):
        return {"dict": [[_encode(key), _encode(item)] for key, item in value.items()]}
    if isinstance(value, enum.Enum):
        return {"enum": value.name}
    if isinstance(value, Path):
        return {"path": _encode(redact(str(value)))}
    if isinstance(value, np.dtype) and value.kind in "biufcV" and not value.names:
        return {"dtype": value.name}
    if isinstance(value, type):
        name = value.__name__
        if issubclass(value, np.generic) and jnp.dtype(value).type is value:
            return {"numpy type": name}
        if getattr(jnp, name, None) is value:
            return {"jax type": name}
    raise ValueError(f"a {type(value).__name__} cannot be stored")
