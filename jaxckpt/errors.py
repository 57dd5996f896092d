"""The errors that jaxckpt raises."""

from signal import Signals


class CheckpointError(Exception):
    """Base of every error below except `Preempted`."""


class NotFoundError(CheckpointError):
    """There is no checkpoint, step or file at that place."""


class StepChangedError(NotFoundError):
    """A step was pruned or replaced while it was read. Readers catch this and look again."""


class CorruptError(CheckpointError):
    """A file is damaged: changed, cut short, or gone from a step that names it."""


class MismatchError(CheckpointError):
    """The checkpoint does not fit the template or the options."""


class UnsupportedError(CheckpointError):
    """A value, file or request that jaxckpt cannot handle, or one past a stated limit."""


class StorageError(CheckpointError):
    """The storage failed or cannot be reached. This says nothing about the data on it."""


class ConflictError(CheckpointError):
    """A write would replace or undercut something that is already saved."""


class HostError(CheckpointError):
    """Another host stalled or failed, or the hosts disagree."""


class Preempted(SystemExit):
    """A signal asked the job to end, and its state is saved. Exits with status 143.

    Attributes:
        step: The last step that the `Checkpointer` saved; None if it saved none.
        signal: The signal that some host got.
    """

    def __init__(
        self, code: int = 143, *, step: int | None = None, signal: int | None = None
    ) -> None:
        super().__init__(code)
        self.step = step
        self.signal = Signals(signal) if signal else None
