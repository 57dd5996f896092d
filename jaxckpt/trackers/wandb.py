"""The tracker for Weights & Biases."""

import collections
import contextlib
import inspect
import json
import logging
import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jaxckpt.cluster.workers import wandb_helper
from jaxckpt.errors import NotFoundError
from jaxckpt.redaction import redact
from jaxckpt.storage import Location, Path
from jaxckpt.text import decoded
from jaxckpt.trackers.base import BaseTracker
from jaxckpt.trackers.console import print_values
from jaxckpt.trackers.extras import require
from jaxckpt.trackers.images import to_pictures
from jaxckpt.trackers.values import flatten, is_plain, without_secrets

# W&B drops whatever is logged below its own highest step, as every resume would be.
_STEP = "global_step"
# W&B holds points in memory for about 15 s and has no flush, so a kill would leave a gap below the
# saved step. `flush` stores the points that are younger than this, and a resume sends them again.
_AT_RISK_SECS = 60.0

_logger = logging.getLogger("jaxckpt")


class WandbTracker(BaseTracker):
    """Reports to Weights & Biases. `BaseTracker` describes the methods, and `init` must be called.

    W&B works through a helper process, which a signal to the whole job ends at once. The tracker
    then raises nothing, so that the loop reaches its last save, and a resume sends what was missed.

    Args:
        data_path: `resume` keeps the run's id in this folder, so that each start joins that run.
            By default it is a new folder.

    Raises:
        ImportError: The extra `jaxckpt[wandb]` is not installed.

    Example:
        >>> from jaxckpt.trackers import WandbTracker
        >>> with WandbTracker("weights") as tracker:
        ...     tracker.init(project="digits", mode="disabled")
        ...     tracker.log({"loss": 0.5}, step=10)
    """

    def __init__(self, data_path: Path | None = None) -> None:
        self.wandb = require("wandb", "wandb")
        mailbox = require("wandb.sdk.mailbox", "wandb")
        self._helper_errors = (
            ConnectionError,
            mailbox.MailboxClosedError,
            mailbox.HandleAbandonedError,
        )
        super().__init__(data_path)
        self._is_helper_dead = False
        self._run: Any = None
        self._options: dict[str, Any] = {}
        self._resumes = False
        self._new_branch: str | None = None
        """The `fork_from` or `resume_from` with which this job started its run."""
        self._id_file = self._folder / "wandb-run-id.txt"
        self._branch_file = self._folder / "wandb-branch.txt"
        self._has_step_axis = False
        self._at_risk: collections.deque[tuple[float, dict[str, Any]]] = collections.deque()
        self._at_risk_file = self._folder / "wandb-recent.json"
        self._flushed = True

    def init(self, /, **config: Any) -> None:
        """Calls `wandb.init`. Arguments that it does not know are added to its `config`.

        `fork_from` and `resume_from` apply once. A job that is started again with the same one
        joins the run that the first job made.
        """
        known = inspect.signature(self.wandb.init).parameters
        options = {key: value for key, value in config.items() if key in known}
        others = {key: value for key, value in config.items() if key not in known}
        given = options.get("config") or {}
        if not hasattr(given, "items"):  # a namespace, absl's flags, or the name of a YAML file
            given = require("wandb.sdk.wandb_helper", "wandb").parse_config(given)
        options["config"] = without_secrets(dict(given.items()) | others)
        self._options = options
        options, branch = _split_off_branch(self.wandb, options)
        branch_text = " ".join(f"{name}={moment}" for name, moment in branch.items())
        self._new_branch = None
        if branch and branch_text != _text_in(self._branch_file):
            self._new_branch = branch_text
            options |= branch
        elif branch or self._resumes:
            chosen = options.get("id") or os.environ.get("WANDB_RUN_ID")
            run_id = chosen or self._stored_id(secrets.token_hex(6))
            options = {"resume": "allow"} | options | {"id": run_id}
        with _redacted_command_line():
            self._run = self.wandb.init(**options)
        self._has_step_axis = False
        self._is_helper_dead = False
        if self._resumes and self._new_branch:
            self._record_branch(self._new_branch)
        elif self._resumes:
            self._send_again()

    def resume(self, step: int) -> None:
        super().resume(step)
        late = self._run is not None and not self._resumes
        self._resumes = True
        if late and self._new_branch:
            self._record_branch(self._new_branch)
        elif late and self._stored_id(self._run.id) != self._run.id:
            self._run.finish()
            self.init(**self._options)

    def log(self, log: Mapping[Any, Any], verbose: bool = False, **kwargs: Any) -> None:
        """With `verbose`, it also prints. `commit=` goes to W&B."""
        values = flatten(log)
        if verbose:
            print_values(values, kwargs.get("step"))
        self._send(values, kwargs, advance=True)

    def log_images(
        self,
        images: Any,
        captions: Iterable[Any] | None = (),
        image_section: str = "images",
        **kwargs: Any,
    ) -> None:
        pictures = to_pictures(images, captions)
        media = [self.wandb.Image(each.image(), caption=each.caption) for each in pictures]
        self._send({image_section: media}, kwargs, advance=False)

    def save_state_dict(self, state_dict: Any, relative_path: Path, **kwargs: Any) -> None:
        """Saves the file, and uploads it under the name `relative_path`."""
        super().save_state_dict(state_dict, relative_path, **kwargs)
        run = self._started()
        place = self._inside(relative_path)
        base, name = self._folder.local_path, os.path.normpath(relative_path)
        if base is None:  # W&B uploads only local files.
            base = run.dir
            copy = os.path.join(run.dir, name)
            os.makedirs(os.path.dirname(copy), exist_ok=True)
            with place.open() as source, open(f"{copy}.part", "wb") as file:
                shutil.copyfileobj(source.stream(), file, 8 << 20)
            os.replace(f"{copy}.part", copy)
        with self._outliving_the_helper():
            run.save(os.path.join(base, name), base_path=base, policy="now", glob=False)

    def flush(self) -> None:
        if not self._flushed:
            points = [point for _, point in self._at_risk]
            self._at_risk_file.publish_bytes(json.dumps(points).encode(), replace=True)
            self._flushed = True

    def close(self) -> None:
        run, self._run = self._run, None
        if run is None:
            return
        with self._outliving_the_helper():
            run.finish()
        if self._is_helper_dead:
            self.flush()
            return
        self._at_risk.clear()
        self._flushed = True
        if self._resumes:
            self._at_risk_file.delete()

    @contextlib.contextmanager
    def _outliving_the_helper(self) -> Iterator[None]:
        """Ends the block without an error if W&B's helper process has died."""
        try:
            with wandb_helper.raising_errors():
                yield
        except self._helper_errors:
            if not self._is_helper_dead:
                _logger.warning("W&B's helper process has ended. The job goes on without W&B.")
            self._is_helper_dead = True

    def _started(self) -> Any:
        run = self._run or self.wandb.run
        if run is None:
            raise RuntimeError("There is no W&B run: init was not called, or it failed.")
        return run

    def _send(self, values: dict[str, Any], kwargs: Mapping[str, Any], *, advance: bool) -> None:
        run = self._started()
        if kwargs.get("step") is not None or self._last_step is not None:
            values[_STEP] = self._step_of(kwargs.get("step"), advance=advance)
        point = {name: value for name, value in values.items() if is_plain(value)}
        with self._outliving_the_helper():
            if self._last_step is not None and not self._has_step_axis:
                run.define_metric(_STEP)
                run.define_metric("*", step_metric=_STEP)
                self._has_step_axis = True
            run.log(values, commit=kwargs.get("commit"))
        if self._resumes and len(point) > 1:
            now = time.monotonic()
            self._at_risk.append((now, point))
            while not self._is_helper_dead and self._at_risk[0][0] < now - _AT_RISK_SECS:
                self._at_risk.popleft()
            self._flushed = False

    def _send_again(self) -> None:
        resumed = self._last_step or 0
        try:
            points = json.loads(self._at_risk_file.read_bytes())
        except (NotFoundError, ValueError):
            return
        for point in points:
            if resumed > 0 and point[_STEP] <= resumed:
                self._send(point, {"step": point[_STEP]}, advance=False)
        self._last_step = resumed

    def _stored_id(self, new_id: str) -> str:
        """The id that an earlier start stored. If there is none, `new_id` is stored."""
        if stored := _text_in(self._id_file):
            return stored
        self._id_file.publish_bytes(f"{new_id}\n".encode(), replace=True)
        return new_id

    def _record_branch(self, branch: str) -> None:
        """Makes later jobs join the run that has just been forked or rewound."""
        self._at_risk_file.delete()  # Those points belong to the history that was left.
        self._id_file.publish_bytes(f"{self._run.id}\n".encode(), replace=True)
        self._branch_file.publish_bytes(f"{branch}\n".encode(), replace=True)


def _text_in(file: Location) -> str:
    try:
        return decoded(file.read_bytes()).strip()
    except NotFoundError:
        return ""


def _split_off_branch(wandb: Any, options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Takes `fork_from` and `resume_from` out of the arguments, the settings and the environment.

    W&B refuses `resume` beside either, wherever it was given. Returns the other options, and these.
    """
    options, branch = dict(options), {}
    if isinstance(options.get("settings"), dict):
        options["settings"] = wandb.Settings(**options["settings"])
    for name in ("fork_from", "resume_from"):
        if moment := os.environ.get(f"WANDB_{name.upper()}"):
            setattr(wandb.setup().settings, name, None)
            branch[name] = moment
        if point := getattr(options.get("settings"), name, None):
            options["settings"] = options["settings"].model_copy(update={name: None})
            branch[name] = f"{point.run}?{point.metric}={point.value}"
        if moment := options.pop(name, None):
            branch[name] = moment
    return options, branch


@contextlib.contextmanager
def _redacted_command_line() -> Iterator[None]:
    """W&B stores and uploads `sys.argv` as a run starts, and has no setting that replaces it."""
    original = sys.argv
    sys.argv = redact(original)
    try:
        yield
    finally:
        sys.argv = original
