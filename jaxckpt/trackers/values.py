"""Turns what programs log into flat names and plain Python values."""

import argparse
import dataclasses
import json
import math
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxckpt.redaction import redact


def flatten(log: Mapping[Any, Any]) -> dict[str, Any]:
    """Joins nested keys with "/". Scalars become Python's own, and a device axis is averaged.

    Secrets in text are redacted. Any other value is left as it is, for the tracker to take or
    refuse.
    """
    flat = {name: to_scalar(value) for name, value in named_values(log).items()}
    for name, value in flat.items():
        if isinstance(value, str):
            flat[name] = redact(value, name)
    return flat


def named_values(log: Mapping[Any, Any]) -> dict[str, Any]:
    """Joins nested keys with "/", and reads no array."""
    if not hasattr(log, "items"):
        raise TypeError(f"log takes a dict of names and values, not a {type(log).__name__}.")
    named: dict[str, Any] = {}
    for name, value in _leaves(log, ""):
        if name in named:
            raise ValueError(f"Two logged values have the name {name!r}.")
        named[name] = value
    return named


def is_plain(value: Any) -> bool:
    return value is None or isinstance(value, int | float | str)


def refuse_others(values: Mapping[str, Any]) -> None:
    """Raises for what is neither a number nor text. Call it after recording the rest."""
    others = [
        f"{name!r} ({type(value).__name__}{list(getattr(value, 'shape', ())) or ''})"
        for name, value in values.items()
        if not is_plain(value)
    ]
    if others:
        raise TypeError(f"Only real numbers and text can be logged, not {', '.join(others)}.")


def as_step(step: Any) -> int:
    """Takes a Python or array integer, also one with a device axis."""
    step = to_scalar(step)
    if isinstance(step, float) and step.is_integer():
        return int(step)
    try:
        return operator.index(step)
    except TypeError:
        raise TypeError(f"A step must be a whole number, not {step!r}.") from None


def to_numpy(value: Any) -> NDArray[Any]:
    if hasattr(value, "detach"):  # PyTorch, whose bfloat16 NumPy cannot take
        value = value.detach().cpu()
        value = value.double() if value.is_floating_point() else value
    return np.asarray(value)


def to_json(value: Any) -> str:
    """Strict JSON on one line. What JSON cannot hold becomes text, such as "NaN"."""
    return json.dumps(_for_json(value), allow_nan=False)


def settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments of `init` as plain values, without their secrets.

    `init(config={"lr": 1})`, which is W&B's way, means the same as `init(lr=1)`.
    """
    plain = redact(_for_json(config))
    return dict(plain.pop("config") | plain if isinstance(plain.get("config"), dict) else plain)


def without_secrets(config: Mapping[str, Any]) -> dict[str, Any]:
    """Redacts the settings that hold a secret, and leaves the others as they are."""
    cleaned = dict(config)
    for name, value in config.items():
        plain = _for_json(value)
        redacted = redact(plain, str(name))
        if redacted is not plain:
            cleaned[name] = redacted
    return cleaned


def _leaves(node: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    if hasattr(node, "_asdict"):
        node = node._asdict()
    for key, value in enumerate(node) if isinstance(node, list | tuple) else node.items():
        if _is_branch(value):
            yield from _leaves(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def _is_branch(value: Any) -> bool:
    if isinstance(value, list | tuple):
        # A list of a tracker's own objects, such as wandb.Image, must stay in one piece.
        return all(is_plain(each) or hasattr(each, "dtype") or _is_branch(each) for each in value)
    return isinstance(value, Mapping)


def to_scalar(value: Any) -> Any:
    """Returns the Python number of a scalar, the mean of a vector, and anything else as it is."""
    if not hasattr(value, "dtype") or getattr(value, "ndim", 2) > 1:
        return value
    array = to_numpy(value)
    if array.size == 1:
        return float(array.item()) if jnp.issubdtype(array.dtype, jnp.floating) else array.item()
    if array.size == 0 or array.dtype.kind in "cSUOMm":
        return value
    with np.errstate(all="ignore"):
        return float(array.astype(np.float64).mean())


def _for_json(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if is_plain(value):
        return value
    if isinstance(value, type):
        return value.__name__
    if isinstance(value, argparse.Namespace) or dataclasses.is_dataclass(value):
        value = getattr(value, "__dict__", value)
    if hasattr(value, "items"):
        return {str(key): _for_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_for_json(each) for each in value]
    if isinstance(value, set | frozenset):  # Each process has its own order for a set of strings.
        return sorted((_for_json(each) for each in value), key=str)
    if hasattr(value, "tolist"):
        return _for_json(value.tolist())
    return str(value)
