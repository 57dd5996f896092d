"""The interface for reading one checkpoint, ours or another tool's."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple, Self

from jaxckpt.buffers import MIB, Array
from jaxckpt.storage import Location
from jaxckpt.threads import IO_THREADS, as_finished
from jaxckpt.tree.regions import Region, region_index, volume
from jaxckpt.tree.stored import StoredArray

_BATCH_SIZE = 32 * MIB


class Request(NamedTuple):
    array: StoredArray
    region: Region | None = None
    """None is the whole array."""


def batches(requests: Sequence[Request]) -> Iterator[Sequence[Request]]:
    """Runs of requests that are worth one read. Only one that is larger by itself takes more."""
    start, size = 0, 0
    for number, (array, region) in enumerate(requests):
        more = array.nbytes if region is None else volume(region) * array.dtype.itemsize
        if size and size + more > _BATCH_SIZE:
            yield requests[start:number]
            start, size = number, 0
        size += more
    if requests:
        yield requests[start:]


class Reader(ABC):
    """An open checkpoint. Opening reads its description, and no array where the format allows."""

    def __init__(self, location: Location, format_name: str, tree: Any, step: int | None) -> None:
        self.location = location
        self.format_name = format_name
        self.tree = tree
        """A stored tree: see `jaxckpt.tree.stored`."""
        self.step = step
        self.saved_at: float | None = None
        self.metrics: dict[str, float] = {}
        self.metadata: dict[str, Any] = {}
        self.identity = ""
        """Differs between two saves to the same place, where the format can tell."""
        self.hosts = 1
        """How many processes the job that saved it had."""
        self.optional_names: set[str] = set()
        """Leaves and subtrees that a template need not have."""
        self.object_arrays: list[StoredArray] = []
        """The arrays that `pickled` refers to by number."""

    @abstractmethod
    def read(self, requests: Sequence[Request]) -> Generator[tuple[int, Array], None, None]:
        """Yields each request's number and its values, in any order.

        Every result is writable and shares its memory with nothing else.
        """

    def read_all(self, requests: Sequence[Request]) -> list[Array]:
        """The values of each request, in order."""
        arrived = dict(self.read(requests))
        return [arrived[number] for number in range(len(requests))]

    def pickled(self) -> bytes | None:
        """What a save with `allow_pickle` added."""
        return None

    def reads_rows_cheaply(self, request: Request) -> bool:
        """Whether a run of this array's rows costs less to read than a run of its columns."""
        return False

    def verify_rest(self) -> None:  # noqa: B027
        """Checks the stored bytes that belong to no leaf, such as headers."""

    def close(self) -> None:  # noqa: B027
        """Lets go of open files."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class WholeArrayReader(Reader):
    """For formats that can only be read a whole array at a time."""

    threads = IO_THREADS

    @abstractmethod
    def read_array(self, array: StoredArray) -> Array:
        """A new, writable array of that shape and dtype. Called from `threads` threads."""

    def read(self, requests: Sequence[Request]) -> Generator[tuple[int, Array], None, None]:
        numbers_of: dict[StoredArray, list[int]] = {}
        for number, request in enumerate(requests):
            numbers_of.setdefault(request.array, []).append(number)

        def read_parts(array: StoredArray) -> list[tuple[int, Array]]:
            values, numbers = self.read_array(array), numbers_of[array]
            if len(numbers) == 1 and requests[numbers[0]].region is None:
                return [(numbers[0], values)]
            return [(n, values[region_index(requests[n].region or ())].copy()) for n in numbers]

        for parts in as_finished(read_parts, list(numbers_of), self.threads):
            yield from parts
