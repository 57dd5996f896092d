"""Parses the command line, runs one command, and turns its outcome into an exit status."""

import argparse
import contextlib
import importlib
import io
import os
import sys
from collections.abc import Sequence

from jaxckpt import wording
from jaxckpt.cli.tables import fitted
from jaxckpt.cli.terminal import BAD_INPUT, FOUND, Report, UsageError, note, to_json
from jaxckpt.cli.usage import make_parser
from jaxckpt.errors import CheckpointError, CorruptError
from jaxckpt.text import printable

_INTERRUPTED, _BROKEN_PIPE = 130, 141  # As the shell reports those signals.


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 when all is well, 1 for damage or a difference, and 2 for bad usage or input."""
    try:
        args = make_parser().parse_args(argv)
    except SystemExit as stop:
        if stop.__cause__ and "--json" in (sys.argv if argv is None else argv):
            _print(to_json({"error": str(stop.__cause__)}).split("\n"))
        return int(stop.code or 0)
    try:
        with wording.for_program("cli"):
            report = _run(args)
        _print(to_json(report.data).split("\n") if args.json else fitted(report.lines))
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # As in `jaxckpt show PATH | head`.
        with contextlib.suppress(OSError):  # Or Python complains as it ends.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    return report.status


def _run(args: argparse.Namespace) -> Report:
    # Only this command's module, as those that write import JAX, which takes seconds.
    command = importlib.import_module(f"jaxckpt.cli.{args.command}")
    try:
        report: Report = command.run(args)
    except (CheckpointError, UsageError, OSError, MemoryError) as error:
        from jaxckpt.redaction import redact_text  # Here, so that `--help` starts sooner.

        message = redact_text(str(error)) or type(error).__name__
        note(f"jaxckpt {args.command}: {message}")
        return Report(
            {"error": message}, [], FOUND if isinstance(error, CorruptError) else BAD_INPUT
        )
    return report


def _print(lines: list[str]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The terminal's encoding may lack a name's letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.stdout.writelines(printable(line) + "\n" for line in lines)
    sys.stdout.flush()
