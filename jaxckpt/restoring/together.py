"""Restores one chosen checkpoint on all hosts, also on those that cannot see its files."""

import base64
import contextlib
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

from jaxckpt.buffers import DEVICE_ALIGNMENT, Array, allocate, as_array, as_bytes
from jaxckpt.cluster import Cluster
from jaxckpt.devices.collectives import broadcast
from jaxckpt.errors import CheckpointError, HostError
from jaxckpt.format import values
from jaxckpt.format.checksums import checksum
from jaxckpt.format.reader import Reader, Request, batches
from jaxckpt.restoring.options import LoadOptions, Restored
from jaxckpt.restoring.restore import Restore
from jaxckpt.storage import Location
from jaxckpt.store.choosing import Choice
from jaxckpt.store.finding import open_choice
from jaxckpt.tree.regions import region_index
from jaxckpt.tree.stored import StoredArray

_PLAIN_FIELDS = ("step", "saved_at", "identity", "hosts")


def restore_together(
    cluster: Cluster, path: Location, choice: Choice, like: Any, options: LoadOptions
) -> tuple[Restored, str]:
    """Also returns the identity of the checkpoint that was read."""
    with contextlib.ExitStack() as cleanup:
        opened: list[Reader] = []

        def try_to_open() -> str | None:
            try:
                reader = open_choice(path, choice, allow_pickle=options.allow_pickle)
            except CheckpointError:
                if cluster.index == 0:
                    raise
                return None
            opened.append(cleanup.enter_context(reader))
            return reader.identity

        all_see_it = cluster.together(
            "open the checkpoint", try_to_open, lambda seen: len(set(seen)) == 1
        )
        reader = opened[0] if all_see_it else _Relay(cluster, choice.under(path), opened)
        stages: list[Any] = []
        # The template is checked everywhere before any host spends time on reading.
        cluster.together(
            "match its template",
            lambda: stages.append(Restore(reader, like, options, collective=cluster.count > 1)),
        )
        cluster.together("read the checkpoint", stages[0].read)
        cluster.together("finish the restore", lambda: stages.append(stages[0].finish()))
        return stages[1], reader.identity


class _Relay(Reader):
    """Host 0 reads, and broadcasts over the devices. All hosts must read at the same time."""

    def __init__(self, cluster: Cluster, location: Location, opened: list[Reader]) -> None:
        self._cluster = cluster
        self._source = opened[0] if cluster.index == 0 else None
        self._originals: list[StoredArray] = []
        self._arrays: list[StoredArray] = []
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

    def read(self, requests: Sequence[Request]) -> Generator[tuple[int, Array], None, None]:
        wanted: dict[int, list[int]] = {}
        for number, request in enumerate(requests):
            wanted.setdefault(request.array.source, []).append(number)
        needed = self._cluster.together(
            "say what it needs", lambda: list(wanted), lambda lists: sorted(set().union(*lists))
        )
        for batch in batches([Request(self._arrays[index]) for index in needed]):
            arrays = [request.array for request in batch]
            for array, whole in zip(arrays, self._relay(arrays), strict=True):
                for number in wanted.get(array.source, ()):
                    yield number, _own_copy(whole[region_index(requests[number].region or ())])

    def _relay(self, arrays: list[StoredArray]) -> list[Array]:
        ends = np.cumsum([array.nbytes for array in arrays])
        data = allocate(int(ends[-1]))
        parts = [data[end - array.nbytes : end] for array, end in zip(arrays, ends, strict=True)]

        def read() -> str:
            assert self._source is not None
            for number, read in self._source.read(
                [Request(self._originals[array.source]) for array in arrays]
            ):
                parts[number][:] = as_bytes(read)
            return checksum(data)

        expected = self._cluster.from_host_0("read for the other hosts", read)
        broadcast(data)
        if checksum(data) != expected:
            raise HostError(f"The bytes of {self.location} changed on their way from host 0.")
        return [
            as_array(part, each.dtype, each.shape) for part, each in zip(parts, arrays, strict=True)
        ]

    def _describe(self) -> dict[str, Any]:
        source = self._source
        assert source is not None

        def encode_array(array: StoredArray) -> dict[str, Any]:
            self._originals.append(array)
            return values.encode_array_type(array)

        return {
            "format": source.format_name,
            "tree": values.encode(source.tree, encode_array),
            "object_arrays": values.encode(source.object_arrays, encode_array),
            "labels": values.encode([source.metrics, source.metadata]),
            "optional_names": list(source.optional_names),
            **{name: getattr(source, name) for name in _PLAIN_FIELDS},
        }

    def _decode_array(self, encoded: dict[str, Any]) -> StoredArray:
        array = values.decode_array_type(encoded)
        array.source = len(self._arrays)
        self._arrays.append(array)
        return array


def _own_copy(view: Array) -> Array:
    copy = as_array(allocate(view.nbytes, alignment=DEVICE_ALIGNMENT), view.dtype, view.shape)
    copy[...] = view
    return copy
