"""`jaxckpt verify`: checks every byte of a checkpoint, or of every step of a run."""

import argparse
import contextlib
from typing import Any

from jaxckpt.cli import sources
from jaxckpt.cli.tables import table
from jaxckpt.cli.terminal import BAD_INPUT, FOUND, OK, Report, number_text, progress
from jaxckpt.errors import (
    CheckpointError,
    CorruptError,
    NotFoundError,
    StepChangedError,
    StorageError,
    UnsupportedError,
)
from jaxckpt.run import leftovers
from jaxckpt.run.choosing import Choice, choose
from jaxckpt.run.finding import open_choice
from jaxckpt.storage import Location
from jaxckpt.text import counted, size_text

_TRIES = 3


def run(args: argparse.Namespace) -> Report:
    path = sources.place(args, args.path)
    choice = None if args.step is None else choose(path, args.step)
    choices = [choice] if choice else sources.all_in(path)
    results = []
    with progress("checkpoints", len(choices), "") as bar:
        for each in choices:
            results.append(_check(path, each))
            bar.update()
    statuses = [result["status"] for result in results]
    if set(statuses) == {"gone"}:
        raise NotFoundError(f"What {path} held was deleted or replaced before it could be checked.")
    rows = [
        [
            number_text(result["step"]),
            result["path"].rpartition("/")[2],
            "" if result["bytes"] is None else size_text(result["bytes"]),
            f"{result['status']}: {result['error']}" if result["error"] else result["status"],
        ]
        for result in results
    ]
    lines = table(["step", "name", "size", "result"], rows, numbers=(0, 2))
    lines.append(f"{statuses.count('ok')} of {counted(len(results), 'checkpoint')} sound.")
    loading = [str(each["step"]) for each in results if each["loads_from_copies"]]
    if loading:
        lines.append(
            "These damaged steps still load, as long as other steps hold good copies of their "
            f"bytes: {', '.join(loading)}."
        )
    if others := {each["format"] for each in results if each["status"] == "ok"} - {"jaxckpt"}:
        lines.append(
            f"Files of other tools ({', '.join(sorted(others))}) were read in full, but most have "
            "no checksums, so a changed value can go unnoticed."
        )
    checked = {each.step for each in choices}
    unfinished = [] if choice else leftovers.unlisted_steps(path, checked)
    if unfinished:
        lines.append(f"Not checked, as unfinished or set aside: {', '.join(map(str, unfinished))}.")
    status = FOUND if "damaged" in statuses else BAD_INPUT if "unreadable" in statuses else OK
    data = {"path": str(path), "ok": status == OK, "checkpoints": results, "unfinished": unfinished}
    return Report(data, lines, status)


def _check(path: Location, choice: Choice) -> dict[str, Any]:
    result: dict[str, Any] = {
        "path": str(choice.under(path)),
        "step": choice.step,
        "format": None,
        "bytes": None,
        "error": None,
        "loads_from_copies": False,
    }
    for _ in range(_TRIES):
        try:
            with open_choice(path, choice) as checkpoint:
                result.update(step=checkpoint.step, format=checkpoint.format_name)
                return result | {"bytes": sources.read_every_byte(checkpoint), "status": "ok"}
        except StepChangedError:  # A running job pruned it, or saved it anew.
            continue
        except CorruptError as error:
            result["loads_from_copies"] = _loads_from_copies(path, choice)
            return result | {"status": "damaged", "error": str(error)}
        except (UnsupportedError, StorageError) as error:
            return result | {"status": "unreadable", "error": str(error)}
    return result | {"status": "gone"}


def _loads_from_copies(path: Location, choice: Choice) -> bool:
    """Whether a damaged step has bad blocks only where other steps of its run have good ones."""
    replaced: list[bool] = []
    if choice.kind == "step":
        with (
            contextlib.suppress(CheckpointError),
            open_choice(path, choice, on_damage=lambda: replaced.append(True)) as checkpoint,
        ):
            sources.read_every_byte(checkpoint, accept_spares=True)
            return bool(replaced)
    return False
