"""`jaxckpt convert`: one checkpoint, or a part of it, in another format."""

import argparse

from jaxckpt.cli import convert_run, export, sources
from jaxckpt.cli.terminal import Report


def run(args: argparse.Namespace) -> Report:
    if args.all_steps:
        return convert_run.run(args)
    source = sources.place(args, args.source)
    with sources.opened(source, args.step, refuse_diverged=True) as checkpoint:
        report = export.write(export.from_flags(args, args.destination), checkpoint, {})
    return Report(
        {"source": sources.identity(checkpoint)} | report.data,
        [f"Read {sources.title(checkpoint)}.", *report.lines],
    )
