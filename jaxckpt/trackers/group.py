"""The trackers of one job of a run, by name. None of them can stop the job."""

import collections
import importlib.util
import logging
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import jax

from jaxckpt.redaction import redact_text
from jaxckpt.storage import Location, Path, locate
from jaxckpt.trackers.base import BaseTracker
from jaxckpt.trackers.console import ConsoleTracker
from jaxckpt.trackers.extras import missing
from jaxckpt.trackers.jsonl import JsonlTracker
from jaxckpt.trackers.tensorboard import TensorBoardTracker
from jaxckpt.trackers.wandb import WandbTracker

TRACKER_NAMES = ("jsonl", "console", "tensorboard", "wandb", "none")
_PACKAGES = {"tensorboard": "tensorboardX", "wandb": "wandb"}

_logger = logging.getLogger("jaxckpt")


def check_names(names: Iterable[str]) -> None:
    """Raises `ValueError` for an unknown tracker, or one whose package is not installed."""
    for name in names:
        if name not in TRACKER_NAMES:
            raise ValueError(f"unknown tracker {name!r}; choose from {', '.join(TRACKER_NAMES)}")
        if name in _PACKAGES and importlib.util.find_spec(_PACKAGES[name]) is None:
            raise ValueError(missing(_PACKAGES[name], name))


def metrics_name(job: str) -> str:
    return "metrics" if job == "train" else f"metrics-{job}"


class TrackerGroup:
    """Passes each call on to the named trackers, on host 0. A failure there is only a warning.

    Args:
        directory: The run's folder.
        job: "train" or "eval". Each has its own files, and its own run in TensorBoard and W&B.
        step: The step that the job resumes from.
    """

    def __init__(
        self,
        names: Iterable[str],
        directory: Path,
        *,
        job: str = "train",
        step: int = 0,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        names = [name for name in dict.fromkeys(names) if name != "none"]
        check_names(names)
        self._trackers: dict[str, BaseTracker] = {}
        self._lock = threading.RLock()
        self._failures: collections.Counter[str] = collections.Counter()
        for name in names if jax.process_index() == 0 else ():
            try:
                self._trackers[name] = _build(name, locate(directory), job)
            except Exception as error:
                self._warn(name, error)
        self.resume(step)
        self._each(lambda tracker: tracker.init(config=dict(config or {})))

    def resume(self, step: int) -> None:
        self._each(lambda tracker: tracker.resume(step))

    def log(self, log: Mapping[Any, Any], *, step: int) -> None:
        self._each(lambda tracker: tracker.log(log, step=step))

    def log_images(
        self, images: Any, captions: Iterable[Any] = (), image_section: str = "images", *, step: int
    ) -> None:
        self._each(lambda tracker: tracker.log_images(images, captions, image_section, step=step))

    def flush(self) -> None:
        self._each(lambda tracker: tracker.flush())

    def flush_unless_busy(self) -> None:
        """Flushes from another thread, which must not wait for a loop that hangs in a tracker."""
        if self._lock.acquire(blocking=False):
            try:
                self.flush()
            finally:
                self._lock.release()

    def close(self) -> None:
        with self._lock:
            self._each(lambda tracker: tracker.close())
            self._trackers.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _each(self, call: Callable[[BaseTracker], None]) -> None:
        with self._lock:
            for name, tracker in self._trackers.items():
                try:
                    call(tracker)
                except Exception as error:
                    self._warn(name, error)

    def _warn(self, name: str, error: Exception) -> None:
        self._failures[name] += 1
        count = self._failures[name]
        if str(count).rstrip("0") == "1":  # the 1st, 10th, 100th, ... time
            times = f" {count} times" if count > 1 else ""
            cause = redact_text(f"{type(error).__name__}: {error}")
            _logger.warning("The %s tracker failed%s, and the job goes on. %s", name, times, cause)


class _JsonlWithoutImages(JsonlTracker):
    def log_images(self, *args: Any, **kwargs: Any) -> None:
        """The runner itself writes them into the run's folder."""


class _WandbJob(WandbTracker):
    def __init__(self, run: Location, job: str) -> None:
        super().__init__(str(run / "wandb" / job))
        suffix = "" if job == "train" else f"-{job}"
        self._defaults = {
            "name": os.environ.get("WANDB_NAME", run.name) + suffix,
            "group": os.environ.get("WANDB_RUN_GROUP", run.name),
            "job_type": job,
            "dir": os.environ.get("WANDB_DIR", self._folder.local_path),
        }
        if chosen := os.environ.get("WANDB_RUN_ID"):
            self._defaults["id"] = chosen + suffix

    def init(self, /, **config: Any) -> None:
        super().init(**self._defaults | config)


def _build(name: str, run: Location, job: str) -> BaseTracker:
    if name == "jsonl":
        return _JsonlWithoutImages(str(run), name=metrics_name(job))
    if name == "tensorboard":
        return TensorBoardTracker(str(run / "tensorboard" / job))
    if name == "wandb":
        return _WandbJob(run, job)
    return ConsoleTracker(str(run))
