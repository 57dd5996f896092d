"""Finds the other checkpoints of the run that a checkpoint belongs to."""

from jaxckpt.format import names
from jaxckpt.storage import Location


def sibling_folders(folder: Location) -> dict[int, Location]:
    """Returns the other step folders beside `folder`, finished or not, by step in ascending order.

    A folder that is not named like a step belongs to no run, and has none.
    """
    own_step = names.step_of(folder.name)
    if own_step is None:
        return {}
    run = folder.parent
    steps = [names.step_of(entry.name) for entry in run.entries() if entry.is_folder]
    others = sorted(step for step in steps if step is not None and step != own_step)
    return {step: run / names.step_folder(step) for step in others}
