"""One save of a run, on all its hosts: agree, take a snapshot, then write in the background."""

import dataclasses
import difflib
import logging
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from jaxckpt.cluster import Cluster, job_size
from jaxckpt.devices.fetch import HostArray
from jaxckpt.errors import ConflictError, HostError, UnsupportedError
from jaxckpt.format import names, step_writer
from jaxckpt.format.layout import ArrayFile
from jaxckpt.format.manifest import Manifest
from jaxckpt.format.snapshot import SnapshotBuffer
from jaxckpt.garbage import collection_paused
from jaxckpt.policy import BestRule
from jaxckpt.saving import hosts, labels
from jaxckpt.saving.background import finish_before_thread_pools_close
from jaxckpt.saving.draft import Draft
from jaxckpt.saving.sameness import changed_leaves
from jaxckpt.storage import Entry
from jaxckpt.store.listing import step_location
from jaxckpt.store.writer import RunWriter
from jaxckpt.text import listing
from jaxckpt.tree.select import Replicated

if TYPE_CHECKING:
    from jaxckpt.format.sharded_write import ShardedWrite

logger = logging.getLogger("jaxckpt")


@dataclasses.dataclass
class Saver:
    """What the saves of one `Checkpointer` share."""

    cluster: Cluster
    writer: RunWriter
    """Used on host 0 only."""
    replicated: Replicated
    gather: bool
    allow_pickle: bool
    best: BestRule | None
    buffer: SnapshotBuffer = dataclasses.field(default_factory=SnapshotBuffer)
    has_compared_copies: bool = False
    has_checked_metric: bool = False

    def __post_init__(self) -> None:
        self.background_cluster = self.cluster.channel("background")


class Save:
    """`agree` and `snapshot` run on the calling thread. What `snapshot` returns runs after them."""

    def __init__(self, saver: Saver, overwrite: bool) -> None:
        self.writes_state = False
        """False if the step was there, and only gets new metrics."""
        self.size = 0
        """The bytes of the arrays that are written."""
        self._saver = saver
        self._cluster = saver.cluster
        self._overwrite = overwrite
        self._existing: Manifest | None = None
        self._files: list[ArrayFile] = []
        self._sharded: ShardedWrite | None = None

    def agree(self, step: Any, state: Any, signalled: bool) -> bool:
        """Raises on all hosts if any cannot save. Returns whether any host got a signal."""
        saver, cluster = self._saver, self._cluster

        def describe() -> tuple[int, str, bool]:
            self.step = labels.plain_step(step)
            process = 0 if cluster.count > 1 else job_size()[0]
            with collection_paused():
                self._draft = Draft(
                    state, saver.replicated, saver.allow_pickle, host=cluster.index, process=process
                )
                return self.step, self._draft.fingerprint() if cluster.count > 1 else "", signalled

        answer = cluster.together("save", describe, self._admit)
        if answer["odd_host"] is not None:
            hosts.explain_different_trees(cluster, self._draft, answer["odd_host"])
        manifest = Manifest(
            token=answer["token"],
            step=self.step,
            saved_at=time.time(),
            hosts=job_size()[1],
            best=saver.best,
        )
        self._attempt = step_writer.Attempt(step_location(saver.writer.run, self.step), manifest)
        self._is_last_chance = bool(answer["signalled"])
        return self._is_last_chance

    def snapshot(
        self, metrics: Mapping[str, Any] | None, metadata: Mapping[str, Any] | None
    ) -> Callable[[], None]:
        """Once it returns, the caller may change the state."""
        cluster, draft = self._cluster, self._draft
        self._compare_copies_once()
        arrays = (
            hosts.collect_per_host(cluster, draft) if cluster.count > 1 and draft.per_host else []
        )

        def take() -> bool:
            if self._saver.gather:
                arrays.extend(hosts.gather_sharded(cluster, draft))
            if cluster.index > 0:
                return False
            with collection_paused():
                return self._take_on_host_0(arrays, metrics, metadata)

        only_labels = cluster.together("take its snapshot", take, lambda answers: answers[0])
        if not only_labels and draft.sharded and not self._saver.gather:
            self._start_sharded()
        if not only_labels:
            self.writes_state = True
            self.size = sum(file.data_size for file in self._files)
            self.size += sum(each.array.nbytes for each in draft.sharded if self._sharded)
        self._pickled = draft.pickled
        del self._draft  # It holds the live arrays.
        return self._relabel if only_labels else self._write

    @property
    def uses_orbax(self) -> bool:
        return self._sharded is not None

    def _admit(self, reports: list[Any]) -> dict[str, Any]:
        steps, fingerprints, signals = zip(*reports, strict=True)
        for host, step in enumerate(steps):
            if step != self.step:
                raise HostError(
                    f"The hosts passed different steps, so nothing was saved: host 0 has step "
                    f"{self.step}, and host {host} has step {step}."
                )
        if self._draft.sharded and self._cluster.count == 1:
            raise UnsupportedError(
                "With coordinate=False one process saves alone, and it does not hold all of "
                f"{listing([each.name for each in self._draft.sharded])}."
            )
        self._existing = self._saver.writer.admit(self.step)
        odd_host = next(
            (host for host, each in enumerate(fingerprints) if each != fingerprints[0]), None
        )
        return {"token": names.new_token(), "signalled": any(signals), "odd_host": odd_host}

    def _compare_copies_once(self) -> None:
        if not self._saver.has_compared_copies:
            self._cluster.together("compare its replicas", self._draft.check_replicas)
            if self._cluster.count > 1:
                hosts.compare_small_leaves(self._cluster, self._draft)
            self._saver.has_compared_copies = True

    def _take_on_host_0(
        self, others: list[tuple[str, HostArray]], metrics: Any, metadata: Any
    ) -> bool:
        """Returns whether the step already holds this state, and needs only its new labels."""
        draft, manifest = self._draft, self._attempt.manifest
        arrays = draft.fetch() + others
        self._label(manifest, metrics, metadata)
        manifest.tree, manifest.object_arrays = draft.tree, draft.object_arrays
        if self._existing is not None:
            changed = changed_leaves(
                self._existing, draft.tree, {host.array: host for _, host in arrays}
            )
            if changed and not self._overwrite:
                raise ConflictError(
                    f"{self._attempt.folder} is already saved, with other values for "
                    f"{listing(changed)}. To replace it, pass overwrite=True."
                )
            if not changed and not (
                self._overwrite and (draft.sharded or draft.pickled or self._existing.sharded)
            ):
                return True
            if not changed:
                self._keep_earlier_labels(manifest)
        self._files = step_writer.plan_files(manifest.token, arrays)
        self._saver.buffer.take(self._files)
        return False

    def _label(self, manifest: Manifest, metrics: Any, metadata: Any) -> None:
        try:
            manifest.metrics = labels.plain_metrics(metrics)
            manifest.metadata = labels.plain_metadata(metadata)
        except (UnsupportedError, TypeError) as error:
            if not self._is_last_chance:
                raise
            logger.warning("The job is ending, so the step is saved without this. %s", error)
        rule, saver = self._saver.best, self._saver
        if rule and manifest.metrics and not saver.has_checked_metric:
            saver.has_checked_metric = True
            near = difflib.get_close_matches(rule.metric, manifest.metrics, 1)
            if near and near != [rule.metric]:
                logger.warning(
                    "Keep goes by the metric %r, which this step lacks. Did you mean %r?",
                    rule.metric,
                    near[0],
                )

    def _keep_earlier_labels(self, manifest: Manifest) -> None:
        assert self._existing is not None
        manifest.metrics = self._existing.metrics | manifest.metrics
        manifest.metadata = self._existing.metadata | manifest.metadata

    def _start_sharded(self) -> None:
        from jaxckpt.format.sharded_write import ShardedWrite

        sharded = self._sharded = ShardedWrite(
            self._attempt, self._draft.sharded, self._cluster.timeout_secs
        )
        finish_before_thread_pools_close()
        try:
            self._cluster.from_host_0("make the folder for shards", sharded.make_folder)
            self._cluster.together("find the shared folder", sharded.check_shared)
            self._cluster.together("start writing its shards", sharded.start)
        except Exception:
            sharded.cancel()
            self._undo()
            raise

    def _relabel(self) -> None:
        def relabel() -> None:
            assert self._existing is not None
            new = self._attempt.manifest
            self._keep_earlier_labels(new)
            changes: dict[str, Any] = {
                "metrics": new.metrics,
                "metadata": new.metadata,
                "best": new.best or self._existing.best,
            }
            if any(getattr(self._existing, name) != value for name, value in changes.items()):
                self._saver.writer.relabel(
                    dataclasses.replace(self._existing, **changes, step=self.step)
                )

        self._saver.background_cluster.from_host_0("add the metrics", relabel)
        self._prune()

    def _write(self) -> None:
        entries = None

        def write() -> Any:
            try:
                if self._cluster.index == 0:
                    self._saver.writer.write(self._attempt, self._files, self._pickled)
            finally:
                self._files = []
                checksums = self._sharded.finish() if self._sharded else None
            return checksums

        def commit(checksums: list[Any]) -> None:
            nonlocal entries
            if self._sharded:
                self._sharded.merge(checksums)
            entries = self._saver.writer.commit(self._attempt, self._existing)

        try:
            self._saver.background_cluster.together(f"write step {self.step}", write, commit)
        except Exception:
            self._undo()
            raise
        self._prune(entries)

    def _undo(self) -> None:
        if self._cluster.index == 0:
            self._attempt.undo()

    def _prune(self, entries: dict[int, Entry] | None = None) -> None:
        if self._cluster.index == 0:
            self._saver.writer.prune(entries)
