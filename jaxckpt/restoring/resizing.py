"""Calls a user's `on_resize` function for a value that differed between hosts or replicas."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxckpt.arrays import operations
from jaxckpt.arrays.kinds import describe, torch_to_numpy
from jaxckpt.arrays.lazy import LazyArray, MemoryArray
from jaxckpt.format.checkpoint import TreeInHand
from jaxckpt.format.scopes import Scope
from jaxckpt.restoring.options import LoadOptions
from jaxckpt.restoring.restore import restore
from jaxckpt.threads import run_all
from jaxckpt.tree.flatten import Branch, Flat, Leaf, fold
from jaxckpt.tree.levels import assemble


def resized(values: list[Any], on_resize: Callable[[list[Any]], Any]) -> Any:
    """Returns this host's new value as a stored tree. `values` are those that were saved."""
    saved = restore(TreeInHand(values, is_keyed=True), None, LoadOptions()).state
    return fold(Flat(on_resize(saved)).root, _stored_leaf, _stored_branch)


def all_values(scope: Scope, first: Any) -> list[Any]:
    """Returns the stored value of each host, or of each replica on all hosts, in their order."""
    if scope.values is None:
        return [first]
    # A first pass fetches the hosts' indexes side by side.
    run_all(lambda host: scope.copies_of(host, reads_blobs=False), range(scope.hosts))
    held: list[tuple[int, Any]] = []
    for copies in map(scope.copies_of, range(scope.hosts)):
        held += zip(copies.positions, copies.resolved(first), strict=True)
    if math.prod(scope.shards) == 1:
        return [value for _, value in held]
    by_shard: list[list[LazyArray]] = [[] for _ in range(math.prod(scope.shards))]
    for position, shard in held:
        by_shard[position].append(shard)
    return [_joined(list(shards), scope.shards) for shards in zip(*by_shard, strict=True)]


def _joined(shards: list[LazyArray], counts: tuple[int, ...]) -> LazyArray:
    """Puts one replica together from its shards, which are in C order."""
    for axis, count in reversed(list(enumerate(counts))):
        if count > 1:
            starts = range(0, len(shards), count)
            shards = [operations.concatenated(shards[at : at + count], axis) for at in starts]
    return shards[0]


def _stored_leaf(leaf: Leaf) -> Any:
    value, spec = leaf.value, describe(leaf.value)
    if spec is None:
        return value
    if spec.key_impl:
        value = jax.random.key_data(value)
    elif spec.kind == "torch":
        value = torch_to_numpy(value, spec)
    return MemoryArray(*spec.members(), values=np.array(value), is_snapshot=True)


def _stored_branch(branch: Branch, children: list[Any]) -> Any:
    if branch.level.kind is None:
        return children[0]
    return assemble(branch.level.kind, branch.level.keys, children)
