"""Restores one chosen checkpoint on all hosts, also on those that cannot see its files."""

import contextlib
from collections.abc import Callable
from typing import Any

from jaxckpt.cluster import Cluster
from jaxckpt.errors import CheckpointError
from jaxckpt.format.checkpoint import Checkpoint
from jaxckpt.restoring.options import LoadOptions, Restored
from jaxckpt.restoring.reading import Loads
from jaxckpt.restoring.relay import Relay
from jaxckpt.restoring.restore import Restore
from jaxckpt.storage import Location


def restore_together(
    cluster: Cluster,
    location: Location,
    open_it: Callable[[], Checkpoint],
    like: Any,
    options: LoadOptions,
    host_memory: int | None,
) -> tuple[Restored, str]:
    """Also returns the identity of the checkpoint that was read."""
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
        relay = (
            None if all_see_it else Relay(cluster, location, None if cluster.index else opened[0])
        )
        checkpoint, loads = (
            relay or opened[0],
            Loads(collective=cluster.count > 1, memory=host_memory),
        )
        stages: list[Any] = []

        def read() -> None:
            stages[0].read()
            if relay:
                relay.serve_others()

        # The template is checked everywhere before any host spends time on reading.
        cluster.together(
            "match its template", lambda: stages.append(Restore(checkpoint, like, options, loads))
        )
        cluster.together("read the checkpoint", read)
        cluster.together("finish the restore", lambda: stages.append(stages[0].finish()))
        return stages[1], checkpoint.identity
