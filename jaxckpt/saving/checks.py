"""Checks that the hosts of one save passed one step, and trees that fit into one checkpoint."""

from collections.abc import Sequence
from typing import Any

from jaxckpt.arrays.lazy import LazyArray
from jaxckpt.arrays.naming import summary
from jaxckpt.cluster import Cluster
from jaxckpt.errors import HostError, UnsupportedError
from jaxckpt.format.checksums import checksum
from jaxckpt.saving.describe import ArrayLeaf, Description
from jaxckpt.text import listing


def fingerprints(description: Description) -> tuple[str, str]:
    """Digests what all hosts must have in common, and what they need to share the writing.

    The rest of the tree may differ between hosts. `saving/differences` compares that.
    """
    common = [f"{name} (PerHost)" for name in sorted(description.own)]
    common += map(_line, description.with_reach("sharded"))
    copies = [_line(leaf) for leaf in description.with_reach("replicated")]
    return _checksum_of(common), _checksum_of(copies)


def check_together(steps: Sequence[int | None], description: Description) -> None:
    """On host 0, with each host's step."""
    for host, step in enumerate(steps):
        if step != steps[0]:
            raise HostError(
                f"The hosts passed different steps, so nothing was saved: host 0 has step "
                f"{steps[0]}, and host {host} has step {step}."
            )
    if len(steps) == 1 and (sharded := description.with_reach("sharded")):
        raise UnsupportedError(
            f"This process saves alone, and it does not hold all of "
            f"{listing([each.name for each in sharded])}. Use a Checkpointer with coordinate=True "
            "on every host."
        )


def explain_different_trees(cluster: Cluster, description: Description, other: int) -> None:
    """Raises on all hosts. Only the two that are compared send their long lists of leaves."""

    def compare(outlines: list[Any]) -> None:
        ours, theirs = set(outlines[0]), set(outlines[other])
        raise HostError(
            f"The hosts passed different trees, so nothing was saved. Only on host 0: "
            f"{listing(sorted(ours - theirs)) or 'nothing'}. Only on host {other}: "
            f"{listing(sorted(theirs - ours)) or 'nothing'}. "
            "Give every host these keys, or put what one host alone has into a PerHost."
        )

    cluster.together(
        "compare trees", lambda: cluster.index in (0, other) and _outline(description), compare
    )


def _outline(description: Description) -> list[str]:
    """A line for each leaf."""
    placements = {each.name: each.placement for each in description.with_reach("sharded")}
    lines = [f"{name} (PerHost)" for name in description.own]
    for name, leaf in description.leaves.items():
        lines.append(f"{name} {summary(leaf)}" if isinstance(leaf, LazyArray) else name)
        if placement := placements.get(name):
            lines[-1] += (
                f" (sharded across hosts in {placement.shards}, order {placement.digest[:6]})"
            )
    return sorted(lines)


def _line(leaf: ArrayLeaf) -> str:
    placement = leaf.placement
    return f"{leaf.name} {summary(leaf.array)} {placement.shards} {placement.digest}"


def _checksum_of(lines: list[str]) -> str:
    return checksum("\n".join(lines).encode(errors="backslashreplace"))
