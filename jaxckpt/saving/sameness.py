"""Whether a state is the one that a checkpoint already holds."""

from collections.abc import Mapping
from typing import Any

from jaxckpt.devices.fetch import HostArray
from jaxckpt.format import values
from jaxckpt.format.checksums import BlockChecksums
from jaxckpt.format.manifest import Grid, Manifest
from jaxckpt.threads import run_all
from jaxckpt.tree.arrays import is_same_type
from jaxckpt.tree.flatten import named_leaves
from jaxckpt.tree.stored import Opaque, StoredArray


def changed_leaves(
    saved: Manifest, tree: Any, fetched: Mapping[StoredArray, HostArray]
) -> list[str]:
    """Their names. Arrays that are sharded across hosts and pickled objects are not compared."""
    old, new = dict(named_leaves(saved.tree)), dict(named_leaves(tree))

    def is_same(name: str) -> bool:
        before, now = old[name], new[name]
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
