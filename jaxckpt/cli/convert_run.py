"""`jaxckpt convert --all_steps`: a whole run, one step after another."""

import argparse
import dataclasses
from typing import Any

from jaxckpt.arrays.lazy import LazyArray, Request
from jaxckpt.cli import export, sources
from jaxckpt.cli.terminal import Report, UsageError
from jaxckpt.errors import ConflictError, NotFoundError
from jaxckpt.exporting import Export
from jaxckpt.format import names
from jaxckpt.format.checkpoint import Checkpoint
from jaxckpt.format.checksums import checksums_of
from jaxckpt.interop import orbax_export
from jaxckpt.interop.layouts import SHARD
from jaxckpt.run.finding import open_choice, open_exactly
from jaxckpt.run.health import check_not_diverged
from jaxckpt.text import counted
from jaxckpt.transforms.select import leaves_in
from jaxckpt.wording import to_replace_it


def run(args: argparse.Namespace) -> Report:
    source, output = (
        sources.place(args, args.source),
        export.unchecked_target(args, args.destination),
    )
    if args.step is not None:
        raise UsageError("Pass --step or --all_steps, and not both.")
    if output.is_one_file or str(output.target) == str(source):
        raise UsageError("With --all_steps, DST is a folder for the steps, and not SRC itself.")
    choices = [each for each in sources.all_in(source) if each.kind != "single"]
    if not choices:
        raise NotFoundError(f"{source} is not a run's folder: it holds no numbered steps.")
    # A copy in our own format keeps the record of the NaN, so its readers refuse in their turn.
    if output.format != "jaxckpt":
        check_not_diverged(source, choices[-1])
    lines, written, present = [], [], []
    for choice in choices:
        step = choice.step or 0
        # Orbax's manager keeps its one item in a folder of that name.
        name = f"{step}/default" if output.format == "orbax" else names.step_folder(step)
        job = dataclasses.replace(output, target=output.target / name, is_folder=True)
        with open_choice(source, choice) as checkpoint:
            if not args.overwrite and _is_done(job, checkpoint):
                present.append(step)
            else:
                # Another format's unfinished export must be replaced. Ours is cleared away anyway.
                overwrite = args.overwrite or output.format != "jaxckpt"
                job = dataclasses.replace(job, overwrite=overwrite)
                lines += export.write(job, checkpoint, {}).lines
                written.append(step)
            if output.format == "orbax":
                orbax_export.finish_step(job.target.parent, checkpoint.metrics)
    earlier = f", of which {len(present)} had been converted before" * bool(present)
    lines.append(f"{output.target} has {counted(len(choices), 'step')} of {source}{earlier}.")
    data = {"path": str(output.target), "format": output.format}
    return Report({"output": data | {"written": written, "already_there": present}}, lines)


def _is_done(job: Export, checkpoint: Checkpoint) -> bool:
    """By the arrays: a step of the same number may be another run's, or of other options."""
    existing = job.would_replace()
    if existing is None or SHARD.fullmatch(existing.name):  # The index would come last.
        return False
    with open_exactly(existing, None) as done:
        wanted, found = (
            _arrays(job.written_leaves(job.part_of(checkpoint))),
            _arrays(leaves_in(done.tree)),
        )
    # Python's numbers may have become arrays.
    if wanted == {name: each for name, each in found.items() if name in wanted or each[0]}:
        return True
    raise ConflictError(
        f"{job.target} already exists, with other values or names. {to_replace_it()}"
    )


def _arrays(leaves: dict[str, Any]) -> dict[str, tuple[Any, ...]]:
    arrays = {name: e for name, e in leaves.items() if isinstance(e, LazyArray) and e.nbytes}
    digests = checksums_of([Request(each) for each in arrays.values()])
    return {
        name: (each.shape, each.dtype, digest)
        for (name, each), digest in zip(arrays.items(), digests, strict=True)
    }
