"""Finds which hosts may write each array: those that reach the folder, if their copies agree."""

import contextlib
import time
from collections.abc import Callable, Sequence

from jaxckpt.arrays.placement import Placement, on_first_holders, on_host
from jaxckpt.cluster import Cluster
from jaxckpt.devices.replicas import shard_digests
from jaxckpt.errors import CheckpointError, UnsupportedError
from jaxckpt.format import names
from jaxckpt.format.attempt import LAG_SECS, Attempt
from jaxckpt.format.checksums import checksum
from jaxckpt.format.grid import Grid
from jaxckpt.saving.checks import report_differences
from jaxckpt.saving.describe import ArrayLeaf, Description
from jaxckpt.saving.plan import fewer_writers
from jaxckpt.storage import Location
from jaxckpt.storage.base import temporary_name
from jaxckpt.text import listing

_SHORT_LAG_SECS = 1.0
"""Where host 0 can do without the others."""


class Sharing:
    def __init__(self, cluster: Cluster, gather: bool) -> None:
        self.all_can_write: bool | None = None
        """None until a save has needed to know."""
        self._cluster = cluster
        self._gather = gather
        self._reported: set[str] = set()

    def writers(
        self, description: Description, attempt: Attempt, copies_match: bool
    ) -> list[Placement]:
        """For each array. `copies_match` says that all hosts see the same replicated arrays."""
        leaves, shared = description.arrays, {}
        if self._cluster.count > 1 and not self._gather:
            shared = self._shared(description, attempt, ("sharded", "replicated" * copies_match))
        return [shared.get(number) or self._alone(leaf) for number, leaf in enumerate(leaves)]

    def _alone(self, leaf: ArrayLeaf) -> Placement:
        if leaf.reach == "local":
            return leaf.placement
        shards = (1,) * len(leaf.array.shape) if leaf.reach == "sharded" else leaf.placement.shards
        return on_host(self._cluster.index if leaf.reach == "own" else 0, shards)

    def _shared(
        self, description: Description, attempt: Attempt, reaches: Sequence[str]
    ) -> dict[int, Placement]:
        leaves = {n: leaf for n, leaf in enumerate(description.arrays) if leaf.reach in reaches}
        writers = fewer_writers(leaves)
        copied = {n: leaves[n] for n, placement in writers.items() if placement.most_holders > 1}
        sharded = [leaf.name for leaf in description.with_reach("sharded")]
        if (sharded and not self.all_can_write) or (
            self.all_can_write is None and (copied or description.own)
        ):
            self._probe(attempt, sharded)
        if not self.all_can_write:
            return {}
        for number in self._differing(copied):
            writers[number] = on_first_holders(writers[number], 1)
        return writers

    def _probe(self, attempt: Attempt, sharded: list[str]) -> None:
        cluster, marker = self._cluster, attempt.folder / names.probe_file(attempt.token)
        patience = min(LAG_SECS if sharded else _SHORT_LAG_SECS, cluster.timeout_secs / 2)

        def mark() -> None:
            attempt.begin()
            marker.write([b"\n"], 1)

        def judge(troubles: list[str | None]) -> bool:
            with contextlib.suppress(CheckpointError):
                marker.delete()
            for host, trouble in enumerate(troubles):
                if trouble and sharded:
                    raise UnsupportedError(
                        f"Arrays are sharded across hosts ({listing(sharded, 3)}), but host {host} "
                        f"cannot write to host 0's folder. {trouble} Use a folder that all hosts "
                        "share, or pass gather=True."
                    )
            return not any(troubles)

        cluster.from_host_0("mark the folder", mark)
        self.all_can_write = cluster.together(
            "try the folder", lambda: _trouble(marker, patience) if cluster.index else None, judge
        )

    def _differing(self, leaves: dict[int, ArrayLeaf]) -> list[int]:
        """At every save: pieces of copies that have drifted apart would add up to none of them."""
        digests: dict[int, dict[int, str]] = {}

        def digest_all() -> None:
            found = shard_digests([leaf.value for leaf in leaves.values()])
            for number, shards in zip(leaves, found, strict=True):
                grid = Grid(
                    leaves[number].array.shape,
                    leaves[number].placement,
                    (1,) * leaves[number].value.ndim,
                    0,
                )
                digests[number] = {next(grid.chunks_in(box)): each for box, each in shards.items()}

        def disputed(group_of: Callable[[int], str]) -> list[str]:
            def report() -> dict[str, str]:
                if not digests:
                    digest_all()
                joined: dict[str, list[str]] = {}
                for number, shards in digests.items():
                    for shard, digest in shards.items():
                        joined.setdefault(f"{group_of(number)} {shard}", []).append(digest)
                return {key: checksum("".join(each).encode()) for key, each in joined.items()}

            def judge(reports: list[dict[str, str]]) -> list[str]:
                first: dict[str, str] = {}
                pairs = (pair for report in reports for pair in report.items())
                return sorted(
                    {key.split()[0] for key, each in pairs if first.setdefault(key, each) != each}
                )

            return list(self._cluster.together("compare replicas", report, judge))

        # First by sharding, so that the messages do not grow with leaves times hosts.
        if not leaves or not disputed(lambda number: leaves[number].placement.digest):
            return []
        numbers = sorted(map(int, disputed(str)))
        if self._cluster.index == 0:
            new = [leaves[n] for n in numbers if leaves[n].name not in self._reported]
            self._reported.update(leaf.name for leaf in new)
            report_differences(new, "host")
        return numbers


def _trouble(marker: Location, patience: float) -> str | None:
    """Why this host cannot write beside host 0's marker; None if it can."""
    folder, deadline = marker.parent, time.monotonic() + patience
    try:
        while marker.size() is None:
            if time.monotonic() > deadline:
                return f"It does not see what host 0 writes to {folder.parent}."
            time.sleep(0.1)
            folder.parent.entries()  # Listing refreshes what NFS has cached.
            folder.entries()
        probe = folder / temporary_name()
        probe.write([b"\n"], 1)
        probe.delete()
    except CheckpointError as error:
        return str(error)
    return None
