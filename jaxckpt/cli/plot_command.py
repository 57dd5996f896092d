"""`jaxckpt plot`: a run's metrics as a picture."""

import argparse

from jaxckpt.cli import arguments
from jaxckpt.cli.terminal import Report
from jaxckpt.errors import ConflictError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=arguments.path, metavar="DIR", help="a run's folder")
    parser.add_argument(
        "-o",
        "--output",
        type=arguments.path,
        metavar="FILE",
        help="a .png or .svg file (default: the name of DIR and .png, in the current folder)",
    )
    arguments.flag(parser, "overwrite", action="store_true", help="replace FILE")


def run(args: argparse.Namespace) -> Report:
    from jaxckpt.cli.plot import plot_run

    folder = arguments.place(args, args.directory)
    output = arguments.place(args, args.output or f"./{folder.name.strip('.') or 'run'}.png")
    if not args.overwrite and output.size() is not None:
        raise ConflictError(f"{output} already exists. To replace it, pass --overwrite.")
    plot_run(folder, output, overwrite=args.overwrite)  # type: ignore[arg-type]
    return Report({"path": str(folder), "output": str(output)}, [f"Wrote {output}."])
