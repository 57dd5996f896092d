"""Restores one chosen checkpoint on all hosts, also on those that cannot see its files."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from jaxckpt.cluster import Cluster
from jaxckpt.devices.programs import allowing_transfers
from jaxckpt.errors import CheckpointError
from jaxckpt.format.checkpoint import Checkpoint
from jaxckpt.restoring.echoes import Echoes
from jaxckpt.restoring.fresh import InitNeeded, together_with_init
from jaxckpt.restoring.migrating import blaming_only, fitted
from jaxckpt.restoring.options import LoadOptions, Remedies, Restored
from jaxckpt.restoring.own_values import OwnValues
from jaxckpt.restoring.reading import Loads
from jaxckpt.restoring.relay import Relay
from jaxckpt.restoring.restore import Restore
from jaxckpt.storage import Location

Result = TypeVar("Result")


class Outcome(NamedTuple):
    restored: Restored
    identity: str
    """Of the checkpoint that was read."""
    echoes: Echoes
    size: int
    """Of the arrays that this host read."""


def restore_together(
    cluster: Cluster,
    location: Location,
    open_it: Callable[[], Checkpoint],
    like: Any,
    options: LoadOptions,
    remedies: Remedies,
    host_memory: int | None,
    *,
    wants_own_values: bool = False,
) -> Outcome:
    """Without `wants_own_values`, a value that differed between hosts is the first one's on all."""
    with contextlib.ExitStack() as cleanup:
        opened: list[Checkpoint] = []

        def try_to_open() -> str | None:
            try:
                opened.append(cleanup.enter_context(open_it()))
            except CheckpointError:
                if cluster.index == 0:
                    raise
                return None
            return opened[0].identity

        all_see_it = cluster.together(
            "open the checkpoint", try_to_open, lambda seen: len(set(seen)) == 1
        )
        source = None if cluster.index else opened[0]
        relay = None if all_see_it else Relay(cluster, location, source, options.allow_pickle)
        checkpoint = relay or opened[0]
        new_loads = functools.partial(Loads, collective=cluster.count > 1, memory=host_memory)

        def on_all_hosts(topic: str, stage: Callable[[], Result]) -> Result:
            results = []

            def work() -> None:
                blaming = blaming_only(location) if remedies.migrate else contextlib.nullcontext()
                try:
                    with blaming, allowing_transfers():
                        results.append(stage())
                except InitNeeded:
                    if relay:
                        relay.serve_others()
                    raise
                if relay:
                    relay.serve_others()

            together_with_init(cluster, remedies.init, topic, work)
            return results[-1]

        own_values = None
        if checkpoint.scopes and (wants_own_values or remedies.is_resuming):
            own_values = OwnValues(cluster, checkpoint, like, options, remedies)

        def match() -> Restore:
            if own_values is None:
                return fitted(checkpoint, like, options, remedies, new_loads)
            own_checkpoint, own_options = own_values.put_in()
            return fitted(own_checkpoint, like, own_options, remedies, new_loads)

        # The template is checked everywhere before any host spends time on reading.
        restore = on_all_hosts("match its template", match)
        cleanup.callback(restore.discard)
        size = restore.size
        on_all_hosts("read the checkpoint", restore.read)
        restored = on_all_hosts("finish the restore", restore.finish)
        return Outcome(restored, checkpoint.identity, Echoes(restore.updates), size)
