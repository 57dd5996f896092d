"""Other tools' checkpoints, which open as our own do, and writers of their formats."""

from jaxckpt.interop.folders import find_any, find_steps
from jaxckpt.interop.opening import is_checkpoint, open_checkpoint
from jaxckpt.interop.unreadable import newest_unreadable

__all__ = ["find_any", "find_steps", "is_checkpoint", "newest_unreadable", "open_checkpoint"]
