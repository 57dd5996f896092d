"""One save, on all its hosts: describe, plan, stage, write, commit.

`agree` and `Saver.stage` run on the calling thread. What `stage` returns can run on another.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any, NamedTuple

from jaxckpt.arrays.lazy import LazyArray
from jaxckpt.arrays.streaming import Progress, unwatched
from jaxckpt.cluster import Cluster
from jaxckpt.cluster.pipe import Pipe
from jaxckpt.devices.programs import allowing_transfers
from jaxckpt.errors import HostError, StorageError, UnsupportedError
from jaxckpt.format import names
from jaxckpt.format.array_file import FilledFile
from jaxckpt.format.attempt import Attempt
from jaxckpt.format.contents import encode_common, encode_own
from jaxckpt.format.index import WrittenFile
from jaxckpt.format.manifest import Manifest
from jaxckpt.format.one_file import write_one_file
from jaxckpt.gc_pause import collection_paused
from jaxckpt.saving.agreeing import Agreement, Wishes, agree
from jaxckpt.saving.describe import Description
from jaxckpt.saving.destinations import Destination, Single
from jaxckpt.saving.differences import find_differences
from jaxckpt.saving.filling import filled
from jaxckpt.saving.history import History, Prospect
from jaxckpt.saving.labels import Labels
from jaxckpt.saving.nonfinite import FiniteBefore, LeafNames, added_up
from jaxckpt.saving.plan import Batch, Plan, Planner, plan_one_file
from jaxckpt.saving.repeating import judge_repeat
from jaxckpt.saving.reusing import Reuse
from jaxckpt.saving.scoping import warn_of_those_left_out, with_scopes
from jaxckpt.saving.sharing import Sharing
from jaxckpt.saving.staging import Budget, Staged, Stager, Staging
from jaxckpt.saving.watchdog import Pulse
from jaxckpt.saving.writing import (
    HostWriter,
    forwarded_size,
    forwarding,
    manifest_entry,
    write_forwarded,
)

WORTH_LINKING_IN_THE_CALL = 8 << 20
"""A smaller copy costs the caller less than making the step's folder does."""


class Committed(NamedTuple):
    manifest: Manifest
    written_bytes: int
    """Of the arrays, by all hosts together."""
    reused_bytes: int


class Pending(NamedTuple):
    """A save that no longer needs the caller's state."""

    size: int | None
    """Of the arrays. None if the step was there, and only gets new labels."""
    finish: Callable[[Callable[[Committed], None]], None]
    """Calls its argument on host 0, once the step is durable and before anything is tidied."""


class _Report(NamedTuple):
    """What a host has written. It travels as JSON."""

    token: str
    entry: dict[str, Any]
    objects: list[Any] | None = None
    nonfinite: Sequence[tuple[str, int, int]] = ()
    written_bytes: int = 0
    reused_bytes: int = 0


class _Snapshot(NamedTuple):
    history: History | None
    reuse: Reuse
    written: list[WrittenFile]
    staged: Staged
    common: dict[str, Any]
    """The manifest's members for the tree, on host 0."""
    own: Any
    pickled: bytes | None
    is_alone: bool
    """No other host writes what is common."""
    forwarded: int | None
    """If the other hosts send their files to host 0, the most that one of them sends."""
    leaf_names: LeafNames


class Saver:
    """Makes the saves of one destination, one at a time, and remembers what they share."""

    def __init__(
        self,
        cluster: Cluster,
        destination: Destination,
        budget: Budget,
        staging: Staging = "host",
        gather: bool = False,
        pulse: Pulse | None = None,
        reuse: bool = False,
    ) -> None:
        self.stager = Stager(staging)
        self.history = History(cluster.index) if reuse else None
        self.finite_before = FiniteBefore()
        self.expects_to_link = False
        """In the call, going by the last save. The hosts must know before they plan the next."""
        self._cluster = cluster
        self._background = cluster.channel("background")
        self._destination = destination
        self._budget = budget
        self._pulse = pulse or Pulse()
        self._sharing = Sharing(cluster, gather)
        self._planner = Planner(cluster.index, gather=gather)
        self._has_warned_of: set[str] = set()
        """The names of the values that differed, and were too large to store."""

    def stage(self, agreement: Agreement) -> Pending:
        """Once it returns, the caller may change the state."""
        cluster, attempt = self._cluster, agreement.attempt
        differences = find_differences(cluster, agreement.description)
        must_write, manifest = True, agreement.manifest
        with self._undone_on_failure(attempt):
            placements, is_shared = self._sharing.writers(agreement, differences)
            description = with_scopes(
                agreement.description, differences, cluster, is_shared=is_shared
            )
            agreement = agreement._replace(description=description)
            added = description.arrays[len(placements) :]
            placements = [*placements, *(leaf.placement for leaf in added)]
            if cluster.index == 0:
                warn_of_those_left_out(description, self._has_warned_of)
            # Host 0 takes forwarded files only in the background.
            reaches_the_folder = is_shared or cluster.index == 0
            room = self._budget.snapshot if reaches_the_folder else math.inf
            history = self.history if reaches_the_folder and agreement.may_reuse else None
            prospect = history.prospect_for(agreement) if history else Prospect()
            plan = self._planner.plan(description.arrays, placements, room, prospect.steady)
            if agreement.repeats:
                batch_size = self._writer(attempt).batch_size
                must_write, manifest = judge_repeat(
                    cluster, agreement, plan, all_can_read=is_shared, batch_size=batch_size
                )
            snapshot = (
                self._snapshot(agreement, plan, history, prospect, is_shared, differences.arrays)
                if must_write
                else None
            )
        finish = functools.partial(
            self._finish, agreement.step, attempt, snapshot, manifest, agreement.existing
        )
        return Pending(description.size if must_write else None, finish)

    def _snapshot(
        self,
        agreement: Agreement,
        plan: Plan,
        history: History | None,
        prospect: Prospect,
        is_shared: bool,
        differing: Set[LazyArray],
    ) -> _Snapshot:
        """What does not fit is written now, so the background never sees the caller's arrays."""
        cluster, description, attempt = self._cluster, agreement.description, agreement.attempt
        common, own = _encoded(description, plan, cluster.index)
        is_forwarded = cluster.count > 1 and own is not None and not is_shared
        reuse = Reuse(agreement, cluster.index, prospect)
        written: list[WrittenFile] = []
        kept, writer = Staged([], [], []), self._writer(attempt)

        def take(batch: Batch) -> int:
            size = self._forwarded_size(description, own) if is_forwarded and cluster.index else 0
            fitting, overflow = filled(batch, description, differing)
            if not batch.gathered:
                written.extend(self._link_in_the_call(agreement, fitting, reuse))
                fitting = _without(fitting, written)
            staged = self.stager.stage(
                fitting, overflow, writer.batch_size, is_gathered=bool(batch.gathered)
            )
            with self._writing_to(attempt):
                written.extend(_reuse_or_write(writer, staged.borrowed, reuse))
            kept.safe.extend(staged.safe)
            kept.buffer.extend(staged.buffer)
            return size

        if agreement.wishes.writes_in_the_call:
            self._begin(cluster, attempt)
        sizes = [
            cluster.together("take its snapshot", functools.partial(take, batch), max)
            for batch in plan.batches
        ]
        is_alone = cluster.index == 0 and all(grid.placement.hosts == {0} for grid in plan.grids)
        forwarded = sizes[0] if is_forwarded else None
        return _Snapshot(
            history,
            reuse,
            written,
            kept,
            common,
            own,
            description.pickled,
            is_alone,
            forwarded,
            LeafNames(description, cluster.index),
        )

    def _forwarded_size(self, description: Description, own: Any) -> int:
        try:
            return forwarded_size(description, own)
        except UnsupportedError as error:
            if self._sharing.outage is None:
                raise
            # It is a failure that `max_failed_saves` may outlast.
            raise StorageError(f"For now, {self._sharing.outage}") from error

    def _link_in_the_call(
        self, agreement: Agreement, files: list[FilledFile], reuse: Reuse
    ) -> list[WrittenFile]:
        """What is linked now needs no snapshot. All else does, as its source may yet fail."""
        linkable = reuse.linkable_in_place(files)
        size = sum(file.layout.data_size for file in linkable)
        self.expects_to_link = size >= WORTH_LINKING_IN_THE_CALL
        if not (linkable and agreement.wishes.writes_in_the_call):
            return []
        with self._writing_to(agreement.attempt):
            trusted = [file for file in linkable if reuse.needs_no_check(file.layout)]
            return self._writer(agreement.attempt).reuse_arrays(trusted, reuse)

    def _finish(
        self,
        step: int | None,
        attempt: Attempt,
        snapshot: _Snapshot | None,
        manifest: Manifest | None,
        existing: Manifest | None,
        announce: Callable[[Committed], None],
    ) -> None:
        tidying = []

        def commit(sent: list[Any]) -> None:
            assert manifest is not None
            reports = [_Report(*each) for each in sent if each]
            whole = manifest if snapshot is None else _completed(manifest, snapshot.common, reports)
            with self._pulse.during(f"commit {attempt.folder}"):
                if snapshot is not None:
                    until = functools.partial(self._destination.other_model_until, attempt, whole)
                    beat = self._pulse.beat
                    whole = self.finite_before.completed(whole, attempt.folder, until, beat)
                tidying.append(self._destination.commit(attempt, whole, existing))
            written = sum(report.written_bytes for report in reports)
            announce(Committed(whole, written, sum(report.reused_bytes for report in reports)))

        try:
            with self._undone_on_failure(attempt):
                if snapshot is not None:
                    self._begin(self._background, attempt)
                self._background.together(
                    f"write step {step}",
                    lambda: snapshot and self._write(attempt, snapshot),
                    commit,
                )
        finally:
            # The step is committed even if `announce` raised. Without retention the disk fills.
            for tidy in tidying:
                with self._pulse.during(f"delete the steps before {attempt.folder}"):
                    tidy()

    def _write(self, attempt: Attempt, snapshot: _Snapshot) -> _Report:
        cluster, writer, objects = self._background, self._writer(attempt), None
        files, written = snapshot.staged.safe, snapshot.written
        with self._writing_to(attempt), contextlib.ExitStack() as cleanup:
            if snapshot.forwarded is not None and cluster.index:
                pipe = cleanup.enter_context(Pipe(cluster, attempt.token, cluster.index))
                writer = writer._replace(sink=forwarding(pipe), folder=None)
            elif snapshot.forwarded is not None:
                pipes = [Pipe(cluster, attempt.token, host) for host in range(1, cluster.count)]
                write_forwarded(pipes, attempt.folder, snapshot.forwarded)
            written = written + _reuse_or_write(writer, files, snapshot.reuse)
            written.sort(key=lambda file: file.layout.number)
            files.clear()  # A copy on the devices need not wait for the commit.
            self.stager.reuse(snapshot.staged.buffer)
            if snapshot.pickled is not None and cluster.index == 0:
                objects = writer.write_bytes(names.objects_file(attempt.token), snapshot.pickled)
            entry = writer.write_index(written, snapshot.own, is_alone=snapshot.is_alone)
            if snapshot.history:
                snapshot.history.record(attempt.token, snapshot.reuse.finish(written))
        nonfinite = snapshot.leaf_names.report(written)
        size = sum(file.layout.data_size for file in written)
        reused = sum(file.layout.data_size for file in written if file.is_reused)
        return _Report(attempt.token, entry, objects, nonfinite, size - reused, reused)

    def _writer(self, attempt: Attempt) -> HostWriter:
        host, memory, folder = self._cluster.index, self._budget.working, attempt.folder
        return HostWriter(folder.write_files, attempt.token, host, memory, self._pulse.beat, folder)

    def _begin(self, cluster: Cluster, attempt: Attempt) -> None:
        """Only host 0 makes folders: one that another host made might be on that host alone."""
        cluster.from_host_0("make the step's folder", self._writing_to(attempt)(attempt.begin))

    @contextlib.contextmanager
    def _writing_to(self, attempt: Attempt) -> Iterator[None]:
        try:
            with self._pulse.during(f"write to {attempt.folder}"):
                yield
        except StorageError:
            if self._cluster.index == 0:
                self._destination.explain_failure()
            raise

    @contextlib.contextmanager
    def _undone_on_failure(self, attempt: Attempt) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # Ctrl-C too.
            if isinstance(error, StorageError):
                self._sharing.probe_again()
            if self._cluster.index == 0:
                # Unless all hosts have agreed on the error, the others may still be writing.
                have_all_stopped = self._cluster.count == 1 or self._cluster.outlives(error)
                attempt.undo(others_may_write=not have_all_stopped)
            raise


def save_alone(
    single: Single,
    describe: Callable[[], Description],
    labels: Labels,
    step: int | None,
    working: int | None = None,
    progress: Progress = unwatched,
) -> None:
    """In the calling process and thread, so it takes no snapshot."""
    cluster = Cluster()
    with collection_paused(), allowing_transfers():
        wishes = Wishes(writes_in_the_call=True)
        agreement = agree(cluster, single, lambda: (step, describe()), lambda _: labels, wishes)
        if single.is_one_file:
            differences = find_differences(cluster, agreement.description)
            description = with_scopes(agreement.description, differences, cluster, is_shared=True)
            warn_of_those_left_out(description, set())
            agreement = agreement._replace(description=description)
            _save_as_one_file(single, agreement, differences.arrays, progress)
        else:
            saver = Saver(cluster, single, Budget(0, working), pulse=Pulse(progress))
            saver.stage(agreement).finish(lambda committed: None)


def _save_as_one_file(
    single: Single, agreement: Agreement, differing: Set[LazyArray], progress: Progress
) -> None:
    """Here writing and committing are one step, as the manifest is the file's header."""
    description, manifest = agreement.description, agreement.manifest
    plan = plan_one_file(description.arrays)
    common, own = _encoded(description, plan, 0)

    def manifest_for(file: WrittenFile) -> Manifest:
        assert manifest is not None
        nonfinite = LeafNames(description, 0).report([file])
        report = _Report(manifest.token, manifest_entry([file], own), nonfinite=nonfinite)
        return _completed(manifest, common, [report])

    (file,) = filled(plan.batches[0], description, differing)[1]
    write_one_file(single.location, file, manifest_for, progress, replace=single.overwrite)


def _reuse_or_write(
    writer: HostWriter, files: Sequence[FilledFile], reuse: Reuse
) -> list[WrittenFile]:
    reused = writer.reuse_arrays(files, reuse)
    return reused + writer.write_arrays(_without(files, reused))


def _without(files: Sequence[FilledFile], done: Sequence[WrittenFile]) -> list[FilledFile]:
    numbers = {file.layout.number for file in done}
    return [file for file in files if file.layout.number not in numbers]


def _encoded(description: Description, plan: Plan, host: int) -> tuple[dict[str, Any], Any]:
    """The JSON of what is common, and of this host's own. Unlike the trees, it holds no array."""
    numbered = zip(description.arrays, enumerate(plan.grids), strict=True)
    grids = {leaf.array: each for leaf, each in numbered}
    own = encode_own(description.own | description.scoped, grids, host)
    if host:
        return {}, own
    tree, scopes = description.tree, description.scopes
    return encode_common(tree, description.object_arrays, grids, scopes), own


def _completed(manifest: Manifest, common: dict[str, Any], reports: list[_Report]) -> Manifest:
    tokens, entries, objects, nonfinite, *_ = zip(*reports, strict=True)
    if set(tokens) != {manifest.token}:
        raise HostError("The hosts wrote for different calls of save, so nothing was saved.")
    manifest = dataclasses.replace(manifest, nonfinite=added_up(nonfinite))
    return manifest.holding({"objects": objects[0], "writers": list(entries), **common})
