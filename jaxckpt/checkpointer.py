"""The `Checkpointer`: one run's saves and restores, on one host or many."""

import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Iterable, Mapping
from signal import Signals
from types import TracebackType
from typing import Any, Self, Unpack, overload

from jaxckpt.cluster import Cluster, job_size
from jaxckpt.cluster.ending import Ending
from jaxckpt.cluster.preemption import USUAL_SIGNALS
from jaxckpt.cluster.schedule import Schedule, SharedSchedule, is_mutable
from jaxckpt.errors import CorruptError, HostError, Preempted, StorageError, UnsupportedError
from jaxckpt.functions import checked_step
from jaxckpt.gc_pause import collection_paused
from jaxckpt.policy import Keep, best_rule, check_count, check_secs
from jaxckpt.restoring.coordinated import Outcome, restore_together
from jaxckpt.restoring.echoes import Echoes
from jaxckpt.restoring.options import LoadKeywords, LoadOptions, Remedies, Restored, State
from jaxckpt.restoring.restore import spans_hosts
from jaxckpt.run import pinning
from jaxckpt.run.choosing import Choice, Step
from jaxckpt.run.finding import check_host_0_sees_the_run, open_choice, use_sound
from jaxckpt.run.listing import committed_steps
from jaxckpt.run.saves import Cost, Saved, SaveOptions, Saves
from jaxckpt.saving.describe import Description, Viewpoint, check_savable, describe_state, in_hand
from jaxckpt.saving.labels import Labeller, plain_step
from jaxckpt.saving.staging import Staging
from jaxckpt.storage import Location, Path, StorageName, locate
from jaxckpt.text import size_text
from jaxckpt.tree import holders
from jaxckpt.tree.patterns import Replicated, root_of
from jaxckpt.tree.per_host import OnResize

logger = logging.getLogger("jaxckpt")

_SIGNAL_TOPIC = "leave `with`, or call preempted()"


class Checkpointer:
    """Saves and restores the steps of one run.

    Every process of a job makes the same calls in the same order, unless `coordinate=False`.
    Inside `with`, SIGTERM leads to a last save and `Preempted`, at the latest on leaving the block.
    Leaving it also calls `close`.

    Args:
        directory: The run's folder: a local path, or one in a bucket.
        every_secs: A save is due this long after the last one, or after construction.
        every_steps: A save is due on reaching or passing a multiple of this.
        keep: Which steps stay. By default, the last two.
        replicated: True, or the names of the subtrees that carry `pmap`'s device axis.
        gather: Bring arrays that are sharded across hosts to host 0, so that it alone writes.
        coordinate: False acts in this process alone.
        read_only: Change nothing on disk. `directory` may then be anything that `load` opens.
        signals: Those that lead to a last save; they are caught only in the main thread. If they
            are not given, SIGHUP does too, unless the program handles or ignores it.
        timeout_secs: How long to wait for another host, or for a write that has stalled.
        allow_pickle: Also save classes, functions and unknown leaves, and run them on restore.
        storage: The back end, if not the one that the path implies.
        staging: Where a save's snapshot is: "host" or "device". "auto" is the host, and the devices
            for what passes `host_memory`, if they have room.
        host_memory: The most bytes that a save or restore holds on one host. None allows one copy
            of the host's share. What does not fit is written before `save` returns.
        reuse: Arrays that stay the same are linked or copied from an earlier step, and not written.
        max_failed_saves: This many saves in a row that `maybe_save` started may fail, each with a
            warning. A `ConflictError` is always raised.
        on_saved: Is called with a `Saved` on host 0, on the writer's thread, once a step is durable
            and before it can be pruned. Its exception is raised like a failed write.

    Attributes:
        cost: `.saves`, `.bytes` and `.blocked_secs` so far.

    Raises:
        ValueError: An argument is out of range.

    Example:
        >>> import jax.numpy as jnp, jaxckpt
        >>> with jaxckpt.Checkpointer("runs/first", every_steps=10) as ckpt:
        ...     state, step = ckpt.resume({"w": jnp.zeros(3)})
        ...     while step < 25:
        ...         state, step = {"w": state["w"] + 1}, step + 1
        ...         saved = ckpt.maybe_save(step, state)
        >>> jaxckpt.steps("runs/first")
        [10, 20]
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
        signals: Iterable[int] = USUAL_SIGNALS,
        timeout_secs: float = 600,
        allow_pickle: bool = False,
        storage: StorageName = "auto",
        staging: Staging = "auto",
        host_memory: int | None = None,
        reuse: bool = True,
        max_failed_saves: int = 0,
        on_saved: Callable[[Saved], object] | None = None,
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
        check_count("max_failed_saves", max_failed_saves, 0)
        if not (on_saved is None or callable(on_saved)):
            raise TypeError(f"on_saved must be a function that takes a Saved, not {on_saved!r}.")
        self._host_memory = host_memory = host_memory and int(host_memory)
        self._run = locate(directory, storage)
        self._options = LoadOptions(replicated=replicated, allow_pickle=allow_pickle)
        self._read_only = read_only
        self._coordinate = coordinate
        self._cluster = cluster = (
            Cluster.of_job(timeout_secs) if coordinate else Cluster(timeout_secs=timeout_secs)
        )
        self._ending = Ending(signals, cluster, (every_secs, every_steps) != (None, None))
        options = SaveOptions(
            keep, gather, staging, host_memory, bool(reuse), max_failed_saves, on_saved
        )
        self._saves = Saves(self._run, cluster, self._ending, options)
        self.cost: Cost = self._saves.cost
        self._writer = self._saves.writer
        intervals = (every_secs, every_steps, self._ending, self._saves.background.is_busy)
        self._schedule = (
            Schedule(*intervals) if cluster.count == 1 else SharedSchedule(*intervals, cluster)
        )
        self._needs_a_look = self._schedule.needs_a_look
        self._saves.on_failure = self._schedule.note_failure
        self._labeller = Labeller(best_rule(keep))
        self._echoes: dict[int, Echoes] = {}
        """For the step that was restored last, until another is saved."""
        self._has_seen_the_run = False
        self._is_closed = False

    def resume(
        self,
        like: State,
        *,
        init: Callable[[], Any] | None = None,
        migrate: Callable[[Any], Any] | None = None,
        on_resize: OnResize = None,
        step: Step = None,
        **load_options: Unpack[LoadKeywords],
    ) -> tuple[State, int]:
        """Goes on from the newest sound step, or starts a new run.

        It also tries a commit in the folder, and in a new one refuses a state that cannot be saved.
        So it raises now what the first save would raise later.

        Args:
            like: The template: live or abstract state, as for `jaxckpt.load`.
            init: Makes a fresh state, for a new run. What `skip` or `strict=False` leaves unloaded
                comes from it too.
            migrate: Is called only if the step does not fit. It gets the step's tree of lazy
                arrays, and returns one that fits.
            on_resize: As for `PerHost`, for values that were found to differ between hosts or
                replicas, when this job has another number of those.
            step: Another step than the newest: a number or "best". To train on from it, `rewind`.
            **load_options: As for `jaxckpt.load`: `only`, `skip`, `rename` and the others.

        Returns:
            The state and its step. In a new folder: `init()` or else `like`, and 0.

        Raises:
            MismatchError: The step does not fit the template.
            CorruptError: Every step is damaged.
            ConflictError: The folder holds only another tool's checkpoints.
            StorageError: The folder cannot be reached or written.
            UnsupportedError: The state of a new run has a leaf that cannot be saved.

        Example:
            >>> import jaxckpt
            >>> with jaxckpt.Checkpointer("runs/resumed") as ckpt:
            ...     print(ckpt.resume({"epoch": 0}))
            ...     ckpt.save(100, {"epoch": 3})
            ...     print(ckpt.resume({"epoch": 0}))
            ({'epoch': 0}, 0)
            ({'epoch': 3}, 100)
        """
        if not (migrate is None or callable(migrate)):
            raise TypeError(f"migrate must be a function from a tree to a tree, not {migrate!r}.")
        to_stored = migrate and (lambda tree: in_hand(migrate(tree)))
        remedies = Remedies(init, to_stored, is_resuming=not self._read_only, on_resize=on_resize)
        restored = self._restore(like, step, load_options, remedies)
        if not self._read_only:
            # Now, and not after the first hour of training.
            self._cluster.from_host_0("try the folder", self._writer.check_writable)
        if restored is not None:
            return restored.state, restored.step
        state, options = (
            init() if init else like,
            dataclasses.replace(self._options, **load_options),
        )
        if self._read_only:
            logger.warning("There is no checkpoint in %s, so nothing was loaded.", self._run)
        elif options.strict:  # Otherwise the template may hold more than is ever saved.
            states = [like] if state is like else [like, state]
            self._cluster.together("try its state", lambda: self._check_savable(states, options))
        return state, 0

    @overload
    def restore(
        self, like: None = None, *, step: Step = None, **load_options: Unpack[LoadKeywords]
    ) -> Restored[Any] | None: ...
    @overload
    def restore(
        self, like: State, *, step: Step = None, **load_options: Unpack[LoadKeywords]
    ) -> Restored[State] | None: ...
    def restore(
        self, like: Any = None, *, step: Step = None, **load_options: Unpack[LoadKeywords]
    ) -> Restored | None:
        """Restores a step on all hosts, with its metrics and metadata.

        Args:
            like: The template, as for `jaxckpt.load`.
            step: A number or "best". None is the newest sound step: a damaged one is passed over
                with a warning, and set aside.
            **load_options: As for `jaxckpt.load`: `only`, `skip`, `rename` and the others.

        Returns:
            A `Restored`, or None if nothing was ever saved here.

        Raises:
            NotFoundError: There is no such step.
            MismatchError: The step does not fit the template.
            CorruptError: The step is damaged; without `step`, all are.

        Example:
            >>> import jaxckpt
            >>> with jaxckpt.Checkpointer("runs/restored") as ckpt:
            ...     ckpt.save(1, {"epoch": 0})
            ...     ckpt.save(2, {"epoch": 1})
            ...     ckpt.restore(step=1).state
            {'epoch': 0}
        """
        return self._restore(like, step, load_options, Remedies())

    def _restore(
        self, like: Any, step: Step, load_options: LoadKeywords, remedies: Remedies
    ) -> Restored | None:
        options = dataclasses.replace(self._options, **load_options)
        if options.arrays == "lazy":
            raise ValueError('arrays="lazy" is for jaxckpt.load. To change a state, pass migrate.')
        step = checked_step(step)
        self._check_knows_its_hosts()
        self.wait()
        started = time.perf_counter()
        if not self._has_seen_the_run:
            check_host_0_sees_the_run(self._cluster, self._run)
            self._has_seen_the_run = True

        def use(choice: Choice) -> Outcome:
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
                    remedies,
                    self._host_memory,
                )
            except CorruptError:
                if choice.step is not None:
                    self._saves.found_damaged(choice.step)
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
        (restored, token, echoes, size), _, damaged = found
        self._echoes = {restored.step: echoes}

        def record() -> None:
            if step is None:
                self._writer.resumed(restored.step, token, damaged)
            else:
                self._writer.loaded(restored.step, token)

        if not self._read_only:
            self._cluster.from_host_0("set damaged steps aside", record)
            if step is None or not self.cost.saves:
                self._schedule.count_from(restored.step)
        if self._cluster.index == 0:
            logger.info(
                "Restored step %d of %s: %s in %.2f s.",
                *(restored.step, self._run, size_text(size), time.perf_counter() - started),
            )
        return restored

    def due(self, step: int) -> bool:
        """Tells whether `maybe_save` will save this step. All hosts must ask.

        Args:
            step: The count of finished updates.

        Returns:
            The answer, which stands: a later signal or request is for the next step.

        Raises:
            StorageError: An earlier save failed.

        Example:
            >>> import jaxckpt
            >>> with jaxckpt.Checkpointer("runs/due", every_steps=10) as ckpt:
            ...     ckpt.due(9), ckpt.due(10)
            (False, True)
        """
        step = plain_step(step) if type(step) is not int and is_mutable(step) else step
        has_passed = self._schedule.has_passed(step)
        is_due = self._needs_a_look(step) and self._decide(step) and not has_passed
        if not is_due:
            self._schedule.refuse(step)
        return is_due

    def request_save(self) -> None:
        """Makes a save due. Any one host, thread or signal handler may call it.

        Example:
            >>> import jaxckpt
            >>> with jaxckpt.Checkpointer("runs/requested", every_secs=3600) as ckpt:
            ...     ckpt.request_save()
            ...     ckpt.maybe_save(1, {"epoch": 0})
            True
        """
        self._schedule.is_requested = True

    def maybe_save(
        self,
        step: int,
        state: Any,
        *,
        metrics: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> bool:
        """Saves as `save` does, if a save is due. Otherwise it touches neither state nor metrics.

        Args:
            step: The count of finished updates, best as a Python int.
            state: Any pytree.
            metrics: As for `save`. They may stay on the devices.
            metadata: As for `save`.

        Returns:
            Whether it started a save.

        Raises:
            Preempted: A signal reached some host, and this step is now durable on all.
            StorageError: A save failed, beyond what `max_failed_saves` allows.
            ConflictError: Another job has written to the run, or the run is past this step.

        Example:
            >>> import jaxckpt
            >>> with jaxckpt.Checkpointer("runs/timed", every_steps=2) as ckpt:
            ...     [ckpt.maybe_save(step, {"step": step}) for step in (1, 2, 3, 4)]
            [False, True, False, True]
        """
        if not (self._needs_a_look(step) and self._decide(step)):
            return False
        ending = self._ending
        if ending.must_end_before(plain_step(step)):
            raise self._preempted()
        is_last, failure = ending.applies_to(step), None
        try:
            has_started = self._save(step, state, metrics, metadata, overwrite=False, may_fail=True)
            # A signal may have come during the call.
            if is_last := has_started and (is_last or ending.applies_to(step)):
                self._wait()
                self._saves.raise_last_failure()
        except StorageError as error:
            if not (is_last and self._cluster.outlives(error)):
                raise
            has_started, failure = False, error
        if is_last and has_started and self._cluster.index == 0:
            logger.warning(
                "Stopping on a signal (%s). Step %d is saved in %s.",
                *(Signals(ending.signal).name, plain_step(step), self._run),
            )
        if is_last and ending.note_last_save(plain_step(step), self._schedule.is_first(step)):
            raise failure or self._preempted()
        if failure:  # It must not cost the other `Checkpointer`s their last saves.
            self._saves.put_off(failure)
        self._schedule.pass_over(plain_step(step))
        return has_started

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

        Saving the newest step again only adds the metrics and metadata. Its values must be the
        same, in any sharding; pickled objects are not compared.

        Args:
            step: The count of finished updates.
            state: Any pytree.
            metrics: Numbers. Arrays are averaged, and nested dicts get names such as "loss/real".
            metadata: Numbers, text, None, lists and dicts. Arrays become lists, and paths text.
            overwrite: If the values differ, replace the newest step, with its metrics.

        Raises:
            ConflictError: The run is past this step, has other values for it, or another writer.
            UnsupportedError: A leaf, a metric or the metadata cannot be saved.
            StorageError: The save before this one failed.
            HostError: Another host stalled or failed, or has another tree.

        Example:
            >>> import jaxckpt
            >>> with jaxckpt.Checkpointer("runs/saved") as ckpt:
            ...     ckpt.save(50, {"epoch": 1})
            ...     ckpt.save(50, {"epoch": 1}, metrics={"accuracy": 0.9})
            >>> jaxckpt.info("runs/saved").metrics
            {'accuracy': 0.9}
        """
        self._save(step, state, metrics, metadata, overwrite=bool(overwrite), may_fail=False)

    def steps(self) -> list[int]:
        """Lists the finished steps, once the save in flight is done.

        Returns:
            The steps, oldest first, and the same on all hosts.

        Raises:
            StorageError: That save failed, or the folder cannot be reached.

        Example:
            >>> import jaxckpt
            >>> with jaxckpt.Checkpointer("runs/counted") as ckpt:
            ...     ckpt.save(7, {"epoch": 0})
            ...     ckpt.steps()
            [7]
        """
        self.wait()
        return list(self._cluster.from_host_0("list the steps", lambda: committed_steps(self._run)))

    def rewind(self, step: int) -> None:
        """Sets the later steps aside, so that the run can go on from an earlier one.

        Their files stay until `jaxckpt prune`.

        Args:
            step: The step that becomes the newest.

        Raises:
            NotFoundError: The run has no such step.

        Example:
            >>> import jaxckpt
            >>> with jaxckpt.Checkpointer("runs/rewound") as ckpt:
            ...     ckpt.save(1, {"loss": 0.5})
            ...     ckpt.save(2, {"loss": 90.0})
            ...     ckpt.rewind(1)
            ...     ckpt.resume({"loss": 0.0})
            ({'loss': 0.5}, 1)
        """
        self._check_can_write("rewind")
        step = plain_step(step)
        self.wait()
        self._has_seen_the_run = True
        self._cluster.from_host_0(f"rewind to step {step}", lambda: self._writer.rewind(step))
        self._schedule.count_from(step)

    def pin(self, step: int) -> None:
        """Keeps a saved step from retention and from `jaxckpt prune`, until it is unpinned.

        Args:
            step: A finished step, or the one in flight.

        Raises:
            NotFoundError: The run has no such step.

        Example:
            >>> import jaxckpt
            >>> with jaxckpt.Checkpointer("runs/pinned") as ckpt:
            ...     ckpt.save(1, {"epoch": 0})
            ...     ckpt.pin(1)
            ...     for step in (2, 3, 4):
            ...         ckpt.save(step, {"epoch": step})
            ...     ckpt.steps()
            [1, 3, 4]
        """
        self._change_pin("pin", pinning.pin, step)

    def unpin(self, step: int) -> None:
        """Leaves a step to retention again, from the next save on.

        Args:
            step: A pinned step.

        Raises:
            NotFoundError: The run has no such step.

        Example:
            >>> import jaxckpt
            >>> with jaxckpt.Checkpointer("runs/unpinned", keep=jaxckpt.Keep(last=1)) as ckpt:
            ...     ckpt.save(1, {"epoch": 0})
            ...     ckpt.pin(1)
            ...     ckpt.unpin(1)
            ...     ckpt.save(2, {"epoch": 1})
            ...     ckpt.steps()
            [2]
        """
        self._change_pin("unpin", pinning.unpin, step)

    def wait(self) -> None:
        """Waits until the save in flight is durable.

        Raises:
            StorageError: It failed. A failure that `max_failed_saves` allows is only logged.
            ConflictError: Another job has written to the run meanwhile.

        Example:
            >>> import jaxckpt
            >>> with jaxckpt.Checkpointer("runs/awaited") as ckpt:
            ...     ckpt.save(1, {"epoch": 0})
            ...     ckpt.wait()
            ...     jaxckpt.load("runs/awaited")
            {'epoch': 0}
        """
        self._wait()

    def close(self) -> None:
        """Waits for the save in flight, and frees the snapshot's memory. No save may follow.

        A program that never calls it still finishes its write, and exits with 1 if that failed.

        Raises:
            StorageError: The last save failed, whatever `max_failed_saves` is.

        Example:
            >>> import jaxckpt
            >>> ckpt = jaxckpt.Checkpointer("runs/closed")
            >>> ckpt.save(1, {"epoch": 0})
            >>> ckpt.close()
            >>> jaxckpt.steps("runs/closed")
            [1]
        """
        self._saves.finish()
        self._is_closed = True
        self._saves.free_memory()
        self._schedule.close()
        self._wait()
        self._saves.raise_last_failure()

    def preempted(self) -> bool:
        """Lets a long evaluation look for a signal. All hosts must ask.

        Returns:
            Whether any host got one. If so, it is for the program to save and stop.

        Raises:
            HostError: Another host did not ask in time.

        Example:
            >>> import signal, jaxckpt
            >>> with jaxckpt.Checkpointer("runs/polled") as ckpt:
            ...     signal.raise_signal(signal.SIGTERM)
            ...     ckpt.preempted()
            True
        """
        self._ending.is_reported = bool(self._ending.ask_all_hosts(_SIGNAL_TOPIC))
        return self._ending.is_reported

    def __enter__(self) -> Self:
        self._is_closed = False
        self._ending.start()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        ending = self._ending
        if isinstance(error, Preempted) and error.signal is None:  # The program raised it.
            error.signal = ending.preempted(error.step).signal
        try:
            is_leaving_well = error is None or (isinstance(error, SystemExit) and not error.code)
            try:
                self.close()
            except Exception:
                if is_leaving_well or isinstance(error, SystemExit):
                    raise
                # The failed write is in the log. It must not hide why the caller is leaving.
            # A signal that no call reported would otherwise be lost.
            if error is None and not ending.is_reported:
                number = ending.ask_all_hosts(_SIGNAL_TOPIC)
                if number and not ending.hands_over(number):
                    raise ending.preempted(self._saves.newest)
        finally:
            ending.stop()

    def _decide(self, step: int) -> bool:
        if self._schedule.has_failure_to_hear():
            self._wait(before_a_save=True)
        return self._schedule.is_due(step)

    def _save(
        self, step: int, state: Any, metrics: Any, metadata: Any, *, overwrite: bool, may_fail: bool
    ) -> bool:
        self._check_can_write("save")
        self._check_knows_its_hosts()
        self._wait(before_a_save=True)
        cluster, options = self._cluster, self._options

        def describe(number: int) -> Description:
            viewpoint = Viewpoint(cluster.index, 0 if cluster.count > 1 else job_size()[0])
            self._echoes = {number: self._echoes[number]} if number in self._echoes else {}
            known = self._echoes[number].true_states() if self._echoes else {}
            return holders.knowing(known).run(
                describe_state, state, options.replicated, options.allow_pickle, viewpoint
            )

        label = functools.partial(self._labeller.labels, metrics, metadata)
        self._schedule.begin_save()
        self._has_seen_the_run = True
        has_started = self._saves.start(
            step, describe, label, overwrite=overwrite, may_fail=may_fail
        )
        self._schedule.end_save(plain_step(step))
        return has_started

    def _wait(self, *, before_a_save: bool = False) -> None:
        self._saves.finish()
        self._schedule.write_failed = False
        self._saves.hear(before_a_save=before_a_save)

    def _preempted(self) -> Preempted:
        return self._ending.preempted(self._saves.newest)

    def _change_pin(
        self, action: str, change: Callable[[Location, int], object], step: int
    ) -> None:
        if self._read_only:
            self._check_can_write(action)
        work = functools.partial(change, self._run, plain_step(step))
        if self._saves.background.is_this_thread():  # In `on_saved`, on host 0 alone.
            work()
        else:
            self.wait()
            self._cluster.from_host_0(f"{action} step {plain_step(step)}", work)

    def _check_savable(self, states: Iterable[Any], options: LoadOptions) -> None:
        root, skip = root_of(options.only), options.skip or ()
        with collection_paused():
            for state in states:
                check_savable(state, root, skip, self._options.replicated, options.allow_pickle)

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
