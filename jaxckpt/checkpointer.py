"""The `Checkpointer`: one run's saves and restores, on one host or many."""

import dataclasses
import functools
import logging
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from types import TracebackType
from typing import Any, Self, Unpack, overload

from jaxckpt.cluster import Cluster
from jaxckpt.cluster.preemption import USUAL_SIGNALS
from jaxckpt.errors import CorruptError
from jaxckpt.functions import checked_step
from jaxckpt.gc_pause import collection_paused
from jaxckpt.loop.controller import LoopOptions, SaveController
from jaxckpt.policy import Keep, check_count, check_secs
from jaxckpt.restoring.applied import rules_in
from jaxckpt.restoring.coordinated import Outcome, restore_together
from jaxckpt.restoring.fresh import FreshState
from jaxckpt.restoring.options import LoadKeywords, LoadOptions, Remedies, Restored, State
from jaxckpt.restoring.restore import spans_hosts
from jaxckpt.run import pinning
from jaxckpt.run.choosing import Choice, Step, own_steps
from jaxckpt.run.finding import check_host_0_sees_the_run, nothing_there, open_choice, use_sound
from jaxckpt.run.saves import Cost, SaveArguments, Saved, SaveOptions
from jaxckpt.saving.describe import check_savable, in_hand
from jaxckpt.saving.labels import plain_step
from jaxckpt.saving.staging import Staging
from jaxckpt.storage import Location, Path, StorageName, locate
from jaxckpt.text import size_text
from jaxckpt.tree.flatten import Flat
from jaxckpt.tree.patterns import Replicated, root_of
from jaxckpt.tree.per_host import OnResize, check_on_resize

logger = logging.getLogger("jaxckpt")


class Checkpointer:
    """Saves and restores the steps of one run.

    Every process of a job makes the same calls in the same order, unless `coordinate=False`.
    Leaving `with` calls `close`, which saves the last step that `maybe_save` was given.

    SIGTERM leads to a last save and `Preempted`: inside `with`, and otherwise from the first
    `maybe_save` until `close`. If the program had a handler of its own, that is called after the
    save. Without `with`, it is then for that handler to end the job.

    Args:
        directory: The run's folder: a local path, or one in a bucket.
        every_secs: A save is due this long after the last one, or after construction. It is
            300 if neither interval is given. `math.inf` means never.
        every_steps: A save is due on reaching or passing a multiple of this.
        keep: Which steps stay. By default the rules that the run has recorded, and in a new run
            the last two.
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
        ...     state, step = ckpt.resume(init=lambda: {"w": jnp.zeros(3)})
        ...     while step < 25:
        ...         state, step = {"w": state["w"] + 1}, step + 1
        ...         saved = ckpt.maybe_save(step, state)
        >>> jaxckpt.steps("runs/first")
        [20, 25]
    """

    def __init__(
        self,
        directory: Path,
        *,
        every_secs: float | None = None,
        every_steps: int | None = None,
        keep: Keep | None = None,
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
        if not isinstance(keep, Keep | None):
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
        self._cluster = cluster = (
            Cluster.of_job(timeout_secs) if coordinate else Cluster(timeout_secs=timeout_secs)
        )
        save_options = SaveOptions(
            keep=keep,
            replicated=replicated,
            allow_pickle=allow_pickle,
            coordinate=coordinate,
            read_only=read_only,
            gather=gather,
            staging=staging,
            host_memory=host_memory,
            reuse=bool(reuse),
            max_failed_saves=max_failed_saves,
            on_saved=on_saved,
        )
        loop_options = LoopOptions(every_secs, every_steps, signals)
        self._controller = SaveController(self._run, cluster, loop_options, save_options)
        weakref.finalize(self, self._controller.abandon).atexit = False
        self._saves = self._controller.saves
        self._writer = self._saves.writer
        self.cost: Cost = self._saves.cost
        self._has_seen_the_run = False

    @overload
    def resume(
        self,
        *,
        init: Callable[[], State],
        migrate: Callable[[Any], Any] | None = None,
        on_resize: OnResize = None,
        step: Step = None,
        **load_options: Unpack[LoadKeywords],
    ) -> tuple[State, int]: ...
    @overload
    def resume(
        self,
        like: State,
        *,
        init: Callable[[], Any] | None = None,
        migrate: Callable[[Any], Any] | None = None,
        on_resize: OnResize = None,
        step: Step = None,
        **load_options: Unpack[LoadKeywords],
    ) -> tuple[State, int]: ...
    def resume(
        self,
        like: Any = ...,
        *,
        init: Callable[[], Any] | None = None,
        migrate: Callable[[Any], Any] | None = None,
        on_resize: OnResize = None,
        step: Step = None,
        **load_options: Unpack[LoadKeywords],
    ) -> tuple[Any, int]:
        """Goes on from the newest sound step, or starts a new run.

        What training changed comes back as it was saved, be it a static field or a list that grew.

        It also tries a commit in the folder, and in a new one refuses a state that cannot be saved.
        So it raises now what the first save would raise later.

        Args:
            like: The template: live or abstract state, as for `jaxckpt.load`. If it is left out,
                `init()` is the template, and its arrays are let go before the saved ones are read.
                The devices then hold the state only once.
            init: Makes a fresh state, for a new run. What `skip` or `strict=False` leaves unloaded
                comes from it too, and so does a sharding that neither `like` nor the step tells.
            migrate: Is called only if the step does not fit. It gets the step's tree of lazy
                arrays, and returns one that fits.
            on_resize: What to do with values that differed between hosts or replicas, when this job
                has another number of those. None raises `MismatchError`; "first" takes the first
                one's; "reset" keeps the template's; a function gets the list of all saved values of
                one leaf or object, and returns this host's. Floats on devices, Python floats and
                text always take the first one's.
            step: Another step than the newest: a number or "best". To train on from it, `rewind`.
            **load_options: As for `jaxckpt.load`: `only`, `skip`, `rename` and the others.
                `skip` and `rename` apply once: a checkpoint that was saved since is restored whole.

        Returns:
            The state and its step. In a new folder: `init()` or else `like`, and 0.

        Raises:
            MismatchError: The step does not fit the template.
            NotFoundError: The `Checkpointer` is read-only, and there is no checkpoint.
            CorruptError: Every step is damaged.
            ConflictError: The run has diverged, and `step` is not given. Or the folder holds only
                another tool's checkpoints, or weights whose manifest is missing.
            StorageError: The folder cannot be reached or written.
            UnsupportedError: The state of a new run has a leaf that cannot be saved. Or the
                devices have no room, or no sharding can be found for a leaf that was sharded.

        Example:
            >>> import jaxckpt
            >>> with jaxckpt.Checkpointer("runs/resumed") as ckpt:
            ...     print(ckpt.resume(init=lambda: {"epoch": 0}))
            ...     ckpt.save(100, {"epoch": 3})
            ...     print(ckpt.resume(init=lambda: {"epoch": 0}))
            ({'epoch': 0}, 0)
            ({'epoch': 3}, 100)
        """
        if not (migrate is None or callable(migrate)):
            raise TypeError(f"migrate must be a function from a tree to a tree, not {migrate!r}.")
        if not (init is None or callable(init)):
            raise TypeError(f"init must be a function that makes the state, not {init!r:.80}.")
        check_on_resize(on_resize)
        fresh = None if init is None else FreshState(init)
        if like is ...:
            if fresh is None:
                raise TypeError(
                    "resume needs init, a function that makes the state, or a template."
                )
            fresh.state()  # Here, so that its errors are not taken for the checkpoint's.
            like = fresh
        remedies = Remedies(
            init=fresh,
            migrate=migrate and (lambda tree: in_hand(migrate(tree))),
            is_resuming=not self._read_only,
            on_resize=on_resize,
            lineage=self._saves.lineage,
            applies_once=True,
            needs_shardings=True,
        )
        with self._controller.call():
            restored = self._restore(like, step, load_options, remedies, wants_own_values=True)
            if self._read_only and restored is None:
                self._cluster.from_host_0("look for a checkpoint", self._raise_nothing_there)
            if not self._read_only:
                # Now, and not after the first hour of training.
                self._cluster.from_host_0("try the folder", self._writer.check_writable)
        if restored is not None:
            with self._controller.call():
                self._saves.prepare(restored.state)
            return restored.state, restored.step
        state = fresh.state() if fresh else like
        self._saves.note_fresh_state(state)
        options = dataclasses.replace(self._options, **load_options)
        self._saves.lineage.note_shardings(Flat(state, root_of(options.only)))
        if options.strict:  # Otherwise the template may hold more than is ever saved.
            states = [state] if like is state or like is fresh else [like, state]
            with self._controller.call():
                check = functools.partial(self._check_savable, states, options)
                self._cluster.together("try its state", check)
        with self._controller.call():
            self._saves.prepare(state)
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
        remedies = Remedies(
            # The runner's evaluator passes a `FreshState`, to hold its state only once.
            init=like if isinstance(like, FreshState) else None,
            lineage=self._saves.lineage,
            needs_shardings=self._cluster.count > 1,
        )
        may_train = like is not None and not self._read_only
        with self._controller.call():
            return self._restore(like, step, load_options, remedies, wants_own_values=may_train)

    def _restore(
        self,
        like: Any,
        step: Step,
        load_options: LoadKeywords,
        remedies: Remedies,
        *,
        wants_own_values: bool,
    ) -> Restored | None:
        """`like` is a template, or a `FreshState` that is to be let go before anything is read."""
        options = dataclasses.replace(self._options, **load_options)
        if isinstance(like, FreshState):
            with like.put_back_on_failure():
                restored = self._restore_into(
                    like.template, step, options, remedies, wants_own_values
                )
            if restored is not None:
                return dataclasses.replace(restored, state=like.filled(restored.state))
            like = like.state()
        else:
            restored = self._restore_into(lambda: like, step, options, remedies, wants_own_values)
        if restored is None and not self._read_only:
            applied = rules_in(options, like) if remedies.applies_once else ()
            self._saves.lineage.start(like, root_of(options.only), applied)
        return restored

    def _restore_into(
        self,
        template: Callable[[], Any],
        step: Step,
        options: LoadOptions,
        remedies: Remedies,
        wants_own_values: bool,
    ) -> Restored | None:
        if options.arrays == "lazy":
            raise ValueError('arrays="lazy" is for jaxckpt.load. To change a state, pass migrate.')
        step = checked_step(step)
        self._saves.check_knows_its_hosts()
        self.wait()
        started = time.perf_counter()
        if not (self._has_seen_the_run or self._saves.has_started_any):
            check_host_0_sees_the_run(self._cluster, self._run)
            self._has_seen_the_run = True

        def use(choice: Choice) -> Outcome:
            def note_damage() -> None:
                if choice.step is not None:
                    self._saves.found_damaged(choice.step)

            opening = functools.partial(
                open_choice,
                self._run,
                choice,
                allow_pickle=options.allow_pickle,
                on_damage=note_damage,
            )
            try:
                return restore_together(
                    self._cluster,
                    choice.under(self._run),
                    opening,
                    template(),
                    options,
                    remedies,
                    self._host_memory,
                    wants_own_values=wants_own_values,
                )
            except CorruptError:
                note_damage()
                raise

        found = use_sound(
            self._cluster,
            self._run,
            step,
            use,
            refuse_diverged=remedies.applies_once,
            ours_only=not self._read_only,
            may_fall_back=lambda: self._cluster.count > 1 or not spans_hosts(template()),
        )
        self._controller.note_restore()
        if found is None:
            self._writer.resumed(None)
            return None
        (restored, token, echoes, size), _, damaged = found
        self._saves.note_restored(restored.step, echoes)

        def record() -> None:
            is_only_a_look = template() is None and not remedies.is_resuming
            if step is None:
                self._writer.resumed(restored.step, token, damaged, is_only_a_look=is_only_a_look)
            else:
                self._writer.loaded(restored.step, token, is_only_a_look=is_only_a_look)

        if not self._read_only:
            self._cluster.from_host_0("set damaged steps aside", record)
            if step is None or not self.cost.saves:
                self._controller.go_on_from(restored.step)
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
        return self._controller.due(step)

    def request_save(self) -> None:
        """Makes a save due. Any one host, thread or signal handler may call it.

        Example:
            >>> import jaxckpt
            >>> with jaxckpt.Checkpointer("runs/requested", every_secs=3600) as ckpt:
            ...     ckpt.request_save()
            ...     ckpt.maybe_save(1, {"epoch": 0})
            True
        """
        self._controller.request_save()

    def maybe_save(
        self,
        step: int,
        state: Any,
        *,
        metrics: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> bool:
        """Saves as `save` does, if a save is due.

        Otherwise it only captures its arguments, so that `close` or a signal can still save them.
        It keeps no array of the state alive, and does not wait for the devices.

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
        return self._controller.maybe_save(step, state, metrics, metadata)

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
        self._controller.save(
            SaveArguments(step, state, metrics, metadata), overwrite=bool(overwrite)
        )

    def steps(self) -> list[int]:
        """Lists the finished steps, once the save in flight is done.

        Returns:
            The steps, oldest first, and the same on all hosts.

        Raises:
            StorageError: That save failed, or the folder cannot be reached.
            ConflictError: The folder holds only another tool's checkpoints.

        Example:
            >>> import jaxckpt
            >>> with jaxckpt.Checkpointer("runs/counted") as ckpt:
            ...     ckpt.save(7, {"epoch": 0})
            ...     ckpt.steps()
            [7]
        """
        with self._controller.call():
            self.wait()
            listing = functools.partial(own_steps, self._run)
            return list(self._cluster.from_host_0("list the steps", listing))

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
        self._saves.check_can_write("rewind")
        step = plain_step(step)
        with self._controller.call():
            self.wait()
            self._controller.note_restore()
            self._has_seen_the_run = True
            self._cluster.from_host_0(f"rewind to step {step}", lambda: self._writer.rewind(step))
            self._saves.lineage.note_rewind()
            self._controller.go_on_from(step)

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
        self._controller.wait()

    def close(self) -> None:
        """Saves the last step that `maybe_save` was given, and waits. No save may follow.

        It saves nothing if that step is saved already, if a restore or a rewind came after it, or
        while an exception is propagating and no signal has come. If the state has since been freed
        or donated, it logs which steps are lost.

        A program that never calls it still finishes its write, and exits with 1 if that failed.

        Raises:
            StorageError: The last save failed, whatever `max_failed_saves` is.

        Example:
            >>> import jaxckpt
            >>> ckpt = jaxckpt.Checkpointer("runs/closed")
            >>> ckpt.maybe_save(1, {"epoch": 0})
            False
            >>> ckpt.close()
            >>> jaxckpt.steps("runs/closed")
            [1]
        """
        self._controller.close()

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
        return self._controller.preempted()

    def __enter__(self) -> Self:
        self._controller.enter()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self._controller.leave(error)

    def _raise_nothing_there(self) -> None:
        raise nothing_there(self._run)

    def _change_pin(
        self, action: str, change: Callable[[Location, int], object], step: int
    ) -> None:
        if self._read_only:
            self._saves.check_can_write(action)
        work = functools.partial(change, self._run, plain_step(step))
        if self._saves.background.is_this_thread():  # In `on_saved`, on host 0 alone.
            work()
        else:
            with self._controller.call():
                self.wait()
                self._cluster.from_host_0(f"{action} step {plain_step(step)}", work)

    def _check_savable(self, states: Iterable[Any], options: LoadOptions) -> None:
        root, skip = root_of(options.only), options.skip or ()
        with collection_paused():
            for state in states:
                check_savable(state, root, skip, self._options.replicated, options.allow_pickle)
