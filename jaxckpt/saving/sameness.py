"""Whether a state is the one that a checkpoint already holds."""

from collections.abc import Mapping
from typing import Any

from jaxckpt.devices.fetch import HostArray
from jaxckpt.format import origin, values
from jaxckpt.format.checksums import BlockChecksums
from jaxckpt.format.manifest import Grid, Manifest
from jaxckpt.threads import run_all
from jaxckpt.tree.arrays import is_same_type, number_like
from jaxckpt.tree.flatten import join, named_leaves
from jaxckpt.tree.stored import Opaque, StoredArray


def changed_leaves(
    saved: Manifest, tree: Any, fetched: Mapping[StoredArray, HostArray]
) -> list[str]:
    """Their names. Arrays that are sharded across hosts and pickled objects are not compared."""
    new = dict(named_leaves(tree))
    old = _as_restored(saved, new)

    def is_same(name: str) -> bool:
        before, now = old[name], new[name]
        is_scalar = isinstance(now, StoredArray) and not now.shape and now in fetched
        if is_scalar and (number := number_like(before, now)) is not None:
            return number.tobytes() == fetched[now].tobytes()
        if not isinstance(before, StoredArray) or not isinstance(now, StoredArray):
            return type(before) is type(now) and (
                isinstance(now, Opaque) or repr(values.encode(before)) == repr(values.encode(now))
            )
        if not is_same_type(before, now):
            return False
        if isinstance(before.source, Grid) or now not in fetched:
            return True
        return _has_checksums(fetched[now], before, saved.block_size)

    common = [name for name in new if name in old]
    changed = [
        name for name, same in zip(common, run_all(is_same, common), strict=True) if not same
    ]
    return changed + sorted(old.keys() ^ new.keys())


def _as_restored(saved: Manifest, new: Mapping[str, Any]) -> dict[str, Any]:
    """The saved leaves under the names that a restore into the new state's classes gives them."""
    old = dict(named_leaves(saved.tree))
    if not origin.is_converted(saved.metadata):
        return old
    for name, leaf in new.items():
        if name not in old and (boxed := join(name, origin.NNX_VALUE)) in old:
            old[name] = old.pop(boxed)
        elif leaf is None:
            old.setdefault(name, None)
    optional = origin.optional_names(saved.metadata)
    return {
        name: leaf
        for name, leaf in old.items()
        if name in new or not origin.needs_no_counterpart(name, leaf, optional)
    }


def _has_checksums(now: HostArray, before: StoredArray, block_size: int) -> bool:
    chunks = now.chunks()
    chunk = next(chunks, None)
    for piece in before.source:
        hasher, left = BlockChecksums(block_size), piece.size
        while left and chunk is not None:
            hasher.add(chunk[:left])
            left, chunk = (
                max(0, left - chunk.size),
                chunk[left:] if left < chunk.size else next(chunks, None),
            )
        if hasher.finish() != piece.checksums:
            return False
    return True
