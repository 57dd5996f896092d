"""Turns a step number, metrics and metadata into plain values."""

import enum
import itertools
import logging
import operator
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxckpt.arrays.kinds import describe, torch_to_numpy
from jaxckpt.buffers import Array
from jaxckpt.cluster import job_size
from jaxckpt.errors import UnsupportedError
from jaxckpt.format.text_limit import check_text_fits, is_text
from jaxckpt.limits import MAX_LEAVES
from jaxckpt.policy import BestRule
from jaxckpt.redaction import redact
from jaxckpt.text import kind_text, shown
from jaxckpt.tree.flatten import Branch, Flat, Leaf, fold
from jaxckpt.tree.keys import plain_key
from jaxckpt.tree.levels import assemble
from jaxckpt.tree.stored_types import SCALAR_TYPES, Fields, class_of
from jaxckpt.wording import worded

logger = logging.getLogger("jaxckpt")


class Labels(NamedTuple):
    """What a manifest says beside the state."""

    hosts: int
    metrics: dict[str, float]
    metadata: dict[str, Any]
    best: BestRule | None = None


class Labeller:
    """Labels the steps of one run."""

    def __init__(self, best: BestRule | None = None) -> None:
        self._best = best

    def labels(self, metrics: Any, metadata: Any, is_last_chance: bool) -> Labels:
        labels = Labels(job_size()[1], {}, {}, self._best)
        try:
            labels.metrics.update(plain_metrics(metrics))
            labels.metadata.update(plain_metadata(metadata))
        except (UnsupportedError, TypeError) as error:
            if not is_last_chance:
                raise
            logger.warning("The job is ending, so the step is saved without this. %s", error)
        return labels


def plain_step(step: Any) -> int:
    value = step
    if (values := _numbers(step)) is not None:
        copies = np.unique(values)  # Under pmap, a step has a device axis.
        value = copies.item() if copies.size == 1 else None
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"A step must be a whole number, not {step!r:.100}.")
    if not 0 <= operator.index(value) < 1 << 63:
        raise ValueError(f"A step must be 0 or more, and fit 63 bits, not {value}.")
    return operator.index(value)


def plain_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    """Nested dicts are flattened to names such as "loss/real". None is left out."""
    leaves = Flat(_as_dict("metrics", metrics)).leaves
    return {leaf.name: _metric(leaf) for leaf in leaves if leaf.value is not None}


def plain_metadata(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns the metadata as a manifest holds it: arrays as lists, and without its secrets."""
    flat = Flat(_as_dict("metadata", metadata))
    texts = [(leaf.name, leaf.value) for leaf in flat.leaves if is_text(leaf.value)]
    check_text_fits(texts, "the metadata ")
    _check_arrays_fit(flat)
    plain: dict[str, Any] = redact(fold(flat.root, _plain_leaf, _plain_branch))
    return plain


def _check_arrays_fit(metadata: Flat) -> None:
    """An array becomes nested lists, in which each number and each row counts as a leaf."""
    nodes = len(metadata.leaves) + len(metadata.branches)
    for leaf in metadata.leaves:
        array = describe(leaf.value)
        if array is None:
            continue
        nodes += sum(itertools.accumulate(array.shape, operator.mul))
        if nodes > MAX_LEAVES:
            raise UnsupportedError(
                f"The metadata {shown(leaf.name)} has the shape {array.shape}. Metadata is stored "
                f"as lists, with at most {MAX_LEAVES:,} leaves and containers in all. Put large "
                "arrays into the state."
            )


def _as_dict(what: str, mapping: Any) -> dict[str, Any]:
    if mapping is not None and not hasattr(mapping, "items"):
        raise TypeError(f"{what} must be a dict, not a {type(mapping).__name__}.")
    return {} if mapping is None else dict(mapping.items())


def _numbers(value: Any) -> Array | None:
    """This host's part of an array of plain numbers; None for anything else."""
    array = describe(value)
    if array is None or array.key_impl or not np.can_cast(array.dtype, np.float64):
        return None
    if array.kind == "torch":
        return torch_to_numpy(value, array)
    if not isinstance(value, jax.Array):
        return np.asarray(value)
    # Unlike `np.asarray`, `device_get` passes a transfer guard.
    if value.is_fully_addressable or value.is_fully_replicated:
        return np.asarray(jax.device_get(value))
    return np.stack(jax.device_get([shard.data for shard in value.addressable_shards]))


def _metric(leaf: Leaf) -> float:
    if isinstance(leaf.value, int | float):
        return int(leaf.value) if isinstance(leaf.value, int) else float(leaf.value)
    values = _numbers(leaf.value)
    if values is None or not values.size:
        raise UnsupportedError(
            f"The metric {shown(leaf.name)} is not a number but {leaf.value!r:.60}. "
            + worded("Pass other values as metadata.", runner="Return only numbers as metrics.")
        )
    if values.dtype.kind in "iu" and not values.ndim:
        return int(values)
    with np.errstate(invalid="ignore", over="ignore"):
        return float(values.astype(np.float64).mean())


def _plain_leaf(leaf: Leaf) -> Any:
    value = leaf.value.value if isinstance(leaf.value, enum.Enum) else leaf.value
    if type(value) in SCALAR_TYPES:
        return value
    if isinstance(value, os.PathLike | str):
        return str(os.fsdecode(value))
    if (values := _numbers(value)) is not None:
        return values.tolist()
    raise UnsupportedError(
        f"The metadata {shown(leaf.name)} is {kind_text(value)}. Metadata holds numbers, "
        "text, None, lists and dicts."
    )


def _plain_branch(branch: Branch, children: list[Any]) -> Any:
    kind = branch.level.kind and class_of(branch.level.kind)
    kind = dict if kind is Fields else kind
    if kind is None:
        return children[0]
    try:
        return assemble(kind, [plain_key(key) for key in branch.level.keys], children)
    except TypeError as error:
        raise UnsupportedError(f"The metadata {shown(branch.name)} has {error}.") from None
