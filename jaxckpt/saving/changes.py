"""Whether a state is the one that a checkpoint holds, whatever mesh or format wrote that."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from jaxckpt.arrays.boxes import whole
from jaxckpt.arrays.kinds import is_same_type, number_like
from jaxckpt.arrays.lazy import LazyArray, Request
from jaxckpt.arrays.spec import ArraySpec
from jaxckpt.format import origin, values
from jaxckpt.format.array_file import FilledFile, Tensor
from jaxckpt.format.checkpoint import Checkpoint
from jaxckpt.format.checksums import checksums_of
from jaxckpt.format.chunks import ChunkedArray
from jaxckpt.format.host_values import Blob, PerHostSlot, UnreadHostValues
from jaxckpt.format.scopes import Scope, node_at
from jaxckpt.saving.describe import Description
from jaxckpt.threads import run_all
from jaxckpt.tree.counterparts import pair_up
from jaxckpt.tree.flatten import Flat, named_leaves
from jaxckpt.tree.keys import join, moved
from jaxckpt.tree.stored_types import HostValues, Opaque


@dataclasses.dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class _Summarised(ArraySpec):
    """Another host's array, of which host 0 knows only the checksums."""

    checksums: list[str]


def stored_leaves(
    saved: Checkpoint, description: Description, host: int, hosts: int
) -> dict[str, Any]:
    """Under the names that a restore into this state gives them, with only that host's PerHost."""
    is_converted = origin.is_converted(saved.metadata)
    old: dict[str, Any] = {}
    for name, value in _counterparts(description.flats[None], saved.tree, saved).items():
        if name in description.own and isinstance(value, HostValues) and len(value) == hosts:
            own = value.with_blobs(host) if isinstance(value, UnreadHostValues) else value[host]
            live = description.flats[name]
            leaves = _counterparts(live, own, saved)
            names = {live.root.name: join(name, host)}  # Host 0 also compares for other hosts.
            old |= _with_blobs_as_arrays({moved(n, names): leaf for n, leaf in leaves.items()})
        else:
            old.update(named_leaves(value, name))
    if not is_converted:
        return old
    new = _new_leaves(description, host)
    old = {name: None for name, leaf in new.items() if leaf is None} | old
    optional = origin.optional_names(saved.metadata)
    return {
        name: leaf
        for name, leaf in old.items()
        if name in new or not origin.needs_no_counterpart(name, leaf, optional)
    }


def _counterparts(live: Flat, stored: Any, saved: Checkpoint) -> dict[str, Any]:
    is_converted = origin.is_converted(saved.metadata)
    found = pair_up(live, stored, is_foreign=is_converted, is_keyed=saved.is_keyed)
    leaves = dict(found.leaves)
    for tie in found.ties:
        if tie.leaves and tie.stored_names:
            tied = {name: leaves.pop(name) for name in tie.stored_names}
            first = tied[tie.stored_names[0]]
            leaves |= {leaf.name: tied.get(leaf.name, first) for leaf in tie.leaves}
    own = {leaf.name for leaf in live.leaves}
    dropped = {*found.stored_caches} - own
    return {name: leaf for name, leaf in leaves.items() if name not in dropped}


def changed_in_outline(old: Mapping[str, Any], description: Description, host: int) -> list[str]:
    """All that shows without reading stored arrays. Only host 0 answers for what is common."""
    return _changed(old, _new_leaves(description, host), description, host)


def changed_in_scopes(
    saved: Checkpoint, description: Description, hosts: int, *, overwrites: bool
) -> list[str]:
    """Compares the values that differ between hosts or replicas, by their digests."""
    old = _compared_scopes(saved.scopes, saved.tree)
    new = _compared_scopes(description.scopes, description.tree)
    changed = [n for n, scope in new.items() if n not in old or old[n].digest != scope.digest]
    for name, scope in old.items():
        # Where a resume could give only the first one's value to all, that is the same state.
        has_same_devices = scope.between == "hosts" or scope.devices == jax.local_device_count()
        could_restore = scope.values is not None and scope.hosts == hosts and has_same_devices
        if name not in new and (could_restore or overwrites):
            changed.append(name)
    return changed


def _compared_scopes(scopes: Sequence[Scope], tree: Any) -> dict[str, Scope]:
    """Pickled objects are left out, as an equal object need not give the same bytes."""
    return {each.name: each for each in scopes if not isinstance(node_at(tree, each.path), Opaque)}


def summary_of(description: Description, host: int) -> Any:
    """This host's own values as short JSON."""

    def summarised(array: LazyArray) -> list[Any]:
        return ["array", [values.encode_array_type(array), checksums_of([Request(array)])[0]]]

    return values.encode(_own_leaves(description.own, host), summarised)


def changed_in_summary(
    saved: Checkpoint, description: Description, summary: Any, host: int, hosts: int
) -> list[str]:
    new = values.decode(
        summary, lambda _, body: _Summarised(*values.decode_array_type(body[0]), checksums=body[1])
    )
    return (
        _changed(stored_leaves(saved, description, host, hosts), new, description, host)
        if description.own
        else []
    )


def changed_in_files(
    old: Mapping[str, Any], description: Description, files: Sequence[FilledFile], batch_size: int
) -> list[str]:
    """Compares the chunks that this host would write. Pickled objects are not compared."""

    def changed(file: FilledFile) -> list[str]:
        pairs = [
            (leaf.name, before, tensor, content)
            for tensor, content in zip(file.layout.tensors, file.contents, strict=True)
            if isinstance(
                before := old.get((leaf := description.arrays[tensor.array]).name), LazyArray
            )
            and is_same_type(before, leaf.array)
            and tensor.size
        ]
        now = checksums_of(
            [pair[3] for pair in pairs], [pair[2].block for pair in pairs], batch_size
        )
        stored = _stored_checksums([(before, tensor) for _, before, tensor, _ in pairs], batch_size)
        return [
            pair[0] for pair, one, other in zip(pairs, now, stored, strict=True) if one != other
        ]

    return [name for names in run_all(changed, files) for name in names]


def _stored_checksums(
    pairs: list[tuple[LazyArray, Tensor]], batch_size: int
) -> Iterator[list[str]]:
    """The index has them where a chunk was cut the same way. The others take a read."""
    known = [_indexed_checksums(*pair) for pair in pairs]
    unknown = [pair for pair, checksums in zip(pairs, known, strict=True) if checksums is None]
    requests = [Request(array, tensor.box) for array, tensor in unknown]
    read = iter(checksums_of(requests, [tensor.block for _, tensor in unknown], batch_size))
    return (checksums or next(read) for checksums in known)


def _indexed_checksums(array: LazyArray, tensor: Tensor) -> list[str] | None:
    if not isinstance(array, ChunkedArray) or array.grid.block != tensor.block:
        return None
    box = tensor.box or whole(array.shape)
    chunk = next(array.grid.chunks_in(box))
    return array.checksums_of(chunk, tensor.size) if array.grid.box(chunk) == box else None


def _new_leaves(description: Description, host: int) -> dict[str, Any]:
    common = named_leaves(description.tree)
    new = {name: leaf for name, leaf in common if not isinstance(leaf, PerHostSlot)}
    return new | _own_leaves(description.own, host)


def _own_leaves(trees: Mapping[str, Any], host: int) -> dict[str, Any]:
    return _with_blobs_as_arrays(
        {
            n: leaf
            for name, tree in trees.items()
            for n, leaf in named_leaves(tree, join(name, host))
        }
    )


def _with_blobs_as_arrays(leaves: dict[str, Any]) -> dict[str, Any]:
    """Long bytes and text are arrays here, also where format 1 kept them in its manifest."""
    blobs = {
        name: leaf if isinstance(leaf, Blob) else Blob.of(leaf) for name, leaf in leaves.items()
    }
    return leaves | {name: blob.array for name, blob in blobs.items() if blob}


def _changed(
    old: Mapping[str, Any], new: Mapping[str, Any], description: Description, host: int
) -> list[str]:
    own = tuple(f"{join(name, host)}/" for name in description.own)
    names = (name for name in new.keys() | old.keys() if not host or f"{name}/".startswith(own))
    return [n for n in names if n not in old or n not in new or not _is_alike(old[n], new[n])]


def _is_alike(before: Any, now: Any) -> bool:
    if not isinstance(now, ArraySpec):
        if type(before) is not type(now):
            return False
        if type(now) in (float, complex):  # NaN equals NaN, and -0.0 is not 0.0.
            return repr(values.encode(before)) == repr(values.encode(now))
        return isinstance(now, Opaque) or bool(before == now)
    if not isinstance(before, LazyArray):  # A number that was restored into an array.
        number = None if now.shape else number_like(before, now)
        return number is not None and checksums_of([number]) == [_checksums(now)]
    # This host's own arrays are compared chunk by chunk.
    return is_same_type(before, now) and (
        isinstance(now, LazyArray) or _checksums(before) == _checksums(now)
    )


def _checksums(array: Any) -> list[str]:
    return array.checksums if isinstance(array, _Summarised) else checksums_of([Request(array)])[0]
