"""What a person sees: log lines, a progress bar on a terminal, and the cost of checkpointing."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from absl import flags
from absl import logging as absl_logging
from ml_collections import ConfigDict
from tqdm import tqdm
from tqdm.contrib import DummyTqdmFile

from jaxckpt.redaction import REDACTED, redact, redact_text
from jaxckpt.runner import fields
from jaxckpt.text import counted, printable, printable_lines, size_text

logger = logging.getLogger("jaxckpt.runner")

_TALKATIVE = tuple(f"{os.sep}{name}{os.sep}" for name in ("jax/_src", "orbax", "grain/_src"))
_SHORTEST_SECRET = 6
"""Replacing a shorter one wherever it occurs would garble ordinary words."""


def quiet_logs(*, only_warnings: bool = False) -> None:
    """Drops libraries' lines below warnings, or everyone's. With `--verbosity`, all lines stay."""

    def is_shown(record: logging.LogRecord) -> bool:
        is_noise = only_warnings or any(part in record.pathname for part in _TALKATIVE)
        return record.levelno >= logging.WARNING or not is_noise

    if not flags.FLAGS["verbosity"].present:
        absl_logging.get_absl_handler().addFilter(is_shown)


def say(message: str, level: int = logging.INFO) -> None:
    logger.log(level, "%s", printable_lines(redact_text(message)))


def without_secrets(text: str) -> str:
    """Also hides this job's own secret settings, which an error of the experiment may repeat."""
    settings = flags.FLAGS.flag_values_dict()
    if isinstance(settings.get("config"), ConfigDict):
        settings["config"] = settings["config"].to_dict()
    redacted = fields.leaves(redact(settings))
    for name, value in fields.leaves(settings).items():
        is_secret = isinstance(value, str) and redacted.get(name) == REDACTED
        if is_secret and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, REDACTED)
    return redact_text(text)


def describe(metrics: Mapping[str, Any]) -> str:
    return printable(" ".join(f"{name}={value:.4g}" for name, value in metrics.items()))


def describe_cost(saves: int, size: int, blocked_secs: float, run_secs: float) -> str:
    return (
        f"checkpointing: {counted(saves, 'save')}, {size_text(size)}, "
        f"{blocked_secs:.2f} s blocked, {blocked_secs / run_secs:.1%} of the run's {run_secs:.1f} s"
    )


class Progress:
    """Shows the steps as a bar if given one, and otherwise as log lines."""

    def __init__(self, step: int, total: int, bar: Any) -> None:
        self._total = total
        self._bar = bar
        self._last = step, time.monotonic()

    def advance(self) -> None:
        if self._bar is not None:
            self._bar.update()

    def show(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(describe(metrics), refresh=False)
            return
        (before, then), now = self._last, time.monotonic()
        self._last = step, now
        speed = (step - before) / max(now - then, 1e-9)
        say(f"step {step}/{self._total}: {describe(metrics)} ({speed:.1f} steps/s)")


@contextlib.contextmanager
def show_progress(step: int, total: int) -> Iterator[Progress]:
    if jax.process_index() != 0 or not sys.stderr.isatty():
        yield Progress(step, total, None)
        return
    handler = absl_logging.get_absl_handler().python_handler
    stream = handler.stream
    with tqdm(initial=step, total=total, unit="step", dynamic_ncols=True) as bar:
        # Log lines then appear above the bar, not in the middle of it.
        if stream is sys.stderr:
            handler.setStream(DummyTqdmFile(stream))
        try:
            yield Progress(step, total, bar)
        finally:
            handler.setStream(stream)
