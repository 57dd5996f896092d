"""For hosts that cannot see a checkpoint's files: host 0 reads, and broadcasts over the devices."""

import dataclasses
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxckpt.arrays import boxes
from jaxckpt.arrays.boxes import Box, box_shape, whole
from jaxckpt.arrays.joining import Joining
from jaxckpt.arrays.lazy import Arrivals, LazyArray, MemoryArray, Request, read, read_all
from jaxckpt.arrays.streaming import batches, in_parts
from jaxckpt.buffers import Array, allocate, as_array, as_bytes, new_array
from jaxckpt.cluster import Cluster
from jaxckpt.devices.collectives import broadcast
from jaxckpt.errors import HostError
from jaxckpt.format import values
from jaxckpt.format.checkpoint import Checkpoint
from jaxckpt.format.checksums import checksum
from jaxckpt.format.host_values import Blob, UnreadHostValues
from jaxckpt.format.scopes import Scope
from jaxckpt.restoring.places import was_sharded
from jaxckpt.storage import Location

_PLAIN_FIELDS = ("step", "saved_at", "identity", "hosts", "is_keyed")


@dataclasses.dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class _RelayedArray(LazyArray):
    relay: "Relay"
    number: int
    is_divisible: bool
    was_sharded: bool

    @property
    def origin(self) -> Hashable:
        return self.relay

    @property
    def reads_parts(self) -> bool:
        return self.is_divisible

    def read_many(self, requests: Sequence[Any], memory: int | None) -> Arrivals:
        wanted: dict[tuple[int, int], list[tuple[int, Box]]] = {}
        for number, (array, box) in enumerate(requests):
            box = box or whole(array.shape)
            if not requests[number].nbytes:
                yield number, new_array(box_shape(box), array.dtype)
                continue
            for run, place in enumerate(self.relay.runs_of(array.number)):
                if (common := boxes.overlap(place, box)) is not None:
                    wanted.setdefault((array.number, run), []).append((number, common))
        joining = Joining(requests, (number for each in wanted.values() for number, _ in each))
        for key, place, data in self.relay.exchange(list(wanted)) or ():
            for number, common in wanted.get(key, ()):
                joining.place_for(number, common)[...] = data[boxes.box_index(common, place)]
                yield from joining.finished()


class Relay(Checkpoint):
    """Each read is a round of all hosts, so one that has read all it needs calls `serve_others`."""

    def __init__(
        self, cluster: Cluster, location: Location, source: Checkpoint | None, allow_pickle: bool
    ) -> None:
        self._cluster = cluster
        self._originals: list[LazyArray] = []
        self._arrays: list[LazyArray] = []
        self.runs_of = functools.cache(self._runs_of)
        told = cluster.from_host_0(
            "describe the checkpoint", lambda: source and self._describe(source, allow_pickle)
        )
        super().__init__(location, told["format"], None, None)
        self.tree, self.object_arrays, self._pickle = values.decode(told["trees"], self._decode)
        self.metrics, self.metadata, self.provenance = values.decode(told["labels"])
        scopes = values.decode(told["scopes"], self._decode)
        self.scopes = [Scope.decoded(each, self.tree) for each in scopes]
        self.optional_names = set(told["optional_names"])
        vars(self).update({name: told[name] for name in _PLAIN_FIELDS})

    def pickled(self) -> bytes | None:
        return read_all([Request(self._pickle)])[0].tobytes() if self._pickle else None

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

    def _describe(self, source: Checkpoint, allow_pickle: bool) -> dict[str, Any]:
        data = source.pickled() if allow_pickle else None
        pickle = MemoryArray.of(np.frombuffer(data, np.uint8)) if data else None
        return {
            "format": source.format_name,
            "trees": values.encode([source.tree, source.object_arrays, pickle], self._encode),
            "scopes": values.encode([scope.encoded() for scope in source.scopes], self._encode),
            "labels": values.encode([source.metrics, source.metadata, source.provenance]),
            "optional_names": list(source.optional_names),
            **{name: getattr(source, name) for name in _PLAIN_FIELDS},
        }

    def _encode(self, value: Any) -> list[Any]:
        if isinstance(value, UnreadHostValues):
            return ["own", values.encode(value.all_with_blobs(), self._encode)]
        tag, array = (value.tag, value.array) if isinstance(value, Blob) else ("array", value)
        self._originals.append(array)
        return [tag, [values.encode_array_type(array), array.reads_parts, was_sharded(array)]]

    def _decode(self, tag: str, body: Any) -> Any:
        if tag == "own":
            trees = values.decode(body, self._decode)
            return UnreadHostValues(len(trees), trees.__getitem__, self.location, threads=1)
        members = values.decode_array_type(body[0])
        array = _RelayedArray(
            *members,
            relay=self,
            number=len(self._arrays),
            is_divisible=body[1],
            was_sharded=body[2],
        )
        self._arrays.append(array)
        return array if tag == "array" else Blob(tag, array)
