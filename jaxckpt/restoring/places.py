"""Finds the sharding of each array for which the template has none.

`jax.eval_shape` loses what `device_put` and `with_sharding_constraint` do, so an abstract leaf
without a sharding does not ask for one device. It gets the saved sharding, or else `init`'s.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax

from jaxckpt.arrays.kinds import describe
from jaxckpt.arrays.lazy import LazyArray
from jaxckpt.devices import meshes, shardings
from jaxckpt.devices.replica_placing import Replicas
from jaxckpt.devices.targets import Target, lacks_sharding, place_of
from jaxckpt.format.chunks import ChunkedArray
from jaxckpt.format.orbax_shards import OrbaxShardsArray
from jaxckpt.restoring.options import Remedies
from jaxckpt.tree.flatten import Flat
from jaxckpt.tree.forms import unwrapped
from jaxckpt.tree.provenance import Provenance
from jaxckpt.tree.saved_shardings import SavedSharding


class Places:
    """Completes the targets of one restore. Every host comes to the same answers."""

    def __init__(self, tree: Any, provenance: Provenance, remedies: Remedies, root: str) -> None:
        """`tree` is the stored one, with the names that `provenance` has."""
        self.templates: list[Flat] = []
        """Matching fills it. The first is the caller's."""
        self.unplaced: list[str] = []
        """The leaves that were sharded, and for which no sharding was found."""
        self._tree = tree
        self._provenance = provenance
        self._is_resuming = remedies.is_resuming
        fresh = remedies.init
        self._fresh = None if fresh is None or fresh.is_the_template else fresh
        self._root = root
        self._candidates: dict[tuple[int, int], list[Any]] = {}

    def for_template(
        self, name: str, stored: LazyArray, template: Any, target: Target, *, may_call_init: bool
    ) -> Target:
        """Returns the target with a sharding, if the template's leaf leaves that open."""
        if target.kind != "jax" or target.copies or not lacks_sharding(template):
            return target
        saved = self._saved(name, stored)
        if saved is None and self._is_known_to_be_unsharded(stored):
            return target
        if saved is not None and (sharding := self._rebuilt(saved, stored.shape)):
            if not (saved.mesh.axes or saved.memory or self._is_resuming):
                # Another program may pass it to a step on any devices, so it stays uncommitted.
                return target._replace(device=shardings.only_device(sharding))
            return target._replace(sharding=sharding)
        is_split = was_sharded(stored) if saved is None else saved.is_split
        if may_call_init and (is_split or jax.device_count() > 1):
            fresh = self._fresh_leaf(name, template)
            spec = describe(fresh)
            if spec and spec.shape == stored.shape and not lacks_sharding(fresh):
                if spec.kind != "jax":
                    return target
                sharding, device, _ = place_of(fresh)
                return target._replace(sharding=sharding, device=device)
        if is_split:
            self.unplaced.append(name)
        return target

    def for_addition(self, name: str, stored: LazyArray, target: Target) -> Target:
        """Returns the target of an array that training has added, with its saved sharding."""
        saved = self._saved(name, stored)
        if target.kind != "jax" or target.copies or saved is None:
            return target
        sharding = self._rebuilt(saved, stored.shape, self._meshes_of_the_template)
        return target._replace(sharding=sharding)

    def _saved(self, name: str, stored: LazyArray) -> SavedSharding | None:
        by_name = self._provenance.shardings
        return by_name.get(self._stored_names.get(stored, name)) if by_name else None

    @functools.cached_property
    def _stored_names(self) -> dict[LazyArray, str]:
        """The template has another name for a tied weight, or for one in Linen's box."""
        leaves = Flat(self._tree).leaves
        return {leaf.value: leaf.name for leaf in leaves if isinstance(leaf.value, LazyArray)}

    def _is_known_to_be_unsharded(self, stored: LazyArray) -> bool:
        """For an array with no saved sharding. A job on other devices may now have one for it."""
        if stored.kind != "jax":
            return not stored.shape
        return self._has_as_many_devices

    @functools.cached_property
    def _has_as_many_devices(self) -> bool:
        return self._provenance.device_count == jax.device_count()

    def _rebuilt(
        self, saved: SavedSharding, shape: tuple[int, ...], in_use: Sequence[Any] = ()
    ) -> Any:
        key = id(saved), len(in_use)
        if key not in self._candidates:
            self._candidates[key] = meshes.candidates_for(saved, in_use)
        return next((each for each in self._candidates[key] if meshes.divides(each, shape)), None)

    @functools.cached_property
    def _meshes_of_the_template(self) -> list[Any]:
        leaves = self.templates[0].leaves if self.templates else []
        placed = (getattr(leaf.value, "sharding", None) for leaf in leaves)
        found = (getattr(sharding, "mesh", None) for sharding in placed)
        return list(dict.fromkeys(each for each in found if isinstance(each, jax.sharding.Mesh)))

    def _fresh_leaf(self, name: str, template: Any) -> Any:
        if self._fresh is None:
            return None
        flat = self._fresh.flat(self._root)
        node = flat.node(name) or flat.node(self._template_names.get(id(template), name))
        return node and unwrapped(node).value

    @functools.cached_property
    def _template_names(self) -> dict[int, str]:
        """What training added can have another part of the template as its own."""
        return {id(leaf.value): leaf.name for flat in self.templates[:1] for leaf in flat.leaves}


def was_sharded(stored: LazyArray) -> bool:
    """Tells it from the way the array is stored, which is all that formats 1 and 2 have."""
    if isinstance(stored, Replicas):
        return was_sharded(stored.first)
    if isinstance(stored, ChunkedArray):
        return math.prod(stored.grid.placement.shards) > 1
    # An array that host 0 relays says what host 0 has found.
    return isinstance(stored, OrbaxShardsArray) or getattr(stored, "was_sharded", False)
