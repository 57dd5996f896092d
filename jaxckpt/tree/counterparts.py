"""A stored tree's leaves, under the names that a live tree has for them.

A restore pairs them so. Saving the restored step again compares them so, and finds no change.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxckpt import flax_versions
from jaxckpt.arrays.kinds import array_kind
from jaxckpt.arrays.spec import ArraySpec
from jaxckpt.tree.caches import cache_names
from jaxckpt.tree.constants import Constants, is_constant
from jaxckpt.tree.flatten import Branch, Flat, Leaf, Node, leaves_of
from jaxckpt.tree.forms import ArrayForm, form_of
from jaxckpt.tree.keys import BOXED, join
from jaxckpt.tree.libraries import derives_from
from jaxckpt.tree.patterns import is_within
from jaxckpt.tree.per_host import PerHost
from jaxckpt.tree.positions import follow_positions, numbers_in_doubt
from jaxckpt.tree.stored_types import SCALAR_TYPES, Fields, HostValues, Opaque
from jaxckpt.tree.ties import Tie, find_ties


@dataclasses.dataclass(frozen=True, kw_only=True)
class Counterparts:
    live: Flat
    stored: Flat
    constants: Constants
    leaves: Mapping[str, Any]
    """The stored ones, by the live tree's names."""
    by_position: list[str]
    """The mappings that were stored without their keys."""
    in_doubt: list[str]
    """The mappings whose numbers were taken for keys, and could be positions."""
    stored_names: Mapping[str, str]
    """Of the leaves that were stored with a box and have none now, or the reverse."""
    filtered_out: Mapping[str, Any]
    """What was stored where the live tree is filtered. It is None in `leaves`."""
    filled_in: Mapping[str, Any]
    """What only the live tree has, as the stored one was filtered. `leaves` has it as if saved."""
    stored_caches: list[str]
    """Leaves of caches that the live tree lacks. They are None in `leaves`."""
    live_caches: set[str]
    """Leaves of caches that only the live tree has."""
    ties: list[Tie]


def pair_up(live: Flat, tree: Any, *, is_foreign: bool, is_keyed: bool) -> Counterparts:
    """`tree` is the stored one, and `is_keyed` is its checkpoint's."""
    stored, constants = Flat(tree, live.root.name), Constants(live)
    in_doubt = numbers_in_doubt(live, stored) if is_foreign and is_keyed else []
    by_position = follow_positions(live, stored, is_keyed)
    leaves = {leaf.name: leaf.value for leaf in stored.leaves}
    odd = [e for e in live.leaves if (e.value is None) != (leaves.get(e.name) is None)]
    names_agree = not odd and sum(e.name in leaves for e in live.leaves) == len(leaves)
    stored_names = dict(_other_names(odd, live, stored, leaves, is_foreign))
    leaves.update({name: leaves.pop(other) for name, other in stored_names.items()})
    filtered_out = dict(_filtered_out(odd, leaves, constants))
    filled_in = dict(_left_out(odd, leaves, constants, is_foreign))
    leaves |= dict.fromkeys(filtered_out) | {n: _as_stored(v) for n, v in filled_in.items()}
    own = {} if names_agree else {leaf.name: leaf.value for leaf in live.leaves}
    stored_caches = [] if names_agree else _lone_caches(stored, leaves, own)
    live_caches = set() if names_agree else set(_lone_caches(live, own, leaves))
    for sown in _sown_otherwise(live, stored):
        stored_caches = [*dict.fromkeys(stored_caches + _names_under(stored.node(sown.name)))]
        live_caches.update(_names_under(sown))
    leaves |= dict.fromkeys(stored_caches)
    for name in live_caches:
        leaves.pop(name, None)
    return Counterparts(
        live=live,
        stored=stored,
        constants=constants,
        leaves=leaves,
        by_position=by_position,
        in_doubt=in_doubt,
        stored_names=stored_names,
        filtered_out=filtered_out,
        filled_in=filled_in,
        stored_caches=stored_caches,
        live_caches=live_caches,
        ties=find_ties(live, leaves, names_agree),
    )


def _other_names(
    odd: list[Leaf], live: Flat, stored: Flat, leaves: Mapping[str, Any], is_foreign: bool
) -> Iterator[tuple[str, str]]:
    if not (lacking := [leaf.name for leaf in odd if leaf.name not in leaves]):
        return
    taken = {leaf.name for leaf in live.leaves}
    boxes = {
        branch.children[0].name: branch.name
        for branch in live.branches
        if len(branch.children) == 1 and derives_from(type(branch.value), "flax", "AxisMetadata")
    }
    for name in lacking:
        other = boxes.get(name, join(name, BOXED) if is_foreign or _is_box(stored, name) else name)
        if other in leaves and other not in taken:
            taken.add(other)
            yield name, other


def _is_box(stored: Flat, name: str) -> bool:
    box = stored.node(name)
    return isinstance(box, Branch) and box.level.kind is Fields and len(box.children) == 1


def _filtered_out(
    odd: list[Leaf], leaves: Mapping[str, Any], constants: Constants
) -> Iterator[tuple[str, Any]]:
    """`eqx.filter` puts None in place of all but arrays."""
    for name in (leaf.name for leaf in odd if leaf.value is None):
        if _is_no_array(stored := leaves.get(name)) and constants.place_of(name) is not None:
            yield name, stored


def _left_out(
    odd: list[Leaf], leaves: Mapping[str, Any], constants: Constants, is_foreign: bool
) -> Iterator[tuple[str, Any]]:
    lacking = [e for e in odd if leaves.get(e.name) is None and not array_kind(e.value)]
    if not lacking:
        return
    nones = {name for name, value in leaves.items() if value is None}
    # In a module that was saved with more than its arrays, None is a value.
    unfiltered = {constants.place_of(n) for n, value in leaves.items() if _is_no_array(value)}
    for leaf in lacking:
        name, value, place = leaf.name, leaf.value, constants.place_of(leaf.name)
        if value is None or not (is_foreign or is_within(name, nones)):
            continue
        if type(value) in SCALAR_TYPES:
            fits = place is not None and (place not in unfiltered or name not in nones)
        elif is_constant(value):
            fits = place is not None or callable(value)
        else:
            is_object = not isinstance(value, PerHost | np.ndarray)
            fits = is_object and place is not None and is_within(name, nones)
        if fits:
            yield name, value


def _is_no_array(stored: Any) -> bool:
    return stored is not None and not isinstance(stored, ArraySpec | HostValues)


def _as_stored(value: Any) -> Any:
    return value if type(value) in SCALAR_TYPES else Opaque(type(value).__qualname__)


def _sown_otherwise(live: Flat, stored: Flat) -> Iterator[Branch]:
    """The values of an `nnx.Intermediate` depend on the last batch, and on the number of calls."""
    for branch in live.branches:
        if branch.level.is_cache and flax_versions.is_sown(branch.value):
            other = stored.node(branch.name)
            if other is not None and _arrays_under(other) != _arrays_under(branch):
                yield branch


def _names_under(node: Node | None) -> list[str]:
    return [leaf.name for leaf in leaves_of(node)] if node else []


def _arrays_under(node: Node) -> dict[str, ArrayForm]:
    forms = ((leaf.name, form_of(leaf)) for leaf in leaves_of(node))
    return {name: form for name, form in forms if isinstance(form, ArrayForm)}


def _lone_caches(flat: Flat, own: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    if not (caches := cache_names(flat)):
        return []
    return [
        name
        for name, value in own.items()
        if value is not None and other.get(name) is None and is_within(name, caches)
    ]
