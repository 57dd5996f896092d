"""Resumes a run whose state has changed since the step was saved."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

from jaxckpt.arrays.facade import Lazy
from jaxckpt.arrays.lazy import LazyArray, Request, read_all
from jaxckpt.cluster import job_size
from jaxckpt.errors import CorruptError, MismatchError, StepChangedError
from jaxckpt.format.checkpoint import Checkpoint, Reworked
from jaxckpt.restoring import applied
from jaxckpt.restoring.fresh import InitNeeded
from jaxckpt.restoring.host_statics import own_provenance
from jaxckpt.restoring.options import LoadOptions, Remedies
from jaxckpt.restoring.reading import Loads
from jaxckpt.restoring.restore import Restore, Unfit
from jaxckpt.storage import Location
from jaxckpt.text import listing
from jaxckpt.tree import strings
from jaxckpt.tree.flatten import Branch, Flat, Leaf, fold
from jaxckpt.tree.heritage import heritage_of, notes_by_name
from jaxckpt.tree.keys import join
from jaxckpt.tree.levels import assemble
from jaxckpt.tree.provenance import Provenance
from jaxckpt.tree.stored_types import HostValues, class_of

logger = logging.getLogger("jaxckpt")


def fitted(
    checkpoint: Checkpoint,
    like: Any,
    options: LoadOptions,
    remedies: Remedies,
    new_loads: Callable[[], Loads],
) -> Restore:
    """Matches the template, with the options that are still to apply, and `migrate` if need be."""
    rules = applied.rules_for(checkpoint, like, options, remedies)

    def matched(source: Checkpoint) -> Restore:
        def attempt(spent: set[str]) -> Restore:
            left = applied.without_rules(options, spent)
            try:
                restore = Restore(source, like, left, new_loads(), remedies, rules.given)
            except InitNeeded:
                if remedies.init is None or job_size()[1] > 1:
                    raise
                remedies.init.make()  # With no other host to wait for, `migrate` runs only once.
                restore = Restore(source, like, left, new_loads(), remedies, rules.given)
            if spent:
                logger.info(
                    "%s was saved after these had been applied, so they are not applied again: %s.",
                    *(checkpoint.location, applied.listed(spent)),
                )
            return restore

        return _with_fewest_skips(attempt, rules.spent, options)

    try:
        return matched(checkpoint)
    except MismatchError as error:
        if remedies.migrate is None:
            raise MismatchError(str(error)) from None
    logger.info("%s does not fit the template, so it goes through migrate.", checkpoint.location)
    provenance, unresolved = own_provenance(checkpoint, remedies)
    if unresolved:  # The result of `migrate` has only this host's static values.
        raise MismatchError(
            f"{listing(unresolved)} differed between the hosts that saved {checkpoint.location}, "
            "and this job has another number of hosts. Pass on_resize."
        )
    changed = remedies.migrate(_as_lazy_tree(checkpoint.tree, "", checkpoint.is_keyed, provenance))
    migrated = Reworked(checkpoint, changed.tree)
    migrated.is_keyed &= changed.is_keyed  # It may take from other checkpoints.
    if migrated.tree is None:
        raise MismatchError("migrate returned None. It must return the tree that it has changed.")
    # The arrays have carried what is recorded of their containers to their new places.
    provenance |= Provenance.from_plain(changed.provenance)
    if provenance.shardings:  # A leaf that `migrate` has made has no record, and may need one.
        provenance.device_count = 0
    migrated.provenance = provenance.to_plain()
    try:
        return matched(migrated)
    except MismatchError as error:
        differences = error.summary if isinstance(error, Unfit) else error
        raise MismatchError(f"Even after migrate, {differences}") from None


def _with_fewest_skips(
    attempt: Callable[[set[str]], Restore], spent: set[str], options: LoadOptions
) -> Restore:
    """A spent `skip` applies again only if the template has changed again, and needs it.

    A spent `rename` never does, as `OwnValues` has already gone by the names without it.
    """
    try:
        return attempt(spent)
    except Unfit as error:
        unfit = error
    needed = spent & applied.skip_rules_covering(options, unfit.names)
    if needed:
        with contextlib.suppress(MismatchError):
            return attempt(spent - needed)
    if not spent:
        raise unfit
    note = f"resume does not apply these a second time, and restore does: {applied.listed(spent)}."
    advice = str(unfit).removeprefix(unfit.summary).lstrip()
    raise Unfit(unfit.summary, f"{advice}\n{note}", unfit.names)


def _as_lazy_tree(tree: Any, name: str, is_keyed: bool, provenance: Provenance) -> Any:
    flat = Flat(tree, name)
    notes = notes_by_name(flat)

    def on_leaf(leaf: Leaf) -> Any:
        if isinstance(leaf.value, HostValues):
            hosts = enumerate(leaf.value)
            return HostValues(
                _as_lazy_tree(v, join(leaf.name, n), is_keyed, provenance) for n, v in hosts
            )
        if isinstance(leaf.value, LazyArray):
            return Lazy(leaf.value, heritage_of(leaf.name, notes, is_keyed, provenance))
        return leaf.value

    def on_branch(branch: Branch, children: list[Any]) -> Any:
        assert branch.level.kind is not None
        if strings.is_packed(packed := branch.value):
            parts = read_all([Request(packed["lengths"]), Request(packed["utf8"])])
            return strings.unpacked(branch.name, strings.dtype_of(packed.notes), *parts)
        return assemble(class_of(branch.level.kind), branch.level.keys, children)

    return fold(flat.root, on_leaf, on_branch)


@contextlib.contextmanager
def blaming_only(step: Location) -> Iterator[None]:
    """`migrate` may read other checkpoints, whose damage must not set this step aside."""
    try:
        yield
    except (CorruptError, StepChangedError) as error:
        if str(step) in str(error) or hasattr(error, "known_to_all_hosts"):
            raise
        raise MismatchError(f"What migrate takes from elsewhere cannot be read. {error}") from error
