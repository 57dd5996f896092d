"""What `convert` and `average` share: the flags for their output, and writing it."""

import argparse
from typing import Any

import jax

from jaxckpt.arrays.dtypes import float_dtype
from jaxckpt.cli import arguments
from jaxckpt.cli.terminal import Report, UsageError, already_exists, note, progress
from jaxckpt.exporting import OTHER_ENDINGS, Export
from jaxckpt.format.checkpoint import Checkpoint
from jaxckpt.text import counted, parse_size, size_text
from jaxckpt.transforms.select import leaves_in


def add_flags(parser: argparse.ArgumentParser) -> None:
    arguments.flag(
        parser,
        "to",
        type=str.lower,
        choices=["jaxckpt", "orbax", "safetensors"],
        metavar="FORMAT",
        help="jaxckpt, orbax or safetensors (default: safetensors if DST ends in .safetensors or "
        "there is a --max_file_size, else jaxckpt)",
    )
    arguments.only_flags(parser)
    arguments.flag(
        parser,
        "rename",
        type=_rule,
        action="append",
        default=[],
        metavar="OLD=NEW",
        help="move a subtree, before --only and --skip apply (may be repeated)",
    )
    arguments.flag(
        parser,
        "dtype",
        type=arguments.parsed_by(float_dtype),
        help="for the floating-point arrays, such as bfloat16",
    )
    arguments.flag(
        parser,
        "max_file_size",
        type=arguments.parsed_by(parse_size),
        metavar="SIZE",
        help="write a sharded safetensors set with its index, such as 5GB",
    )
    arguments.flag(
        parser,
        "separator",
        default="/",
        metavar="TEXT",
        help="between the keys of a name in safetensors; . gives PyTorch's names (default: /)",
    )
    arguments.flag(
        parser,
        "metadata",
        type=_entry,
        action="append",
        default=[],
        metavar="KEY=TEXT",
        help="for the header of safetensors (default: format=pt; may be repeated)",
    )
    arguments.flag(
        parser, "nnx", action="store_true", help="for Orbax: store each array as an NNX variable"
    )
    arguments.flag(parser, "overwrite", action="store_true", help="replace a checkpoint at DST")


def _rule(text: str) -> tuple[str, str]:
    if text.count("=") != 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not one rule of the form OLD=NEW")
    old, _, new = text.partition("=")
    return old, new


def _entry(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form KEY=TEXT")
    return key, value


def from_flags(args: argparse.Namespace, destination: str) -> Export:
    """Checks the flags and the target, before any long work."""
    export = unchecked_target(args, destination)
    if (existing := export.would_replace()) and not args.overwrite:
        raise already_exists(existing)
    return export


def unchecked_target(args: argparse.Namespace, destination: str) -> Export:
    target = arguments.place(args, destination)
    if len(dict(args.rename)) < len(args.rename):
        raise UsageError("Two --rename rules have the same left side.")
    if not args.to and target.name.endswith(OTHER_ENDINGS):
        raise UsageError(
            f"{target.name} looks like a format that jaxckpt does not write. "
            "Pass --to jaxckpt, orbax or safetensors."
        )
    is_safetensors = target.name.endswith(".safetensors") or args.max_file_size
    export = Export(
        target=target,
        format=args.to or ("safetensors" if is_safetensors else "jaxckpt"),
        is_folder=destination.endswith("/"),
        only=args.only,
        skip=args.skip,
        rename=dict(args.rename),
        dtype=args.dtype,
        max_file_size=args.max_file_size,
        overwrite=args.overwrite,
        separator=args.separator,
        header=dict(args.metadata),
        nnx=args.nnx,
    )
    if misplaced := export.misplaced_option():
        raise UsageError("--{} is only for --to {}.".format(*misplaced))
    return export


def write(export: Export, source: Checkpoint, metadata: dict[str, Any]) -> Report:
    if export.format == "orbax":
        # Orbax starts a back end, and an export must not take a running job's accelerator.
        jax.config.update("jax_platforms", "cpu")
    part = export.part_of(source)
    with progress("writing", part.size) as bar:
        files = export.write(part, metadata, bar.update, note)
    leaves = len(leaves_in(part.named))
    shards = f" in {counted(len(files) - 1, 'file')}" * bool(export.max_file_size)
    size = f"{counted(leaves, 'leaf', 'leaves')}, {size_text(part.size)}"
    output = {
        "path": str(files[-1]),
        "format": export.format,
        "leaves": leaves,
        "bytes": part.size,
        "files": list(map(str, files)),
    }
    return Report({"output": output}, [f"Wrote {files[-1]} ({export.format}): {size}{shards}."])
