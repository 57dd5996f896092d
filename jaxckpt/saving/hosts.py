"""What hosts tell each other during a save."""

import base64
import itertools
import json
from typing import Any

import jax
import numpy as np

from jaxckpt.buffers import as_array
from jaxckpt.cluster import Cluster
from jaxckpt.devices import collectives
from jaxckpt.devices.fetch import HostArray, fetch
from jaxckpt.errors import HostError, UnsupportedError
from jaxckpt.format import values
from jaxckpt.format.checksums import checksum
from jaxckpt.limits import MAX_PER_HOST_BYTES
from jaxckpt.saving.draft import Draft, report_differences
from jaxckpt.text import listing
from jaxckpt.tree.flatten import Flat, join
from jaxckpt.tree.stored import SCALAR_TYPES, StoredArray

_SMALL_ARRAY = 4096
_MOST_COMPARED = 1000


def explain_different_trees(cluster: Cluster, draft: Draft, other: int) -> None:
    """Raises on all hosts. Only the two that are compared send their long lists of leaves."""

    def compare(outlines: list[Any]) -> None:
        ours, theirs = set(outlines[0]), set(outlines[other])
        raise HostError(
            f"The hosts passed different trees, so nothing was saved. Only on host 0: "
            f"{listing(sorted(ours - theirs)) or 'nothing'}. Only on host {other}: "
            f"{listing(sorted(theirs - ours)) or 'nothing, but in another order'}. "
            "State that differs between hosts belongs in a PerHost."
        )

    cluster.together(
        "compare trees", lambda: cluster.index in (0, other) and draft.outline(), compare
    )


def compare_small_leaves(cluster: Cluster, draft: Draft) -> None:
    """Finds keys and data positions that differ between hosts but are not in a `PerHost`."""
    small = [each for each in draft.arrays if each.array.nbytes <= _SMALL_ARRAY]
    small = sorted(small, key=lambda each: (not each.array.key_impl, each.array.nbytes, each.name))[
        :_MOST_COMPARED
    ]
    scalars = sorted(name for name, leaf in draft.leaves.items() if type(leaf) in SCALAR_TYPES)
    scalars = scalars[:_MOST_COMPARED]

    def checksums() -> dict[str, str]:
        held = [
            each
            for each in small
            if each.replicated or getattr(each.value, "is_fully_addressable", True)
        ]
        data = {each.name: host.tobytes() for each, host in zip(held, fetch(held), strict=True)}
        data |= {name: json.dumps(values.encode(draft.leaves[name])).encode() for name in scalars}
        return {name: checksum(each)[:8] for name, each in data.items()}

    def compare(reports: list[dict[str, str]]) -> None:
        differing = {
            name
            for name, own in reports[0].items()
            if any(r.get(name, own) != own for r in reports)
        }
        arrays = [each for each in small if each.name in differing]
        report_differences(arrays, "host", [name for name in scalars if name in differing])

    cluster.together("compare small leaves", checksums, compare)


def collect_per_host(cluster: Cluster, draft: Draft) -> list[tuple[str, HostArray]]:
    """On host 0, adds the other hosts' values to the draft's tree, and returns their arrays."""
    received: list[tuple[str, HostArray]] = []

    def pack() -> dict[str, Any] | None:
        if sum(each.array.nbytes for each in draft.own_arrays) > MAX_PER_HOST_BYTES:
            raise UnsupportedError(
                f"The PerHost values take over {MAX_PER_HOST_BYTES >> 20} MiB on one host. "
                "Make large ones a global array that is sharded across the hosts."
            )
        if cluster.index == 0:
            return None
        fetched = {each.array: each for each in fetch(draft.own_arrays)}

        def encode_array(array: StoredArray) -> dict[str, Any]:
            data = base64.b64encode(fetched[array].tobytes()).decode()
            return {**values.encode_array_type(array), "data": data}

        return {name: values.encode(own[0], encode_array) for name, own in draft.per_host.items()}

    def decode_array(encoded: dict[str, Any]) -> StoredArray:
        array = values.decode_array_type(encoded)
        data = np.frombuffer(base64.b64decode(encoded["data"]), np.uint8)
        array.source = HostArray(array, [(None, as_array(data, array.dtype, array.shape))], False)
        return array

    def unpack(packed: list[Any]) -> None:
        for host, (name, collected) in itertools.product(
            range(1, len(packed)), draft.per_host.items()
        ):
            collected.append(values.decode(packed[host][name], decode_array))
            leaves = Flat(collected[-1], join(name, host)).leaves
            received.extend(
                (leaf.name, leaf.value.source)
                for leaf in leaves
                if isinstance(leaf.value, StoredArray)
            )

    cluster.together("send its PerHost values", pack, unpack)
    return received


def gather_sharded(cluster: Cluster, draft: Draft) -> list[tuple[str, HostArray]]:
    """Brings each sharded array to host 0. The devices hold one whole array at a time."""
    gathered = []
    for each in draft.sharded:
        everywhere = jax.block_until_ready(collectives.replicate(each.value))
        if cluster.index == 0:
            # On CPU this is a view of one device's copy, which no step can donate.
            whole = np.asarray(everywhere.addressable_data(0)).view(each.array.dtype)
            gathered.append((each.name, HostArray(each.array, [(None, whole)], borrowed=False)))
        del everywhere
    return gathered
