"""The mean or the EMA of checkpoints, which are read one at a time."""

import os
from collections.abc import Iterable
from typing import Any, Unpack, overload

from jaxckpt.format.checkpoint import Reworked
from jaxckpt.functions import checked_step
from jaxckpt.restoring.options import LoadKeywords, LoadOptions, State
from jaxckpt.restoring.restore import restore
from jaxckpt.run.choosing import Step
from jaxckpt.run.finding import open_exactly
from jaxckpt.storage import Path, StorageName, locate
from jaxckpt.transforms.average import RunningAverage


@overload
def average(
    paths: Iterable[Path],
    *,
    decay: float | None = None,
    like: None = None,
    step: Step = None,
    storage: StorageName = "auto",
    **load_options: Unpack[LoadKeywords],
) -> Any: ...
@overload
def average(
    paths: Iterable[Path],
    *,
    decay: float | None = None,
    like: State,
    step: Step = None,
    storage: StorageName = "auto",
    **load_options: Unpack[LoadKeywords],
) -> State: ...
def average(
    paths: Iterable[Path],
    *,
    decay: float | None = None,
    like: Any = None,
    step: Step = None,
    storage: StorageName = "auto",
    **load_options: Unpack[LoadKeywords],
) -> Any:
    """Averages checkpoints in any format that `load` opens, reading one at a time.

    Floats are accumulated in float32 or wider, and come back in their stored dtypes. All other
    leaves are the last checkpoint's.

    Args:
        paths: Each is one checkpoint, or a run's folder, which means its newest step.
        decay: None is the uniform mean. Otherwise the first checkpoint is the start, and each
            later one gives `ema * decay + weights * (1 - decay)`.
        like: The template, as for `load`.
        step: Which step of each run's folder: a number or "best".
        storage: The back end, if not the one that the paths imply.
        **load_options: As for `load`: `only`, `skip`, `rename` and the others.

    Returns:
        The averaged state, as `load` would give it.

    Raises:
        MismatchError: The checkpoints differ in their names, shapes or dtypes.
        ConflictError: A run has diverged, and `step` is not given.
        CorruptError: One is damaged. No other is taken in its place.

    Example:
        >>> import jaxckpt, numpy as np
        >>> jaxckpt.save("early", {"w": np.zeros(2)})
        >>> jaxckpt.save("late", {"w": np.ones(2)})
        >>> jaxckpt.average(["early", "late"])
        {'w': array([0.5, 0.5])}
    """
    if isinstance(paths, str | bytes | os.PathLike):
        raise TypeError(f"average takes a list of paths, not the one path {paths!r}.")
    options, step = LoadOptions(**load_options), checked_step(step)
    running = RunningAverage(
        decay,
        options.only,
        options.skip,
        options.rename,
        dtypes_may_differ=options.dtypes != "match",
    )
    locations = [locate(path, storage) for path in paths]
    if not locations:
        raise ValueError("average needs at least one path.")
    for location in locations[:-1]:
        with open_exactly(location, step, refuse_diverged=True) as checkpoint:
            running.add(checkpoint.tree, checkpoint.location)
    with open_exactly(locations[-1], step, refuse_diverged=True) as checkpoint:
        running.add(checkpoint.tree, checkpoint.location)
        will_be_cast = like is not None and options.dtypes == "template"
        mean = Reworked(checkpoint, running.result(checkpoint.tree, unrounded=will_be_cast))
        return restore(mean, like, options).state
