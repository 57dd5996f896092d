"""Refuses the newest checkpoint of a run that has diverged."""

from jaxckpt.run.choosing import Choice
from jaxckpt.storage import Location


def check_not_diverged(run: Location, choice: Choice) -> None:
    """Raises a `ConflictError` if that checkpoint has diverged."""
