"""Makes the provenance that a live tree has by itself, with no knowledge of its training."""

from collections.abc import Iterable

from jaxckpt.arrays.facade import Lazy, heritage_in
from jaxckpt.tree import nnx_orders
from jaxckpt.tree.flatten import Flat
from jaxckpt.tree.heritage import Heritage
from jaxckpt.tree.named_values import class_name, is_named_value
from jaxckpt.tree.provenance import Provenance, prefixes_of
from jaxckpt.tree.statics import owners_in, stored_statics


def provenance_of(flats: Iterable[Flat]) -> Provenance:
    provenance = Provenance()
    for flat in flats:
        classes = {
            branch.name: [class_name(type(branch.value))]
            for branch in flat.branches
            if branch.level.kind is None and is_named_value(branch.value)
        }
        own = Provenance(stored_statics(owners_in(flat)), classes, nnx_orders.orders_in(flat))
        provenance = provenance | _inherited(flat) | own
    return provenance


def _inherited(flat: Flat) -> Provenance:
    """A tree of lazy arrays has plain containers, so its arrays carry their checkpoint's."""
    sources: dict[int, tuple[Provenance, list[tuple[str, str]]]] = {}
    for leaf in flat.leaves:
        if type(leaf.value) is Lazy and isinstance(heritage := heritage_in(leaf.value), Heritage):
            _, moves = sources.setdefault(id(heritage.provenance), (heritage.provenance, []))
            moves.append((heritage.name, leaf.name))
    inherited = Provenance()
    for provenance, moves in sources.values():
        inherited = provenance.moved(prefixes_of(moves)) | inherited
    return inherited
