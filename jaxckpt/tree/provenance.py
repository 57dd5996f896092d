"""What a checkpoint records of its state beyond the leaves. docs/format.md specifies it."""

import dataclasses
import operator
from collections.abc import Iterable, Mapping
from typing import Any, Self

from jaxckpt.errors import CorruptError
from jaxckpt.tree import saved_shardings
from jaxckpt.tree.keys import longest_prefix, moved
from jaxckpt.tree.saved_shardings import FirstShardings, SavedSharding

_BY_NAME = {"statics": dict, "classes": list, "orders": list, "started_as": dict}
_SHARDINGS = ("shardings", "resharded_from")


@dataclasses.dataclass
class Provenance:
    """The dicts go by the names of nodes."""

    statics: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    """The static values of each object, by attribute, as `static_values` stores them."""
    classes: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    """Of enums, paths and what training added. A wrapper comes before its content."""
    orders: dict[str, list[list[str]]] = dataclasses.field(default_factory=dict)
    """The keys of each mapping that NNX knows only by position. There may be several candidates."""
    changed: set[str] = dataclasses.field(default_factory=set)
    """The static values that training has changed."""
    started_as: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    """The first form of each node whose form training has changed."""
    applied: set[str] = dataclasses.field(default_factory=set)
    """The rules of `skip` and `rename` that a `resume` has applied on the way to this state."""
    has_start: bool = False
    """The job had a template, so `changed` is complete. `jaxckpt.save` cannot know."""
    shardings: dict[str, SavedSharding] = dataclasses.field(default_factory=dict)
    """Of the JAX arrays that were committed to their devices."""
    device_count: int = 0
    """Of the job that saved. If it is 0, `shardings` may be incomplete."""
    resharded_from: FirstShardings = dataclasses.field(default_factory=dict)
    """The first sharding of each array whose sharding training has changed."""
    pmap_axis: str = ""
    """The name of the device axis that was taken off the replicated arrays, if it had one."""

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any], where: object = "The checkpoint") -> Self:
        members: dict[str, Any] = {}
        for name, kind in _BY_NAME.items():
            members[name] = member = plain.get(name, {})
            if not (_holds_only(member, dict, str) and _holds_only([*member.values()], list, kind)):
                raise CorruptError(f"{where} has no valid manifest: its {name} are malformed.")
        lists_of_text = [
            *members["classes"].values(),
            *(order for orders in members["orders"].values() for order in orders),
            *(
                origin.get(member, [])
                for origin in members["started_as"].values()
                for member in ("keys", "lost", "order")
            ),
        ]
        are_texts = all(_holds_only(each, list, str) for each in lists_of_text)
        if not (are_texts and all(members["classes"].values())):
            raise CorruptError(f"{where} has no valid manifest: its provenance is malformed.")
        for name in ("changed", "applied"):
            if not _holds_only(plain.get(name, []), list, str):
                raise CorruptError(f"{where} has no valid manifest: its {name} is malformed.")
            members[name] = set(plain.get(name, []))
        try:
            members["shardings"] = saved_shardings.from_plain(plain.get("shardings", []))
            members["device_count"] = operator.index(plain.get("device_count", 0))
            uncommitted, axis = plain.get("first_uncommitted", []), plain.get("pmap_axis", "")
            if not (_holds_only(uncommitted, list, str) and type(axis) is str):
                raise TypeError("a name is no text")
            first = saved_shardings.from_plain(plain.get("first_shardings", []))
            members |= {"resharded_from": dict.fromkeys(uncommitted) | first, "pmap_axis": axis}
        except (ValueError, TypeError, LookupError) as error:
            raise CorruptError(
                f"{where} has no valid manifest: its shardings are malformed."
            ) from error
        return cls(**members, has_start=bool(plain.get("has_start")))

    @classmethod
    def of_each_host(cls, plain: Mapping[str, Any], where: object) -> list["Provenance"]:
        """Returns one for each host that saved, or only one if theirs were all the same."""
        first, parts = cls.from_plain(plain, where), plain.get("hosts", [])
        if not _holds_only(parts, list, dict):
            raise CorruptError(f"{where} has no valid manifest: its hosts are malformed.")
        return [first | cls.from_plain(part, where) for part in parts] or [first]

    def beyond(self, first: "Provenance") -> "Provenance":
        """Returns what must be added to another host's to get this one."""
        members: dict[str, Any] = {}
        for member in (*_BY_NAME, *_SHARDINGS):
            own, others = getattr(self, member), getattr(first, member)
            members[member] = {
                name: each for name, each in own.items() if others.get(name, ...) != each
            }
        for name, origin in first.started_as.items():
            if "order" in origin and name not in self.started_as:  # Its keys are as they began.
                members["started_as"][name] = origin | {"order": origin.get("keys", [])}
        return Provenance(**members, changed=self.changed - first.changed)

    def to_plain(self) -> dict[str, Any]:
        members = {name: getattr(self, name) for name in _BY_NAME}
        members |= {"changed": sorted(self.changed), "applied": sorted(self.applied)}
        members["has_start"] = self.has_start and bool(self.statics)
        members["shardings"] = saved_shardings.to_plain(self.shardings)
        members["device_count"] = self.device_count
        committed = {name: each for name, each in self.resharded_from.items() if each}
        members["first_shardings"] = saved_shardings.to_plain(committed)
        members["first_uncommitted"] = sorted(self.resharded_from.keys() - committed.keys())
        members["pmap_axis"] = self.pmap_axis
        return {name: member for name, member in members.items() if member}

    def __or__(self, other: "Provenance") -> "Provenance":
        names = (field.name for field in dataclasses.fields(self) if field.name != "pmap_axis")
        joined = Provenance(**{name: getattr(self, name) | getattr(other, name) for name in names})
        joined.device_count = other.device_count or self.device_count
        joined.pmap_axis = other.pmap_axis or self.pmap_axis
        return joined

    def moved(self, prefixes: Mapping[str, str]) -> "Provenance":
        """Returns it under new names. What lies under none of the prefixes is left out."""

        def is_kept(name: str) -> bool:
            return longest_prefix(name, prefixes) is not None

        members: dict[str, Any] = {}
        for member in (*_BY_NAME, *_SHARDINGS):
            by_name = getattr(self, member)
            # What has moved goes last, and so replaces what was in its place.
            names = sorted(filter(is_kept, by_name), key=lambda n: moved(n, prefixes) != n)
            members[member] = {moved(name, prefixes): by_name[name] for name in names}
        changed = {moved(name, prefixes) for name in self.changed if is_kept(name)}
        return dataclasses.replace(self, **members, changed=changed)


def prefixes_of(moves: Iterable[tuple[str, str]]) -> dict[str, str]:
    """From the old and new names of leaves, those of the containers that have moved with them.

    A container stays where it is if any of its leaves does.
    """
    prefixes: dict[str, str] = {}
    for old, new in moves:
        while prefixes.get(old) != new:
            if old == new or old not in prefixes:
                prefixes[old] = new
            old_parent, _, old_key = old.rpartition("/")
            new_parent, _, new_key = new.rpartition("/")
            if old_key != new_key or not old or not new:
                break
            old, new = old_parent, new_parent
    return prefixes


def _holds_only(container: Any, kind: Any, item_kind: type) -> bool:
    return type(container) is kind and set(map(type, container)) <= {item_kind}
