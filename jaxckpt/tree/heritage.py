"""What a lazy array remembers of its checkpoint, for the load or save that takes it.

The containers around it cannot: JAX maps a plain dict together only with another plain dict.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jaxckpt.tree.flatten import Flat
from jaxckpt.tree.provenance import Provenance
from jaxckpt.tree.stored_types import Notes


class Heritage(NamedTuple):
    is_keyed: bool
    """As `Checkpoint.is_keyed`."""
    above: tuple[tuple[str, Notes], ...]
    """The notes of the containers around the array, each with the array's name inside that."""
    name: str
    """The array's name in its checkpoint."""
    provenance: Provenance
    """The checkpoint's."""

    def notes_around(self, name: str) -> Iterator[tuple[str, Notes]]:
        """By the containers' names, now that the array has this one. It may have left them."""
        for inner, notes in self.above:
            if f"/{name}".endswith(f"/{inner}"):
                yield name.removesuffix(inner).removesuffix("/"), notes


def notes_by_name(flat: Flat) -> dict[str, Notes]:
    return {branch.name: notes for branch, notes in flat.noted}


def heritage_of(
    name: str, notes: Mapping[str, Notes], is_keyed: bool, provenance: Provenance
) -> Heritage:
    above, outer = [], name if notes else ""
    while outer:
        outer = outer.rpartition("/")[0]
        if outer in notes:
            above.append((name.removeprefix(outer).removeprefix("/"), notes[outer]))
    return Heritage(is_keyed, tuple(above), name, provenance)
