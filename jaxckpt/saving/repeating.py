"""When the newest step is saved again, all hosts compare their chunks with what is there."""

import contextlib
import functools
from typing import Any

from jaxckpt.cluster import Cluster
from jaxckpt.errors import StorageError
from jaxckpt.format.manifest import read_manifest
from jaxckpt.format.opening import OwnCheckpoint
from jaxckpt.saving import changes
from jaxckpt.saving.describe import Description
from jaxckpt.saving.filling import filled
from jaxckpt.saving.plan import Batch, Plan
from jaxckpt.storage import Location


def changed_leaves(
    cluster: Cluster,
    folder: Location,
    token: str,
    description: Description,
    plan: Plan,
    *,
    all_can_read: bool,
    batch_size: int,
) -> list[str]:
    """The leaves whose values are not those of the step with that token."""
    host, hosts = cluster.index, cluster.count
    with contextlib.ExitStack() as cleanup:
        saved: list[OwnCheckpoint] = []
        old: dict[str, Any] = {}

        def open_step() -> None:
            if host == 0 or all_can_read:
                manifest = read_manifest(folder)
                if manifest.token != token:
                    raise StorageError(f"This host still sees an earlier save in {folder}.")
                saved.append(cleanup.enter_context(OwnCheckpoint(folder, manifest)))
                old.update(changes.stored_leaves(saved[0], description, host, hosts))

        def summarise(_: Any) -> list[Any]:
            blind = range(1, hosts) if description.own and not all_can_read else ()
            return [changes.summarised(saved[0], description, each, hosts) for each in blind]

        def compare(batch: Batch) -> list[str]:
            fitting, overflow = filled(batch, description)
            return changes.changed_in_files(old, description, fitting + overflow, batch_size)

        if (summaries := cluster.together("open the saved step", open_step, summarise)) and host:
            old.update(changes.from_summary(summaries[host - 1]))
        changed = cluster.together(
            "compare with the saved step",
            lambda: changes.changed_in_outline(old, description, host),
            _joined,
        )
        for batch in plan.batches:
            changed += cluster.together(
                "compare values with the saved step", functools.partial(compare, batch), _joined
            )
    return sorted(set(changed))


def _joined(reports: list[list[str]]) -> list[str]:
    return sorted({name for names in reports for name in names})
