"""Writes a tree or an open checkpoint, in our format or another, a few arrays at a time."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from jaxckpt.arrays.dtypes import float_dtype
from jaxckpt.arrays.lazy import LazyArray
from jaxckpt.arrays.streaming import Progress, unwatched
from jaxckpt.buffers import MIB
from jaxckpt.errors import ConflictError, MismatchError
from jaxckpt.format import names, origin
from jaxckpt.format.checkpoint import Checkpoint, TreeInHand
from jaxckpt.format.scopes import carried_over
from jaxckpt.interop import orbax_export, safetensors_export
from jaxckpt.policy import check_count
from jaxckpt.redaction import redact
from jaxckpt.saving.describe import Description, describe_stored, in_hand
from jaxckpt.saving.destinations import Single
from jaxckpt.saving.labels import Labels
from jaxckpt.saving.pipeline import save_alone
from jaxckpt.storage import Location, Path, StorageName, locate
from jaxckpt.text import parse_size, shown
from jaxckpt.transforms.cast import with_floats_as
from jaxckpt.transforms.rename import Rename
from jaxckpt.transforms.select import leaves_in, selected, selected_provenance
from jaxckpt.tree.flatten import map_leaves, named_leaves
from jaxckpt.tree.keys import BOXED
from jaxckpt.tree.patterns import is_within, root_of
from jaxckpt.wording import to_replace_it

logger = logging.getLogger("jaxckpt")

Format: TypeAlias = Literal["jaxckpt", "orbax", "safetensors"]

OTHER_ENDINGS = (".npz", ".pt", ".pth", ".pkl", ".pickle", ".msgpack", ".h5")
_WORKING_MEMORY = 128 * MIB


def export(
    path: Path,
    tree: Any,
    *,
    separator: str = "/",
    to: Format = "safetensors",
    only: str | None = None,
    skip: str | Sequence[str] = (),
    rename: Rename | None = None,
    dtype: Any = None,
    max_file_size: int | str | None = None,
    metadata: Mapping[str, str] | None = None,
    nnx: bool = False,
    overwrite: bool = False,
    storage: StorageName = "auto",
) -> None:
    """Writes a tree for other tools, a few arrays at a time, from the calling process alone.

    Args:
        path: A file if the name ends in ".safetensors". Else, or with a trailing slash, a
            folder for "model.safetensors".
        tree: Any state that `save` takes. Its arrays may be lazy.
        separator: Between the keys of a name. "." gives PyTorch's names.
        to: The format: "safetensors", "orbax" or "jaxckpt".
        only: The one subtree to write.
        skip: Subtrees to leave out, named as for `load`.
        rename: As for `load`. It applies first.
        dtype: For the floating-point arrays, such as "bfloat16".
        max_file_size: Write a sharded set with its index. Bytes, or text such as "5GB".
        metadata: Text for the file's header, in which "format" is "pt" unless it is given.
        nnx: For Orbax: store each array as an NNX variable.
        overwrite: Replace an export that is there.
        storage: The back end, if not the one that the path implies.

    Raises:
        ConflictError: There is an export already, and `overwrite` is not set.
        MismatchError: The options leave nothing, give two leaves one name, or overflow a value.
        StorageError: The write failed.

    Example:
        >>> import jaxckpt, numpy as np
        >>> jaxckpt.export("for_torch", {"head": {"weight": np.ones((3, 2))}}, separator=".")
        >>> list(jaxckpt.load("for_torch/model.safetensors"))
        ['head.weight']
    """
    target = locate(path, storage)
    if isinstance(tree, str | os.PathLike):
        raise TypeError(f'export takes a tree, such as load({str(tree)!r}, arrays="lazy").')
    if to not in get_args(Format):
        raise ValueError(f'to must be "safetensors", "orbax" or "jaxckpt", not {to!r}.')
    has_slash = isinstance(path, str | os.PathLike) and os.fsdecode(path).endswith("/")
    if target.name.endswith(OTHER_ENDINGS) and not has_slash:
        raise ValueError(f"{target.name} looks like a format that jaxckpt does not write.")
    if not all(isinstance(text, str) for pair in (metadata or {}).items() for text in pair):
        raise TypeError(f"A header holds only text, so metadata cannot be {metadata!r:.200}.")
    size = parse_size(max_file_size) if isinstance(max_file_size, str) else max_file_size
    if size is not None:
        check_count("max_file_size", size, 1)
    job = Export(
        target=target,
        format=to,
        is_folder=has_slash or not target.name.endswith(".safetensors"),
        only=only,
        skip=[skip] if isinstance(skip, str) else skip,
        rename=rename,
        dtype=None if dtype is None else float_dtype(dtype),
        max_file_size=size,
        overwrite=overwrite,
        separator=separator,
        header=metadata or {},
        nnx=nnx,
    )
    if misplaced := job.misplaced_option():
        raise ValueError("{} is only for to={!r}.".format(*misplaced))
    if (existing := job.would_replace()) and not overwrite:
        raise ConflictError(f"{existing} already exists. {to_replace_it()}")
    job.write(job.part_of(in_hand(tree)), {}, unwatched, logger.warning)


class Part(NamedTuple):
    """What is to be written of a checkpoint."""

    source: Checkpoint
    tree: Any
    named: Any
    """The same, but a single leaf has a name, as the other formats need."""
    size: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Export:
    target: Location
    format: Format
    is_folder: bool
    """The target was named as one."""
    only: str | None
    skip: Sequence[str]
    rename: Rename | None
    dtype: np.dtype[Any] | None
    max_file_size: int | None
    overwrite: bool
    separator: str
    header: Mapping[str, str]
    nnx: bool

    @property
    def is_one_file(self) -> bool:
        return self.target.name.endswith(".safetensors") and not self.is_folder

    def misplaced_option(self) -> tuple[str, Format] | None:
        """One that was given, and the other format that it is for."""
        options: list[tuple[str, object, Format]] = [
            ("max_file_size", self.max_file_size, "safetensors"),
            ("separator", self.separator != "/", "safetensors"),
            ("metadata", self.header, "safetensors"),
            ("nnx", self.nnx, "orbax"),
        ]
        return next(
            ((name, to) for name, given, to in options if given and to != self.format), None
        )

    def would_replace(self) -> Location | None:
        """It raises if the target cannot take this export, so call it before any long work."""
        if self.is_folder and self.target.size() is not None:
            raise _needs_a_folder(self.target)
        if self.format == "safetensors":
            return self._safetensors_target().last_existing()
        if self.format == "orbax":
            return self.target if orbax_export.is_taken(self.target) else None
        single = self._single()
        if not single.is_one_file and not all(
            names.is_ours(each.name) for each in self.target.entries()
        ):
            raise ConflictError(
                f"{self.target} holds other things than one checkpoint of jaxckpt's. Name a new "
                f"folder, or for a step of a run, one such as "
                f"{self.target / names.step_folder(10)}."
            )
        return self.target if single.is_taken() else None

    def part_of(self, source: Checkpoint) -> Part:
        tree = with_floats_as(self._selected(source.tree), self.dtype)
        name = root_of(self.only).rpartition("/")[2] or "value"
        named = tree if isinstance(tree, dict | list | tuple) else {name: tree}
        if not (leaves := leaves_in(named).values()):
            raise MismatchError(f"That leaves nothing of {source.location} to write.")
        return Part(
            source, tree, named, sum(each.nbytes for each in leaves if isinstance(each, LazyArray))
        )

    def write(
        self,
        part: Part,
        metadata: Mapping[str, Any],
        progress: Progress,
        note: Callable[[str], None],
    ) -> list[Location]:
        """Returns the files or folders, of which the last is the one to open."""
        if self.format == "safetensors":
            carried = part.source.metadata if part.source.format_name == "safetensors" else {}
            return safetensors_export.write(
                self.written_leaves(part),
                {**{k: v for k, v in carried.items() if isinstance(v, str)}, **self.header},
                self._safetensors_target(),
                self.max_file_size,
                progress,
                note,
                replace=self.overwrite,
            )
        if self.format == "orbax":
            tree = self._written_tree(part)
            orbax_export.write(
                part.source.format_name, tree, self.target, progress, note, replace=self.overwrite
            )
        else:
            self._write_our_own(part, metadata, progress, note)
        return [self.target]

    def written_leaves(self, part: Part) -> dict[str, Any]:
        """By the names that they get."""
        leaves = leaves_in(self._written_tree(part))
        taken: dict[str, str] = {}
        for name in leaves:
            if (first := taken.setdefault(name.replace("/", self.separator), name)) != name:
                raise MismatchError(
                    f"With the separator {self.separator!r}, {shown(first)} and {shown(name)} "
                    "would have one name."
                )
        return {new: leaves[old] for new, old in taken.items()}

    def _written_tree(self, part: Part) -> Any:
        tree = part.tree if self.format == "jaxckpt" else part.named
        return map_leaves(tree, _as_variable) if self.nnx else tree

    def _write_our_own(
        self,
        part: Part,
        metadata: Mapping[str, Any],
        progress: Progress,
        note: Callable[[str], None],
    ) -> None:
        source, single, step = part.source, self._single(), names.step_of(self.target.name)
        if step is not None and source.step not in (None, step):
            note(
                f"This is step {source.step}, and under its new name a run resumes it as "
                f"step {step}."
            )
        # The pickle holds the classes of the whole tree, under its old names.
        is_whole = not (self.only or self.skip or self.rename)
        pickled = source.pickled() if is_whole and not single.is_one_file else None
        if pickled is None and source.has_pickle:
            note(
                "The pickled classes and objects are left out: only a whole checkpoint in a folder "
                "keeps them."
            )
        cast = functools.partial(with_floats_as, dtype=self.dtype)
        scopes = carried_over(source.scopes, source.tree, self._selected, cast)
        provenance = selected_provenance(source.tree, source.provenance, self.only, self.rename)

        def describe() -> Description:
            arrays = source.object_arrays if pickled else []
            description = describe_stored(part.tree, arrays, pickled, source.is_keyed, scopes)
            return dataclasses.replace(description, provenance=provenance)

        save_alone(
            single,
            describe,
            Labels(
                source.hosts,
                source.metrics,
                {**redact({**source.metadata, **metadata}), **self._origin(source)},
                source.best,
            ),
            source.step if step is None else step,
            _WORKING_MEMORY,
            # One file takes two passes.
            (lambda size: progress(size // 2)) if single.is_one_file else progress,
        )

    def _single(self) -> Single:
        return Single(self.target, self.overwrite, self.is_one_file, is_conversion=True)

    def _safetensors_target(self) -> safetensors_export.ExportFiles:
        target, path = self.target, self.target.local_path
        is_set = self.max_file_size is not None and not target.name.endswith(".safetensors")
        is_folder = (
            self.is_folder or is_set or bool(target.entries() or (path and os.path.isdir(path)))
        )
        if is_folder and target.size() is not None:
            raise _needs_a_folder(target)
        return safetensors_export.ExportFiles(target, is_folder=is_folder)

    def _selected(self, tree: Any) -> Any:
        return selected(tree, self.only, self.skip, self.rename)

    def _origin(self, source: Checkpoint) -> dict[str, Any]:
        """With this, a template is matched as leniently as against the other tool's own file."""
        if source.format_name != "jaxckpt" and not isinstance(source, TreeInHand):
            record = {"format": source.format_name, "path": str(source.location)}
        elif origin.is_converted(source.metadata):
            record = source.metadata[origin.ORIGIN]
        else:
            return {}
        carried = []
        if optional := source.names_needing_no_template():
            marks = map_leaves(source.tree, lambda name, _: is_within(name, optional))
            carried = [name for name, mark in named_leaves(self._selected(marks)) if mark]
        return {origin.ORIGIN: record | {"optional_names": carried}}


def _needs_a_folder(target: Location) -> ConflictError:
    return ConflictError(f"{target} is a file, and this export needs a folder.")


def _as_variable(name: str, leaf: Any) -> Any:
    is_bare = isinstance(leaf, LazyArray) and name.rpartition("/")[2] != BOXED
    return {BOXED: leaf} if is_bare else leaf
