"""What `ls` says of one step, and the table that it makes of such rows."""

import os
import time
from collections.abc import Sequence
from typing import Any

from jaxckpt.cli.tables import fits, table
from jaxckpt.cli.terminal import age_text, number_text
from jaxckpt.errors import CorruptError, NotFoundError, UnsupportedError
from jaxckpt.format.manifest import Manifest
from jaxckpt.format.names import MANIFEST
from jaxckpt.format.pins import is_pinned
from jaxckpt.policy import BestRule
from jaxckpt.run import listing
from jaxckpt.run.choosing import Choice
from jaxckpt.run.finding import open_choice
from jaxckpt.storage import Location
from jaxckpt.text import counted, size_text


def describe(folder: Location, choice: Choice) -> tuple[dict[str, Any], Manifest | None] | None:
    """Returns the row, and a run's step's manifest. None if the step has been pruned meanwhile."""
    location, manifest = choice.under(folder), None
    step: dict[str, Any] = {
        "step": choice.step,
        "path": str(location),
        "format": None,
        "saved_at": None,
        "bytes": None,
        "metrics": {},
        "best": False,
        "pinned": False,
        "unhealthy": None,
        "status": "ok",
        "error": None,
    }
    try:
        if choice.kind == "step" and choice.step is not None:
            manifest = listing.manifest_of(folder, choice.step)
            step.update(format="jaxckpt", saved_at=manifest.saved_at, metrics=manifest.metrics)
            step.update(pinned=is_pinned(location), unhealthy=manifest.summary(0).first_problem)
            if manifest.payload_size is not None:
                step["bytes"] = manifest.payload_size + ((location / MANIFEST).size() or 0)
        else:
            with open_choice(folder, choice) as checkpoint:
                step.update(
                    step=checkpoint.step, format=checkpoint.format_name, metrics=checkpoint.metrics
                )
                step["saved_at"] = checkpoint.saved_at or _changed_at(location)
    except NotFoundError:
        return None
    except (CorruptError, UnsupportedError) as error:
        step["status"] = "damaged" if isinstance(error, CorruptError) else "unreadable"
        step["error"] = str(error)
    step["bytes"] = step["bytes"] or location.stored_size()
    return step, manifest


def _changed_at(location: Location) -> float | None:
    """Most formats record no time, and the file's own is the next best."""
    return os.path.getmtime(location.local_path) if location.local_path else None


def age_and_size(step: dict[str, Any], size: int) -> list[str]:
    age = "" if step["saved_at"] is None else age_text(time.time() - step["saved_at"])
    return [age, size_text(size)]


def remarks(step: dict[str, Any]) -> list[str]:
    marks = [mark for mark in ("best", "pinned", "unhealthy") if step[mark]]
    return marks + [step["status"]] * (step["status"] != "ok")


def table_with_metrics(
    header: Sequence[str],
    rows: Sequence[tuple[Sequence[str], dict[str, Any], Sequence[str]]],
    rule: BestRule | None,
    *,
    first_number: int,
) -> list[str]:
    """A row is its first cells, metrics and remarks. A terminal gets the metrics that fit."""
    first = [rule.metric] if rule else []
    every = list(dict.fromkeys([*first, *(name for _, metrics, _ in rows for name in metrics)]))

    def cells(names: list[str]) -> list[list[str]]:
        body = [
            [*start, *(number_text(metrics.get(name)) for name in names), "  ".join(last)]
            for start, metrics, last in rows
        ]
        return [[*header, *names, ""], *body]

    shown = len(every)
    if not fits(cells(every)):
        shown = next((n for n in range(1, shown) if not fits(cells(every[: n + 1]))), shown)
    names, *body = cells(every[:shown])
    lines = table(names, body, numbers=range(first_number, len(names) - 1))
    if shown < len(every):
        lines.append(f"A pipe or --json gives {counted(len(every) - shown, 'more metric')}.")
    return lines
