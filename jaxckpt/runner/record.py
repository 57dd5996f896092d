"""What a run's checkpoints say about its settings.

The runner puts two entries into each checkpoint's metadata. "settings" has the whole
configuration, the seed and `max_steps`, for people and for comparisons. "given" has the settings
that came from a flag or a file, in this job or an earlier one, in the form of `stored_values`.
"""

import enum
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from absl import flags
from ml_collections import ConfigDict

from jaxckpt.cluster import Cluster
from jaxckpt.errors import CorruptError, NotFoundError
from jaxckpt.functions import info, steps
from jaxckpt.redaction import redact
from jaxckpt.runner import fields
from jaxckpt.runner.config import plain_value, typed_like
from jaxckpt.runner.experiment import Experiment
from jaxckpt.runner.stored_values import NOT_STORED, from_stored, is_all_secret, to_stored

FLAGS = flags.FLAGS


class Record(NamedTuple):
    """The settings that one checkpoint was trained with."""

    step: int
    settings: dict[str, Any]
    given: dict[str, Any]
    owes_evaluation: bool


def read_record(
    kind: type[Experiment[Any]], hosts: Cluster, at_step: int | None = None
) -> Record | None:
    """Returns the record of the newest checkpoint, or of `at_step`, and the same on all hosts.

    It is None if the runner has saved nothing in `--checkpoint_dir`.
    """
    found = hosts.from_host_0("read the run's settings", functools.partial(_find, at_step))
    if found is None:
        return None
    step, settings, given, owes_evaluation = found
    if given is None:
        given = _infer_given(kind, settings)
    return Record(step, settings, given, owes_evaluation)


def _find(at_step: int | None) -> tuple[int, Any, Any, bool] | None:
    """A checkpoint that is damaged, or that another program saved, defers to the one before it."""
    candidates = steps(FLAGS.checkpoint_dir)[::-1]
    if at_step is not None:
        # The later steps come last, for when retention has just deleted all the others.
        candidates.sort(key=lambda step: step > at_step)
    for step in candidates:
        try:
            metadata = info(FLAGS.checkpoint_dir, step=step).metadata
        except (NotFoundError, CorruptError):
            continue
        settings = metadata.get("settings")
        if isinstance(settings, dict) and isinstance(settings.get("config"), dict):
            # Checkpoints of format 2 may hold secrets.
            settings = redact(plain_value(settings))
            return step, settings, metadata.get("given"), bool(metadata.get("owes_evaluation"))
    return None


def _infer_given(kind: type[Experiment[Any]], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Guesses "given" for a checkpoint of format 2, which has only "settings".

    A value that is not today's default was either given, or is a default that has changed since.
    Both count as given, so that the run goes on as it was.
    """
    given = {
        name: settings[name]
        for name in ("seed", "max_steps")
        if name in settings and settings[name] != FLAGS[name].default
    }
    defaults = kind.default_config()
    default_values = fields.leaves(defaults)
    saved = fields.leaves(settings["config"])
    stored = {}
    for name, value in saved.items():
        default = default_values.get(name)
        if not is_all_secret(value) and fields.may_have(defaults, name):
            is_default = name in default_values and plain_value(default) == value
            if not is_default:
                stored[name] = _from_plain(default, value, name)
    # A field that the defaults compute from another must go on following that one.
    for name in list(stored):
        others = {other: value for other, value in stored.items() if other != name}
        values = fields.leaves(_defaults_with(kind, others))
        if name in values and plain_value(values[name]) == saved[name]:
            del stored[name]
    return given | {f"config.{name}": value for name, value in stored.items()}


def _from_plain(default: Any, value: Any, name: str) -> Any:
    """Returns the stored form of what "settings" shows as `value`, going by the default's type."""
    try:
        if isinstance(default, enum.Enum):
            (value,) = (member for member in type(default) if plain_value(member) == value)
        elif isinstance(default, Path):
            value = Path(value)
        elif isinstance(default, bool | int | float | str | list | tuple | None):
            value = typed_like(default, value, FLAGS.checkpoint_dir, name)
        else:
            return NOT_STORED
    except (TypeError, ValueError):
        return NOT_STORED
    return to_stored(value, name)


def _defaults_with(kind: type[Experiment[Any]], stored: Mapping[str, Any]) -> ConfigDict:
    config = kind.default_config()
    defaults = fields.leaves(config)
    for name, value in stored.items():
        try:
            fields.set_field(config, name, from_stored(value, defaults.get(name)))
        except (TypeError, ValueError):
            continue  # Inheriting it will fail in the same way, and say so.
    return config
