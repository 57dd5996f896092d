"""Turns what an experiment returns into numbers and pictures, and reports an evaluation."""

import logging
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from absl.app import UsageError

from jaxckpt.cluster import Cluster
from jaxckpt.errors import CheckpointError
from jaxckpt.metric_names import Mode, mode_of
from jaxckpt.runner.console import describe, say
from jaxckpt.runner.experiment import Experiment
from jaxckpt.saving.metrics import partial_sums, with_means_of_all_hosts
from jaxckpt.storage import Location
from jaxckpt.trackers.group import TrackerGroup
from jaxckpt.trackers.images import Picture, to_pictures
from jaxckpt.trackers.values import named_values, to_scalar

_SMALLEST_TILE = 32
_MARGIN = (6, 6)


class Interrupted(BaseException):
    """Ends an evaluation early because the job was told to stop."""


def best_metric_name(kind: type[Experiment[Any]]) -> str | None:
    # The prefix keeps a training loss from passing for the evaluation's.
    return kind.best_metric and f"eval/{kind.best_metric}"


def best_mode(kind: type[Experiment[Any]]) -> Mode | None:
    """Returns whether the experiment's `best_metric` should be low or high; None if it has none."""
    if not kind.best_metric:
        return None
    mode = kind.best_mode or mode_of(kind.best_metric)
    if mode not in ("min", "max"):
        raise UsageError(
            f'give {kind.__name__} a best_mode, "min" or "max", to say whether the lowest or the '
            f"highest {kind.best_metric!r} is best"
        )
    return mode


def to_numbers(metrics: Mapping[str, Any], hosts: Cluster) -> dict[str, float]:
    """Returns flat Python numbers, with each device axis averaged. All hosts must call it."""
    values = named_values(metrics)
    numbers = {name: _own_number(name, value) for name, value in values.items()}
    if hosts.count > 1:
        numbers |= hosts.together("average the metrics", lambda: partial_sums(values), _means)
    return numbers


def _own_number(name: str, value: Any) -> float:
    """Returns NaN in place of a mean that takes all hosts to compute."""
    number = math.nan if _is_sharded_across_hosts(value) else to_scalar(value)
    if not isinstance(number, int | float):
        found = f"{type(value).__name__}{list(getattr(value, 'shape', ())) or ''}"
        raise UsageError(f"the metric {name} must be one number, or one per device: {found}")
    return number


def _means(sums: list[Any]) -> dict[str, float]:
    return with_means_of_all_hosts(dict.fromkeys(sums[0], math.nan), sums, is_last_chance=False)


def _is_sharded_across_hosts(value: Any) -> bool:
    if not isinstance(value, jax.Array) or value.ndim != 1:
        return False
    return not (value.is_fully_addressable or value.is_fully_replicated)


def evaluate(
    experiment: Experiment[Any],
    state: Any,
    step: int,
    folder: Location,
    trackers: TrackerGroup,
    hosts: Cluster,
    preempted: Callable[[], bool],
) -> dict[str, float]:
    """Evaluates on every host, and reports on host 0. It may raise `Interrupted`."""

    def poll() -> None:
        if preempted():
            raise Interrupted

    experiment._poll = poll
    try:
        metrics = to_numbers({"eval": experiment.evaluate(state)}, hosts)
        pictures = experiment.pictures(state)
    finally:
        experiment._poll = None
    best = best_metric_name(type(experiment))
    if best and best not in metrics:
        found = [name.removeprefix("eval/") for name in metrics]
        raise UsageError(
            f"evaluate() returned no {experiment.best_metric!r}, the best_metric, but {found}"
        )
    if metrics:
        trackers.log(metrics, step=step)
        say(f"step {step}: {describe(metrics)}")
    for name, images in pictures.items() if jax.process_index() == 0 else ():
        picture = tile(images)
        trackers.log_images([picture.pixels], image_section=name, step=step)
        _write(picture, folder / "images", re.sub(r"[^\w-]", "_", name) + f"_{step:08d}.png")
    return metrics


def tile(images: Any) -> Picture:
    """One grid, about twice as wide as high, in which small images are enlarged."""
    tiles = np.stack([picture.pixels for picture in to_pictures(images, ())])
    scale = math.ceil(_SMALLEST_TILE / max(tiles.shape[1:3]))
    tiles = tiles.repeat(scale, axis=1).repeat(scale, axis=2)
    columns = min(len(tiles), math.ceil(math.sqrt(2 * len(tiles))))
    tiles = np.pad(tiles, ((0, -len(tiles) % columns), _MARGIN, _MARGIN, (0, 0)))
    _, height, width, channels = tiles.shape
    rows = tiles.reshape(-1, columns, height, width, channels).swapaxes(1, 2)
    return Picture(rows.reshape(-1, columns * width, channels), None)


def _write(picture: Picture, folder: Location, name: str) -> None:
    try:
        folder.make_folder()
        (folder / name).publish_bytes(picture.png(), replace=True)
    except CheckpointError as error:
        say(f"cannot write {name}, and the job goes on: {error}", logging.WARNING)
