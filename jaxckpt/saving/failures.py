"""Which failed saves a run outlives."""

import logging

from jaxckpt.cluster import Cluster
from jaxckpt.errors import ConflictError

logger = logging.getLogger("jaxckpt")


class Tolerance:
    """Counts the saves that have failed in a row, alike on all hosts."""

    def __init__(self, most: int, cluster: Cluster) -> None:
        self.may_fail = False
        """Whether the present save is one that may."""
        self.forgiven: BaseException | None = None
        """The last save's error, if it was not raised. `close` raises it."""
        self._most = most
        self._cluster = cluster
        self._in_a_row = 0

    def note_success(self) -> None:
        self._in_a_row, self.forgiven = 0, None

    def note_failure(self, step: int | None, error: BaseException) -> bool:
        """Returns whether training goes on."""
        self._in_a_row, self.forgiven = self._in_a_row + 1, None
        if (
            self.may_fail
            and self._in_a_row <= self._most
            and not isinstance(error, ConflictError)
            and self._cluster.outlives(error)
        ):
            self.forgiven = error
            logger.warning(
                "The save of step %s failed, and training goes on (failure %d of at most %d in a "
                "row). %s",
                *(step, self._in_a_row, self._most, error),
            )
        return self.forgiven is not None
