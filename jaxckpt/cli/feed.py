"""Feeds a reader's arrays to a writer of files, a few at a time."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from jaxckpt.buffers import Array, Bytes
from jaxckpt.cli.streaming import requests_for, streamed
from jaxckpt.devices.fetch import HostArray
from jaxckpt.format.layout import ArrayFile
from jaxckpt.format.reader import Reader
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
