"""`jaxckpt ls`: the steps of a run, or the runs in a folder."""

import argparse
from typing import Any

from jaxckpt.arrays.dtypes import only_describing
from jaxckpt.cli import ls_runs, sources, step_rows
from jaxckpt.cli.terminal import FOUND, OK, Report, note, number_text
from jaxckpt.policy import BestRule
from jaxckpt.run import leftovers, listing
from jaxckpt.run.choosing import ITSELF, all_choices
from jaxckpt.storage import Location, locate
from jaxckpt.storage.room import room_taken
from jaxckpt.text import counted, size_text
from jaxckpt.threads import run_all


@only_describing()
def run(args: argparse.Namespace) -> Report:
    folder = sources.place(args, args.directory)
    choices = all_choices(folder)
    is_ours = any(choice.kind == "step" or choice == ITSELF for choice in choices)
    runs = [] if is_ours else ls_runs.runs_in(folder, {choice.name for choice in choices})
    if not (choices or runs):
        leftovers.refuse_if_manifests_are_missing(folder)
        choices = sources.all_in(folder)
    described = run_all(lambda choice: step_rows.describe(folder, choice), choices)
    found = [each for each in described if each is not None]
    steps = [step for step, _ in found]
    manifests = {row["step"]: manifest for row, manifest in found if manifest}
    rule = listing.recorded_rule(manifests)
    if rule:
        ranked = listing.ranked_by(rule, manifests)
        for each in steps:
            each["best"] = [each["step"]] == ranked[:1]
    listed = {each["step"] for each in steps}
    others = leftovers.unlisted_steps(folder, listed)
    without_manifest = leftovers.steps_without_manifest(folder, others)
    unfinished = sorted(set(others) - set(without_manifest))
    lines = [*ls_runs.table_of(runs), *[""] * bool(choices)] if runs else []
    if choices:
        lines += _table(steps, rule, with_names=any(choice.kind != "step" for choice in choices))
    room = _room(folder, steps, others)
    if room < sum(each["bytes"] for each in steps):
        lines.append(f"Steps share files, so together they take {size_text(room)}.")
    if unfinished:
        lines.append(
            f"{counted(len(unfinished), 'more step')} unfinished or set aside: see `jaxckpt prune`."
        )
    if without_manifest:
        lines.append(leftovers.describe_missing_manifests(without_manifest))
    looked_at = steps + [each["newest"] for each in runs]
    for each in looked_at:
        if each["error"]:
            note(each["error"])
    data = {
        "path": str(folder),
        "steps": steps,
        "runs": runs,
        "bytes": room + sum(each["bytes"] for each in runs),
        "best_rule": rule and rule._asdict(),
        "unfinished": unfinished,
        "without_manifest": without_manifest,
    }
    is_damaged = any(each["status"] == "damaged" for each in looked_at)
    return Report(data, lines, FOUND if is_damaged else OK)


def _room(run: Location, steps: list[dict[str, Any]], unlisted: list[int]) -> int:
    others = [listing.step_location(run, step) for step in unlisted]
    if run.local_path is None:  # Nothing is shared, and each look costs a request.
        return sum(each["bytes"] for each in steps) + room_taken(others)
    return room_taken([*(locate(each["path"], "local") for each in steps), *others])


def _table(steps: list[dict[str, Any]], rule: BestRule | None, with_names: bool) -> list[str]:
    rows = [
        (
            [number_text(step["step"]), *step_rows.age_and_size(step, step["bytes"])],
            step["metrics"],
            [step["path"].rpartition("/")[2]] * with_names + step_rows.remarks(step),
        )
        for step in steps
    ]
    return step_rows.table_with_metrics(["step", "age", "size"], rows, rule, first_number=0)
