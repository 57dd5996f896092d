"""Turns an `Experiment` into an absl program that survives being killed."""

from jaxckpt.runner.checkpoint_flags import checkpointer_from_flags, define_checkpoint_flags
from jaxckpt.runner.experiment import Experiment
from jaxckpt.runner.program import main

__all__ = ["Experiment", "checkpointer_from_flags", "define_checkpoint_flags", "main"]
