"""Tries a call again when NFS answers `ESTALE`.

NFS gives that error for a file that another host has deleted, but also after a failover, when the
file is still there. So it never shows by itself that a file is gone.
"""

import errno
import functools
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from jaxckpt.errors import StorageError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

PAUSES_SECS = (0.01, 0.1, 1.0)


def errno_of(error: StorageError) -> int | None:
    """Returns the system's code for an error of the local back end."""
    return getattr(error.__cause__, "errno", None)


def is_stale(error: StorageError) -> bool:
    return errno_of(error) == errno.ESTALE


def retried_if_stale(call: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """The call must look its file up by name, which is what gives it a new handle."""

    @functools.wraps(call)
    def retrying(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        for pause in PAUSES_SECS:
            try:
                return call(*arguments, **options)
            except StorageError as error:
                if not is_stale(error):
                    raise
            time.sleep(pause)
        return call(*arguments, **options)

    return retrying
