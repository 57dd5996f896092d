"""`jaxckpt average`: the mean or the EMA of checkpoints, written in any format."""

import argparse

from jaxckpt.cli import export, sources
from jaxckpt.cli.terminal import Report, UsageError, progress
from jaxckpt.format.checkpoint import Reworked
from jaxckpt.run import listing
from jaxckpt.run.choosing import Step
from jaxckpt.run.health import check_not_diverged
from jaxckpt.storage import Location
from jaxckpt.text import counted
from jaxckpt.transforms.average import RunningAverage


def run(args: argparse.Namespace) -> Report:
    inputs = _inputs(args)
    output = export.from_flags(args, args.output)
    running = RunningAverage(
        args.decay, args.only, args.skip, output.rename, dtypes_may_differ=args.dtype is not None
    )
    taken, titles = [], []
    with progress("averaging", len(inputs), "") as bar:
        for number, (path, step) in enumerate(inputs, 1):
            with sources.opened(path, step, refuse_diverged=True) as checkpoint:
                running.add(checkpoint.tree, checkpoint.location)
                taken.append(sources.identity(checkpoint))
                titles.append(f"  {sources.title(checkpoint)}")
                bar.update()
                if number == len(inputs):
                    record = {"decay": args.decay, "of": [each["path"] for each in taken]}
                    mean = running.result(checkpoint.tree, unrounded=args.dtype is not None)
                    source = Reworked(checkpoint, mean)
                    source.metrics = {}  # They were measured on other weights.
                    report = export.write(output, source, {"average": record})
    kind = "mean" if args.decay is None else f"EMA, with decay {args.decay},"
    lines = [f"The {kind} of {counted(len(taken), 'checkpoint')}:", *titles, *report.lines]
    return Report({"sources": taken, "decay": args.decay} | report.data, lines)


def _inputs(args: argparse.Namespace) -> list[tuple[Location, Step]]:
    paths = [sources.place(args, path) for path in args.sources]
    if args.last and (args.step or len(paths) > 1):
        raise UsageError("--last is for one run's folder, and without --step.")
    if args.step or len(paths) > 1:
        return [(path, step) for path in paths for step in args.step or [None]]
    choices = sources.all_in(paths[0])
    check_not_diverged(paths[0], choices[-1])
    steps = [choice.step for choice in choices if choice.step is not None]
    if choices[-1].kind == "step":
        # The folder may still have the steps of a model that this one did not resume from.
        steps = listing.current_steps(paths[0])
    if len(steps) < (args.last or 2):
        held = counted(len(steps), "step") if steps else "one checkpoint"
        raise UsageError(
            f"{paths[0]} holds {held}, and this needs "
            f"{args.last or 'at least 2'}. "
            "Name a run's folder that has enough, or several checkpoints."
        )
    return [(paths[0], step) for step in steps[-(args.last or len(steps)) :]]
