"""Which failed saves a run outlives."""

import logging

from jaxckpt.errors import ConflictError

logger = logging.getLogger("jaxckpt")


class Tolerance:
    """Counts the saves that have failed in a row. All hosts know of each, so they agree."""

    def __init__(self, most: int) -> None:
        self.may_fail = False
        """Whether the present save is one that may."""
        self.forgiven: BaseException | None = None
        self._most = most
        self._in_a_row = 0

    def note_success(self) -> None:
        self._in_a_row = 0

    def forgives(self, step: int | None, error: BaseException) -> bool:
        self._in_a_row += 1
        is_final = isinstance(error, ConflictError) or getattr(error, "ends_the_job", False)
        if is_final or not (
            self.may_fail and isinstance(error, Exception) and self._in_a_row <= self._most
        ):
            return False
        self.forgiven = error
        logger.warning(
            "Step %s was not saved, and training goes on (failure %d of at most %d in a row). %s",
            *(step, self._in_a_row, self._most, error),
        )
        return True
