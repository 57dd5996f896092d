"""A run's saves, one after another: each is staged in the call, and written in the background."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import jax

from jaxckpt.cluster import Cluster, job_size
from jaxckpt.cluster.ending import Ending
from jaxckpt.devices.programs import allowing_transfers
from jaxckpt.errors import HostError, StorageError, UnsupportedError
from jaxckpt.gc_pause import collection_paused
from jaxckpt.policy import Keep
from jaxckpt.restoring.echoes import Echoes
from jaxckpt.restoring.lineage import Lineage
from jaxckpt.run.writer import RunWriter
from jaxckpt.saving.agreeing import Wishes, agree
from jaxckpt.saving.background import Background
from jaxckpt.saving.describe import Description, Viewpoint, describe_state
from jaxckpt.saving.failures import Tolerance
from jaxckpt.saving.labels import Labeller, Labels, plain_step
from jaxckpt.saving.pipeline import Committed, Pending, Saver
from jaxckpt.saving.preparing import prepare
from jaxckpt.saving.staging import Budget, Staging
from jaxckpt.saving.watchdog import Watchdog
from jaxckpt.storage import Location
from jaxckpt.text import size_text
from jaxckpt.tree import holders
from jaxckpt.tree.patterns import Replicated

logger = logging.getLogger("jaxckpt")


@dataclasses.dataclass
class Cost:
    """What checkpointing has cost this process so far.

    Attributes:
        saves: Steps that were written.
        bytes: The size of their arrays.
        blocked_secs: Time that the caller spent in saves, and in waiting for them. Waiting for the
            training steps that were still queued does not count.
    """

    saves: int = 0
    bytes: int = 0
    blocked_secs: float = 0.0


@dataclasses.dataclass(frozen=True)
class Saved:
    """A step that has just become durable, as `on_saved` gets it.

    Attributes:
        step: Its number.
        path: Its folder, which `load` opens.
        metrics: The numbers that were saved with it.
        bytes: The size of its arrays.
        secs: From the start of the save until now.
        written_bytes: How much of its arrays the hosts wrote.
        reused_bytes: How much had not changed, and came from an earlier step.

    Example:
        >>> import jaxckpt, numpy as np
        >>> saves = []
        >>> with jaxckpt.Checkpointer("runs/watched", on_saved=saves.append) as ckpt:
        ...     ckpt.save(1, {"w": np.zeros(100, "float32")})
        >>> saves[0].step, saves[0].written_bytes
        (1, 400)
    """

    step: int
    path: str
    metrics: dict[str, float]
    bytes: int
    secs: float
    written_bytes: int = 0
    reused_bytes: int = 0


class SaveArguments(NamedTuple):
    """What one save is given."""

    step: Any
    state: Any
    metrics: Mapping[str, Any] | None = None
    metadata: Mapping[str, Any] | None = None
    held_states: Mapping[int, Any] = {}
    """By `id`, the states of iterators and the like that must not be asked for theirs."""


class SaveOptions(NamedTuple):
    """As for `Checkpointer`."""

    keep: Keep | None
    replicated: Replicated
    allow_pickle: bool
    coordinate: bool
    read_only: bool
    gather: bool
    staging: Staging
    host_memory: int | None
    reuse: bool
    max_failed_saves: int
    on_saved: Callable[[Saved], object] | None


class Saves:
    """Runs the saves of one `Checkpointer`, and knows which step was saved last."""

    def __init__(
        self, run: Location, cluster: Cluster, ending: Ending, options: SaveOptions
    ) -> None:
        self.cost = Cost()
        self.newest: int | None = None
        """The last step that these saves made durable."""
        self.last_saved_or_resumed: int | None = None
        self.is_closed = False
        self.has_started_any = False
        self.lineage = Lineage()
        self._echoes: dict[int, Echoes] = {}
        """For the step that was restored last, until another is saved."""
        self._is_first_step = True
        self._labeller = Labeller()
        self.background = Background()
        self.on_failure: Callable[[], None] = lambda: None
        self._cluster = cluster
        self._ending = ending
        self._options = options
        self._tolerance = Tolerance(options.max_failed_saves, cluster)
        self._watchdog = Watchdog(cluster, ending.watch, self.background.give_up)
        pulse, budget = self._watchdog.pulse, Budget.within(options.host_memory)
        self.writer = RunWriter(run, options.keep, pulse.beat)
        self._saver = Saver(
            cluster, self.writer, budget, options.staging, options.gather, pulse, options.reuse
        )

    @property
    def can_write(self) -> bool:
        return not (self.is_closed or self._options.read_only)

    @property
    def is_writing(self) -> bool:
        """Whether a write is under way. The user's own `on_saved` does not count."""
        pulse = self._watchdog.pulse
        return pulse.is_ours and (self.background.is_busy() or pulse.task is not None)

    @property
    def runs_collectives(self) -> bool:
        return self._options.gather and self._cluster.count > 1

    def has_saved(self, step: int) -> bool:
        return step == self.last_saved_or_resumed

    def check_can_write(self, action: str) -> None:
        if not self.can_write:
            reason = "has read_only=True" if self._options.read_only else "is closed"
            raise UnsupportedError(
                f"Cannot {action}: the Checkpointer for {self.writer.run} {reason}."
            )

    def check_knows_its_hosts(self) -> None:
        if self._options.coordinate and self._cluster.count < job_size()[1]:
            raise HostError(
                "This job has several processes, but the Checkpointer was made before they joined. "
                "Call jax.distributed.initialize() first, or pass coordinate=False."
            )

    def refuse_call_from_on_saved(self) -> None:
        if self.background.is_this_thread():
            raise UnsupportedError(
                "on_saved runs as a part of the save, so of the Checkpointer's methods it can call "
                "only pin, unpin and request_save."
            )

    def note_restored(self, step: int, echoes: Echoes) -> None:
        self._echoes = {step: echoes}

    def go_on_from(self, step: int) -> None:
        self.last_saved_or_resumed = step

    def prepare(self, state: Any) -> None:
        """Compiles what a save of such a state needs. All hosts call this together."""
        options = self._options

        def describe() -> Description:
            return describe_state(state, options.replicated, options.allow_pickle, self._viewpoint)

        if self.can_write:
            may_stream = options.host_memory is not None and options.staging != "device"
            prepare(self._cluster, describe, may_stream=may_stream, gather=options.gather)

    def note_fresh_state(self, state: Any) -> None:
        """Learns how a new run starts."""
        self.lineage.start_if_unset(state)
        # Only host 0 uses the result, but it can compile a program, and all hosts compile alike.
        self._saver.finite_before.start_from(state)

    def note_first_call(self, step: Any, state: Any, metrics: Any) -> None:
        """Learns how the loop starts, and refuses a misspelt metric before there is work to lose.

        A step below the run's newest is not refused: the first save may come after that step, and
        the program may yet resume or rewind.
        """
        self.lineage.start_if_unset(state)
        self.note_first_step(step)
        if isinstance(metrics, dict) and metrics:
            self.writer.check_first_metrics(metrics, is_only_host=self._cluster.count == 1)

    def note_first_step(self, step: Any) -> None:
        """A loop that never resumed, and starts below the run's steps, trains another model."""
        if self._is_first_step and not self.has_started_any:
            self.writer.note_first_step(plain_step(step))
        self._is_first_step = False

    def start(
        self,
        arguments: SaveArguments,
        *,
        overwrite: bool = False,
        may_fail: bool = False,
        is_last_chance: bool = False,
    ) -> bool:
        """Takes the snapshot, and starts the write. Returns False for a tolerated failure.

        The previous save's error must have been raised or dropped. With `is_last_chance`, metrics
        or metadata that cannot be stored are left out, as they are after a signal.
        """
        self.check_knows_its_hosts()
        step = arguments.step
        self.has_started_any = True
        self._tolerance.may_fail = may_fail
        try:
            with collection_paused(), allowing_transfers():
                pending, started = self._stage(arguments, overwrite, is_last_chance)
        except StorageError as error:
            self._tolerance.may_fail &= not self._ending.signal
            if self._tolerance.note_failure(plain_step(step), error):
                return False
            raise
        self._tolerance.may_fail &= not self._ending.signal
        number = plain_step(step)
        self.background.start(
            functools.partial(self._write, number, pending, started),
            functools.partial(self._note_failure, number),
        )
        self.cost.saves += pending.size is not None
        self.cost.bytes += pending.size or 0
        self.cost.blocked_secs += time.perf_counter() - started
        return True

    def finish(self) -> None:
        """Waits for the write in flight."""
        started = time.perf_counter()
        self.background.finish()
        self.cost.blocked_secs += time.perf_counter() - started

    def hear(self, *, before_a_save: bool = False) -> None:
        """Raises the error of a finished write, once, unless it is tolerated."""
        error = self.background.failure
        if error is None:
            return
        # It is in the log, and must not cost a job that is ending its last save.
        if error is self._tolerance.forgiven or (
            before_a_save
            and self._cluster.outlives(error)
            and self._ending.ask_all_hosts("report a failed save")
        ):
            self.background.drop_failure()
        self.background.raise_failure()

    def put_off(self, error: BaseException) -> None:
        self._tolerance.forgiven = error

    def raise_last_failure(self) -> None:
        """Once, if the last save failed and training went on."""
        error, self._tolerance.forgiven = self._tolerance.forgiven, None
        if error:
            raise error

    def found_damaged(self, step: int) -> None:
        self.writer.found_damaged(step)
        if self._saver.history:
            self._saver.history.distrust()

    def close(self) -> None:
        """Refuses further saves, and frees the snapshot's memory."""
        self.is_closed = True
        self._saver.stager.reuse([])
        self.writer.close()

    @property
    def _viewpoint(self) -> Viewpoint:
        return Viewpoint(self._cluster.index, 0 if self._cluster.count > 1 else job_size()[0])

    def _describe(self, step: int, arguments: SaveArguments) -> Description:
        options, viewpoint = self._options, self._viewpoint
        known = dict(arguments.held_states)
        if step in self._echoes:
            known |= self._echoes[step].true_states()
        else:
            self._echoes = {}
        description = holders.knowing(known).run(
            describe_state, arguments.state, options.replicated, options.allow_pickle, viewpoint
        )
        provenance = self.lineage.provenance(description.provenance, description.flats.values())
        return dataclasses.replace(description, provenance=provenance)

    def _stage(
        self, arguments: SaveArguments, overwrite: bool, is_last_chance: bool
    ) -> tuple[Pending, float]:
        """Also returns when it began, as if the steps that were queued had taken no time."""
        started = time.perf_counter()

        @contextlib.contextmanager
        def not_counted() -> Iterator[None]:
            nonlocal started
            before = time.perf_counter()
            yield
            started += time.perf_counter() - before

        def describe_when_ready() -> tuple[int, Description]:
            if stalled := self._watchdog.pulse.given_up:
                raise StorageError(f"An earlier write still hangs. {stalled}")
            with not_counted():
                number = plain_step(arguments.step)
            description = self._describe(number, arguments)
            if queued := [each.value for each in description.arrays if _is_queued(each.value)]:
                with not_counted():
                    jax.block_until_ready(queued)
            return number, description

        def label_when_ready(has_signal: bool) -> Labels:
            is_lenient = is_last_chance or has_signal
            with not_counted():  # Metrics may come from steps that the state does not wait for.
                labels = self._labeller.labels(arguments.metrics, arguments.metadata, is_lenient)
            self.writer.check_metrics(labels.metrics, is_lenient)
            return labels

        writes = self._options.host_memory is not None or self._saver.expects_to_link
        wishes = Wishes(overwrite, self._ending.watch.signal, writes)
        agreement = agree(
            self._cluster,
            self.writer,
            describe_when_ready,
            label_when_ready,
            wishes,
            arguments.metrics,
        )
        if self._cluster.count > 1:
            self._ending.agree_on(agreement.wishes.signal)
        writes = agreement.wishes.writes_in_the_call
        with self._watchdog.watching() if writes else contextlib.nullcontext():
            return self._saver.stage(agreement), started

    def _write(self, step: int, pending: Pending, started: float) -> None:
        def announce(committed: Committed) -> None:
            manifest, written, reused = committed
            if pending.size is None:
                return
            path, secs = str(self.writer.location_of(step)), time.perf_counter() - started
            parts = ""
            if reused:
                parts = f" ({size_text(written)} written, {size_text(reused)} reused)"
            logger.info(
                "Saved step %d in %s: %s in %.2f s%s.",
                *(step, self.writer.run, size_text(pending.size), secs, parts),
            )
            if self._options.on_saved:
                metrics = dict(manifest.metrics)
                saved = Saved(step, path, metrics, pending.size, secs, written, reused)
                with self._watchdog.pulse.during(f"run on_saved for step {step}", is_ours=False):
                    try:
                        self._options.on_saved(saved)
                    except Exception as error:
                        logger.warning("Step %d is saved, but on_saved raised %r.", step, error)
                        raise

        with self._watchdog.watching():
            pending.finish(announce)
        self.newest = self.last_saved_or_resumed = step
        # The step may be there although its save failed, as when `on_saved` raised. Finding it
        # again does not make up for that.
        if pending.size is not None:
            self._tolerance.note_success()

    def _note_failure(self, step: int, error: BaseException) -> None:
        if not self._tolerance.note_failure(step, error):
            logger.error("The save of step %d failed. %s", step, error)
        self.on_failure()


def _is_queued(value: Any) -> bool:
    return isinstance(value, jax.Array) and not cast(Any, value).is_ready()
