"""Nodes of a stored tree whose value was not the same on all hosts or replicas.

The tree itself always holds the first one's value, so most readers need not know of this. A `Scope`
beside the tree names such a node, says between what it differed, and holds the other values. These
are stored as a `PerHost`'s are, each in its own host's index.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from jaxckpt.arrays.lazy import LazyArray
from jaxckpt.format.host_values import PerHostSlot, UnreadHostValues
from jaxckpt.format.values import count, expect
from jaxckpt.tree.flatten import Flat, walk
from jaxckpt.tree.keys import key_text
from jaxckpt.tree.levels import assemble, opener_for
from jaxckpt.tree.stored_types import HostValues, Placeholder

Path: TypeAlias = tuple[Any, ...]
"""The keys that lead to a node of a stored tree."""
Between: TypeAlias = Literal["hosts", "rows", "devices"]
"""Each host has one value; or one for each row of `pmap`'s axis; or a shard on each device."""
_PICKLE = "__own_pickle__"


class Copies(NamedTuple):
    """What one host held of a node."""

    values: list[Any]
    """Its distinct values, as stored trees. One that equals the tree's own is left out."""
    holders: list[tuple[int, int | None]]
    """For each of its rows or devices, or once for the host: the number of the row or shard, and
    an index into `values`. None stands for the value in the tree."""

    def encoded(self) -> dict[str, Any]:
        return {"values": self.values, "holders": self.holders}

    @property
    def positions(self) -> tuple[int, ...]:
        return tuple(position for position, _ in self.holders)

    def resolved(self, first: Any) -> list[Any]:
        """Returns the value of each holder. `first` is the value in the tree."""
        return [first if index is None else self.values[index] for _, index in self.holders]


class OwnPickle(NamedTuple):
    """One host's value of a leaf that only `allow_pickle` can store."""

    description: str
    data: bytes
    arrays: list[Any]
    """Those inside the object, which `data` refers to by number."""

    def encoded(self) -> dict[str, Any]:
        return {_PICKLE: list(self)}

    @classmethod
    def decoded(cls, value: Any) -> "OwnPickle | None":
        """Returns None for any other stored tree."""
        if type(value) is dict and list(value) == [_PICKLE]:
            return cls(*value[_PICKLE])
        return None


@dataclasses.dataclass(frozen=True)
class Scope:
    """One node that differed, with the values of all hosts."""

    path: Path
    between: Between
    hosts: int
    devices: int
    """How many devices host 0 had."""
    shards: tuple[int, ...]
    """Between devices: into how many parts each axis of the array was divided."""
    first_will_do: bool
    """Where the values cannot be given back, a resume takes the first one's without asking."""
    digest: str
    """Tells whether a later save has the same values."""
    values: HostValues | PerHostSlot | None
    """The `Copies` of each host, encoded. None if they were too large to store."""

    @property
    def name(self) -> str:
        return name_of(self.path)

    def encoded(self) -> dict[str, Any]:
        """Returns the scope as a stored tree."""
        return dict(vars(self))

    @classmethod
    def decoded(cls, members: Any, tree: Any) -> "Scope":
        """Raises what `values.decoding` takes for a malformed file."""
        scope = cls(
            expect(tuple, members["path"]),
            members["between"],
            count(members["hosts"]),
            count(members["devices"]),
            tuple(map(count, members["shards"])),
            expect(bool, members["first_will_do"]),
            expect(str, members["digest"]),
            members["values"],
        )
        node = node_at(tree, scope.path)
        has_all_hosts = isinstance(scope.values, HostValues) and len(scope.values) == scope.hosts
        if scope.between not in ("hosts", "rows", "devices"):
            raise ValueError("a scope of an unknown kind")
        if scope.between != "hosts" and not isinstance(node, LazyArray):
            raise ValueError("replicas of something that is no array")
        if scope.values is not None and not has_all_hosts:
            raise ValueError("a scope without a value for each host")
        return scope

    def copies_of(self, host: int, *, reads_blobs: bool = True) -> Copies:
        """Reads only that host's index. Without `reads_blobs`, long text stays a `Blob`."""
        assert isinstance(self.values, HostValues)
        if isinstance(self.values, UnreadHostValues) and not reads_blobs:
            members = self.values.with_blobs(host)
        else:
            members = self.values[host]
        return Copies(members["values"], members["holders"])


def name_of(path: Path) -> str:
    return "/".join(map(key_text, path))


def node_at(tree: Any, path: Path) -> Any:
    for key in path:
        tree = tree[key]
    return tree


def replaced(tree: Any, nodes: Mapping[Path, Any]) -> Any:
    """Returns a copy of a stored tree that has those nodes in place of its own."""
    if () in nodes:
        return nodes[()]
    opener = opener_for(tree)
    if opener is None or not nodes:
        return tree
    below: dict[Any, dict[Path, Any]] = {}
    for path, node in nodes.items():
        below.setdefault(path[0], {})[path[1:]] = node
    level = opener(tree)
    pairs = zip(level.keys, level.children, strict=True)
    children = [replaced(child, below.get(key, {})) for key, child in pairs]
    return assemble(level.kind, level.keys, children)


class Place(NamedTuple):
    """Where a scope's node, or one leaf of it, stands in a rearranged tree."""

    path: Path
    is_whole: bool


class _Mark(Placeholder):
    """Stands for a leaf of a scope's node while the tree is rearranged."""

    def __init__(self, number: int, path: Path) -> None:
        self.number = number
        self.path = path


def places_after(
    rearrange: Callable[[Any], Any], tree: Any, scopes: Sequence[Scope]
) -> list[list[Place]]:
    """Follows each scope's node through a selection or a renaming of the tree's leaves.

    A node that stays in one piece has one place, and one that is left out has none. Any other has a
    place for each leaf that remains.
    """
    marks: dict[Path, _Mark] = {}
    sizes = [0] * len(scopes)
    for number, scope in enumerate(scopes):
        for path, _ in _leaves(node_at(tree, scope.path)):
            marks[scope.path + path] = _Mark(number, path)
            sizes[number] += 1
    found: list[list[tuple[Path, Path]]] = [[] for _ in scopes]
    for path, leaf in _leaves(rearrange(replaced(tree, marks))):
        if isinstance(leaf, _Mark):
            found[leaf.number].append((path, leaf.path))
    return [_places(pairs, size) for pairs, size in zip(found, sizes, strict=True)]


def _places(pairs: list[tuple[Path, Path]], size: int) -> list[Place]:
    """`pairs` has the new path of each leaf that remains, and its old path within the node."""
    if len(pairs) == size:
        path, within = pairs[0]
        root = path[: len(path) - len(within)]
        if all(path == root + within for path, within in pairs):
            return [Place(root, is_whole=True)]
    return [Place(path, is_whole=False) for path, _ in pairs]


def _leaves(tree: Any) -> Iterator[tuple[Path, Any]]:
    """Yields each leaf and each empty container of a stored tree, with its path."""
    for steps, node in walk(Flat(tree).root):
        yield tuple(key for key, _ in steps), node.value


def carried_over(
    scopes: Sequence[Scope], tree: Any, select: Callable[[Any], Any], change: Callable[[Any], Any]
) -> list[Scope]:
    """Returns the scopes of a copy of the tree, whose leaves are selected and then changed."""
    if not scopes:
        return []
    carried = []
    for scope, places in zip(scopes, places_after(select, tree, scopes), strict=True):
        for path, is_whole in places:
            # The other hosts' values of a part cannot be told, but that they differed is kept.
            values = None
            if is_whole and isinstance(scope.values, HostValues):
                values = HostValues(change(value) for value in scope.values)
            carried.append(dataclasses.replace(scope, path=path, values=values))
    return carried
