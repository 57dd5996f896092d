"""Streams a checkpoint into our own format."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from jaxckpt.buffers import Array, Bytes
from jaxckpt.cli.streaming import arrays_in, requests_for, streamed
from jaxckpt.cli.terminal import UsageError
from jaxckpt.devices.fetch import HostArray
from jaxckpt.errors import ConflictError
from jaxckpt.format import names, step_writer
from jaxckpt.format.layout import ArrayFile, spread, tensors_of
from jaxckpt.format.manifest import Manifest
from jaxckpt.format.reader import Reader
from jaxckpt.storage import Location
from jaxckpt.tree.regions import Region
from jaxckpt.tree.stored import StoredArray


class Unread(HostArray):
    """An array whose values arrive only when a writer asks for its bytes."""

    arriving: Callable[[], Iterator[Array]]

    @classmethod
    def of(cls, array: StoredArray, arriving: Callable[[], Iterator[Array]]) -> "Unread":
        unread = cls(array, (), False)
        unread.arriving = arriving
        return unread

    def chunks(self, region: Region | None = None) -> Iterator[Bytes]:
        for part in self.arriving():
            yield from HostArray(self.array, [(None, part)], False).chunks()


class Feed:
    """Gives the tensors of files their values. Files must be written in the order given."""

    def __init__(self, reader: Reader, bar: Any) -> None:
        self._reader = reader
        self._bar = bar
        self._parts: Iterator[Array] = iter(())

    def unread(self, array: StoredArray) -> Unread:
        def arriving() -> Iterator[Array]:
            for _ in requests_for(self._reader, [array]):
                yield next(self._parts)

        return Unread.of(array, arriving)

    @contextlib.contextmanager
    def filling(self, files: list[ArrayFile]) -> Iterator[None]:
        values = (tensor.values for file in files for tensor in file.tensors)
        arrays = [each.array for each in values if isinstance(each, Unread)]
        with streamed(self._reader, requests_for(self._reader, arrays), self._bar) as self._parts:
            yield


def is_one_file(target: Location) -> bool:
    return target.name.endswith(".safetensors")


def check_target(target: Location, overwrite: bool) -> None:
    entries = target.entries()
    if is_one_file(target):
        if entries:
            raise UsageError(f"{target} is a folder, and a checkpoint of this name is a file.")
    elif target.size() is not None:
        raise UsageError(f"{target} is a file, and a checkpoint of this name is a folder.")
    elif not all(_is_ours(entry.name) for entry in entries):
        raise UsageError(
            f"{target} holds other things than one checkpoint of jaxckpt's. Name a new folder, or "
            f"for a step of a run, one such as {target / names.step_folder(10)}."
        )
    if (
        not overwrite
        and (target if is_one_file(target) else target / names.MANIFEST).size() is not None
    ):
        raise ConflictError(f"{target} already exists. To replace it, pass --overwrite.")


def _is_ours(name: str) -> bool:
    return name == names.MANIFEST or names.is_payload(name) or bool(names.SET_ASIDE.fullmatch(name))


def write(
    reader: Reader,
    manifest: Manifest,
    pickled: bytes | None,
    target: Location,
    overwrite: bool,
    bar: Any,
) -> list[Location]:
    """`manifest` holds the reader's arrays, and gets their new places."""
    arrays = list(arrays_in(manifest.tree).items())
    arrays += [(f"__objects__/{n}", array) for n, array in enumerate(manifest.object_arrays)]
    if is_one_file(target):
        _write_one_file(reader, manifest, arrays, target, overwrite, bar)
        return [target]
    feed = Feed(reader, bar)
    tensors = tensors_of([(name, feed.unread(array)) for name, array in arrays], cut=False)
    groups = enumerate(spread(tensors))
    files = [ArrayFile(names.arrays_file(manifest.token, n), group) for n, group in groups]
    attempt = step_writer.Attempt(target, manifest)
    with attempt.undone_on_failure():
        with feed.filling(files):
            for file in files:
                attempt.write([file], None)
        attempt.write([], pickled)
        attempt.commit_outside_a_run(overwrite=overwrite)
    return [target]


def _write_one_file(
    reader: Reader,
    manifest: Manifest,
    arrays: list[tuple[str, StoredArray]],
    target: Location,
    overwrite: bool,
    bar: Any,
) -> None:
    """The header holds the checksums, so each array is read twice, the first time in any order."""
    turn = threading.Lock()
    bar.total *= 2

    def unread(array: StoredArray) -> Unread:
        def arriving() -> Iterator[Array]:
            for request in requests_for(reader, [array]):
                with turn, streamed(reader, [request], bar) as parts:
                    values = next(parts)
                yield values

        return Unread.of(array, arriving)

    target.parent.make_folder()
    unread_arrays = [(name, unread(array)) for name, array in arrays]
    step_writer.write_one_file(target, manifest, unread_arrays, replace=overwrite)
