"""Says what each way of leaving a loop means for its last step. Nothing here has an effect."""

import enum

from jaxckpt.errors import CheckpointError


class LastStep(enum.Enum):
    """What happens to the last step that `maybe_save` was given."""

    SAVE = "save"
    """All hosts leave the loop together, and save it."""
    RESCUE = "rescue"
    """It is saved only if a signal has come, as otherwise its state may have caused the error."""
    DROP = "drop"
    """It is saved already, or saving is what has failed."""


def last_step_after(error: BaseException | None, is_saved: bool) -> LastStep:
    """Decides by the exception that is leaving the loop, if there is one."""
    if error is None or isinstance(error, GeneratorExit):  # A generator's consumer has had enough.
        return LastStep.SAVE
    if isinstance(error, SystemExit) and not error.code:
        return LastStep.SAVE
    if isinstance(error, CheckpointError) or (isinstance(error, SystemExit) and is_saved):
        return LastStep.DROP
    return LastStep.RESCUE
