"""Keeps Python's cycle collector out of the way."""

import contextlib
import gc
import os
from collections.abc import Iterator

_pauses: list[None] = []
"""One for each block that has turned the collector off."""


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    """Python's cycle collector takes most of the time when a tree has very many leaves."""
    if not gc.isenabled():
        yield
        return
    try:
        _pauses.append(None)
        gc.disable()
        yield
    finally:
        gc.enable()
        del _pauses[-1:]


def _resume_in_child() -> None:
    """The block that would turn it on again ends only in the parent."""
    if _pauses:
        gc.enable()
        _pauses.clear()


os.register_at_fork(after_in_child=_resume_in_child)
