"""Averages the metrics that are sharded across hosts, of which no one host has all the values."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxckpt.arrays.kinds import describe
from jaxckpt.errors import UnsupportedError
from jaxckpt.text import listing
from jaxckpt.tree.flatten import Flat

logger = logging.getLogger("jaxckpt")


class PartialSum(NamedTuple):
    """One host's share of a metric. It travels as JSON."""

    total: float
    size: int
    """How many values the total is made of."""
    whole_size: int | None
    """How many values all hosts hold together. JAX does not know that of a result of `pmap`."""


def partial_sums(metrics: Any) -> dict[str, PartialSum]:
    """Returns this host's share of each metric that is split over several devices, by name."""
    if not hasattr(metrics, "items"):
        return {}
    try:
        leaves = Flat(dict(metrics.items())).leaves
    except UnsupportedError:  # Host 0 reports this, when it labels the step.
        return {}
    return {leaf.name: _partial_sum(leaf.value) for leaf in leaves if _is_split(leaf.value)}


def with_means_of_all_hosts(
    metrics: Mapping[str, float], sums: Sequence[Mapping[str, Any]], *, is_last_chance: bool
) -> dict[str, float]:
    """Replaces the means of host 0's shards by those of all shards. `sums` has each host's."""
    means, incomplete = dict(metrics), []
    for name in metrics:
        if name not in sums[0]:
            continue
        shares = [PartialSum(*of_host[name]) for of_host in sums if name in of_host]
        size = sum(share.size for share in shares)
        if shares[0].whole_size in (None, size):
            means[name] = sum(share.total for share in shares) / size
        else:
            incomplete.append(name)
            del means[name]
    if incomplete:
        problem = (
            f"The metrics {listing(incomplete)} are sharded across hosts, and not every host gave "
            "its shards to this save. Pass them on all hosts, or average them inside the step."
        )
        if not is_last_chance:
            raise UnsupportedError(problem)
        logger.warning("The job is ending, so the step is saved without these. %s", problem)
    return means


def _is_split(value: Any) -> bool:
    spec = describe(value)
    if spec is None or spec.kind != "jax" or spec.key_impl or not spec.nbytes:
        return False
    if isinstance(value, jax.ShapeDtypeStruct | jax.core.Tracer) or value.is_deleted():
        return False
    return np.can_cast(spec.dtype, np.float64) and not value.is_fully_replicated


def _partial_sum(array: jax.Array) -> PartialSum:
    # Of the devices that hold the same shard, only one counts, on whichever host it is.
    own = jax.device_get(
        [shard.data for shard in array.addressable_shards if shard.replica_id == 0]
    )
    with np.errstate(invalid="ignore", over="ignore"):
        total = sum(float(values.astype(np.float64).sum()) for values in own)
    whole_size = None if array.is_fully_addressable else array.size
    return PartialSum(total, sum(values.size for values in own), whole_size)
