"""The `jaxckpt` command."""

from jaxckpt.cli.program import main

__all__ = ["main"]
