"""When the newest step is saved again, all hosts compare their chunks with what is there."""

import contextlib
import dataclasses
import functools
import logging
from typing import Any, NamedTuple

from jaxckpt.cluster import Cluster
from jaxckpt.errors import ConflictError, CorruptError, StorageError
from jaxckpt.format.manifest import Manifest, read_manifest
from jaxckpt.format.opening import NativeCheckpoint
from jaxckpt.saving import changes, host_provenance
from jaxckpt.saving.agreeing import Agreement
from jaxckpt.saving.filling import filled
from jaxckpt.saving.plan import Batch, Plan
from jaxckpt.text import listing
from jaxckpt.threads import run_all
from jaxckpt.wording import to_replace_it

logger = logging.getLogger("jaxckpt")


class Verdict(NamedTuple):
    must_write: bool
    manifest: Manifest | None
    """On host 0, the one to commit."""


def judge_repeat(
    cluster: Cluster, agreement: Agreement, plan: Plan, *, all_can_read: bool, batch_size: int
) -> Verdict:
    """Raises a `ConflictError` for other values, unless they are to overwrite the step."""
    new, old, overwrites = agreement.manifest, agreement.existing, agreement.wishes.overwrites
    try:
        changed = _changed_leaves(cluster, agreement, plan, all_can_read, batch_size)
        must_write = overwrites and agreement.description.pickled is not None
    except CorruptError as error:
        logger.warning("Step %s is damaged, so it is written again. %s", agreement.step, error)
        changed, must_write = [], True
    if changed and not overwrites:
        raise ConflictError(
            f"{agreement.attempt.folder} is already saved, with other values for "
            f"{listing(changed)}. {to_replace_it()}"
        )
    if changed or new is None or old is None:
        return Verdict(must_write or bool(changed), new)
    labels: dict[str, Any] = {
        "metrics": old.metrics | new.metrics,
        "metadata": old.metadata | new.metadata,
    }
    return Verdict(
        must_write,
        dataclasses.replace(
            new if must_write else old, step=new.step, best=new.best or old.best, **labels
        ),
    )


def _changed_leaves(
    cluster: Cluster, agreement: Agreement, plan: Plan, all_can_read: bool, batch_size: int
) -> list[str]:
    folder, description = agreement.attempt.folder, agreement.description
    host, hosts = cluster.index, cluster.count
    saved: Any = None
    old: dict[str, Any] = {}

    def compare_outline() -> Any:
        """A host that cannot read the step has host 0 compare its own values."""
        nonlocal saved
        if host and not all_can_read:
            return {"summary": changes.summary_of(description, host)}
        manifest = agreement.existing or read_manifest(folder)
        if manifest.token != agreement.repeats:
            raise StorageError(f"This host still sees an earlier save in {folder}.")
        if host == 0 and (lost := manifest.payload - {each.name for each in folder.entries()}):
            raise CorruptError(f"{folder / min(lost)} is gone.")
        saved = cleanup.enter_context(NativeCheckpoint(folder, manifest))
        old.update(changes.stored_leaves(saved, description, host, hosts))
        changed = changes.changed_in_outline(old, description, host)
        if host == 0:
            overwrites = agreement.wishes.overwrites
            changed += changes.changed_in_scopes(saved, description, hosts, overwrites=overwrites)
            changed += host_provenance.changed_statics(saved, description.provenance, overwrites)
        return changed

    def judge_outlines(reports: list[Any]) -> list[str]:
        def names(other: int) -> Any:
            if not isinstance(report := reports[other], dict):
                return report
            return changes.changed_in_summary(saved, description, report["summary"], other, hosts)

        return _joined(run_all(names, range(hosts), folder.requests_at_once))

    def compare_values(batch: Batch) -> list[str]:
        fitting, overflow = filled(batch, description)
        return changes.changed_in_files(old, description, fitting + overflow, batch_size)

    with contextlib.ExitStack() as cleanup:
        changed = [cluster.together("compare with the saved step", compare_outline, judge_outlines)]
        for batch in plan.batches:
            comparing = functools.partial(compare_values, batch)
            changed.append(
                cluster.together("compare values with the saved step", comparing, _joined)
            )
    return _joined(changed)


def _joined(reports: list[list[str]]) -> list[str]:
    return sorted({name for names in reports for name in names})
