"""Walks the leaves of an open checkpoint without reading any of their values."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxckpt.format.host_values import Blob, UnreadHostValues
from jaxckpt.format.scopes import Scope
from jaxckpt.tree.flatten import Flat
from jaxckpt.tree.keys import join
from jaxckpt.tree.stored_types import HostValues


class StoredLeaf(NamedTuple):
    """A Python value or a lazy array. Where each host has its own value, each is one of these."""

    name: str
    common_name: str
    """The name without any host's number, which stays the same when hosts begin to differ."""
    value: Any


def stored_leaves(tree: Any, name: str = "", common_name: str = "") -> Iterator[StoredLeaf]:
    """Yields all leaves. Long text and bytes come as the arrays that hold them."""
    for leaf in Flat(tree).leaves:
        value = leaf.value
        full_name, shared_name = _below(name, leaf.name), _below(common_name, leaf.name)
        if isinstance(value, HostValues):
            parts = value.all_with_blobs() if isinstance(value, UnreadHostValues) else value
            for host, part in enumerate(parts):
                yield from stored_leaves(part, join(full_name, host), shared_name)
        else:
            yield StoredLeaf(full_name, shared_name, value.array if type(value) is Blob else value)


def leaves_of_all_hosts(tree: Any, scopes: Sequence[Scope]) -> Iterator[StoredLeaf]:
    """Yields the tree's leaves, and then the other hosts' and replicas' under the same names."""
    yield from stored_leaves(tree)
    for scope in scopes:
        if scope.values is None:
            continue
        for host in range(scope.hosts):
            for value in scope.copies_of(host, reads_blobs=False).values:
                yield from stored_leaves(value, scope.name, scope.name)


def _below(root: str, name: str) -> str:
    return "/".join(part for part in (root, name) if part)
