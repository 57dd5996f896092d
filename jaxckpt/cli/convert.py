"""`jaxckpt convert`: one checkpoint, or a part of it, in another format."""

import argparse

from jaxckpt.cli import arguments, export, sources
from jaxckpt.cli.terminal import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        type=arguments.path,
        metavar="SRC",
        help="a checkpoint in any format, or a run's folder",
    )
    parser.add_argument(
        "destination", type=arguments.path, metavar="DST", help="the file or folder to write"
    )
    arguments.step_flag(parser)
    export.add_flags(parser)


def run(args: argparse.Namespace) -> Report:
    with sources.opened(arguments.place(args, args.source), args.step) as checkpoint:
        report = export.write(export.from_flags(args, args.destination), checkpoint, {})
    return Report(
        {"source": sources.identity(checkpoint)} | report.data,
        [f"Read {sources.title(checkpoint)}.", *report.lines],
    )
