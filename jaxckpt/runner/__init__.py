"""Turns an `Experiment` into an absl program that survives being killed."""

from jaxckpt.runner.experiment import Experiment

__all__ = ["Experiment"]
