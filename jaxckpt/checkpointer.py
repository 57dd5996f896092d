"""The `Checkpointer`: one run's saves and restores, on one host or many."""

import dataclasses
import functools
import logging
import signal
import time
from collections.abc import Callable, Iterable, Mapping
from types import TracebackType
from typing import Any, Self

from jaxckpt.cluster import Cluster, job_size
from jaxckpt.cluster.preemption import SignalWatch
from jaxckpt.cluster.schedule import Schedule, SharedSchedule
from jaxckpt.errors import CorruptError, HostError, Preempted, UnsupportedError
from jaxckpt.functions import checked_step
from jaxckpt.gc_pause import collection_paused
from jaxckpt.policy import Keep, best_rule, check_count, check_secs
from jaxckpt.restoring.coordinated import restore_together
from jaxckpt.restoring.options import LoadOptions, Restored
from jaxckpt.restoring.restore import spans_hosts
from jaxckpt.run.choosing import Choice, Step
from jaxckpt.run.finding import open_choice, use_sound
from jaxckpt.run.listing import committed_steps
from jaxckpt.run.writer import RunWriter
from jaxckpt.saving.agreeing import Wishes, agree
from jaxckpt.saving.background import Background
from jaxckpt.saving.describe import Description, Viewpoint, describe_state
from jaxckpt.saving.labels import Labeller, plain_step
from jaxckpt.saving.pipeline import Saver
from jaxckpt.saving.staging import Budget, Staging
from jaxckpt.storage import Path, StorageName, locate
from jaxckpt.tree.patterns import Replicated

logger = logging.getLogger("jaxckpt")


@dataclasses.dataclass
class Cost:
    """What checkpointing has cost this process so far.

    Attributes:
        saves: Steps that were written.
        bytes: The size of their arrays.
        blocked_secs: Time that the caller spent in saves, and in waiting for them.
    """

    saves: int = 0
    bytes: int = 0
    blocked_secs: float = 0.0


class Checkpointer:
    """Saves and restores the steps of one run.

    Every process of a job makes the same calls in the same order, unless `coordinate=False`.

    Args:
        directory: The run's folder.
        every_secs: A save is due this long after the last one, or after construction.
        every_steps: A save is due on reaching or passing a multiple of this.
        keep: Which steps stay.
        replicated: True, or the names of the subtrees that carry `pmap`'s device axis.
        gather: Bring arrays that are sharded across hosts to host 0, so that it alone writes.
        coordinate: False acts in this process alone.
        read_only: Change nothing on disk. `directory` may then be anything that `load` opens.
        signals: Inside `with`, these lead to a last save and `Preempted`.
        timeout_secs: How long to wait for another host.
        allow_pickle: Also save classes, functions and unknown leaves, and run them on restore.
        storage: The back end, if not the one that the path implies.
        staging: Where a save's snapshot is: "host" or "device". "auto" is the host, and the devices
            for what passes `host_memory`, if they have room.
        host_memory: The most bytes that a save or restore holds on one host. None allows one copy
            of the host's share. A save that does not fit returns when the rest does.
    """

    def __init__(
        self,
        directory: Path,
        *,
        every_secs: float | None = None,
        every_steps: int | None = None,
        keep: Keep = Keep(),  # noqa: B008 (it is immutable)
        replicated: Replicated = False,
        gather: bool = False,
        coordinate: bool = True,
        read_only: bool = False,
        signals: Iterable[int] = (signal.SIGTERM,),
        timeout_secs: float = 600,
        allow_pickle: bool = False,
        storage: StorageName = "auto",
        staging: Staging = "auto",
        host_memory: int | None = None,
    ) -> None:
        if every_secs is not None:
            check_secs("every_secs", every_secs, zero_allowed=True)
        if every_steps is not None:
            check_count("every_steps", every_steps, 1)
        check_secs("timeout_secs", timeout_secs)
        if not isinstance(keep, Keep):
            raise TypeError(f"keep must be a jaxckpt.Keep, such as Keep(last=3), not {keep!r}.")
        if staging not in ("auto", "host", "device"):
            raise ValueError(f'staging must be "auto", "host" or "device", not {staging!r}.')
        if host_memory is not None:
            check_count("host_memory, an int of bytes as in 8 << 30,", host_memory, 1)
        self.cost = Cost()
        self._host_memory = host_memory = host_memory and int(host_memory)
        self._run = locate(directory, storage)
        self._options = LoadOptions(replicated=replicated, allow_pickle=allow_pickle)
        self._read_only = read_only
        self._coordinate = coordinate
        self._cluster = Cluster.of_job(timeout_secs) if coordinate else Cluster()
        self._watch = SignalWatch(signals)
        self._schedule = (
            Schedule(every_secs, every_steps, self._watch)
            if self._cluster.count == 1
            else SharedSchedule(every_secs, every_steps, self._watch, self._cluster)
        )
        self._is_due = self._schedule.is_due
        self._writer = RunWriter(self._run, keep)
        self._saver = Saver(
            self._cluster, self._writer, Budget.within(host_memory), staging, gather
        )
        self._labeller = Labeller(best_rule(keep))
        self._background = Background(self._schedule.on_failed_write)
        self._has_reported_signal = False
        self._is_closed = False

    def resume(
        self, like: Any, *, init: Callable[[], Any] | None = None, **load_options: Any
    ) -> tuple[Any, int]:
        """The newest sound state and its step. In a new folder, `init()` or `like`, and 0."""
        restored = self.restore(like, **load_options)
        if not self._read_only:
            # Now, and not after the first hour of training.
            self._cluster.from_host_0("try the folder", self._writer.check_writable)
        if restored is not None:
            return restored.state, restored.step
        if self._read_only:
            logger.warning("There is no checkpoint in %s, so nothing was loaded.", self._run)
        return init() if init else like, 0

    def restore(
        self, like: Any = None, *, step: Step = None, **load_options: Any
    ) -> Restored | None:
        """Restores a step on all hosts. None means that nothing was ever saved here.

        Without `step`, a damaged step is passed over with a warning, and set aside. `like` and
        `load_options` are as for `jaxckpt.load`.
        """
        options = dataclasses.replace(self._options, **load_options)
        step = checked_step(step)
        self._check_knows_its_hosts()
        self.wait()

        def use(choice: Choice) -> tuple[Restored, str]:
            try:
                opening = functools.partial(
                    open_choice, self._run, choice, allow_pickle=options.allow_pickle
                )
                return restore_together(
                    self._cluster,
                    choice.under(self._run),
                    opening,
                    like,
                    options,
                    self._host_memory,
                )
            except CorruptError:
                if choice.step is not None:
                    self._writer.found_damaged(choice.step)
                raise

        found = use_sound(
            self._cluster,
            self._run,
            step,
            use,
            ours_only=not self._read_only,
            may_fall_back=lambda: self._cluster.count > 1 or not spans_hosts(like),
        )
        if found is None:
            self._writer.resumed(None)
            return None
        (restored, token), _, damaged = found

        def record() -> None:
            if step is None:
                self._writer.resumed(restored.step, token, damaged)
            else:
                self._writer.loaded(restored.step, token)

        if not self._read_only:
            self._cluster.from_host_0("set damaged steps aside", record)
            if step is None or not self.cost.saves:
                self._schedule.count_from(restored.step)
        return restored

    def maybe_save(
        self,
        step: int,
        state: Any,
        *,
        metrics: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> bool:
        """Saves if a save is due, and says whether it did.

        Raises:
            Preempted: A signal reached some host, and this step is now durable on all.
        """
        if not self._is_due(step):
            return False
        self.save(step, state, metrics=metrics, metadata=metadata)
        if self._schedule.stopping or (self._watch.received and self._cluster.count == 1):
            self.wait()
            self._has_reported_signal = True
            if self._cluster.index == 0:
                logger.warning(
                    "Stopping on a signal. Step %d is saved in %s.", plain_step(step), self._run
                )
            raise Preempted
        return True

    def save(
        self,
        step: int,
        state: Any,
        *,
        metrics: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
        overwrite: bool = False,
    ) -> None:
        """Starts a save, and returns as soon as the state may be donated or changed.

        Saving the newest step again only adds the metrics and metadata. With other values it is a
        `ConflictError`, unless `overwrite` is set.
        """
        self._check_can_write("save")
        self._check_knows_its_hosts()
        self.wait()
        started = time.perf_counter()
        cluster, options = self._cluster, self._options

        def describe() -> tuple[int, Description]:
            viewpoint = Viewpoint(cluster.index, 0 if cluster.count > 1 else job_size()[0])
            return plain_step(step), describe_state(
                state, options.replicated, options.allow_pickle, viewpoint
            )

        label = functools.partial(self._labeller.labels, metrics, metadata)
        with collection_paused():
            wishes = Wishes(bool(overwrite), self._watch.received, self._host_memory is not None)
            agreement = agree(cluster, self._writer, describe, label, wishes)
            self._schedule.stopping |= agreement.wishes.is_signalled
            self._schedule.all_have_met()
            pending, step = self._saver.stage(agreement), agreement.step or 0
            del agreement  # Its many objects are then gone before the collector looks.
        self._background.start(pending.finish)
        self._schedule.count_from(step)
        self._schedule.restart_clock()
        self.cost.saves += pending.size is not None
        self.cost.bytes += pending.size or 0
        self.cost.blocked_secs += time.perf_counter() - started

    def steps(self) -> list[int]:
        """The finished steps, in order, once the save in flight is done."""
        self.wait()
        return list(self._cluster.from_host_0("list the steps", lambda: committed_steps(self._run)))

    def rewind(self, step: int) -> None:
        """Sets the steps after `step` aside, so that the run can go on from there."""
        self._check_can_write("rewind")
        step = plain_step(step)
        self.wait()
        self._cluster.from_host_0(f"rewind to step {step}", lambda: self._writer.rewind(step))
        self._schedule.count_from(step)

    def wait(self) -> None:
        """Waits until the save in flight is durable, and raises its error if it failed."""
        self._finish_write()
        self._background.raise_failure()

    def close(self) -> None:
        """Waits for the save in flight, and frees the snapshot's memory. No save may follow."""
        self._finish_write()
        self._is_closed = True
        self._saver.stager.reuse([])
        self._background.raise_failure()

    def preempted(self) -> bool:
        """Whether any host got a signal. All hosts get the same answer, so all must ask."""
        self._has_reported_signal = self._any_host_signalled()
        return self._has_reported_signal

    def __enter__(self) -> Self:
        self._is_closed = False
        self._watch.start()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        try:
            is_leaving_well = error is None or (isinstance(error, SystemExit) and not error.code)
            try:
                self.close()
            except Exception:
                if is_leaving_well or isinstance(error, SystemExit):
                    raise
                # The failed write is in the log. It must not hide why the caller is leaving.
            # A signal that no call reported would otherwise be lost.
            if error is None and not self._has_reported_signal and self._any_host_signalled():
                raise Preempted
        finally:
            self._watch.stop()

    def _finish_write(self) -> None:
        started = time.perf_counter()
        self._background.finish()
        self._schedule.write_failed = False
        self.cost.blocked_secs += time.perf_counter() - started

    def _any_host_signalled(self) -> bool:
        if not self._schedule.stopping:
            signalled = self._cluster.together(
                "leave `with`, or call preempted()", lambda: self._watch.received, any
            )
            self._schedule.stopping = signalled
        return self._schedule.stopping

    def _check_knows_its_hosts(self) -> None:
        if self._coordinate and self._cluster.count < job_size()[1]:
            raise HostError(
                "This job has several processes, but the Checkpointer was made before they joined. "
                "Call jax.distributed.initialize() first, or pass coordinate=False."
            )

    def _check_can_write(self, action: str) -> None:
        if self._read_only or self._is_closed:
            reason = "has read_only=True" if self._read_only else "is closed"
            raise UnsupportedError(f"Cannot {action}: the Checkpointer for {self._run} {reason}.")
