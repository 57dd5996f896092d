"""The errors that jaxckpt raises."""

from signal import Signals


class CheckpointError(Exception):
    """The base of all of jaxckpt's errors. A bad argument is a `ValueError` or `TypeError`.

    Example:
        >>> import jaxckpt
        >>> try:
        ...     jaxckpt.load("nowhere")
        ... except jaxckpt.CheckpointError:
        ...     print("caught")
        caught
    """


class NotFoundError(CheckpointError):
    """There is no checkpoint, step or file at that place.

    Example:
        >>> import jaxckpt
        >>> try:
        ...     jaxckpt.load("runs/never", step=5)
        ... except jaxckpt.NotFoundError:
        ...     print("caught")
        caught
    """


class StepChangedError(NotFoundError):
    """A step was pruned or replaced while it was read. Readers catch this and look again."""


class CorruptError(CheckpointError):
    """A file is damaged: changed, cut short, or gone from its step. The message names it.

    Example:
        >>> import jaxckpt, os
        >>> jaxckpt.save("cut", {"epoch": 1})
        >>> os.truncate("cut/manifest.json", 20)
        >>> try:
        ...     jaxckpt.load("cut")
        ... except jaxckpt.CorruptError:
        ...     print("caught")
        caught
    """


class MismatchError(CheckpointError):
    """The checkpoint does not fit the template or the options.

    Example:
        >>> import jaxckpt, numpy as np
        >>> jaxckpt.save("narrow", {"w": np.ones(2)})
        >>> try:
        ...     jaxckpt.load("narrow", {"w": np.ones(3)})
        ... except jaxckpt.MismatchError:
        ...     print("caught")
        caught
    """


class UnsupportedError(CheckpointError):
    """A value, file or request cannot be handled, is past a limit, or needs a newer jaxckpt.

    Example:
        >>> import jaxckpt
        >>> try:
        ...     jaxckpt.save("odd", {"thing": object()})
        ... except jaxckpt.UnsupportedError:
        ...     print("caught")
        caught
    """


class StorageError(CheckpointError):
    """The storage failed or cannot be reached. This never leads to an older step.

    Example:
        >>> import jaxckpt, pathlib
        >>> pathlib.Path("a_file").touch()
        >>> try:
        ...     jaxckpt.save("a_file/model", {"epoch": 1})
        ... except jaxckpt.StorageError:
        ...     print("caught")
        caught
    """


class ConflictError(CheckpointError):
    """A write would replace or undercut saved work, or another job has changed the run.

    Example:
        >>> import jaxckpt
        >>> jaxckpt.save("taken", {"epoch": 1})
        >>> try:
        ...     jaxckpt.save("taken", {"epoch": 2})
        ... except jaxckpt.ConflictError:
        ...     print("caught")
        caught
    """


class HostError(CheckpointError):
    """Another host stalled or failed, or the hosts disagree. Let the job end, and start it again.

    Example:
        >>> import jaxckpt, sys
        >>> try:
        ...     with jaxckpt.Checkpointer("runs/pod", timeout_secs=120) as ckpt:
        ...         ckpt.save(1, {"epoch": 0})
        ... except jaxckpt.HostError as error:
        ...     sys.exit(f"requeue me: {error}")
    """


UNREADABLE = (NotFoundError, CorruptError, UnsupportedError)
"""What reading a checkpoint raises if it is gone, is damaged, or is of a later format."""


class Preempted(SystemExit):
    """A signal asked the job to end, and its state is saved. It is a `SystemExit`.

    Args:
        code: The exit status.
        step: The last step that the `Checkpointer` saved; None if it saved none.
        signal: The signal that some host got.

    Example:
        >>> import signal, jaxckpt
        >>> try:
        ...     with jaxckpt.Checkpointer("runs/preempted", every_secs=300) as ckpt:
        ...         signal.raise_signal(signal.SIGTERM)
        ...         ckpt.maybe_save(42, {"epoch": 1})
        ... except jaxckpt.Preempted as stop:
        ...     print(stop.step, stop.code)
        42 143
    """

    def __init__(
        self, code: int = 143, *, step: int | None = None, signal: int | None = None
    ) -> None:
        super().__init__(code)
        self.step = step
        self.signal = Signals(signal) if signal else None
