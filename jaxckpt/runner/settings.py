"""Decides a job's settings: the defaults, then what earlier jobs gave, then what this one gives.

A setting is named as its flag is: `max_steps`, or `config.model.width`.
"""

import dataclasses
import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from absl import flags
from absl.app import UsageError
from ml_collections.config_flags import config_path

from jaxckpt.cluster import Cluster
from jaxckpt.runner import fields
from jaxckpt.runner.config import differences, plain_settings, plain_value
from jaxckpt.runner.console import say
from jaxckpt.runner.experiment import Experiment
from jaxckpt.runner.record import Record
from jaxckpt.runner.stored_values import from_stored, is_all_secret, to_stored, without_credentials
from jaxckpt.trackers.group import check_names

FLAGS = flags.FLAGS

# Hosts that differ in one of these, or in the configuration, would train wrongly or hang.
_SAME_ON_ALL_HOSTS = (
    "seed",
    "max_steps",
    "log_interval",
    "eval_interval",
    "save_checkpoint_interval",
    "save_every_steps",
    "keep_every_steps",
    "gather",
)
TRAINER_FLAGS = (
    *_SAME_ON_ALL_HOSTS,
    *("tracker", "staging", "host_memory", "reuse", "max_failed_saves"),
    *("host_timeout", "on_resize"),
)
"""The runner's flags that a trainer inherits.

The others say where this one job runs, or how it starts. Without `--keep`, the
`Checkpointer` itself takes over the run's rules.
"""


@dataclasses.dataclass(frozen=True)
class CommandLine:
    """What this job was given, apart from the values, which are in absl's `FLAGS`."""

    fields: Collection[str]
    """The fields of the configuration that a file or a flag has set as a whole."""
    items: Mapping[str, Any]
    """The values of flags such as `--config.widths[0]`, which set only a part of a field."""
    program_flags: Collection[str] = ()
    """All the flags that the program defines itself, whether or not they were given."""


class Settings(NamedTuple):
    """A job's settings, as its checkpoints will record them."""

    plain: dict[str, Any]
    given: dict[str, Any]
    inherited: list[str]


def inherit(
    kind: type[Experiment[Any]],
    command_line: CommandLine,
    earlier: Mapping[str, Any],
    flag_names: Collection[str],
    record: Record | None,
) -> Settings:
    """Completes `FLAGS` and `FLAGS.config` from what earlier jobs gave.

    Args:
        kind: The experiment.
        command_line: What this job gives, which wins.
        earlier: What earlier jobs gave, in stored form.
        flag_names: The flags to inherit and to record, beside the program's own.
        record: The checkpoint that this job goes on from or evaluates, if there is one.

    Raises:
        UsageError: The seed is not the run's, or a setting has to be given again.
    """
    flag_names = [*flag_names, *command_line.program_flags]
    own = [f"config.{name}" for name in command_line.fields]
    own += [name for name in flag_names if FLAGS[name].present]
    defaults = kind.default_config()
    inherited, not_rebuilt = [], []
    for name, stored in earlier.items():
        # The code may have dropped a setting since.
        field = name.removeprefix("config.")
        is_known = name in flag_names or (field != name and fields.may_have(defaults, field))
        if not is_known or any(fields.overlap(name, other) for other in own):
            continue
        try:
            _set(name, stored)
            inherited.append(name)
        except (TypeError, ValueError, flags.Error):
            not_rebuilt.append(name)
    for path, value in command_line.items.items():
        _set_item(path, value)
        own.append(f"config.{path.partition('[')[0]}")

    plain = plain_settings(FLAGS.config, seed=FLAGS.seed, max_steps=FLAGS.max_steps)
    saved = record.settings if record else {}
    _check_seed(saved)
    _check_none_is_missed(not_rebuilt, saved, plain)
    given = _stored_settings([*own, *inherited, *not_rebuilt], flag_names)
    return Settings(plain, given, inherited)


def inherit_flag(name: str, earlier: Mapping[str, Any]) -> None:
    """Inherits one of the runner's flags, ahead of all other settings."""
    if name in earlier and not FLAGS[name].present:
        _set(name, earlier[name])


def agree(hosts: Cluster, settings: Settings) -> Settings:
    """Refuses hosts that were given different settings for the training.

    A flag that may differ, such as one of the program's own, is then not recorded: no later job
    could inherit it rightly.
    """

    def compare(all_given: list[dict[str, Any]]) -> dict[str, int]:
        first = all_given[0]
        differing: dict[str, int] = {}
        for host, given in enumerate(all_given):
            for name in first.keys() | given.keys():
                # As text, because NaN is not equal to itself.
                if repr(first.get(name, ...)) != repr(given.get(name, ...)):
                    differing.setdefault(name, host)
        return differing

    differing = hosts.together("compare the settings", lambda: settings.given, compare)
    for name, host in sorted(differing.items()):
        if name.startswith("config.") or name in _SAME_ON_ALL_HOSTS:
            raise UsageError(
                f"hosts 0 and {host} were not given the same --{name}. "
                "Start every host with the same flags and the same --config files"
            )
    given = {name: value for name, value in settings.given.items() if name not in differing}
    return settings._replace(given=given)


def check_same_config(record: Record, settings: Settings) -> None:
    """For a run with no step left: a job that ended well would pass for one that had trained."""
    saved, current = (fields.leaves(each["config"]) for each in (record.settings, settings.plain))
    changed = [
        f"config.{name}"
        for name in sorted(saved | current)
        if not (is_all_secret(saved.get(name)) or is_all_secret(current.get(name)))
        and _comparable(saved.get(name)) != _comparable(current.get(name))
    ]
    if changed:
        raise UsageError(
            f"{FLAGS.checkpoint_dir} is finished, at step {record.step}, and was trained with "
            f"another {', '.join(changed)}. For a new run, give a new --checkpoint_dir. To train "
            "this one further with the change, raise --max_steps"
        )


def say_changes(saved: Mapping[str, Any], settings: Settings, *, but: str = "") -> None:
    """Prints what was inherited, and what differs from a checkpoint's `saved` settings."""
    for name in settings.inherited:
        value = json.dumps(plain_value(_current_value(name)))
        say(f"inherited from an earlier job: --{name}={value}")
    old, new = ({k: v for k, v in each.items() if k != but} for each in (saved, settings.plain))
    for line in differences(old, new):
        say(f"differs from the saved step: {line}")


def _current_value(name: str) -> Any:
    if name.startswith("config."):
        return fields.leaves(FLAGS.config, "config.").get(name)
    return FLAGS[name].value


def _set(name: str, stored: Any) -> None:
    value = from_stored(stored, _current_value(name))
    if name.startswith("config."):
        fields.set_field(FLAGS.config, name.removeprefix("config."), value)
        return
    if name == "tracker":
        check_names(value)
    setattr(FLAGS, name, value)


def _set_item(path: str, value: Any) -> None:
    """Sets an item once more, as the list that holds it may have been inherited since."""
    try:
        config_path.set_value(path, FLAGS.config, value)
    except LookupError as error:
        raise UsageError(f"--config.{path}: what an earlier job gave has no such item") from error


def _stored_settings(names: Collection[str], flag_names: Collection[str]) -> dict[str, Any]:
    """Returns the stored forms of the named settings, but for the secrets among them."""
    flag_values = {name: FLAGS[name].value for name in flag_names if name in names}
    values = fields.leaves(FLAGS.config, "config.") | flag_values
    # Whether a field is secret also depends on its group, such as `credentials`.
    redacted = fields.leaves(plain_settings(FLAGS.config, **flag_values))
    return {
        name: to_stored(value, name)
        for name, value in values.items()
        if any(fields.overlap(name, each) for each in names)
        and not is_all_secret(redacted.get(name))
    }


def _comparable(value: Any) -> str:
    return without_credentials(json.dumps(value))


def _check_seed(saved: Mapping[str, Any]) -> None:
    seed = saved.get("seed", FLAGS.seed)
    if seed != FLAGS.seed:
        raise UsageError(
            f"{FLAGS.checkpoint_dir} holds a run with --seed={seed}, not {FLAGS.seed}. Leave out "
            "--seed to use that run, or give a new --checkpoint_dir for another"
        )


def _check_none_is_missed(
    not_rebuilt: list[str], saved: Mapping[str, Any], current: Mapping[str, Any]
) -> None:
    """A setting that cannot be inherited must not fall back to a default that differs from it."""
    old, new = fields.leaves(saved), fields.leaves(current)
    missed = [name for name in not_rebuilt if name not in old or old[name] != new.get(name)]
    if missed:
        raise UsageError(
            f"an earlier job gave {', '.join(missed)}, which this one cannot take from the "
            "checkpoint. Give it again, by flag or with --config=FILE"
        )
