"""One save, on all its hosts: describe, plan, stage, write, commit.

`Saver.agree` and `Saver.stage` run on the calling thread. What `stage` returns can run on another.
"""

import contextlib
import dataclasses
import functools
import logging
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jaxckpt.arrays.streaming import Progress, unwatched
from jaxckpt.cluster import Cluster
from jaxckpt.cluster.pipe import Pipe
from jaxckpt.errors import ConflictError, CorruptError, HostError, StorageError, UnsupportedError
from jaxckpt.format import names
from jaxckpt.format.attempt import Attempt
from jaxckpt.format.contents import encode_common, encode_own
from jaxckpt.format.index import WrittenFile
from jaxckpt.format.manifest import Manifest
from jaxckpt.format.one_file import write_one_file
from jaxckpt.gc_pause import collection_paused
from jaxckpt.limits import MAX_FORWARDED_BYTES
from jaxckpt.saving import checks
from jaxckpt.saving.describe import Description
from jaxckpt.saving.destinations import Destination, Single
from jaxckpt.saving.filling import filled
from jaxckpt.saving.labels import Labels
from jaxckpt.saving.plan import Batch, Plan, Planner, plan_one_file
from jaxckpt.saving.repeating import changed_leaves
from jaxckpt.saving.sharing import Sharing
from jaxckpt.saving.staging import Budget, Staged, Stager, Staging
from jaxckpt.saving.writing import HostWriter, forwarding, write_forwarded
from jaxckpt.text import listing

logger = logging.getLogger("jaxckpt")


class Agreement(NamedTuple):
    """A save that all hosts can make."""

    step: int | None
    description: Description
    attempt: Attempt
    repeats: str | None
    """The token of the step, if it is already there."""
    copies_match: bool
    is_signalled: bool
    """Some host got a signal."""
    manifests: tuple[Manifest, Manifest | None] | None
    """On host 0: the new one, with only its labels so far, and the one that is there."""


class Pending(NamedTuple):
    """A save that no longer needs the caller's state."""

    size: int | None
    """Of the arrays. None if the step was there, and only gets new labels."""
    finish: Callable[[], None]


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
        progress: Progress = unwatched,
    ) -> None:
        self.stager = Stager(staging)
        self._cluster = cluster
        self._background = cluster.channel("background")
        self._destination = destination
        self._budget = budget
        self._progress = progress
        self._sharing = Sharing(cluster, gather)
        self._planner = Planner(cluster.index, gather=gather)
        self._has_compared_copies = False

    def agree(
        self,
        describe: Callable[[], tuple[int | None, Description]],
        label: Callable[[bool], Labels],
        is_signalled: bool = False,
    ) -> Agreement:
        """Raises on all hosts if any cannot save. `label` is told whether any got a signal."""
        cluster, described, manifests = self._cluster, [], []

        def report() -> list[Any]:
            with collection_paused():
                described.append(describe())
                step, description = described[0]
                return [
                    step,
                    is_signalled,
                    *(checks.fingerprints(description) if cluster.count > 1 else "--"),
                ]

        def admit(reports: list[Any]) -> list[Any]:
            steps, signals, outlines, copies = zip(*reports, strict=True)
            checks.check_together(steps, described[0][1])
            follows, existing = self._destination.admit(steps[0])
            new = Manifest(
                token=names.new_token(),
                follows=follows,
                step=steps[0],
                saved_at=time.time(),
                **label(any(signals))._asdict(),
            )
            manifests.append((new, existing))
            odd_host = next((host for host, each in enumerate(outlines) if each != outlines[0]), 0)
            return [
                odd_host,
                new.token,
                existing and existing.token,
                len(set(copies)) == 1,
                any(signals),
            ]

        odd_host, token, repeats, copies_match, any_signal = cluster.together("save", report, admit)
        step, description = described.pop()
        if odd_host:
            checks.explain_different_trees(cluster, description, odd_host)
        attempt = Attempt(self._destination.location_of(step), token)
        return Agreement(
            step,
            description,
            attempt,
            repeats,
            copies_match,
            any_signal,
            next(iter(manifests), None),
        )

    def stage(self, agreement: Agreement, *, overwrite: bool = False) -> Pending:
        """Once it returns, the caller may change the state."""
        cluster, description, manifests = self._cluster, agreement.description, agreement.manifests
        if not self._has_compared_copies:
            cluster.together(
                "compare its replicas", lambda: checks.compare_device_axes(description)
            )
            if cluster.count > 1:
                checks.compare_small_leaves(cluster, description)
            self._has_compared_copies = True
        size = sum(leaf.array.nbytes for leaf in description.arrays)
        if isinstance(single := self._destination, Single) and single.is_one_file and manifests:
            return Pending(
                size, functools.partial(self._write_one_file, single, description, manifests[0])
            )
        with self._undone_on_failure(agreement.attempt), collection_paused():
            plan = self._plan(agreement)
            must_write, keeps_labels = (
                self._judge_repeat(agreement, plan, overwrite)
                if agreement.repeats
                else (True, False)
            )
            snapshot = self._snapshot(agreement, plan) if must_write else None
        if manifests and manifests[1] and keeps_labels:
            manifests = (
                _with_earlier_labels(manifests[0], manifests[1], is_rewritten=must_write),
                manifests[1],
            )
        finish = functools.partial(
            self._finish, agreement.step, agreement.attempt, snapshot, manifests
        )
        return Pending(size if must_write else None, finish)

    def _plan(self, agreement: Agreement) -> Plan:
        description = agreement.description
        writers = self._sharing.writers(description, agreement.attempt, agreement.copies_match)
        # Host 0 takes forwarded files only in the background.
        room = math.inf if self._must_forward else self._budget.snapshot
        return self._planner.plan(description.arrays, writers, room)

    @property
    def _must_forward(self) -> bool:
        return self._cluster.index > 0 and not self._sharing.all_can_write

    def _judge_repeat(self, agreement: Agreement, plan: Plan, overwrite: bool) -> tuple[bool, bool]:
        """Whether the step must be written again, and whether its earlier labels still hold."""
        attempt, description = agreement.attempt, agreement.description
        try:
            changed = changed_leaves(
                self._cluster, attempt.folder, str(agreement.repeats), description, plan,
                all_can_read=bool(self._sharing.all_can_write),
                batch_size=self._writer(attempt).batch_size,
            )  # fmt: skip
        except CorruptError as error:
            logger.warning("Step %s is damaged, so it is written again. %s", agreement.step, error)
            return True, False
        if changed and not overwrite:
            raise ConflictError(
                f"{attempt.folder} is already saved, with other values for {listing(changed)}. "
                "To replace it, pass overwrite=True."
            )
        return bool(changed or (overwrite and description.pickled)), not changed

    def _snapshot(self, agreement: Agreement, plan: Plan) -> _Snapshot:
        """What does not fit is written now, so the background never sees the caller's arrays."""
        cluster, description, attempt = self._cluster, agreement.description, agreement.attempt
        written: list[WrittenFile] = []
        all_staged = Staged([], [], [])
        own_size = sum(leaf.array.nbytes for leaf in description.with_reach("own"))

        def take(batch: Batch) -> int:
            if self._must_forward and own_size > MAX_FORWARDED_BYTES:
                raise UnsupportedError(
                    f"The PerHost values take over {MAX_FORWARDED_BYTES >> 20} MiB on a host that "
                    "does not write to the folder. Use a folder that all hosts share, without "
                    "gather=True."
                )
            staged = self.stager.stage(
                *filled(batch, description), is_gathered=bool(batch.gathered)
            )
            if staged.borrowed:
                with self._failure_explained():
                    written.extend(
                        self._writer(attempt).write_arrays(staged.borrowed, len(written))
                    )
            all_staged.safe.extend(staged.safe)
            all_staged.buffer.extend(staged.buffer)
            return own_size

        if self._budget.snapshot < math.inf:
            self._begin(cluster, attempt)
        largest = max(
            cluster.together("take its snapshot", functools.partial(take, batch), max)
            for batch in plan.batches
        )
        is_forwarded = cluster.count > 1 and description.own and not self._sharing.all_can_write
        is_alone = cluster.index == 0 and all(grid.placement.hosts == {0} for grid in plan.grids)
        common, own = _encoded(description, plan, cluster.index)
        return _Snapshot(
            written,
            all_staged,
            common,
            own,
            description.pickled,
            is_alone,
            largest if is_forwarded else None,
        )

    def _finish(
        self,
        step: int | None,
        attempt: Attempt,
        snapshot: _Snapshot | None,
        manifests: tuple[Manifest, Manifest | None] | None,
    ) -> None:
        tidying = []

        def commit(reports: list[Any]) -> None:
            assert manifests is not None
            new, existing = manifests
            if snapshot is not None:
                tokens, entries, objects = zip(*reports, strict=True)
                if set(tokens) != {attempt.token}:
                    raise HostError(
                        "The hosts wrote for different calls of save, so nothing was saved."
                    )
                new = new.holding(
                    {"objects": objects[0], "writers": list(entries), **snapshot.common}
                )
            tidying.append(self._destination.commit(attempt, new, existing))

        with self._undone_on_failure(attempt):
            if snapshot is not None:
                self._begin(self._background, attempt)
            self._background.together(
                f"write step {step}", lambda: snapshot and self._write(attempt, snapshot), commit
            )
        for tidy in tidying:
            tidy()

    def _write(self, attempt: Attempt, snapshot: _Snapshot) -> list[Any]:
        cluster, writer, objects = self._background, self._writer(attempt), None
        with self._failure_explained(), contextlib.ExitStack() as cleanup:
            if snapshot.forwarded is not None and cluster.index:
                pipe = cleanup.enter_context(Pipe(cluster, attempt.token, cluster.index))
                writer = writer._replace(sink=forwarding(pipe))
            elif snapshot.forwarded is not None:
                pipes = [Pipe(cluster, attempt.token, host) for host in range(1, cluster.count)]
                write_forwarded(pipes, attempt.folder, snapshot.forwarded)
            written = snapshot.written + writer.write_arrays(
                snapshot.staged.safe, len(snapshot.written)
            )
            snapshot.staged.safe.clear()  # A copy on the devices need not wait for the commit.
            self.stager.reuse(snapshot.staged.buffer)
            if snapshot.pickled is not None and cluster.index == 0:
                objects = writer.write_bytes(names.objects_file(attempt.token), snapshot.pickled)
            return [
                attempt.token,
                writer.write_index(written, snapshot.own, is_alone=snapshot.is_alone),
                objects,
            ]

    def _write_one_file(self, single: Single, description: Description, labels: Manifest) -> None:
        with collection_paused():
            plan = plan_one_file(description.arrays)
            common, own = _encoded(description, plan, 0)

        def manifest_for(file: WrittenFile) -> Manifest:
            entry = self._writer(Attempt(single.location, labels.token)).write_index(
                [file], own, is_alone=True
            )
            return labels.holding({"objects": None, "writers": [entry], **common})

        (file,) = filled(plan.batches[0], description)[1]
        write_one_file(
            single.location, file, manifest_for, self._progress, replace=single.overwrite
        )

    def _writer(self, attempt: Attempt) -> HostWriter:
        return HostWriter(
            attempt.folder.write_files,
            attempt.token,
            self._cluster.index,
            self._budget.working,
            self._progress,
        )

    def _begin(self, cluster: Cluster, attempt: Attempt) -> None:
        """Only host 0 makes folders: one that another host made might be on that host alone."""
        cluster.from_host_0("make the step's folder", self._failure_explained()(attempt.begin))

    @contextlib.contextmanager
    def _failure_explained(self) -> Iterator[None]:
        try:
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
            if isinstance(error, StorageError):  # All hosts have it, so all will probe again.
                self._sharing.all_can_write = None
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
    saver = Saver(Cluster(), single, Budget(0, working), progress=progress)
    with collection_paused():
        saver.stage(saver.agree(lambda: (step, describe()), lambda _: labels)).finish()


def _encoded(description: Description, plan: Plan, host: int) -> tuple[dict[str, Any], Any]:
    """The JSON of what is common, and of this host's own. Unlike the trees, it holds no array."""
    numbered = zip(description.arrays, enumerate(plan.grids), strict=True)
    grids = {leaf.array: each for leaf, each in numbered}
    common = {} if host else encode_common(description.tree, description.object_arrays, grids)
    return common, encode_own(description.own, grids, host)


def _with_earlier_labels(new: Manifest, old: Manifest, *, is_rewritten: bool) -> Manifest:
    return dataclasses.replace(
        new if is_rewritten else old,
        step=new.step,
        metrics=old.metrics | new.metrics,
        metadata=old.metadata | new.metadata,
        best=new.best or old.best,
    )
