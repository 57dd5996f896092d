"""Compiles a save's programs at `resume`, as the first save may have only a grace period."""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

import jax

from jaxckpt import jax_versions
from jaxckpt.cluster import Cluster
from jaxckpt.devices import programs, shardings, transfers
from jaxckpt.devices.sending import REFUSALS
from jaxckpt.saving.describe import ArrayLeaf, Description
from jaxckpt.saving.filling import gathered
from jaxckpt.saving.parts import Parts

logger = logging.getLogger("jaxckpt")


def prepare(
    cluster: Cluster, describe: Callable[[], Description], *, may_stream: bool, gather: bool
) -> None:
    """Runs each program once on the state that `describe` gives. All hosts call this together."""
    gathers = gather and cluster.count > 1
    if not (gathers or _has_accelerators()):
        return
    to_gather: dict[str, ArrayLeaf] = {}
    try:
        with programs.allowing_transfers():
            description = describe()
        to_gather = _one_of_each_kind(description) if gathers else {}
        Parts(description, compares_hosts=cluster.count > 1)
        if may_stream:
            _prepare_to_stream(description)
    except Exception as error:  # The state may be abstract. A save reports anything else.
        logger.debug("The first save will compile its own programs. %s", error)
    if gathers and cluster.together("prepare to gather", lambda: list(to_gather), _are_equal):
        for leaf in to_gather.values():
            array = gathered(leaf, turn=0)
            if may_stream and not array.is_in_place:
                # A refusal must not keep this host from the next collective.
                with contextlib.suppress(*REFUSALS):
                    transfers.prepare_to_stream(array)


def _has_accelerators() -> bool:
    if not jax_versions.has_started_a_back_end():
        return False
    return not shardings.is_host_memory(jax_versions.on_one_device(jax.local_devices()[0]))


def _prepare_to_stream(description: Description) -> None:
    kinds = {
        (leaf.value.shape, leaf.value.dtype, leaf.value.sharding, leaf.has_device_axis): leaf
        for leaf in description.arrays
        if isinstance(leaf.array, transfers.DeviceArray) and not leaf.array.is_in_place
    }
    for leaf in kinds.values():
        assert isinstance(leaf.array, transfers.DeviceArray)
        array = leaf.array.on_all_devices_of(leaf.value, has_equal_replicas=False)
        transfers.prepare_to_stream(array)


def _one_of_each_kind(description: Description) -> dict[str, ArrayLeaf]:
    """By name, one sharded array for each program that gathering them all takes."""
    kinds = {
        (leaf.value.shape, leaf.value.dtype, leaf.value.sharding): leaf
        for leaf in description.with_reach("sharded")
        if isinstance(leaf.value.sharding, jax.NamedSharding) and 0 in leaf.placement.hosts
    }
    return {f"{leaf.name} {leaf.value.shape}": leaf for leaf in kinds.values()}


def _are_equal(reports: list[Any]) -> bool:
    return all(report == reports[0] for report in reports)
