"""Other tools' checkpoints, behind the same reader interface as our own."""

from jaxckpt.foreign.folders import find_any, find_steps
from jaxckpt.foreign.opening import is_checkpoint, open_checkpoint

__all__ = ["find_any", "find_steps", "is_checkpoint", "open_checkpoint"]
