"""Streams a checkpoint into one safetensors file, or a sharded set with its index."""

import contextlib
import itertools
import json
import re
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxckpt.buffers import Array
from jaxckpt.cli.feed import Feed
from jaxckpt.cli.terminal import UsageError, already_exists, note
from jaxckpt.devices.fetch import HostArray
from jaxckpt.errors import CheckpointError
from jaxckpt.format import layout, names
from jaxckpt.format.layout import LARGEST_HEADER, ArrayFile, Tensor, tensors_of
from jaxckpt.format.reader import Reader
from jaxckpt.storage import Location
from jaxckpt.text import listing, shown
from jaxckpt.tree.arrays import summary
from jaxckpt.tree.stored import StoredArray

_ENDING = ".safetensors"


class Target:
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

    def check(self, overwrite: bool) -> None:
        if self.existing and not overwrite:
            raise already_exists(self.folder / self.existing[-1])

    def shard_names(self, count: int) -> list[str]:
        """None of them is in use: the earlier export stays whole until the new index is there."""
        stem = self.stem
        while True:
            found = [f"{stem}-{n:05d}-of-{count:05d}{_ENDING}" for n in range(1, count + 1)]
            if set(found).isdisjoint(self.existing):
                return found
            stem = f"{self.stem}-{names.new_token()[:8]}"


def write(
    reader: Reader, leaves: Mapping[str, Any], target: Target, max_file_size: int | None, bar: Any
) -> list[Location]:
    feed = Feed(reader, bar)
    tensors, metadata = _contents(reader, leaves, feed)
    if max_file_size is None:
        files = [ArrayFile(target.file.name, tensors)]
    else:
        groups = _groups(tensors, max_file_size, metadata)
        files = list(map(ArrayFile, target.shard_names(len(groups)), groups))
    written: list[Location] = []
    target.folder.make_folder()
    try:
        with feed.filling(files):
            for file in files:
                _publish(file, target.folder, metadata, replace=file.name in target.existing)
                written.append(target.folder / file.name)
        if max_file_size is not None:
            target.index.publish_bytes(_index(files), replace=target.index.name in target.existing)
            written.append(target.index)
    except BaseException:
        with contextlib.suppress(CheckpointError):
            for shard in written if max_file_size is not None else ():
                shard.delete()
        raise
    for name in set(target.existing) - {each.name for each in written}:
        (target.folder / name).delete()
    return written


def write_arrays(arrays: Mapping[str, Array], file: Location, metadata: dict[str, str]) -> None:
    tensors = tensors_of([(name, _at_hand(each)) for name, each in arrays.items()], cut=False)
    _publish(ArrayFile(file.name, tensors), file.parent, metadata, replace=True)


def _at_hand(values: Array) -> HostArray:
    return HostArray(StoredArray(values.shape, values.dtype), [(None, values)], False)


def _contents(
    reader: Reader, leaves: Mapping[str, Any], feed: Feed
) -> tuple[list[Tensor], dict[str, str]]:
    """Python numbers become arrays with no axes, and text goes into the file's metadata."""
    arrays: list[tuple[str, HostArray]] = []
    metadata, left_out = {}, []
    for name, leaf in leaves.items():
        if isinstance(leaf, StoredArray):
            if leaf.dtype.name not in layout.SAFETENSORS_DTYPES:
                raise UsageError(
                    f"{shown(name)} is {summary(leaf)}, a dtype that safetensors does not have. "
                    "Leave it out with --skip, or take a part with --only."
                )
            arrays.append((name, feed.unread(leaf)))
        elif isinstance(leaf, bool | float) or (isinstance(leaf, int) and leaf.bit_length() < 64):
            arrays.append((name, _at_hand(np.array(leaf))))
        elif isinstance(leaf, str) and name != "format":
            metadata[name] = leaf
        else:
            left_out.append(name)
    if left_out:
        note(f"Left out, as safetensors cannot hold them: {listing(left_out)}.")
    stored = [values.array for _, values in arrays if values.array.kind != "numpy"]
    if keys := [name for name, values in arrays if values.array.key_impl]:
        note(f"PRNG keys are stored as their uint32 data: {listing(keys)}.")
    carried = reader.metadata if reader.format_name == "safetensors" else {}
    # Hugging Face's loaders ask for "format", which says whose layout of weights this is.
    framework = "pt" if any(array.kind == "torch" for array in stored) else "flax"
    texts = {"format": framework} | {k: v for k, v in carried.items() if isinstance(v, str)}
    return tensors_of(arrays, cut=False), {
        _utf8(k): _utf8(v) for k, v in (texts | metadata).items()
    }


def _utf8(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _groups(tensors: list[Tensor], limit: int, metadata: dict[str, str]) -> list[list[Tensor]]:
    """No file is larger than `limit`, header and all, unless it holds only one tensor."""
    empty = len(_header(ArrayFile("", []), metadata)) + 8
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
        note(
            f"Too large for --max_file_size, so each in a file of its own: {listing(too_large, 5)}."
        )
    return groups


def _header(file: ArrayFile, metadata: dict[str, str]) -> bytes:
    text = file.header(metadata)[8:].rstrip(b" ")
    if len(text) > LARGEST_HEADER:
        raise UsageError(
            "These are too many leaves for one safetensors file. Pass --max_file_size."
        )
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def _publish(file: ArrayFile, folder: Location, metadata: dict[str, str], *, replace: bool) -> None:
    header = _header(file, metadata)
    data = itertools.chain.from_iterable(tensor.chunks() for tensor in file.tensors)
    (folder / file.name).publish(
        itertools.chain([header], data), len(header) + file.data_size, replace=replace
    )


def _index(files: Sequence[ArrayFile]) -> bytes:
    index = {
        "metadata": {"total_size": sum(file.data_size for file in files)},
        "weight_map": {tensor.key: file.name for file in files for tensor in file.tensors},
    }
    return json.dumps(index, indent=2).encode() + b"\n"
