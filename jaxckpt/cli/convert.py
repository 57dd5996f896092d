"""`jaxckpt convert`: one checkpoint, or a part of it, in another format."""

import argparse

from jaxckpt.cli import arguments, convert_run, export, sources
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
    arguments.flag(
        parser,
        "all_steps",
        action="store_true",
        help="convert each step of the run SRC into the folder DST; it can be run again",
    )
    export.add_flags(parser)


def run(args: argparse.Namespace) -> Report:
    if args.all_steps:
        return convert_run.run(args)
    with sources.opened(arguments.place(args, args.source), args.step) as checkpoint:
        report = export.write(export.from_flags(args, args.destination), checkpoint, {})
    return Report(
        {"source": sources.identity(checkpoint)} | report.data,
        [f"Read {sources.title(checkpoint)}.", *report.lines],
    )
