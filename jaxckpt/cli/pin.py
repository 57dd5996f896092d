"""`jaxckpt pin`: keeps a step from retention and from `prune`."""

import argparse

from jaxckpt.cli import arguments, sources
from jaxckpt.cli.terminal import Report
from jaxckpt.run import pinning


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory", type=arguments.path, metavar="DIR", help="a run's folder; its job may run on"
    )
    parser.add_argument("step", type=arguments.step, metavar="STEP", help='a number or "best"')


def run(args: argparse.Namespace) -> Report:
    folder = arguments.place(args, args.directory)
    step = sources.own_step(folder, args.step)
    pinning.pin(folder, step)
    data = {"path": str(folder), "step": step, "pinned": True}
    return Report(data, [f"Step {step} of {folder} stays until `jaxckpt unpin`."])
