"""The runner's flags, and the parsing of its command line."""

import re
import sys
from collections.abc import Collection, Sequence
from typing import Any

from absl import flags
from absl.app import UsageError
from ml_collections import ConfigDict, config_flags

from jaxckpt.redaction import redact
from jaxckpt.runner import fields
from jaxckpt.runner.checkpoint_flags import define_checkpoint_flags
from jaxckpt.runner.config import apply_config_file, check_field, plain_settings, plain_value
from jaxckpt.runner.experiment import Experiment
from jaxckpt.runner.flagfiles import expand_flagfiles, replace_file_flag
from jaxckpt.runner.settings import CommandLine
from jaxckpt.trackers.group import TRACKER_NAMES, check_names

flags.disclaim_key_flags()
FLAGS = flags.FLAGS

_CONFIG_HELP = (
    "A .py file with get_config(), or a .json or .yaml file, that changes some of these defaults. "
    "--config.NAME=VALUE changes one."
)


def parse_command_line(
    kind: type[Experiment[Any]], argv: Sequence[str], program_flags: Collection[str] = ()
) -> CommandLine:
    """Parses into absl's `FLAGS`, after `define_flags`. Any fault is a `UsageError`."""
    config = kind.default_config()
    args = expand_flagfiles(argv[1:])
    args, from_files = _apply_config_files(config, args)
    args = [_spell_out(arg, kind) for arg in args]
    for arg in args:
        if override := re.match(r"--?(?:no)?config\.([^=]*)", arg):
            check_field(config, override[1], override[0])
    argv = [argv[0], *args]
    try:
        config_flags.DEFINE_config_dict("config", config, _CONFIG_HELP, sys_argv=argv)
        _redact_help(config)
        FLAGS.register_key_flag_for_module(sys.argv[0], FLAGS["config"])
        left_over = FLAGS(argv)[1:]
        FLAGS["tracker"].value = [name.strip() for name in ",".join(FLAGS.tracker).split(",")]
        check_names(FLAGS.tracker)
    except (flags.Error, ValueError, TypeError, LookupError) as error:
        raise UsageError(str(error)) from error
    if left_over:
        raise _unexpected(left_over[0], argv)
    _check_job_flags()

    overrides = config_flags.get_override_values(FLAGS["config"])
    items = {path: value for path, value in overrides.items() if "[" in path}
    named = [*from_files, *(path for path in overrides if path not in items)]
    given = [
        field for field in fields.leaves(config) if any(fields.overlap(field, n) for n in named)
    ]
    return CommandLine(given, items, program_flags)


def flags_of_program(kind: type[Experiment[Any]]) -> list[str]:
    """Names the flags of the main module and the experiment's. Call it before `define_flags`."""
    modules = [sys.argv[0], *(base.__module__ for base in kind.__mro__)]
    return sorted({flag.name for each in modules for flag in FLAGS.get_key_flags_for_module(each)})


def define_flags(kind: type[Experiment[Any]]) -> None:
    """All but `--config`, whose overrides depend on the command line."""
    define_checkpoint_flags()
    flags.DEFINE_enum(
        "mode", "train", ["train", "eval"], "Train, or follow the run and evaluate each step."
    )
    flags.DEFINE_integer("max_steps", kind.default_max_steps, "The run's last step.", 1)
    flags.DEFINE_integer("seed", 0, "The seed of everything random.", 0, 2**32 - 1)
    flags.DEFINE_integer("log_interval", 50, "Steps between reports of the metrics.", 1)
    flags.DEFINE_integer(
        "eval_interval",
        kind.default_eval_interval,
        "Steps between evaluations in the trainer, which also evaluates the last. 0 for none.",
        lower_bound=0,
    )
    flags.DEFINE_float(
        "eval_timeout", None, "With --mode=eval, fail after this many seconds with no new step.", 0
    )
    flags.DEFINE_multi_string(
        "tracker", ["jsonl"], f"Where metrics go: {', '.join(TRACKER_NAMES)}."
    )
    flags.DEFINE_string(
        "init_from", None, "A run's folder or a checkpoint for a new run to start from, at step 0."
    )
    flags.DEFINE_string("init_step", None, "Which step of --init_from: a number, or 'best'.")
    flags.register_validator(
        "init_step", lambda step: step in (None, "best") or step.isdecimal(), "not a step or 'best'"
    )
    flags.DEFINE_list("init_skip", [], "Parts of the state that --init_from leaves as they are.")
    flags.DEFINE_enum(
        "on_resize",
        None,
        ["first", "reset"],
        "For a resume on another number of hosts or devices: values that differed between them "
        "all take the first one's, or start anew as init() makes them.",
    )
    flags.DEFINE_string("coordinator_address", None, "HOST:PORT of process 0 of the job.")
    flags.DEFINE_integer("num_processes", None, "How many processes the job has.", 1)
    flags.DEFINE_integer("process_id", None, "Which of them this one is, from 0.", 0)
    flags.DEFINE_bool(
        "detect_cluster", False, "Let JAX find the job's processes (Cloud TPU, Slurm and others)."
    )
    for name, text in kind.config_flags.items():
        flags.DEFINE_string(name, None, f"{text} Short for --config.{name}.")


def _apply_config_files(config: ConfigDict, args: Sequence[str]) -> tuple[list[str], list[str]]:
    """Takes each `--config=FILE` out of `args`, so overrides win wherever they stand.

    Returns the other arguments, and the fields that the files name.
    """
    named: list[str] = []

    def apply(file: str) -> list[str]:
        if not file:
            raise UsageError("--config needs the name of a file")
        named.extend(apply_config_file(config, file))
        return []

    return replace_file_flag(args, "config", apply), named


def _redact_help(config: ConfigDict) -> None:
    """`--help` prints the configuration, in which a file may have put a secret."""
    redacted = plain_settings(config)["config"]
    if redacted != plain_value(config):
        FLAGS["config"].default_as_str = repr(redacted)


def _unexpected(argument: str, argv: Sequence[str]) -> UsageError:
    before = argv[argv.index(argument, 1) - 1].rstrip("=")
    # A space after `--api_key=` leaves the key as an argument of its own.
    shown = redact([before, argument])[1]
    return UsageError(f"unexpected argument {shown!r}; flags look like --name=value")


def _spell_out(arg: str, kind: type[Experiment[Any]]) -> str:
    is_short = arg.startswith("-") and arg.lstrip("-").partition("=")[0] in kind.config_flags
    return f"--config.{arg.lstrip('-')}" if is_short else arg


def _check_job_flags() -> None:
    if not FLAGS.init_from and (FLAGS.init_step or FLAGS.init_skip):
        raise UsageError("--init_step and --init_skip need --init_from")
    if FLAGS.keep_every_steps == 0 and FLAGS.keep is None:
        raise UsageError("--keep_every_steps=0 needs --keep, or the run's own rules would apply")
    address, count, index = FLAGS.coordinator_address, FLAGS.num_processes, FLAGS.process_id
    given = [value is not None for value in (address, count, index)]
    alone = count == 1 and not index
    if any(given) and not (all(given) or alone or FLAGS.detect_cluster):
        raise UsageError("--coordinator_address, --num_processes and --process_id go together")
    if count is not None and index is not None and index >= count:
        raise UsageError(f"--process_id={index} must be less than --num_processes={count}")
    if address is not None:
        found = re.fullmatch(r"[^\s/]+:([0-9]{1,5})", address)
        if not found or not 0 < int(found[1]) < 2**16:
            raise UsageError(f"--coordinator_address must be HOST:PORT, not {address!r}")
