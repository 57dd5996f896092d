"""Resumes a run whose state has changed since the step was saved."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

from jaxckpt.arrays.facade import Lazy
from jaxckpt.arrays.lazy import LazyArray
from jaxckpt.errors import CheckpointError, MismatchError
from jaxckpt.format.checkpoint import Checkpoint, Reworked
from jaxckpt.restoring.options import LoadOptions, Remedies
from jaxckpt.restoring.reading import Loads
from jaxckpt.restoring.restore import Restore
from jaxckpt.tree.flatten import map_leaves

logger = logging.getLogger("jaxckpt")


def fitted(
    checkpoint: Checkpoint,
    like: Any,
    options: LoadOptions,
    remedies: Remedies,
    new_loads: Callable[[], Loads],
) -> Restore:
    try:
        restore = Restore(checkpoint, like, options, new_loads(), remedies.init)
    except MismatchError:
        if remedies.migrate is None:
            raise
    else:
        if remedies.is_resuming and like is not None and (options.skip or options.rename):
            _warn_if_needless(checkpoint, like, options)
        return restore
    logger.info("%s does not fit the template, so it goes through migrate.", checkpoint.location)
    tree = map_leaves(checkpoint.tree, lambda _, v: Lazy(v) if isinstance(v, LazyArray) else v)
    migrated = Reworked(checkpoint, remedies.migrate(tree))
    if migrated.tree is None:
        raise MismatchError("migrate returned None. It must return the tree that it has changed.")
    try:
        return Restore(migrated, like, options, new_loads(), remedies.init)
    except MismatchError as error:
        raise MismatchError(f"Even after migrate, {error}") from None


def _warn_if_needless(checkpoint: Checkpoint, like: Any, options: LoadOptions) -> None:
    plain = dataclasses.replace(options, skip=(), rename=None, strict=True)
    try:
        Restore(checkpoint, like, plain, Loads())
    except CheckpointError:
        return
    logger.warning(
        "%s fits the template as it is, so %s throws trained values away, and will at every start. "
        "To change a state once, pass migrate=... instead.",
        checkpoint.location,
        f"skip={options.skip!r}" if options.skip else "rename",
    )
