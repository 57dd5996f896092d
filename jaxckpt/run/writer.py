"""The one writer of a run: it admits steps, commits them and sets them aside.

It commits and deletes only while the run's newest step is still the one that it last saved, resumed
or first saw. Steps are compared by token, as a number comes again after a rewind.
"""

import contextlib
import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from jaxckpt.errors import (
    CheckpointError,
    ConflictError,
    CorruptError,
    NotFoundError,
    StorageError,
    UnsupportedError,
)
from jaxckpt.format import names, removal
from jaxckpt.format.attempt import Attempt
from jaxckpt.format.keep_rules import RunRules
from jaxckpt.format.manifest import Manifest, write_manifest
from jaxckpt.policy import INHERIT, Keep, best_rule
from jaxckpt.run import inheriting, leftovers, listing
from jaxckpt.run.choosing import refuse_other_tools_run
from jaxckpt.run.folders import Listing, StepFolders
from jaxckpt.run.metric_check import MetricCheck, refuse_misspelt
from jaxckpt.run.retention import Retention
from jaxckpt.saving.destinations import Admission
from jaxckpt.storage import Entry, Location, probe
from jaxckpt.threads import run_all
from jaxckpt.wording import worded

logger = logging.getLogger("jaxckpt")

_UNSUPPORTED = "unsupported"
_OLDER_FOLDERS = 16
"""A long run's first save must not wait for a look into every step. Retention looks afterwards."""


class _Head(NamedTuple):
    """The newest step, as this writer last saw it."""

    step: int
    token: str | None = None
    is_ours: bool = False
    """This writer saved or restored the step, and so may save it again."""


_EMPTY = _Head(-1)


class RunWriter:
    """A `Destination` for saves."""

    def __init__(
        self, run: Location, keep: Keep | None, beat: Callable[[], None] = lambda: None
    ) -> None:
        self.run = run
        self._keep = keep or Keep(last=INHERIT)
        self._rules: tuple[str | None, RunRules] | None = None
        """The rules for the next save, with the token of the step that they follow."""
        self._metric_check = MetricCheck()
        self._first_step: int | None = None
        self._restored_step: int | None = None
        self._own_model_token: str | None = None
        """That of a step which this job saved, or restored into a template of its model."""
        self._folders = StepFolders(run)
        self._retention = Retention(run, beat)
        self._head: _Head | None = None
        self._in_doubt: set[str] = set()
        """The tokens of steps that may yet turn up: a commit failed, or the folder vanished."""
        self._may_have_leftovers = True
        self._may_join_other_tools = False

    def allow_other_tools_files(self) -> None:
        """Lets the first step be saved beside another tool's, for a caller that reads those too."""
        self._may_join_other_tools = True

    def check_writable(self) -> None:
        try:
            probe.try_commit(self.run)
        except StorageError as error:
            # A dead attempt may have filled the disk. The first save clears it away.
            steps = listing.step_entries(self.run) if probe.is_full(error) else {}
            if len(listing.committed_among(self.run, steps)) == len(steps):
                raise

    def resumed(
        self,
        step: int | None,
        token: str | None = None,
        damaged: list[int] | None = None,
        *,
        is_only_a_look: bool = False,
    ) -> None:
        """Records that the newest sound step has loaded, and sets aside those above it.

        A restore with no template `is_only_a_look`: the job may yet train another model.
        """
        for each in damaged or ():
            self._set_aside(each, "damaged")
        self._head = _EMPTY if step is None else _Head(step, token, True)
        self._folders.forget()
        if step is not None:
            self._note_restore(step, token, is_only_a_look)
            later = listing.above(listing.step_entries(self.run), step)
            without_manifest = leftovers.steps_without_manifest(self.run, later)
            if without_manifest:
                said = leftovers.describe_missing_manifests(without_manifest)
                logger.warning("Going on from step %d of %s. %s", step, self.run, said)

    def loaded(self, step: int, token: str, *, is_only_a_look: bool = False) -> None:
        """Records that a step was loaded by its number, which resumes it if it is the newest."""
        if self._head is None:
            self._head = self._look()
        if self._head == _Head(step, token):
            self._head = _Head(step, token, True)
        self._note_restore(step, token, is_only_a_look)

    def note_first_step(self, step: int) -> None:
        """Records the first step of the job's loop, whether or not that step is saved."""
        if self._first_step is None:
            self._first_step = step

    def check_first_metrics(self, metrics: Mapping[str, Any], *, is_only_host: bool) -> None:
        """Raises at a loop's first call if it misspells the metric of the rules in force.

        Of several hosts only host 0 reads the run's rules, and it must not raise alone. There, an
        inherited metric is checked at the first save.
        """
        keep = self._keep
        if is_only_host and keep.last == INHERIT:
            with contextlib.suppress(StorageError):  # The first save looks again.
                keep = self._rules_after(self._head or self._look()).keep
        refuse_misspelt(keep, metrics)

    def check_metrics(self, metrics: Collection[str], is_last_chance: bool) -> None:
        """Raises if an admitted step misspells the metric by which the run keeps its best."""
        rule = best_rule(self._rules_after(self._head or _EMPTY).keep)
        self._metric_check.check(rule, metrics, is_last_chance)

    def found_damaged(self, step: int) -> None:
        self._retention.leave_alone(step)

    def close(self) -> None:
        """Leaves nothing in the run's folder but its steps. No save may be in flight."""
        self._folders.release()

    def location_of(self, step: int | None) -> Location:
        return listing.step_location(self.run, step or 0)

    def admit(self, step: int | None) -> Admission:
        assert step is not None
        if self._head is None:
            head = self._look()
            if head == _EMPTY:
                if not self._may_join_other_tools:
                    refuse_other_tools_run(self.run)
                leftovers.refuse_if_manifests_are_missing(self.run)
            self._head = head
        entries = self._folders.look().entries
        head = self._check_alone(entries)
        below = (each for each in reversed(entries) if each < step and each <= head.step)
        earlier = list(itertools.islice(below, _OLDER_FOLDERS))
        may_reuse = self._rules_after(head).keep.last not in (0, 1)
        if step > head.step:
            follows = head.token if names.TOKEN.fullmatch(head.token or "") else None
            return Admission(follows, None, earlier, may_reuse)
        if step == head.step and head.is_ours:
            existing = self._own_manifest(head)
            return Admission(existing.follows if existing else None, existing, earlier, may_reuse)
        raise ConflictError(
            f"Cannot save step {step}: {self.run} already has step {head.step}. "
            + worded(
                "To go on from there or to overwrite it, call resume first. To go back, call "
                "rewind(step), which sets the later steps aside.",
                runner="To go on from there, start this job again. To go back, first run "
                "`jaxckpt rewind`, which sets the later steps aside.",
            )
        )

    def make_room(self, attempt: Attempt) -> None:
        """Clears dead attempts away, at a job's first save and after one that failed."""
        if not self._may_have_leftovers:
            return

        def clear(step: int) -> None:
            folder = self.location_of(step)
            leftovers.clear_dead_attempts(folder, attempt.token)
            folder.remove_folder()

        entries = self._folders.look().entries
        head = self._check_alone(entries)
        later = listing.above(entries, head.step)
        newest = list(entries)[-len(later) - _OLDER_FOLDERS :]
        steps = [step for step in newest if not entries[step].is_link]
        try:
            run_all(clear, steps, self.run.requests_at_once)
        except StorageError as error:
            logger.warning("What an earlier save left could not be deleted. %s", error)
        self._may_have_leftovers = False

    def other_model_until(self, attempt: Attempt, manifest: Manifest) -> int:
        head = self._head or _EMPTY
        if self._is_another_model(head, attempt, manifest):
            # An overwrite replaces the newest step by this model's.
            return min(head.step, (manifest.step or 0) - 1)
        return self._rules_after(head).other_model_until

    def commit(
        self, attempt: Attempt, manifest: Manifest, existing: Manifest | None
    ) -> Callable[[], None]:
        pins = len(self._retention.kept_only_by_pin)
        folders = self._folders.look_before_commit(manifest.step or 0, pins)
        head = self._check_alone(folders.entries)
        rules = self._rules_after(head)
        best = best_rule(rules.keep)
        if existing is None or manifest.token != existing.token:
            until = self.other_model_until(attempt, manifest)
            if until > rules.other_model_until:
                rules = rules._replace(other_model_until=until)
                logger.warning(
                    "This job did not resume, and %s holds another model's checkpoints. Those up "
                    "to step %d stay, but a resume now goes on from this job's.", self.run, until,
                )  # fmt: skip
            manifest = dataclasses.replace(manifest, rules=rules, best=best)
            self._commit(attempt, manifest, existing, head)
            before, folders = folders, self._folders.look()
            self._check_after_commit(attempt.folder, manifest, head, before, folders)
        else:
            manifest = dataclasses.replace(manifest, best=best or manifest.best)
            if manifest != existing:
                write_manifest(attempt.folder, manifest, replace=True)
        self._advance(manifest)
        self._rules = manifest.token, rules
        return functools.partial(self._prune, rules, folders)

    def rewind(self, step: int) -> None:
        later = steps_after(self.run, step)
        token = listing.manifest_of(self.run, step).token
        for each in reversed(later):
            self._set_aside(each, "rewound")
        self._head = _Head(step, token, True)
        self._own_model_token = token

    def _note_restore(self, step: int, token: str | None, is_only_a_look: bool) -> None:
        self._restored_step = step
        if not is_only_a_look and self._head == _Head(step, token, True):
            self._own_model_token = token

    def _rules_after(self, head: _Head) -> RunRules:
        """Returns this job's rules, with what it inherits from the run up to that step."""
        if self._rules is not None and self._rules[0] == head.token:
            return self._rules[1]
        keep = self._keep
        if self._rules is not None and head == _EMPTY:  # The folder has vanished, with its rules.
            keep = self._rules[1].keep
        folders = list(listing.step_entries(self.run))
        self._rules = head.token, inheriting.rules_for_job(self.run, keep, head.step, folders)
        return self._rules[1]

    def _is_another_model(self, head: _Head, attempt: Attempt, manifest: Manifest) -> bool:
        """Whether this job never resumed, and does not continue the training that is in the run."""
        if head == _EMPTY or (head.is_ours and head.token == self._own_model_token):
            return False
        goes_on_from = head.step if self._restored_step is None else self._restored_step
        if self._first_step is not None and self._first_step < goes_on_from:
            return True
        return not inheriting.holds_same_model(self.run, head.step, attempt.folder, manifest)

    def _commit(
        self, attempt: Attempt, manifest: Manifest, replacing: Manifest | None, head: _Head
    ) -> None:
        step = manifest.step or 0
        if attempt.folder.is_link():
            raise ConflictError(
                f"{attempt.folder} is a link, and this save would replace what it leads to. "
                "Remove the link, or save a later step."
            )
        if replacing:
            self._own_manifest(head)
        self._in_doubt.add(manifest.token)
        try:
            attempt.commit(manifest, replacing, replace=replacing is not None)
        except CheckpointError as error:
            if self._is_there(manifest):
                self._advance(manifest)
            elif not replacing and listing.is_committed(self.run, step):
                raise self._other_job(step) from error
            else:
                self.explain_failure()
            raise

    def _check_after_commit(
        self,
        folder: Location,
        manifest: Manifest,
        head: _Head,
        before: Listing,
        after: Listing,
    ) -> None:
        """Two jobs may both have passed the check before. At least the later now sees the other."""
        step = manifest.step or 0
        new = set(listing.above(after.entries, head.step))
        if after.generation != before.generation:
            new |= after.entries.keys() - before.entries.keys()
        rivals = listing.committed_among(self.run, sorted(new - {step}))
        is_stale = step > head.step and self._has_lost(head, bool(rivals))
        if not rivals and not is_stale:
            return
        self._in_doubt.discard(manifest.token)
        # A job that is ahead may already have cleared our files away, unless it resumed from them.
        ahead = listing.sound_manifests(self.run, (each for each in rivals if each > step))
        is_built_on = any(each.follows == manifest.token for each in ahead.values())
        if step > head.step and (is_stale or rivals[-1] > step) and not is_built_on:
            removal.delete(folder, manifest)
        raise self._other_job(rivals[-1]) if rivals else self._left_behind(head)

    def _prune(self, rules: RunRules, folders: Listing) -> None:
        assert self._head is not None
        unpinned = self._folders.take_unpinned()
        try:
            self._retention.prune(
                self._head.step, rules, folders, unpinned, self._check_head_is_there
            )
        except CheckpointError as error:
            logger.warning("The step is saved, but old ones could not be deleted. %s", error)

    def _look(self) -> _Head:
        newest = listing.newest_step(self.run)
        return _EMPTY if newest is None else _Head(newest, self._token_of(newest))

    def _advance(self, manifest: Manifest) -> None:
        assert manifest.step is not None
        self._head = _Head(manifest.step, manifest.token, True)
        self._own_model_token = manifest.token
        self._in_doubt.clear()
        self._retention.remember(manifest)

    def _set_aside(self, step: int, reason: str) -> None:
        self._retention.forget(step)
        removal.set_aside(listing.step_location(self.run, step), reason)

    def _token_of(self, step: int, likely: str | None = None) -> str | None:
        try:
            return listing.token_of(self.run, step, likely)
        except UnsupportedError:
            return _UNSUPPORTED

    def _check_alone(self, entries: dict[int, Entry]) -> _Head:
        """Returns the newest step, unless it is another job's doing."""
        head = self._head or _EMPTY
        step = max(self._newer_commits(entries, head), default=head.step)
        token = None if step < 0 else self._token_of(step, head.token)
        if token in self._in_doubt:
            head = self._head = _Head(step, token, True)
            self._own_model_token = token
        if step == head.step and token in (head.token, listing.DAMAGED):
            return head
        if token is not None or step > head.step:
            raise self._other_job(step)
        if listing.newest_step(self.run) is not None:
            raise self._left_behind(head)
        self._head = _EMPTY
        if head.is_ours and head.token:
            self._in_doubt.add(head.token)
        raise StorageError(
            f"{self.run} was deleted or emptied during the run: step {head.step} is gone. "
            "This save was not made; the next one starts the folder anew."
        )

    def _has_lost(self, head: _Head, has_rivals: bool) -> bool:
        """Whether the step that we have just built on was rewound or replaced meanwhile."""
        if head.step < 0:
            return False
        if (token := self._token_of(head.step, head.token)) is not None:
            return token not in (head.token, listing.DAMAGED)
        # Otherwise it was only pruned, which our new step allows.
        folder = listing.step_location(self.run, head.step)
        return has_rivals or removal.has_set_aside(folder.entries())

    def _check_head_is_there(self) -> None:
        head = self._head or _EMPTY
        if self._token_of(head.step, head.token) != head.token:
            raise self._left_behind(head)

    def explain_failure(self) -> None:
        """A job that takes the run over clears our files away, which looks like a bad disk."""
        self._may_have_leftovers = True
        self._folders.forget()
        with contextlib.suppress(StorageError):
            self._check_alone(listing.step_entries(self.run))

    def _newer_commits(self, entries: dict[int, Entry], head: _Head) -> list[int]:
        return listing.committed_among(self.run, listing.above(entries, head.step))

    def _own_manifest(self, head: _Head) -> Manifest | None:
        """None if the step has been deleted, so that it can simply be written again."""
        try:
            manifest = listing.manifest_of(self.run, head.step, with_contents=True)
        except CorruptError:
            self._set_aside(head.step, "damaged")
        except NotFoundError:
            pass
        else:
            if manifest.token != head.token:
                raise self._other_job(head.step)
            return manifest
        return None

    def _is_there(self, manifest: Manifest) -> bool:
        with contextlib.suppress(CheckpointError):
            return listing.manifest_of(self.run, manifest.step or 0).token == manifest.token
        return False

    def _other_job(self, step: int) -> ConflictError:
        return ConflictError(
            f"Another job has saved step {step} in {self.run}. Two jobs must not write to one "
            "folder: stop one of them, and start the other again."
        )

    def _left_behind(self, head: _Head) -> ConflictError:
        return ConflictError(
            f"Step {head.step}, from which this job goes on, is no longer in {self.run}: the run "
            "was rewound or replaced. "
            + worded(
                "Stop this job, or call resume to go on from what is there.",
                cli="Try again.",
                runner="To go on from what is there, start this job again.",
            )
        )


def steps_after(run: Location, step: int) -> list[int]:
    """What a rewind to `step` would set aside."""
    steps = listing.committed_steps(run)
    if step not in steps:
        raise NotFoundError(f"Cannot rewind {run} to step {step}: its steps are {steps[-10:]}.")
    return [each for each in steps if each > step]
