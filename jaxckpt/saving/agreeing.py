"""A save's first round: the hosts compare what they were given, and host 0 admits the step."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxckpt.cluster import Cluster
from jaxckpt.format import names
from jaxckpt.format.attempt import Attempt
from jaxckpt.format.manifest import Manifest
from jaxckpt.saving import checks, host_provenance
from jaxckpt.saving.describe import Description
from jaxckpt.saving.destinations import Destination
from jaxckpt.saving.labels import Labels
from jaxckpt.saving.metrics import partial_sums, with_means_of_all_hosts
from jaxckpt.storage import Location


class Wishes(NamedTuple):
    """Each holds for all hosts if it holds for any, so that all take the same steps."""

    overwrites: bool = False
    signal: int = 0
    writes_in_the_call: bool = False
    """So the step's folder is made before the snapshot."""


class Agreement(NamedTuple):
    """A save that all hosts can make."""

    step: int | None
    description: Description
    attempt: Attempt
    wishes: Wishes
    copies_match: bool
    """All hosts see the same arrays as replicated, so they can share the writing."""
    repeats: str | None
    """The token of the step, if it is already there."""
    follows: str | None
    earlier: Sequence[Location]
    may_reuse: bool
    """As in `Admission`."""
    manifest: Manifest | None
    """On host 0, with only its labels so far."""
    existing: Manifest | None
    """On host 0, that of the step if it is already there."""


def agree(
    cluster: Cluster,
    destination: Destination,
    describe: Callable[[], tuple[int | None, Description]],
    label: Callable[[bool], Labels],
    wishes: Wishes,
    metrics: Any = None,
) -> Agreement:
    """Raises on all hosts if any cannot save.

    Only host 0 calls `label`, and tells it whether any host got a signal. `metrics` are this host's
    as the caller gave them, for those that are sharded across hosts.
    """
    step, description, manifest, existing = None, None, None, None

    def report() -> list[Any]:
        nonlocal step, description
        step, description = describe()
        return [
            step,
            wishes,
            partial_sums(metrics),
            host_provenance.digest_of(description.provenance) if cluster.count > 1 else "",
            *(checks.fingerprints(description) if cluster.count > 1 else ("", "")),
        ]

    def admit(reports: list[Any]) -> list[Any]:
        nonlocal manifest, existing
        assert description is not None
        steps, all_wishes, sums, provenances, outlines, copies = zip(*reports, strict=True)
        checks.check_together(steps, description)
        joined = Wishes(*map(max, zip(*all_wishes, strict=True)))
        follows, existing, earlier, may_reuse = destination.admit(step)
        labels = label(bool(joined.signal))._asdict()
        labels["metrics"] = with_means_of_all_hosts(
            labels["metrics"], sums, is_last_chance=bool(joined.signal)
        )
        manifest = Manifest(
            token=names.new_token(),
            follows=follows,
            step=step,
            saved_at=time.time(),
            is_keyed=description.is_keyed,
            provenance=description.provenance,
            **labels,
        )
        odd_host = next((host for host, each in enumerate(outlines) if each != outlines[0]), 0)
        return [
            odd_host,
            len(set(provenances)) > 1,
            manifest.token,
            joined,
            len(set(copies)) == 1,
            existing and existing.token,
            follows,
            earlier,
            may_reuse,
        ]

    answer = cluster.together("save", report, admit)
    odd_host, statics_differ, token, joined, copies_match, *admitted = answer
    repeats, follows, earlier, may_reuse = admitted
    assert description is not None
    if odd_host:
        checks.explain_different_trees(cluster, description, odd_host)
    if statics_differ:
        provenance = host_provenance.of_all_hosts(cluster, description.provenance)
        manifest = manifest and dataclasses.replace(manifest, provenance=provenance)
    attempt = Attempt(destination.location_of(step), token, destination.make_room)
    return Agreement(
        step,
        description,
        attempt,
        Wishes(*joined),
        copies_match,
        repeats,
        follows,
        list(map(destination.location_of, earlier)),
        may_reuse,
        manifest,
        existing,
    )
