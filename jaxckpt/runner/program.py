"""The process around a job: its flags, its place among the hosts, and how it ends."""

import functools
import math
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
from absl import app, flags

from jaxckpt import jax_versions, wording
from jaxckpt.errors import CheckpointError, Preempted
from jaxckpt.runner.command_line import define_flags, flags_of_program, parse_command_line
from jaxckpt.runner.console import quiet_logs, without_secrets
from jaxckpt.runner.evaluator import evaluate_run
from jaxckpt.runner.experiment import Experiment
from jaxckpt.runner.settings import CommandLine
from jaxckpt.runner.start_up import StartUp
from jaxckpt.runner.training import train
from jaxckpt.saving.watchdog import end_now
from jaxckpt.text import printable_lines

flags.disclaim_key_flags()
FLAGS = flags.FLAGS

_USAGE_STATUS = 2


def main(experiment: type[Experiment[Any]], argv: Sequence[str] | None = None) -> NoReturn:
    """Runs an experiment as an absl program, and exits.

    Args:
        experiment: A subclass of `Experiment`.
        argv: The program's name and its flags, if not those of the command line.

    Raises:
        SystemExit: With 0 for a finished run, 143 for one that was preempted and is saved, 2 for a
            bad flag, bad input or the settings of another run, and 1 for any other failure.

    Example:
        >>> import contextlib, jaxckpt
        >>> from jaxckpt import runner
        >>> class Counting(runner.Experiment):
        ...     def init(self):
        ...         return 0
        ...     def step(self, state, step):
        ...         return state + 2, {}
        >>> with contextlib.suppress(SystemExit):
        ...     runner.main(Counting, ["count", "--checkpoint_dir=runs/count", "--max_steps=5"])
        >>> jaxckpt.load("runs/count")
        10
    """

    def parse(args: list[str]) -> CommandLine:
        try:
            return parse_command_line(experiment, args, program_flags)
        except app.UsageError as error:
            _fail(" ".join(str(error).split()), _USAGE_STATUS)

    program_flags = flags_of_program(experiment)
    define_flags(experiment)
    with wording.for_program("runner"), StartUp() as start_up:
        arguments = None if argv is None else list(argv)
        app.run(functools.partial(_run, experiment, start_up), arguments, flags_parser=parse)


def _run(kind: type[Experiment[Any]], start_up: StartUp, command_line: CommandLine) -> None:
    try:
        quiet_logs()
        _join_job(start_up)
        if jax.process_index() != 0:
            quiet_logs(only_warnings=True)
        (train if FLAGS.mode == "train" else evaluate_run)(kind, command_line, start_up)
    except Preempted:
        # A scheduler signals each host in turn, and a late signal must not end one at the exit
        # barrier: JAX would then abort the others.
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        raise
    except app.UsageError as error:
        _fail(str(error), _USAGE_STATUS)
    except CheckpointError as error:
        _fail(str(error), 1)
    except KeyboardInterrupt:
        _fail("interrupted; the same command resumes from the last save", 130)
    except (Exception, SystemExit) as error:
        is_success = isinstance(error, SystemExit) and not error.code
        report = traceback.format_exc()
        redacted = without_secrets(report)
        if is_success or (redacted == report and not jax.distributed.is_initialized()):
            raise
        print(redacted, end="", file=sys.stderr)
        _exit(1)


def _join_job(start_up: StartUp) -> None:
    address = FLAGS.coordinator_address
    if address is None and not FLAGS.detect_cluster:
        return
    # That service's SIGTERM handler would swallow a signal that comes outside a Checkpointer.
    jax_versions.turn_off_preemption_service()
    is_loopback = address is not None and address.startswith(("127.", "localhost:", "[::1]:"))
    join = functools.partial(
        jax.distributed.initialize,
        address,
        FLAGS.num_processes,
        FLAGS.process_id,
        cluster_detection_method=None if FLAGS.detect_cluster else "deactivate",
        initialization_timeout=math.ceil(max(FLAGS.host_timeout, 300)),
        coordinator_bind_address=address if is_loopback else None,
    )
    try:
        start_up.wait_for_hosts(join)
    except (ValueError, RuntimeError) as error:
        raise app.UsageError(f"cannot join the job: {error}") from error
    if jax.process_count() > 1 and jax.default_backend() == "cpu":
        # Only host 0 fills that cache. On jax 0.12.1 a restart then hangs in its first collective.
        jax.config.update("jax_enable_compilation_cache", False)


def _fail(message: str, status: int) -> NoReturn:
    print(f"error: {printable_lines(without_secrets(message))}", file=sys.stderr)
    _exit(status)


def _exit(status: int) -> NoReturn:
    if not jax.distributed.is_initialized():
        sys.exit(status)
    # A normal exit waits at JAX's barrier, for minutes, for hosts that may never come.
    end_now(status)
