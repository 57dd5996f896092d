"""What `convert` and `average` share: the flags for their output, and writing it."""

import argparse
import os
import time
from typing import Any

import numpy as np

from jaxckpt.cli import arguments, to_jaxckpt, to_orbax, to_safetensors
from jaxckpt.cli.selection import Converted, leaves_in, select
from jaxckpt.cli.streaming import arrays_in, total_size
from jaxckpt.cli.terminal import Report, UsageError, note, progress
from jaxckpt.format import names, origin
from jaxckpt.format.manifest import Manifest
from jaxckpt.format.reader import Reader
from jaxckpt.format.step_reader import StepReader
from jaxckpt.storage import Location
from jaxckpt.text import counted, size_text
from jaxckpt.tree.dtypes import dtype_named, is_float
from jaxckpt.tree.flatten import map_leaves, named_leaves
from jaxckpt.tree.select import is_within, root_of
from jaxckpt.tree.stored import Opaque

_SHORT_DTYPES = {
    "bf16": "bfloat16", "fp16": "float16", "f16": "float16", "half": "float16",
    "fp32": "float32", "f32": "float32", "fp64": "float64", "f64": "float64",
}  # fmt: skip

_OTHER_ENDINGS = (".npz", ".pt", ".pth", ".pkl", ".pickle", ".msgpack", ".h5")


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
        parser, "dtype", type=_dtype, help="for the floating-point arrays, such as bfloat16"
    )
    arguments.flag(
        parser,
        "max_file_size",
        type=arguments.size,
        metavar="SIZE",
        help="write a sharded safetensors set with its index, such as 5GB",
    )
    arguments.flag(parser, "overwrite", action="store_true", help="replace a checkpoint at DST")


def _rule(text: str) -> tuple[str, str]:
    if text.count("=") != 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not one rule of the form OLD=NEW")
    old, _, new = text.partition("=")
    return old, new


def _dtype(text: str) -> np.dtype[Any]:
    dtype = dtype_named(_SHORT_DTYPES.get(text.lower(), text.lower()))
    if dtype is None or not is_float(dtype) or dtype.kind == "c":
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a floating-point dtype such as bfloat16, float16 or float32"
        )
    return dtype


class Export:
    """Making one checks the flags and the target, before any long work."""

    def __init__(self, args: argparse.Namespace, destination: str) -> None:
        self._args = args
        self._target = target = arguments.place(args, destination)
        self.rename = dict(args.rename)
        if len(self.rename) < len(args.rename):
            raise UsageError("Two --rename rules have the same left side.")
        is_file_name = target.name.endswith(".safetensors")
        self._format = args.to or (
            "safetensors" if is_file_name or args.max_file_size else "jaxckpt"
        )
        if not args.to and target.name.endswith(_OTHER_ENDINGS):
            raise UsageError(
                f"{target.name} looks like a format that jaxckpt does not write. "
                "Pass --to jaxckpt, orbax or safetensors."
            )
        if args.max_file_size and self._format != "safetensors":
            raise UsageError("--max_file_size is only for --to safetensors.")
        if self._format == "jaxckpt":
            to_jaxckpt.check_target(target, args.overwrite)
        elif self._format == "orbax":
            to_orbax.check_target(target, args.overwrite)
        else:
            is_folder = (
                destination.endswith("/")
                or _is_folder(target)
                or (bool(args.max_file_size) and not is_file_name)
            )
            if is_folder and target.size() is not None:
                raise UsageError(f"{target} is a file, and this export needs a folder.")
            self._files = to_safetensors.Target(target, is_folder=is_folder)
            self._files.check(args.overwrite)

    def write(self, source: Reader, metadata: dict[str, Any] | None = None) -> Report:
        args = self._args
        reader = Converted(source, self._selected(source.tree), args.dtype)
        # A single leaf needs a name in the other formats.
        name = root_of(args.only).rpartition("/")[2] or "value"
        tree = reader.tree if isinstance(reader.tree, dict | list | tuple) else {name: reader.tree}
        leaves, size = leaves_in(tree), total_size(arrays_in(tree).values())
        if not leaves:
            raise UsageError(f"That leaves nothing of {source.location} to write.")
        with progress("writing", size) as bar:
            if self._format == "safetensors":
                files = to_safetensors.write(reader, leaves, self._files, args.max_file_size, bar)
            elif self._format == "orbax":
                files = to_orbax.write(reader, tree, self._target, bar)
            else:
                manifest, pickled = self._manifest(source, reader, metadata or {})
                files = to_jaxckpt.write(
                    reader, manifest, pickled, self._target, args.overwrite, bar
                )
        shards = f" in {counted(len(files) - 1, 'file')}" * bool(args.max_file_size)
        count = counted(len(leaves), "leaf", "leaves")
        line = f"Wrote {files[-1]} ({self._format}): {count}, {size_text(size)}{shards}."
        output = {
            "path": str(files[-1]),
            "format": self._format,
            "leaves": len(leaves),
            "bytes": size,
            "files": list(map(str, files)),
        }
        return Report({"output": output}, [line])

    def _selected(self, tree: Any) -> Any:
        return select(tree, self._args.only, self._args.skip, self.rename)

    def _manifest(
        self, source: Reader, reader: Reader, metadata: dict[str, Any]
    ) -> tuple[Manifest, bytes | None]:
        step = names.step_of(self._target.name)
        if step is not None and source.step not in (None, step):
            note(
                f"This is step {source.step}, and under its new name a run resumes it as step "
                f"{step}."
            )
        # The pickle holds the classes of the whole tree, under its old names.
        is_whole = not (self._args.only or self._args.skip or self.rename)
        pickled = (
            source.pickled() if is_whole and not to_jaxckpt.is_one_file(self._target) else None
        )
        if pickled is None and isinstance(source, StepReader) and source.manifest.objects:
            note(
                "The pickled classes and objects are left out: only a whole checkpoint in a folder "
                "keeps them."
            )

        def without_object(_: str, leaf: Any) -> Any:
            return Opaque(leaf.description) if isinstance(leaf, Opaque) else leaf

        manifest = Manifest(
            token=names.new_token(),
            step=source.step if step is None else step,
            saved_at=time.time(),
            hosts=source.hosts,
            metrics=source.metrics,
            metadata=source.metadata | metadata | self._origin(source),
            best=source.manifest.best if isinstance(source, StepReader) else None,
            object_arrays=reader.object_arrays if pickled else [],
            tree=reader.tree if pickled else map_leaves(reader.tree, without_object),
        )
        return manifest, pickled

    def _origin(self, source: Reader) -> dict[str, Any]:
        """With this, a template is matched as leniently as against the other tool's own file."""
        if source.format_name != "jaxckpt":
            record = {"format": source.format_name, "path": str(source.location)}
        elif origin.is_converted(source.metadata):
            record = source.metadata[origin.ORIGIN]
        else:
            return {}
        optional = source.optional_names | origin.optional_names(source.metadata)
        carried = []
        if optional:
            marks = map_leaves(source.tree, lambda name, _: is_within(name, optional))
            carried = [name for name, mark in named_leaves(self._selected(marks)) if mark]
        return {origin.ORIGIN: record | {"optional_names": carried}}


def _is_folder(place: Location) -> bool:
    return bool(place.entries()) or (
        place.local_path is not None and os.path.isdir(place.local_path)
    )
