"""Reads lazy arrays in order, with only a few of them in memory."""

import contextlib
import operator
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import TypeAlias, TypeVar

from jaxckpt.arrays import boxes
from jaxckpt.arrays.lazy import LazyArray, Request, read_all
from jaxckpt.buffers import MIB, Array, Bytes, as_bytes
from jaxckpt.threads import one_ahead

Item = TypeVar("Item")

BATCH_SIZE = 32 * MIB
_RUN_SIZE = 4 * MIB

Progress: TypeAlias = Callable[[int], object]
"""Is told of each number of bytes that has gone by."""
Content: TypeAlias = Request | Array
"""Values that are still to be read, or that are at hand."""


def unwatched(size: int) -> None:
    """The `Progress` that no one looks at."""


def batches(
    items: Sequence[Item], size: int = BATCH_SIZE, sizes: Iterable[int] | None = None
) -> Iterator[Sequence[Item]]:
    """Runs of at most `size` bytes. Only an item that is larger by itself takes more.

    Without `sizes`, each item has its `nbytes`.
    """
    start, filled = 0, 0
    for number, more in enumerate(sizes or map(operator.attrgetter("nbytes"), items)):
        if filled and filled + more > size:
            yield items[start:number]
            start, filled = number, 0
        filled += more
    if items:
        yield items[start:]


def request_batches(
    items: Sequence[Item], requests: Sequence[Request], size: int
) -> Iterator[list[Item]]:
    """As `batches`, for items that each have a request. No read is split between two batches.

    The shards of one array often need the same compressed chunk, which each batch would fetch and
    decode anew. So they stay together, even if that makes a batch larger than `size`.
    """
    groups: list[list[int]] = []
    for number, request in enumerate(requests):
        if groups and _share_reads([requests[each] for each in groups[-1]], request):
            groups[-1].append(number)
        else:
            groups.append([number])
    sizes = [sum(requests[number].nbytes for number in group) for group in groups]
    for batch in batches(groups, size, sizes):
        yield [items[number] for group in batch for number in group]


def _share_reads(earlier: Sequence[Request], request: Request) -> bool:
    array = request.array
    if array is not earlier[0].array or array.reads_parts:
        return False
    *others, box = (each.box or boxes.whole(array.shape) for each in (*earlier, request))
    return array.read_cost([*others, box]) < array.read_cost(others) + array.read_cost([box])


def in_parts(request: Request, size: int = BATCH_SIZE) -> list[Request]:
    """Runs of its C order: several if it is larger than `size`, and a part can be read."""
    array, box = request
    if request.nbytes <= size or not array.reads_parts:
        return [request]
    runs = boxes.split(box or boxes.whole(array.shape), max(1, size // array.dtype.itemsize))
    return [Request(array, run) for run in runs]


def parts_of(arrays: Iterable[LazyArray]) -> list[Request]:
    return [part for array in arrays for part in in_parts(Request(array))]


@contextlib.contextmanager
def streamed(
    requests: Sequence[Request], progress: Progress = unwatched, size: int = BATCH_SIZE
) -> Iterator[Iterator[Array]]:
    """The values of each request, in order. It holds two batches, and no read outlasts the block.

    Another thread does the reading, which also lets an upload to a bucket take from this.
    """

    def in_order() -> Iterator[Array]:
        for ready in reading:
            ready.reverse()
            while ready:
                progress(ready[-1].nbytes)
                yield ready.pop()

    with contextlib.closing(one_ahead(read_all, list(batches(requests, size)))) as reading:
        yield in_order()


def bytes_in_order(
    contents: Iterable[Content], size: int = BATCH_SIZE
) -> Generator[tuple[int, Bytes], None, None]:
    """The bytes of each content in C order, a few MiB at a time, with that content's number."""
    sources = [_source(each, size) for each in contents]
    unread = [part for each in sources if isinstance(each, list) for part in each]
    with streamed(unread, size=size) as arriving:
        for number, source in enumerate(sources):
            for values in (
                (next(arriving) for _ in source) if isinstance(source, list) else [source]
            ):
                if values.nbytes <= _RUN_SIZE:
                    yield number, as_bytes(values)
                else:
                    yield from ((number, run) for run in _runs_of(values))


def _source(content: Content, size: int) -> Array | list[Request]:
    if not isinstance(content, Request):
        return content
    view = content.array.view(content.box)
    return in_parts(content, size) if view is None else view


def _runs_of(values: Array) -> Iterator[Bytes]:
    if values.flags.c_contiguous:
        data = as_bytes(values)
        return (data[start : start + _RUN_SIZE] for start in range(0, data.size, _RUN_SIZE))
    runs = boxes.split(boxes.whole(values.shape), max(1, _RUN_SIZE // values.itemsize))
    return (as_bytes(values[boxes.box_index(run)]) for run in runs)
