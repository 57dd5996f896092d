"""The flags that describe a `Checkpointer`, for the runner and for people with their own loop."""

import math
from typing import Any, Literal

from absl import flags

from jaxckpt.checkpointer import Checkpointer
from jaxckpt.policy import Keep
from jaxckpt.runner.typed_values import DOUBLE_QUOTES, SINGLE_QUOTES
from jaxckpt.text import parse_size

# The flags then count as the calling program's own, and its --help lists them.
flags.disclaim_key_flags()

_FOR_MEMORY = ("staging", "host_memory")
_YIELDING = (*_FOR_MEMORY, "reuse", "max_failed_saves")
_NOT_EXPANDED = (
    "starts with a $ or a quote that no shell has replaced. Give the folder itself, or put ./ in "
    "front if that is its name"
)


class _YieldingFlag(flags.Flag[Any]):
    """A program's own flag of this name wins, whether it is defined earlier or later."""

    def __init__(self, parser: Any, name: str, default: str | None, text: str) -> None:
        is_switch = isinstance(parser, flags.BooleanParser)
        serializer = flags.ArgumentSerializer[Any]()
        super().__init__(
            parser, serializer, name, default, text, boolean=is_switch, allow_override=True
        )


class _SizeParser(flags.ArgumentParser[int]):
    def parse(self, argument: str) -> int:
        return parse_size(str(argument))


def define_checkpoint_flags(flag_values: flags.FlagValues = flags.FLAGS) -> None:
    """Defines `--checkpoint_dir`, `--save_checkpoint_interval`, `--keep` and their kin.

    Args:
        flag_values: Where to define them, if not in absl's own `FLAGS`.

    Raises:
        absl.flags.DuplicateFlagError: The program has one of them already. Only `--staging`,
            `--host_memory`, `--reuse` and `--max_failed_saves` yield to a program's own.

    Example:
        >>> from absl import flags
        >>> from jaxckpt import runner
        >>> runner.define_checkpoint_flags(values := flags.FlagValues())
        >>> values["save_checkpoint_interval"].default
        300.0
    """
    flags.DEFINE_string(
        "checkpoint_dir",
        None,
        "The run's folder, on a disk or in a bucket. A run that is there is resumed.",
        flag_values,
    )
    flags.DEFINE_float(
        "save_checkpoint_interval",
        300.0,
        "Seconds between saves. 0 saves every step, and inf turns timed saves off.",
        flag_values=flag_values,
    )
    flags.DEFINE_integer(
        "save_every_steps",
        None,
        "Also save at each multiple of this step. 0 for none.",
        lower_bound=0,
        flag_values=flag_values,
    )
    flags.DEFINE_string(
        "keep",
        None,
        "How many of the newest steps to keep, or 'all'. By default as the run does, or else 2.",
        flag_values,
    )
    flags.DEFINE_integer(
        "keep_every_steps",
        None,
        "Also keep, permanently, the first step saved at or after each multiple of this. "
        "Beside --keep, 0 adds no more such steps.",
        lower_bound=0,
        flag_values=flag_values,
    )
    flags.DEFINE_bool(
        "gather",
        False,
        "Bring state that is sharded across hosts to host 0, which then writes alone.",
        flag_values,
    )
    flags.DEFINE_float(
        "host_timeout", 600.0, "Seconds to wait for another host.", flag_values=flag_values
    )
    for flag in (
        _YieldingFlag(
            flags.EnumParser(["auto", "host", "device"]),
            "staging",
            "auto",
            "Where a save's snapshot is: host, device, or auto for the host and, past "
            "--host_memory, devices that have room.",
        ),
        _YieldingFlag(
            _SizeParser(),
            "host_memory",
            None,
            "The most that a save or restore holds on one host, such as 8GiB.",
        ),
        _YieldingFlag(
            flags.BooleanParser(),
            "reuse",
            "true",
            "Link or copy arrays that stay the same from an earlier step, and do not write them.",
        ),
        _YieldingFlag(
            flags.IntegerParser(lower_bound=0),
            "max_failed_saves",
            "0",
            "How many saves in a row may fail, with a warning, before the job does.",
        ),
    ):
        if flag.name not in flag_values:
            flags.DEFINE_flag(flag, flag_values)
    for name, is_valid, message in (
        ("checkpoint_dir", lambda path: path and path.strip(), "must name the run's folder"),
        ("checkpoint_dir", _is_expanded, _NOT_EXPANDED),
        ("save_checkpoint_interval", lambda secs: secs >= 0, "must be 0 or more seconds"),
        ("keep", _is_keep, "must be a whole number of at least 1, or 'all'"),
        ("host_timeout", lambda secs: 0 < secs < 1e9, "must be more than 0 seconds, and finite"),
    ):
        flags.register_validator(name, is_valid, message, flag_values)


def checkpointer_from_flags(
    flag_values: flags.FlagValues = flags.FLAGS,
    *,
    best_metric: str | None = None,
    best_mode: Literal["min", "max"] | None = None,
    **options: Any,
) -> Checkpointer:
    """Makes the `Checkpointer` that the flags of `define_checkpoint_flags` describe.

    Args:
        flag_values: The parsed flags, if not absl's own `FLAGS`.
        best_metric: Also keep the step that is best by this metric.
        best_mode: "min" or "max": whether the lowest or the highest value is best. It may be left
            out for a well-known name, such as "loss" or "accuracy".
        **options: More arguments for `Checkpointer`, such as `replicated`. They win over the flags.

    Returns:
        The `Checkpointer`.

    Raises:
        absl.flags.UnparsedFlagAccessError: The flags are not parsed yet.
        ValueError: There is no `best_mode`, and the name of `best_metric` does not tell it.

    Example:
        >>> from absl import flags
        >>> from jaxckpt import runner
        >>> runner.define_checkpoint_flags(values := flags.FlagValues())
        >>> rest = values(["train", "--checkpoint_dir=runs/flags", "--save_every_steps=10"])
        >>> with runner.checkpointer_from_flags(values) as ckpt:
        ...     ckpt.due(10)
        True
    """
    interval = flag_values.save_checkpoint_interval
    keep = Keep(
        last=_keep_last(flag_values.keep),
        every_steps=flag_values.keep_every_steps or None,
        best=1 if best_metric else 0,
        metric=best_metric,
        mode=best_mode,
    )
    from_flags = {
        "directory": flag_values.checkpoint_dir,
        "every_secs": interval or math.inf,
        "every_steps": 1 if interval == 0 else (flag_values.save_every_steps or None),
        "keep": keep,
        "gather": flag_values.gather,
        "timeout_secs": flag_values.host_timeout,
    }
    return Checkpointer(**from_flags | _unless_yielded(flag_values, _YIELDING) | options)


def memory_options(flag_values: flags.FlagValues = flags.FLAGS) -> dict[str, Any]:
    return _unless_yielded(flag_values, _FOR_MEMORY)


def _unless_yielded(flag_values: flags.FlagValues, names: tuple[str, ...]) -> dict[str, Any]:
    ours = (flag_values[name] for name in names if name in flag_values)
    return {flag.name: flag.value for flag in ours if isinstance(flag, _YieldingFlag)}


def _keep_last(text: str | None) -> int | Literal["inherit"] | None:
    if text is None:
        return "inherit"
    return None if text == "all" else int(text)


def _is_expanded(path: object) -> bool:
    return not str(path).startswith(("$", *DOUBLE_QUOTES, *SINGLE_QUOTES))


def _is_keep(text: object) -> bool:
    return text in (None, "all") or (str(text).isdecimal() and int(str(text)) > 0)
