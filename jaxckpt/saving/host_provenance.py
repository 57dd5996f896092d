"""Compares a state's static values with those of other hosts, and of a saved checkpoint."""

from typing import Any

from jaxckpt.cluster import Cluster
from jaxckpt.format import values
from jaxckpt.format.checkpoint import Checkpoint
from jaxckpt.format.checksums import checksum
from jaxckpt.tree.provenance import Provenance
from jaxckpt.tree.static_values import different_fields, is_mode


def digest_of(provenance: dict[str, Any]) -> str:
    return checksum(ascii(provenance).encode())


def changed_statics(saved: Checkpoint, provenance: dict[str, Any], overwrites: bool) -> list[str]:
    """Names host 0's trained static values that are not those of a checkpoint of the same step.

    A program may save, evaluate, and save again with the metrics, so a mode alone is no conflict.
    """
    old = Provenance.from_plain(saved.provenance, saved.location)
    new = Provenance.from_plain(provenance)
    names = []
    for owner in old.statics.keys() & new.statics.keys():
        for name, value in different_fields(owner, old.statics[owner], new.statics[owner]):
            if name in new.changed and (overwrites or not is_mode(name.rpartition("/")[2], value)):
                names.append(name)
    return names


def of_all_hosts(cluster: Cluster, provenance: dict[str, Any]) -> dict[str, Any]:
    """All hosts call it if their digests differ. On host 0, it returns what the manifest gets."""
    first = cluster.from_host_0("share its static values", lambda: values.encode(provenance))
    joined = dict(provenance)

    def own_part() -> Any:
        own = Provenance.from_plain(provenance)
        return values.encode(own.beyond(Provenance.from_plain(values.decode(first))).to_plain())

    def join(parts: list[Any]) -> None:
        joined["hosts"] = [values.decode(part) for part in parts]

    cluster.together("send its static values", own_part, join)
    return joined
