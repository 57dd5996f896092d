"""Reports a run's numbers and images to the console, JSON lines, TensorBoard or W&B."""

from jaxckpt.trackers.base import BaseTracker
from jaxckpt.trackers.console import ConsoleTracker
from jaxckpt.trackers.jsonl import JsonlTracker
from jaxckpt.trackers.sources import add_source
from jaxckpt.trackers.tensorboard import TensorBoardTracker
from jaxckpt.trackers.wandb import WandbTracker

__all__ = [
    "BaseTracker",
    "ConsoleTracker",
    "JsonlTracker",
    "TensorBoardTracker",
    "WandbTracker",
    "add_source",
]
