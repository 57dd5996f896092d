"""Finds the sharding of each array, where that is not simply the template's.

`jax.eval_shape` loses what `device_put` and `with_sharding_constraint` do, so an abstract leaf
without a sharding does not ask for one device. And a step may return other shardings than it was
given, with which the next step is another program, whose sums may have other bits.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax

from jaxckpt import jax_versions
from jaxckpt.arrays.kinds import describe
from jaxckpt.arrays.lazy import LazyArray
from jaxckpt.devices import meshes, shardings
from jaxckpt.devices.replica_placing import Replicas
from jaxckpt.devices.targets import (
    CannotPlace,
    StandIn,
    Target,
    lacks_sharding,
    partition_of,
    place_of,
    pmap_sharding,
)
from jaxckpt.format.chunks import ChunkedArray
from jaxckpt.format.orbax_shards import OrbaxShardsArray
from jaxckpt.restoring.fresh import InitNeeded
from jaxckpt.restoring.options import Remedies
from jaxckpt.tree.flatten import Flat
from jaxckpt.tree.forms import unwrapped
from jaxckpt.tree.provenance import Provenance
from jaxckpt.tree.saved_shardings import FirstShardings, SavedSharding, equivalence


class ShardingResolver:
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
        self._has_taken_a_saved_sharding = False
        self._candidates: dict[tuple[int, int], list[Any]] = {}

    def for_template(
        self, name: str, stored: LazyArray, template: Any, target: Target, *, may_call_init: bool
    ) -> Target:
        """Returns the target with the sharding that the leaf is to have.

        A leaf keeps the template's sharding, unless training has changed it. One with none gets:
        1. `init`'s, if that has run anyway, so that the state is on one mesh;
        2. the saved one, if it fits this job's devices;
        3. `init`'s, for which `InitNeeded` is raised;
        4. none. If it was sharded, its name goes into `unplaced`.
        """
        if target.kind != "jax":
            return target
        if not lacks_sharding(template):
            if name not in self._provenance.resharded_from:
                return target
            # A live template that is not committed is the caller's to place after the restore.
            may_move = target.sharding is not None or isinstance(template, StandIn)
            return (may_move and self._as_training_left_it(name, stored, target)) or target
        if target.copies:
            self._refuse_a_partition(template)
            if target.sharding is None:
                return target
            return target._replace(sharding=pmap_sharding(stored.shape, self._provenance.pmap_axis))
        fresh = self._fresh if may_call_init else None
        if fresh and fresh.is_made and (found := self._as_in_init(name, stored, template, target)):
            return found
        saved = self._saved(name, stored)
        if found := self._as_saved(saved, stored, template, target):
            self._has_taken_a_saved_sharding |= jax.device_count() > 1
            return found
        is_split = was_sharded(stored) if saved is None else saved.is_split
        if fresh and not fresh.is_made and (is_split or jax.device_count() > 1):
            raise InitNeeded
        self._refuse_a_partition(template)
        if is_split:
            self.unplaced.append(name)
        return target

    def follow_init(self) -> None:
        """Is called if some leaves will come from `init`, whose mesh may not be the saved one."""
        if self._fresh and not self._fresh.is_made and self._has_taken_a_saved_sharding:
            raise InitNeeded

    def _as_saved(
        self, saved: SavedSharding | None, stored: LazyArray, template: Any, target: Target
    ) -> Target | None:
        partition = partition_of(template)
        if saved is None:
            return target if not partition and self._is_known_to_be_unsharded(stored) else None
        sharding = self._rebuilt(saved, stored.shape)
        if sharding is None:
            return None
        if partition:  # The template lacks only the devices of its mesh.
            if (
                not saved.mesh.axes
                or sharding.mesh.shape_tuple != template.sharding.mesh.shape_tuple
            ):
                return None
            mesh = jax.sharding.Mesh(
                sharding.mesh.devices, saved.mesh.axes, axis_types=template.sharding.mesh.axis_types
            )
            sharding = jax.NamedSharding(mesh, partition, memory_kind=sharding.memory_kind)
        if not (saved.mesh.axes or saved.memory or self._is_resuming):
            # Another program may pass it to a step on any devices, so it stays uncommitted.
            return target._replace(device=shardings.only_device(sharding))
        return target._replace(sharding=sharding)

    def _as_in_init(
        self, name: str, stored: LazyArray, template: Any, target: Target
    ) -> Target | None:
        fresh = self._fresh_leaf(name, template)
        spec = describe(fresh)
        if not spec or spec.shape != stored.shape or lacks_sharding(fresh):
            return None
        if found := self._as_training_left_it(name, stored, target):
            return found
        sharding, device, _ = place_of(fresh) if spec.kind == "jax" else (None, None, None)
        saved = self._saved(name, stored)
        if sharding is None and saved and saved.is_split:  # It may be too large for one device.
            sharding = self._rebuilt(saved, stored.shape, self._meshes_of_the_start)
        return target._replace(sharding=sharding, device=None if sharding else device)

    def _as_training_left_it(self, name: str, stored: LazyArray, target: Target) -> Target | None:
        """Returns None unless training changed the sharding, and the program has not since."""
        first, saved = self._provenance.resharded_from, self._provenance.shardings.get(name)
        if not self._is_resuming or target.copies or name not in first or saved is None:
            return None
        if name not in self._start or not equivalence()(first[name], self._start[name]):
            return None
        if not self._starts_as_the_run_did:
            return None
        sharding = self._rebuilt(saved, stored.shape, self._meshes_of_the_start)
        return sharding and target._replace(sharding=sharding, device=None, layout=None)

    @functools.cached_property
    def _starts_as_the_run_did(self) -> bool:
        """If one leaf has a new mesh, no other may go back to the old one."""
        first = self._provenance.shardings | self._provenance.resharded_from
        is_same = equivalence()
        pairs = ((first[name], now) for name, now in self._start.items() if name in first)
        # Hosts may differ in their own arrays, and must still come to the same answer.
        return all(
            is_same(*pair) or all(each is None or each.mesh.is_local for each in pair)
            for pair in pairs
        )

    @functools.cached_property
    def _start(self) -> FirstShardings:
        """The shardings with which this job would begin a new run, as far as they are known."""
        leaves = (leaf for flat in self._starting_trees() for leaf in flat.leaves)
        return meshes.first_shardings_of((leaf.name, leaf.value) for leaf in leaves)

    def _starting_trees(self) -> list[Flat]:
        made = [self._fresh.flat(self._root)] if self._fresh and self._fresh.is_made else []
        return made + self.templates[:1]

    @staticmethod
    def _refuse_a_partition(template: Any) -> None:
        if partition := partition_of(template):
            raise CannotPlace(
                f"is sharded as {partition} on an abstract mesh, and no mesh is active. "
                f"Restore inside `with {jax_versions.MESH_SETTER}(mesh):`"
            )

    def for_addition(self, name: str, stored: LazyArray, target: Target) -> Target:
        """Returns the target of an array that training has added, with its saved sharding."""
        saved = self._saved(name, stored)
        if target.kind != "jax" or target.copies or saved is None:
            return target
        sharding = self._rebuilt(saved, stored.shape, self._meshes_of_the_start)
        self._has_taken_a_saved_sharding = True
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
    def _meshes_of_the_start(self) -> list[Any]:
        leaves = (leaf for flat in self._starting_trees() for leaf in flat.leaves)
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
