"""One save, on all its hosts: describe, plan, stage, write, commit.

`agree` and `Saver.stage` run on the calling thread. What `stage` returns can run on another.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jaxckpt.arrays.streaming import Progress, unwatched
from jaxckpt.cluster import Cluster
from jaxckpt.cluster.pipe import Pipe
from jaxckpt.errors import HostError, StorageError
from jaxckpt.format import names
from jaxckpt.format.attempt import Attempt
from jaxckpt.format.contents import encode_common, encode_own
from jaxckpt.format.index import WrittenFile
from jaxckpt.format.manifest import Manifest
from jaxckpt.format.one_file import write_one_file
from jaxckpt.gc_pause import collection_paused
from jaxckpt.saving import checks
from jaxckpt.saving.agreeing import Agreement, Wishes, agree
from jaxckpt.saving.describe import Description
from jaxckpt.saving.destinations import Destination, Single
from jaxckpt.saving.filling import filled
from jaxckpt.saving.labels import Labels
from jaxckpt.saving.plan import Batch, Plan, Planner, plan_one_file
from jaxckpt.saving.repeating import judge_repeat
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


class Pending(NamedTuple):
    """A save that no longer needs the caller's state."""

    size: int | None
    """Of the arrays. None if the step was there, and only gets new labels."""
    finish: Callable[[Callable[[Manifest], None]], None]
    """Calls its argument on host 0, once the step is durable and before anything is tidied."""


class _Snapshot(NamedTuple):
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
    ) -> None:
        self.stager = Stager(staging)
        self._cluster = cluster
        self._background = cluster.channel("background")
        self._destination = destination
        self._budget = budget
        self._pulse = pulse or Pulse()
        self._sharing = Sharing(cluster, gather)
        self._planner = Planner(cluster.index, gather=gather)
        self._has_compared_copies = False

    def stage(self, agreement: Agreement) -> Pending:
        """Once it returns, the caller may change the state."""
        cluster, description, attempt = self._cluster, agreement.description, agreement.attempt
        if not self._has_compared_copies:
            checks.compare_copies(cluster, description)
            self._has_compared_copies = True
        must_write, manifest = True, agreement.manifest
        with self._undone_on_failure(attempt):
            placements, is_shared = self._sharing.writers(agreement)
            # Host 0 takes forwarded files only in the background.
            room = self._budget.snapshot if is_shared or cluster.index == 0 else math.inf
            plan = self._planner.plan(description.arrays, placements, room)
            if agreement.repeats:
                batch_size = self._writer(attempt).batch_size
                must_write, manifest = judge_repeat(
                    cluster, agreement, plan, all_can_read=is_shared, batch_size=batch_size
                )
            snapshot = self._snapshot(agreement, plan, is_shared) if must_write else None
        finish = functools.partial(
            self._finish, agreement.step, attempt, snapshot, manifest, agreement.existing
        )
        return Pending(description.size if must_write else None, finish)

    def _snapshot(self, agreement: Agreement, plan: Plan, is_shared: bool) -> _Snapshot:
        """What does not fit is written now, so the background never sees the caller's arrays."""
        cluster, description, attempt = self._cluster, agreement.description, agreement.attempt
        common, own = _encoded(description, plan, cluster.index)
        is_forwarded = cluster.count > 1 and own is not None and not is_shared
        written: list[WrittenFile] = []
        kept = Staged([], [], [])

        def take(batch: Batch) -> int:
            size = forwarded_size(description, own) if is_forwarded and cluster.index else 0
            staged = self.stager.stage(
                *filled(batch, description), is_gathered=bool(batch.gathered)
            )
            with self._writing_to(attempt):
                written.extend(self._writer(attempt).write_arrays(staged.borrowed, len(written)))
            kept.safe.extend(staged.safe)
            kept.buffer.extend(staged.buffer)
            return size

        if agreement.wishes.is_capped:
            self._begin(cluster, attempt)
        sizes = [
            cluster.together("take its snapshot", functools.partial(take, batch), max)
            for batch in plan.batches
        ]
        is_alone = cluster.index == 0 and all(grid.placement.hosts == {0} for grid in plan.grids)
        forwarded = sizes[0] if is_forwarded else None
        return _Snapshot(written, kept, common, own, description.pickled, is_alone, forwarded)

    def _finish(
        self,
        step: int | None,
        attempt: Attempt,
        snapshot: _Snapshot | None,
        manifest: Manifest | None,
        existing: Manifest | None,
        announce: Callable[[Manifest], None],
    ) -> None:
        tidying = []

        def commit(reports: list[Any]) -> None:
            assert manifest is not None
            whole = manifest if snapshot is None else _completed(manifest, snapshot.common, reports)
            with self._pulse.during(f"commit {attempt.folder}"):
                tidying.append(self._destination.commit(attempt, whole, existing))
            announce(whole)

        with self._undone_on_failure(attempt):
            if snapshot is not None:
                self._begin(self._background, attempt)
            self._background.together(
                f"write step {step}", lambda: snapshot and self._write(attempt, snapshot), commit
            )
        for tidy in tidying:
            with self._pulse.during(f"delete the steps before {attempt.folder}"):
                tidy()

    def _write(self, attempt: Attempt, snapshot: _Snapshot) -> list[Any]:
        """Returns this host's report."""
        cluster, writer, objects = self._background, self._writer(attempt), None
        files, written = snapshot.staged.safe, snapshot.written
        with self._writing_to(attempt), contextlib.ExitStack() as cleanup:
            if snapshot.forwarded is not None and cluster.index:
                pipe = cleanup.enter_context(Pipe(cluster, attempt.token, cluster.index))
                writer = writer._replace(sink=forwarding(pipe))
            elif snapshot.forwarded is not None:
                pipes = [Pipe(cluster, attempt.token, host) for host in range(1, cluster.count)]
                write_forwarded(pipes, attempt.folder, snapshot.forwarded)
            written = written + writer.write_arrays(files, len(written))
            files.clear()  # A copy on the devices need not wait for the commit.
            self.stager.reuse(snapshot.staged.buffer)
            if snapshot.pickled is not None and cluster.index == 0:
                objects = writer.write_bytes(names.objects_file(attempt.token), snapshot.pickled)
            entry = writer.write_index(written, snapshot.own, is_alone=snapshot.is_alone)
        nan_in = next((file.nan_in for file in written if file.nan_in is not None), None)
        return [attempt.token, entry, objects, nan_in]

    def _writer(self, attempt: Attempt) -> HostWriter:
        host, memory = self._cluster.index, self._budget.working
        return HostWriter(attempt.folder.write_files, attempt.token, host, memory, self._pulse.beat)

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
                attempt.undo()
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
    with collection_paused():
        agreement = agree(
            cluster, single, lambda: (step, describe()), lambda _: labels, Wishes(is_capped=True)
        )
        if single.is_one_file:
            checks.compare_copies(cluster, agreement.description)
            _save_as_one_file(single, agreement, progress)
        else:
            saver = Saver(cluster, single, Budget(0, working), pulse=Pulse(progress))
            saver.stage(agreement).finish(lambda manifest: None)


def _save_as_one_file(single: Single, agreement: Agreement, progress: Progress) -> None:
    """Here writing and committing are one step, as the manifest is the file's header."""
    description, manifest = agreement.description, agreement.manifest
    plan = plan_one_file(description.arrays)
    common, own = _encoded(description, plan, 0)

    def manifest_for(file: WrittenFile) -> Manifest:
        assert manifest is not None
        report = [manifest.token, manifest_entry([file], own), None, None]
        return _completed(manifest, common, [report])

    (file,) = filled(plan.batches[0], description)[1]
    write_one_file(single.location, file, manifest_for, progress, replace=single.overwrite)


def _encoded(description: Description, plan: Plan, host: int) -> tuple[dict[str, Any], Any]:
    """The JSON of what is common, and of this host's own. Unlike the trees, it holds no array."""
    numbered = zip(description.arrays, enumerate(plan.grids), strict=True)
    grids = {leaf.array: each for leaf, each in numbered}
    common = {} if host else encode_common(description.tree, description.object_arrays, grids)
    return common, encode_own(description.own, grids, host)


def _completed(manifest: Manifest, common: dict[str, Any], reports: list[Any]) -> Manifest:
    tokens, entries, objects, nans = zip(*reports, strict=True)
    if set(tokens) != {manifest.token}:
        raise HostError("The hosts wrote for different calls of save, so nothing was saved.")
    nan_in = next((key for key in nans if key is not None), None)
    manifest = dataclasses.replace(manifest, nan_in=nan_in)
    return manifest.holding({"objects": objects[0], "writers": list(entries), **common})
