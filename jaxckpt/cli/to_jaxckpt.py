"""Streams a checkpoint into our own format."""

import threading
from collections.abc import Iterator
from typing import Any

from jaxckpt.buffers import Array
from jaxckpt.cli.feed import Feed, Unread
from jaxckpt.cli.streaming import arrays_in, requests_for, streamed
from jaxckpt.cli.terminal import UsageError, already_exists
from jaxckpt.format import names, step_writer
from jaxckpt.format.layout import ArrayFile, spread, tensors_of
from jaxckpt.format.manifest import Manifest
from jaxckpt.format.reader import Reader
from jaxckpt.saving.single import is_taken
from jaxckpt.storage import Location
from jaxckpt.tree.stored import StoredArray


def is_one_file(target: Location) -> bool:
    return target.name.endswith(".safetensors")


def check_target(target: Location, overwrite: bool) -> None:
    one_file = is_one_file(target)
    if not one_file and not all(_is_ours(entry.name) for entry in target.entries()):
        raise UsageError(
            f"{target} holds other things than one checkpoint of jaxckpt's. Name a new folder, or "
            f"for a step of a run, one such as {target / names.step_folder(10)}."
        )
    if is_taken(target, one_file=one_file) and not overwrite:
        raise already_exists(target)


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
