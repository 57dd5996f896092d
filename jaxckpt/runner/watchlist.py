"""The evaluator's memory of a run: which steps it has judged, and which comes next."""

import json
import logging
from typing import Any, NamedTuple

from jaxckpt.errors import CorruptError, NotFoundError
from jaxckpt.functions import info, steps
from jaxckpt.runner.console import say
from jaxckpt.storage import Location

FILE_NAME = "evaluated.json"


class _Step(NamedTuple):
    step: int
    saved_at: float | None  # tells a step from one that was saved anew after a rewind
    max_steps: int | None  # where the trainer meant to stop


class Watchlist:
    """Kept in the run's folder, so that a restarted evaluator goes on where it was."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._done: list[_Step] = []
        self._next: _Step | None = None
        self.given: dict[str, Any] = {}
        """The settings that evaluators were given and that are not the trainer's, as stored."""

    def open(self) -> int:
        """Returns the newest step that is done, or 0. It raises if the folder is not writable."""
        file = self._folder / FILE_NAME
        try:
            content = json.loads(file.read_bytes())
            entries = content["steps"]
            self.given = dict(content.get("given", {}))
            self._done = [_Step(int(e["step"]), e["saved_at"], e["max_steps"]) for e in entries]
        except NotFoundError:
            pass
        except (ValueError, TypeError, KeyError) as error:
            say(f"{file} is damaged ({error!r}), so all steps count as new", logging.WARNING)
        self._store()
        return self._done[-1].step if self._done else 0

    def next_step(self) -> int | None:
        """The oldest step in the folder that is not done."""
        present = steps(str(self._folder))
        kept = set(present)
        # A rewind takes the newest steps, so the search ends at the first that is unchanged.
        same = [done for done in self._done if done.step in kept]
        while same and (now := self._look_at(same[-1].step)) and now.saved_at != same[-1].saved_at:
            same.pop()
        for step in sorted(kept - {done.step for done in same}):
            if found := self._look_at(step):
                self._next = found
                self._done = [done for done in same if done.step < step]
                return step
        if present:  # forgets steps that a rewind has set aside
            self._done = [done for done in self._done if done.step <= max(present)]
        return None

    def next_is_last(self) -> bool:
        return self._next is not None and _is_last(self._next, None)

    def mark_done(self, given: dict[str, Any]) -> None:
        """Remembers the step that `next_step` gave, and the evaluator's own settings for it."""
        assert self._next is not None
        self.given = given
        self._done.append(self._next)
        self._store()

    def has_reached(self, last_step: int | None) -> bool:
        """Whether `last_step` is done, or else the step at which the trainer meant to stop."""
        return bool(self._done) and _is_last(self._done[-1], last_step)

    def _look_at(self, step: int) -> _Step | None:
        try:
            found = info(str(self._folder), step=step)
        except NotFoundError:
            return None
        except CorruptError:
            return _Step(step, None, None)
        settings = found.metadata.get("settings")
        max_steps = settings.get("max_steps") if isinstance(settings, dict) else None
        return _Step(step, found.saved_at, max_steps)

    def _store(self) -> None:
        content = {"steps": [done._asdict() for done in self._done], "given": self.given}
        text = json.dumps(content, indent=1)
        self._folder.make_folder()
        (self._folder / FILE_NAME).publish_bytes(text.encode(), replace=True)


def _is_last(step: _Step, last_step: int | None) -> bool:
    last_step = last_step or step.max_steps
    return last_step is not None and step.step >= last_step
