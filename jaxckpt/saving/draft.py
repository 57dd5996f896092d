"""Checks a state and describes it, before any of it leaves a device."""

import itertools
import logging
from typing import Any

import jax

from jaxckpt.devices.fetch import (
    HostArray,
    Outgoing,
    fetch,
    has_device_axis,
    is_held_by,
    is_replica_at_hand,
    replicas_differ,
)
from jaxckpt.errors import MismatchError, UnsupportedError
from jaxckpt.format.checksums import checksum
from jaxckpt.text import listing, shown
from jaxckpt.threads import run_all
from jaxckpt.tree import pickling
from jaxckpt.tree.arrays import describe, summary
from jaxckpt.tree.containers import assemble
from jaxckpt.tree.flatten import Branch, Flat, Leaf, fold, join, plain_key
from jaxckpt.tree.per_host import PerHost
from jaxckpt.tree.select import Replicated, Subtrees
from jaxckpt.tree.stored import SCALAR_TYPES, HostValues, Opaque, StoredArray

logger = logging.getLogger("jaxckpt")


class Draft:
    """A state as a stored tree, and the live arrays that are still to be fetched.

    Args:
        host: This host's place in each list of `PerHost` values.
        process: The process that will write the arrays that are not sharded across hosts.
    """

    def __init__(
        self, state: Any, replicated: Replicated, allow_pickle: bool, *, host: int, process: int
    ) -> None:
        self.arrays: list[Outgoing] = []
        self.sharded: list[Outgoing] = []
        """Arrays that the writing process does not hold all of."""
        self.own_arrays: list[Outgoing] = []
        """Those inside a `PerHost`."""
        self.per_host: dict[str, HostValues] = {}
        self.leaves: dict[str, Any] = {}
        """The stored leaves outside any `PerHost`."""
        self.object_arrays: list[StoredArray] = []
        self.pickled: bytes | None = None
        self._replicated = Subtrees("replicated", replicated)
        self._allow_pickle = allow_pickle
        self._host = host
        self._process = process
        self._unknown: list[Leaf] = []
        flat = Flat(state)
        self.tree = fold(flat.root, self._shared_leaf, _stored_branch)
        for branch in flat.branches if self._replicated.unused else ():
            _ = branch.name in self._replicated  # An empty subtree is a match too.
        if self._replicated.unused:
            raise MismatchError(
                f"replicated names {min(self._replicated.unused)!r}, which is not in the state."
            )
        if allow_pickle:
            self._pickle(flat)

    def outline(self) -> list[str]:
        """What all hosts must have in common, a line for each leaf."""
        spanning = {each.name for each in self.sharded}
        lines = [f"{name} (PerHost)" for name in self.per_host]
        for name, leaf in self.leaves.items():
            line = f"{name} {summary(leaf)}" if isinstance(leaf, StoredArray) else name
            lines.append(f"{line} (sharded across hosts)" if name in spanning else line)
        return sorted(lines)

    def fingerprint(self) -> str:
        # With their order, which is the order of the collectives.
        lines = self.outline() + [each.name for each in self.sharded]
        return checksum("\n".join(lines).encode(errors="backslashreplace"))

    def fetch(self) -> list[tuple[str, HostArray]]:
        """The arrays that this process holds whole, by name, in host memory."""
        outgoing = self.arrays + self.own_arrays
        return [(each.name, host) for each, host in zip(outgoing, fetch(outgoing), strict=True)]

    def check_replicas(self) -> None:
        replicated = [each for each in self.arrays if each.replicated]
        differing = itertools.compress(replicated, run_all(replicas_differ, replicated))
        report_differences(list(differing), "device")

    def _shared_leaf(self, leaf: Leaf) -> Any:
        name, value = leaf.name, leaf.value
        replicated = name in self._replicated and not leaf.held
        if isinstance(value, PerHost):
            own = fold(
                Flat(value.value, join(name, self._host)).root, self._own_leaf, _stored_branch
            )
            self.per_host[name] = HostValues([own])
            return self.per_host[name]
        if type(value) is HostValues:
            # A state that was loaded without a template is saved again with each host's value.
            parts = (Flat(part, join(name, host)).root for host, part in enumerate(value))
            return HostValues(fold(part, self._unreplicated_leaf, _stored_branch) for part in parts)
        stored = self.leaves[name] = self._leaf(leaf, replicated)
        return stored

    def _unreplicated_leaf(self, leaf: Leaf) -> Any:
        return self._leaf(leaf, False)

    def _leaf(self, leaf: Leaf, replicated: bool) -> Any:
        if type(leaf.value) in SCALAR_TYPES:
            return leaf.value
        outgoing = _outgoing(leaf.name, leaf.value, replicated)
        if outgoing is None:
            return self._unknown_leaf(leaf)
        is_whole = replicated or is_held_by(outgoing.value, self._process)
        (self.arrays if is_whole else self.sharded).append(outgoing)
        return outgoing.array

    def _own_leaf(self, leaf: Leaf) -> Any:
        if type(leaf.value) in SCALAR_TYPES:
            return leaf.value
        outgoing = _outgoing(leaf.name, leaf.value, False)
        if outgoing is None:
            raise UnsupportedError(
                f"Cannot save {shown(leaf.name)}: a PerHost holds no {type(leaf.value).__name__}."
            )
        if not getattr(outgoing.value, "is_fully_addressable", True) and not is_held_by(
            outgoing.value, jax.process_index()
        ):
            raise UnsupportedError(f"{shown(leaf.name)} is in a PerHost, but sharded across hosts.")
        self.own_arrays.append(outgoing)
        return outgoing.array

    def _unknown_leaf(self, leaf: Leaf) -> Opaque:
        kind = type(leaf.value)
        if kind is Opaque:
            return Opaque(leaf.value.description)
        if not self._allow_pickle:
            what = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
            dtype = f" of dtype {leaf.value.dtype}" if hasattr(kind, "dtype") else ""
            raise UnsupportedError(
                f"Cannot save {shown(leaf.name)}: it is a {what}{dtype}. Store plain values, "
                "register its class as a pytree, or pass allow_pickle=True."
            )
        self._unknown.append(leaf)
        return Opaque(kind.__qualname__, len(self._unknown) - 1)

    def _pickle(self, flat: Flat) -> None:
        self.pickled, values = pickling.dumps(flat, self._unknown)
        for number, value in enumerate(values):
            outgoing = _outgoing(f"__objects__/{number}", value, False)
            if outgoing is None or not is_held_by(outgoing.value, self._process):
                raise UnsupportedError(
                    "A pickled object holds an array that is sharded across hosts."
                )
            self.arrays.append(outgoing)
            self.object_arrays.append(outgoing.array)


def report_differences(
    differing: list[Outgoing], unit: str, scalars: list[str] | None = None
) -> None:
    """For leaves of which one copy is saved, though the copies on each device or host differ."""
    if keys := [each.name for each in differing if each.array.key_impl and each.replicated]:
        raise UnsupportedError(
            f"The PRNG keys {listing(keys)} differ from {unit} to {unit}, and only the first would "
            f"be saved: after a resume every {unit} would draw the same noise. Wrap them in "
            "jaxckpt.PerHost, or keep one key and fold in jax.lax.axis_index inside the step."
        )
    if names := [each.name for each in differing] + (scalars or []):
        logger.warning(
            "These leaves differ from %s to %s, and only the first %s's values are saved: %s. "
            "To keep them all, wrap them in jaxckpt.PerHost.", unit, unit, unit, listing(names),
        )  # fmt: skip


def _stored_branch(branch: Branch, children: list[Any]) -> Any:
    kind, keys = branch.level.kind, branch.level.keys
    if kind is None:
        return children[0]
    try:
        stored = assemble(
            kind, [key if type(key) is str else plain_key(key) for key in keys], children
        )
    except TypeError as error:
        raise UnsupportedError(f"Cannot save {shown(branch.name)}: it has {error}.") from None
    if len(stored) < len(children):
        raise UnsupportedError(f"Cannot save {shown(branch.name)}: two of its keys are the same.")
    return stored


def _outgoing(name: str, value: Any, replicated: bool) -> Outgoing | None:
    array = describe(value)
    if array is None:
        return None
    if array.kind == "jax":
        if isinstance(value, jax.ShapeDtypeStruct | jax.core.Tracer):
            raise UnsupportedError(f"Cannot save {shown(name)}: it is abstract, and has no values.")
        if value.is_deleted():
            raise UnsupportedError(
                f"Cannot save {shown(name)}: it was deleted, or donated to a step. "
                "Save the state that the step returned."
            )
    if replicated and array.kind != "scalar" and not has_device_axis(value):
        raise MismatchError(
            f"{shown(name)} is {summary(array)}, with no leading axis for the "
            f"{jax.local_device_count()} local devices. Pass replicated=[...] with only the "
            "subtrees that have one."
        )
    if array.key_impl:
        value = jax.random.key_data(value)
    if not replicated or array.kind == "scalar":
        return Outgoing(name, array, value)
    if not is_replica_at_hand(value):
        raise UnsupportedError(
            f"{shown(name)} is replicated, but no replica is whole on this host."
        )
    array.shape = array.shape[1:]
    return Outgoing(name, array, value, True)
