"""Finds which hosts may write each array: those that reach the folder, if their copies agree."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxckpt.arrays.placement import Placement, on_first_holders, on_host
from jaxckpt.cluster import Cluster
from jaxckpt.errors import CheckpointError, StorageError, UnsupportedError
from jaxckpt.format.attempt import LAG_SECS
from jaxckpt.saving.agreeing import Agreement
from jaxckpt.saving.describe import ArrayLeaf
from jaxckpt.saving.plan import fewer_writers
from jaxckpt.saving.probe import Trouble, why_not_shared
from jaxckpt.saving.scoping import Differences
from jaxckpt.text import listing
from jaxckpt.wording import worded

_SHORT_LAG_SECS = 1.0
"""Where host 0 can do without the others."""
_MOST_SAVES_BETWEEN_PROBES = 64


class Writers(NamedTuple):
    """The hosts that write one save."""

    placements: Sequence[Placement]
    """For each array."""
    all_reach_the_folder: bool
    """If not, only host 0 touches it."""


class _RefusedWrite(StorageError, UnsupportedError):
    """A host sees the folder, but has never written to it. That may be an outage, or for good."""


class Sharing:
    """Remembers whether all hosts write to the folder.

    A host that has never seen the folder probably has a disk of its own. But its mount may only be
    late, so the folder is probed again, ever more rarely, as each probe that fails costs a wait.
    Any other trouble is taken for an outage, so the next save probes the folder again.
    """

    def __init__(self, cluster: Cluster, gather: bool) -> None:
        self.outage: str | None = None
        """What kept a host from the folder at this save, if that may pass."""
        self._cluster = cluster
        self._gather = gather
        self._is_shared: bool | None = None
        """None if the next save must find out."""
        self._was_ever_shared = False
        self._saves_since_probe = 0
        self._saves_between_probes = 1

    def writers(self, agreement: Agreement, differences: Differences) -> Writers:
        leaves, shared = agreement.description.arrays, {}
        if self._cluster.count > 1 and not self._gather:
            shared = self._shared(agreement, differences)
        placements = [shared.get(number) or self._alone(leaf) for number, leaf in enumerate(leaves)]
        return Writers(placements, bool(self._is_shared))

    def probe_again(self) -> None:
        """On all hosts, after a failed write: one of them may have lost the folder."""
        self._is_shared = None

    def _alone(self, leaf: ArrayLeaf) -> Placement:
        if leaf.reach == "local":
            return leaf.placement
        if leaf.reach != "sharded":
            return on_host(self._cluster.index if leaf.reach == "own" else 0, leaf.placement.shards)
        if 0 not in leaf.placement.hosts:
            gather = worded("gather=True", runner="--gather")
            raise UnsupportedError(
                f"{gather} cannot bring {listing([leaf.name])} to host 0, which has no device "
                f"in its mesh. Use a folder that all hosts share, without {gather}."
            )
        return on_host(0, (1,) * len(leaf.array.shape))

    def _shared(self, agreement: Agreement, differences: Differences) -> dict[int, Placement]:
        description = agreement.description
        reaches = ("sharded", "replicated") if agreement.copies_match else ("sharded",)
        leaves = {n: leaf for n, leaf in enumerate(description.arrays) if leaf.reach in reaches}
        writers = fewer_writers(leaves)
        sharded = [leaf.name for leaf in description.with_reach("sharded")]
        others_would_write = (
            description.own
            or differences.found
            or any(placement.most_holders > 1 for placement in writers.values())
        )
        self._age_the_last_probe()
        if (sharded and not self._is_shared) or (others_would_write and self._is_shared is None):
            self._probe(agreement, sharded)
        if not self._is_shared:
            return {}
        # Pieces of copies that differ would add up to none of them. Pickled ones are not compared.
        unshared = differences.arrays | set(description.object_arrays)
        for number, leaf in leaves.items():
            if leaf.array in unshared:
                writers[number] = on_first_holders(writers[number], 1)
        return writers

    def _age_the_last_probe(self) -> None:
        """It counts saves and not seconds, so that all hosts probe at the same save."""
        if self._is_shared is not False:
            return
        self._saves_since_probe += 1
        if self._saves_since_probe >= self._saves_between_probes:
            self._is_shared, self._saves_since_probe = None, 0
            self._saves_between_probes = min(
                2 * self._saves_between_probes, _MOST_SAVES_BETWEEN_PROBES
            )

    def _probe(self, agreement: Agreement, sharded: list[str]) -> None:
        """It raises if a host cannot write its shards of the `sharded` arrays."""
        patience = min(LAG_SECS if sharded else _SHORT_LAG_SECS, self._cluster.timeout_secs / 2)
        trouble = why_not_shared(self._cluster, agreement.attempt, patience)
        self.outage = None
        if trouble is None:
            self._is_shared = self._was_ever_shared = True
            return
        if trouble.is_refusal or self._was_ever_shared:
            self._is_shared, self.outage = None, trouble.message
        else:
            self._is_shared = False
        if sharded:
            raise self._cannot_write_shards(trouble, sharded)

    def _cannot_write_shards(self, trouble: Trouble, sharded: list[str]) -> CheckpointError:
        message = f"Arrays are sharded across hosts ({listing(sharded, 3)}), but {trouble.message}"
        gather = worded("gather=True", runner="--gather")
        advice = f"Use a folder that all hosts share, or pass {gather}."
        error: CheckpointError
        if self._was_ever_shared:
            error = StorageError(message)
        elif trouble.is_refusal:
            error = _RefusedWrite(f"{message} {advice}")
        else:
            error = UnsupportedError(f"{message} {advice}")
        # Every host raises this from the same answer, so they are still in step.
        error.known_to_all_hosts = True  # type: ignore[union-attr]
        return error
