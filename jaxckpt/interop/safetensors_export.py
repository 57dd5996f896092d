"""Streams a checkpoint into one safetensors file, or a sharded set with its index."""

import contextlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxckpt.arrays.lazy import LazyArray, MemoryArray, Request
from jaxckpt.arrays.naming import summary
from jaxckpt.arrays.streaming import Progress, unwatched
from jaxckpt.buffers import Array
from jaxckpt.errors import CheckpointError, UnsupportedError
from jaxckpt.format import names
from jaxckpt.format.array_file import (
    LARGEST_HEADER,
    SAFETENSORS_DTYPES,
    ArrayFile,
    FileChunks,
    FilledFile,
    Keys,
    Tensor,
)
from jaxckpt.redaction import redact
from jaxckpt.storage import Location
from jaxckpt.storage.permissions import give_permissions, permissions_of
from jaxckpt.text import listing, shown
from jaxckpt.wording import option, worded

_ENDING = ".safetensors"


class ExportFiles:
    """Where an export goes. One file and a set under the same name replace each other."""

    def __init__(self, place: Location, *, is_folder: bool) -> None:
        self.file = place / f"model{_ENDING}" if is_folder else place
        self.folder = self.file.parent
        self.stem = self.file.name.removesuffix(_ENDING)
        self.index = self.folder / f"{self.stem}{_ENDING}.index.json"
        shard = rf"{re.escape(self.stem)}(-[0-9a-f]{{8}})?-\d{{5,}}-of-\d{{5,}}\{_ENDING}"
        self.existing = sorted(
            entry.name
            for entry in self.folder.entries()
            if entry.name == self.file.name
            or (
                self.file.name.endswith(_ENDING)
                and (entry.name == self.index.name or re.fullmatch(shard, entry.name))
            )
        )

    def last_existing(self) -> Location | None:
        return self.folder / self.existing[-1] if self.existing else None

    def shard_names(self, count: int) -> list[str]:
        """None of them is in use: the earlier export stays whole until the new index is there."""
        stem = self.stem
        while True:
            found = [f"{stem}-{n:05d}-of-{count:05d}{_ENDING}" for n in range(1, count + 1)]
            if set(found).isdisjoint(self.existing):
                return found
            stem = f"{self.stem}-{names.new_token()[:8]}"


def write(
    leaves: Mapping[str, Any],
    header: Mapping[str, str],
    target: ExportFiles,
    max_file_size: int | None,
    progress: Progress,
    note: Callable[[str], None],
    *,
    replace: bool,
) -> list[Location]:
    arrays, metadata = _contents(leaves, header, note)
    tensors, contents = _tensors(arrays), list(arrays.values())
    if max_file_size is None:
        files = {target.file.name: ArrayFile.of(tensors)}
    else:
        groups = _groups(tensors, max_file_size, metadata, note)
        files = dict(zip(target.shard_names(len(groups)), map(ArrayFile.of, groups), strict=True))
    replaced = set(target.existing if replace else ())
    # A set's files get new names, and so do those of a set that replaces one file.
    permissions = permissions_of(target.folder / min(replaced)) if replaced else None
    written: list[Location] = []
    target.folder.make_folder()
    try:
        for name, file in files.items():
            _publish(
                target.folder / name, file, contents, metadata, progress, replace=name in replaced
            )
            written.append(target.folder / name)
            if name not in replaced:
                give_permissions(written[-1], permissions)
        if max_file_size is not None:
            target.index.publish_bytes(_index(files), replace=target.index.name in replaced)
            written.append(target.index)
            if target.index.name not in replaced:
                give_permissions(target.index, permissions)
    except BaseException:
        with contextlib.suppress(CheckpointError):
            for shard in written if max_file_size is not None else ():
                shard.delete()
        raise
    for name in replaced - {each.name for each in written}:
        (target.folder / name).delete()
    return written


def write_arrays(arrays: Mapping[str, Array], file: Location, metadata: dict[str, str]) -> None:
    lazy = {name: MemoryArray.of(values) for name, values in arrays.items()}
    _publish(
        file, ArrayFile.of(_tensors(lazy)), list(lazy.values()), metadata, unwatched, replace=True
    )


def _tensors(arrays: Mapping[str, LazyArray]) -> list[Tensor]:
    keys = Keys()
    return [
        Tensor(keys.new(name), array.dtype, array.shape, array.nbytes, number)
        for number, (name, array) in enumerate(arrays.items())
    ]


def _contents(
    leaves: Mapping[str, Any], header: Mapping[str, str], note: Callable[[str], None]
) -> tuple[dict[str, LazyArray], dict[str, str]]:
    """Python numbers become arrays with no axes, and text goes into the file's metadata."""
    arrays: dict[str, LazyArray] = {}
    metadata, left_out = {}, []
    for name, leaf in leaves.items():
        if isinstance(leaf, LazyArray):
            if leaf.dtype.name not in SAFETENSORS_DTYPES:
                raise UnsupportedError(
                    f"{shown(name)} is {summary(leaf)}, a dtype that safetensors does not have. "
                    f"Leave it out with {option('skip')}, or take a part with {option('only')}."
                )
            arrays[name] = leaf
        elif isinstance(leaf, bool | float) or (isinstance(leaf, int) and leaf.bit_length() < 64):
            arrays[name] = MemoryArray.of(np.array(leaf))
        elif isinstance(leaf, str) and name != "format":
            metadata[name] = leaf
        else:
            left_out.append(name)
    if left_out:
        note(f"Left out, as safetensors cannot hold them: {listing(left_out)}.")
    if keys := [name for name, array in arrays.items() if array.key_impl]:
        note(f"PRNG keys are stored as their uint32 data: {listing(keys)}.")
    # Hugging Face's loaders ask for "format", and PyTorch's models refuse some others.
    texts = {"format": "pt", **redact(header), **metadata}
    if sum(len(name) + len(text) for name, text in texts.items()) > LARGEST_HEADER:
        longest = max(texts, key=lambda name: len(texts[name]))
        raise UnsupportedError(
            f"The text of this export, such as {shown(longest)}, does not fit into a safetensors "
            f"header of {LARGEST_HEADER:,} bytes. Store long text as arrays of uint8."
        )
    return arrays, {_utf8(k): _utf8(v) for k, v in texts.items()}


def _utf8(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _groups(
    tensors: list[Tensor], limit: int, metadata: dict[str, str], note: Callable[[str], None]
) -> list[list[Tensor]]:
    """No file is larger than `limit`, header and all, unless it holds only one tensor."""
    empty = len(ArrayFile.of([]).header_with(metadata, 8)) + 8
    groups: list[list[Tensor]] = [[]]
    filled, too_large = empty, []
    for tensor in tensors:
        entry = len(json.dumps([tensor.key, tensor.shape])) + 2 * len(str(limit)) + 50
        if groups[-1] and filled + entry + tensor.size > limit:
            groups.append([])
            filled = empty
        groups[-1].append(tensor)
        filled += entry + tensor.size
        if filled > limit:
            too_large.append(tensor.key)
    if too_large:
        name_of_limit = worded("max_file_size", cli="--max_file_size")
        note(
            f"Too large for {name_of_limit}, so each in a file of its own: {listing(too_large, 5)}."
        )
    return groups


def _publish(
    place: Location,
    file: ArrayFile,
    arrays: Sequence[LazyArray],
    metadata: dict[str, str],
    progress: Progress,
    *,
    replace: bool,
) -> None:
    header = file.header_with(metadata, 8)
    if len(header) > LARGEST_HEADER:
        raise UnsupportedError(
            f"These are too many leaves for one safetensors file. Pass {option('max_file_size')}."
        )
    filled = FilledFile(file, [Request(arrays[tensor.array]) for tensor in file.tensors])
    with FileChunks(header, lambda: filled.data(progress=progress)) as chunks:
        place.publish(chunks, len(header) + file.data_size, replace=replace)


def _index(files: Mapping[str, ArrayFile]) -> bytes:
    index = {
        "metadata": {"total_size": sum(file.data_size for file in files.values())},
        "weight_map": {tensor.key: name for name, file in files.items() for tensor in file.tensors},
    }
    return json.dumps(index, indent=2).encode() + b"\n"
