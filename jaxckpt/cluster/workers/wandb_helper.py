"""Keeps the end of W&B's helper process from ending the loop.

The helper is a Go program, so it can have no shield: a signal to the whole job ends it, and the
next `wandb.log` raises. The host that logs would leave the loop, and a pod could not save.
"""

import contextlib
import contextvars
import logging
import sys
from collections.abc import Iterator
from typing import Any

logger = logging.getLogger("jaxckpt")

_caller_handles_errors = contextvars.ContextVar("caller_handles_errors", default=False)


def drop_undeliverable_records() -> None:
    """From now on, W&B drops a record that it cannot send. A signal handler can call this."""
    module = sys.modules.get("wandb.sdk.interface.interface_sock")
    interface: Any = getattr(module, "InterfaceSock", None)
    if not hasattr(interface, "_publish"):
        return
    publish = interface._publish
    has_warned = False

    def publish_or_drop(*arguments: Any, **options: Any) -> None:
        nonlocal has_warned
        try:
            publish(*arguments, **options)
        except ConnectionError:
            if _caller_handles_errors.get():
                raise
            if not has_warned:
                has_warned = True  # First, because W&B sends the console's output this way too.
                logger.warning("W&B's helper process has ended. The job goes on without W&B.")

    interface._publish = publish_or_drop


@contextlib.contextmanager
def raising_errors() -> Iterator[None]:
    """For a caller that needs to know which records were not sent, in order to send them later."""
    token = _caller_handles_errors.set(True)
    try:
        yield
    finally:
        _caller_handles_errors.reset(token)
