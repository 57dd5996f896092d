"""For hosts that cannot see a checkpoint's files: host 0 reads, and broadcasts over the devices."""

import base64
import dataclasses
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from jaxckpt.arrays import boxes
from jaxckpt.arrays.boxes import Box, box_shape, whole
from jaxckpt.arrays.lazy import Arrivals, LazyArray, Request, read
from jaxckpt.arrays.streaming import batches, in_parts
from jaxckpt.buffers import Array, allocate, as_array, as_bytes, new_array
from jaxckpt.cluster import Cluster
from jaxckpt.devices.collectives import broadcast
from jaxckpt.errors import HostError
from jaxckpt.format import values
from jaxckpt.format.checkpoint import Checkpoint
from jaxckpt.format.checksums import checksum
from jaxckpt.storage import Location

_PLAIN_FIELDS = ("step", "saved_at", "identity", "hosts")


@dataclasses.dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class _RelayedArray(LazyArray):
    relay: "Relay"
    number: int
    is_divisible: bool

    @property
    def origin(self) -> Hashable:
        return self.relay

    @property
    def reads_parts(self) -> bool:
        return self.is_divisible

    def read_many(self, requests: Sequence[Any], memory: int | None) -> Arrivals:
        wanted: dict[tuple[int, int], list[tuple[int, Box]]] = {}
        results, left = dict[int, Array](), [0] * len(requests)
        for number, (array, box) in enumerate(requests):
            box = box or whole(array.shape)
            for run, place in enumerate(self.relay.runs_of(array.number)):
                if array.nbytes and boxes.overlap(place, box) is not None:
                    wanted.setdefault((array.number, run), []).append((number, box))
                    left[number] += 1
            if not left[number]:
                yield number, new_array(box_shape(box), array.dtype)
        for key, place, data in self.relay.exchange(list(wanted)) or ():
            for number, box in wanted.get(key, ()):
                if number not in results:
                    results[number] = new_array(box_shape(box), data.dtype)
                boxes.copy_overlap(results[number], box, data, place)
                left[number] -= 1
                if not left[number]:
                    yield number, results.pop(number)


class Relay(Checkpoint):
    """Each read is a round of all hosts, so one that has read all it needs calls `serve_others`."""

    def __init__(self, cluster: Cluster, location: Location, source: Checkpoint | None) -> None:
        self._cluster = cluster
        self._source = source
        self._originals: list[LazyArray] = []
        self._arrays: list[LazyArray] = []
        self.runs_of = functools.cache(self._runs_of)
        told = cluster.from_host_0("describe the checkpoint", self._describe)
        super().__init__(
            location, told["format"], values.decode(told["tree"], self._decode_array), None
        )
        self.object_arrays = values.decode(told["object_arrays"], self._decode_array)
        self.metrics, self.metadata = values.decode(told["labels"])
        self.optional_names = set(told["optional_names"])
        vars(self).update({name: told[name] for name in _PLAIN_FIELDS})

    def pickled(self) -> bytes | None:
        def read() -> str | None:
            data = self._source and self._source.pickled()
            return base64.b64encode(data).decode() if data else None

        text = self._cluster.from_host_0("read the pickled objects", read)
        return text and base64.b64decode(text)

    def serve_others(self) -> None:
        while (arriving := self.exchange(None)) is not None:
            for _ in arriving:
                pass

    def exchange(
        self, runs: list[tuple[int, int]] | None
    ) -> Iterator[tuple[tuple[int, int], Box, Array]] | None:
        """Each run that any host wants, with its place. None once no host will want any more."""

        def join(lists: list[Any]) -> list[Any] | None:
            return (
                None
                if all(each is None for each in lists)
                else sorted({tuple(run) for each in lists for run in each or ()})
            )

        needed = self._cluster.together("say what it needs", lambda: runs, join)
        return None if needed is None else self._relayed([(array, run) for array, run in needed])

    def _runs_of(self, number: int) -> list[Box]:
        array = self._arrays[number]
        return [part.box or whole(array.shape) for part in in_parts(Request(array))]

    def _relayed(
        self, needed: list[tuple[int, int]]
    ) -> Iterator[tuple[tuple[int, int], Box, Array]]:
        requests = [Request(self._arrays[array], self.runs_of(array)[run]) for array, run in needed]
        keys = iter(needed)
        for batch in batches(requests):
            for (array, box), data in zip(batch, self._broadcast(batch), strict=True):
                yield next(keys), box or (), as_array(data, array.dtype, box_shape(box or ()))

    def _broadcast(self, batch: Sequence[Any]) -> list[Array]:
        data, parts = allocate(sum(request.nbytes for request in batch)), []
        rest = data
        for request in batch:
            parts.append(rest[: request.nbytes])
            rest = rest[request.nbytes :]

        def read_batch() -> str:
            for number, found in read(
                [Request(self._originals[each.number], box) for each, box in batch]
            ):
                parts[number][:] = as_bytes(found)
            return checksum(data)

        expected = self._cluster.from_host_0("read for the other hosts", read_batch)
        broadcast(data)
        if checksum(data) != expected:
            raise HostError(f"The bytes of {self.location} changed on their way from host 0.")
        return parts

    def _describe(self) -> dict[str, Any]:
        source = self._source
        assert source is not None

        def encode_array(array: LazyArray) -> list[Any]:
            self._originals.append(array)
            return ["array", [values.encode_array_type(array), array.reads_parts]]

        return {
            "format": source.format_name,
            "tree": values.encode(source.tree, encode_array),
            "object_arrays": values.encode(source.object_arrays, encode_array),
            "labels": values.encode([source.metrics, source.metadata]),
            "optional_names": list(source.optional_names),
            **{name: getattr(source, name) for name in _PLAIN_FIELDS},
        }

    def _decode_array(self, tag: str, body: Any) -> LazyArray:
        members = values.decode_array_type(body[0])
        self._arrays.append(
            _RelayedArray(*members, relay=self, number=len(self._arrays), is_divisible=body[1])
        )
        return self._arrays[-1]
