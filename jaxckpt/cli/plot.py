"""Draws a run's metrics, with its kept steps, its best step and its resumes."""

import contextlib
import io
import logging
import math
import statistics
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jaxckpt
from jaxckpt.errors import (
    ConflictError,
    CorruptError,
    MismatchError,
    NotFoundError,
    UnsupportedError,
)
from jaxckpt.storage import Location, Path, locate
from jaxckpt.text import printable
from jaxckpt.trackers.extras import require
from jaxckpt.trackers.group import metrics_name
from jaxckpt.trackers.jsonl import OWN_KEYS, read_points, read_resumes

MAX_PANELS = 30

_TRAINING, _EVALUATION, _EVALUATOR = "training", "evaluation", "evaluator job"
# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = {_TRAINING: "#0072B2", _EVALUATION: "#E69F00", _EVALUATOR: "#CC79A7"}
_STYLE = {"font.size": 9, "text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}

Curve = dict[int, float]


class _Run(NamedTuple):
    panels: dict[str, dict[str, Curve]]  # by the metric's name, then by who logged it
    kept: list[int]
    best: jaxckpt.Info | None
    resumes: list[int]


def plot_run(directory: Path, output: Path, *, overwrite: bool = False) -> None:
    """Draws one panel for each metric of the run in `directory`, to a `.png` or `.svg` file.

    The metrics are those that the trainer and the evaluator logged as JSON lines. If there are
    none, they are those that the kept steps were saved with.
    """
    target = locate(output)
    kind = target.name.lower().rpartition(".")[2]
    if kind not in ("png", "svg") or "." not in target.name:
        raise UnsupportedError(f"The picture's name must end in .png or .svg, not {target.name!r}.")
    if not overwrite and target.size() is not None:
        raise ConflictError(f"{target} already exists. Give another name, or overwrite it.")
    matplotlib = require("matplotlib", "plot")
    folder = locate(directory)
    run = _read(folder)
    picture = io.BytesIO()
    with matplotlib.rc_context(_STYLE):
        _draw(run, folder.name).savefig(picture, format=kind, dpi=130)
    target.parent.make_folder()
    target.publish_bytes(picture.getvalue(), replace=overwrite)


def _read(folder: Location) -> _Run:
    kept = _kept_steps(folder)
    panels: dict[str, dict[str, Curve]] = {}
    _collect(panels, read_points(folder, metrics_name("train")) or _saved_points(folder, kept))
    _collect(panels, read_points(folder, metrics_name("eval")), _EVALUATOR)
    if not panels:
        raise NotFoundError(
            f"{folder} has no metrics to draw: no numbers in a metrics.jsonl, and no step that was "
            "saved with metrics."
        )
    if len(panels) > MAX_PANELS:
        logging.getLogger("jaxckpt").warning(
            "Only the first %d of %d metrics are drawn.", MAX_PANELS, len(panels)
        )
    panels = dict(list(panels.items())[:MAX_PANELS])
    return _Run(panels, kept, _best_step(folder), sorted(set(read_resumes(folder))))


def _kept_steps(folder: Location) -> list[int]:
    try:
        return jaxckpt.steps(str(folder))
    except NotFoundError:
        return []


def _best_step(folder: Location) -> jaxckpt.Info | None:
    """The evaluator's choice, or else the trainer's."""
    for place in (folder / "best", folder):
        with contextlib.suppress(NotFoundError, CorruptError, MismatchError, UnsupportedError):
            return jaxckpt.info(str(place), step="best")
    return None


def _saved_points(folder: Location, kept: list[int]) -> list[dict[str, Any]]:
    points = []
    for step in kept:
        with contextlib.suppress(NotFoundError, CorruptError):  # pruned just now, or damaged
            points.append({**jaxckpt.info(str(folder), step=step).metrics, "step": step})
    return points


def _collect(
    panels: dict[str, dict[str, Curve]], points: Iterable[Mapping[str, Any]], source: str = ""
) -> None:
    for point in points:
        for name, value in point.items():
            if name in OWN_KEYS:
                continue
            if isinstance(value, int | float) or value in ("NaN", "Infinity", "-Infinity"):
                # Near the largest float, the arithmetic of an axis overflows.
                drawable = not isinstance(value, str) and abs(value) < 1e300
                label = source or (_EVALUATION if name.startswith("eval/") else _TRAINING)
                curve = panels.setdefault(name.removeprefix("eval/"), {}).setdefault(label, {})
                curve[point["step"]] = float(value) if drawable else math.nan


def _draw(run: _Run, title: str) -> Any:
    count = len(run.panels)
    columns = count if count < 4 else 2 if count == 4 else 3
    rows = math.ceil(count / columns)
    size = (max(7.5, 3.7 * columns), max(3.6, 2.4 * rows + 0.8))
    figure = require("matplotlib.figure", "plot").Figure(size, layout="constrained")
    legend: dict[str, Any] = {}
    for index, (name, curves) in enumerate(run.panels.items()):
        axes = figure.add_subplot(rows, columns, index + 1, sharex=next(iter(figure.axes), None))
        axes.set_title(_title(name), loc="left")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.25)
        axes.locator_params(axis="x", integer=True, nbins=5)
        if index + columns >= count:
            axes.set_xlabel("step")
        _draw_curves(axes, curves)
        _draw_marks(axes, run)
        handles, labels = axes.get_legend_handles_labels()
        legend |= zip(labels, handles, strict=True)
    labels = sorted(legend, key=lambda label: label not in _COLOURS)
    figure.legend(
        [legend[label] for label in labels],
        labels,
        loc="outside lower center",
        ncols=len(labels) if columns > 2 else 4,
        frameon=False,
    )
    figure.suptitle(_title(title), fontweight="bold")
    return figure


def _draw_curves(axes: Any, curves: Mapping[str, Curve]) -> None:
    for label, curve in curves.items():
        steps = sorted(curve)
        # A line needs two points: a point between gaps shows only by its marker.
        sparse = len(steps) <= 40 or any(map(math.isnan, curve.values()))
        style: dict[str, Any] = {
            "color": _COLOURS[label],
            "marker": "o" if sparse else "",
            "markersize": 3,
        }
        if label == _EVALUATOR:  # It often lies right on the trainer's own evaluation.
            style |= {"linestyle": ":", "markerfacecolor": "none", "markersize": 5.5}
        axes.plot(steps, [curve[step] for step in steps], label=label, linewidth=1.2, **style)
    points = [point for curve in curves.values() for point in curve.items()]
    if gaps := [step for step, value in points if math.isnan(value)]:
        _mark_edge(axes, gaps, 1, "NaN or infinite", marker="x", color="#D55E00")
    values = [value for _, value in points if not math.isnan(value)]
    if values and min(values) > 0 and max(values) > 50 * statistics.median(values):
        axes.set_yscale("log")


def _draw_marks(axes: Any, run: _Run) -> None:
    for step in run.resumes:
        axes.axvline(step, label="resumed", color="0.45", linestyle="--", linewidth=0.9, zorder=1)
    if run.kept:
        _mark_edge(axes, run.kept, 0, "kept step", marker="^", color="0.15", markersize=6)
    if run.best is not None:
        axes.axvline(run.best.step, color="#009E73", linewidth=0.9, alpha=0.6, zorder=1)
        label = f"best step ({run.best.step}{', before a rewind' * _is_rewound(run.best, run)})"
        _mark_edge(axes, [run.best.step or 0], 1, label, marker="*", color="#009E73", markersize=11)


def _is_rewound(best: jaxckpt.Info, run: _Run) -> bool:
    """The evaluator's best outlives a rewind, and its step may since have another score."""
    for name, score in best.metrics.items():
        curve = run.panels.get(name.removeprefix("eval/"), {}).get(_EVALUATOR)
        if (
            curve
            and name.startswith("eval/")
            and abs(curve.get(best.step or 0, score) - score) > 1e-6 * abs(score)
        ):
            return True
    return False


def _mark_edge(axes: Any, steps: list[int], height: int, label: str, **style: Any) -> None:
    """Puts markers on the lower (0) or upper (1) edge of a panel."""
    style |= {"transform": axes.get_xaxis_transform(), "clip_on": False, "linestyle": ""}
    axes.plot(steps, [height] * len(steps), label=label, zorder=4, **style)


def _title(text: str) -> str:
    """SVG cannot hold control characters, and a long name would push its panel aside."""
    text = printable(text)
    return text if len(text) <= 44 else f"{text[:15]}…{text[-28:]}"
