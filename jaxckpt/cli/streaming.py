"""Reads a checkpoint's arrays in order, with only a few of them in memory."""

import contextlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jaxckpt.buffers import MIB, Array
from jaxckpt.format.reader import Reader, Request, batches
from jaxckpt.tree import regions
from jaxckpt.tree.flatten import named_leaves
from jaxckpt.tree.regions import Region, whole
from jaxckpt.tree.stored import StoredArray

_LARGEST_PART = 32 * MIB


def arrays_in(tree: Any) -> dict[str, StoredArray]:
    return {name: leaf for name, leaf in named_leaves(tree) if isinstance(leaf, StoredArray)}


def total_size(arrays: Iterable[StoredArray]) -> int:
    return sum(array.nbytes for array in arrays)


def parts_of(reader: Reader, array: StoredArray) -> Sequence[Region | None]:
    """Runs of the array in C order: several if it is large and its format can read a part."""
    if array.nbytes <= _LARGEST_PART or not reader.reads_rows_cheaply(Request(array)):
        return [None]
    return list(regions.split(whole(array.shape), max(1, _LARGEST_PART // array.dtype.itemsize)))


def requests_for(reader: Reader, arrays: Iterable[StoredArray]) -> list[Request]:
    return [Request(array, part) for array in arrays for part in parts_of(reader, array)]


def in_order(
    reader: Reader, requests: Sequence[Request], bar: Any = None
) -> Generator[Array, None, None]:
    """Yields the values of each request, and reads the next batch meanwhile.

    Another thread does the reading, which also lets an upload to a bucket take from this.
    """

    with ThreadPoolExecutor(1, "jaxckpt-read") as pool:
        reads = (pool.submit(reader.read_all, batch) for batch in batches(requests))
        ahead = next(reads, None)
        while ahead is not None:
            ready = ahead.result()
            ready.reverse()  # In place: the future holds this list, and must let go of each array.
            ahead = next(reads, None)
            while ready:
                if bar is not None:
                    bar.update(ready[-1].nbytes)
                yield ready.pop()


def streamed(
    reader: Reader, requests: Sequence[Request], bar: Any = None
) -> contextlib.AbstractContextManager[Iterator[Array]]:
    """`in_order` for `with`, so that no read outlasts its reader."""
    return contextlib.closing(in_order(reader, requests, bar))
