"""Builds what training has added to a state, for which the template has no class."""

import collections
import contextlib
import enum
import functools
import pathlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from jaxckpt import flax_versions
from jaxckpt.arrays.kinds import array_kind
from jaxckpt.arrays.lazy import LazyArray
from jaxckpt.devices.targets import fits_jax
from jaxckpt.errors import MismatchError
from jaxckpt.restoring.recipes import Recipe
from jaxckpt.restoring.static_matching import StaticMatcher
from jaxckpt.text import shown
from jaxckpt.tree import forms, named_values
from jaxckpt.tree.counterparts import Counterparts
from jaxckpt.tree.flatten import Branch, Flat, Leaf, Node, leaves_of
from jaxckpt.tree.holders import NNX
from jaxckpt.tree.keys import key_text
from jaxckpt.tree.libraries import derives_from
from jaxckpt.tree.provenance import Provenance
from jaxckpt.tree.static_values import CannotDecode, new_record
from jaxckpt.tree.statics import PLAIN_CONTAINERS, Owner
from jaxckpt.tree.stored_types import HostValues, NotedDict


class Growth:
    """Tells where training has changed the form of a state, and which classes it put there."""

    def __init__(
        self,
        provenance: Provenance,
        statics: StaticMatcher,
        classes: named_values.LoadedClasses,
        templates: list[Flat],
    ) -> None:
        self._provenance = provenance
        self._statics = statics
        self._classes = classes
        self._twins = _Twins(templates, statics.owners)

    def has_changed(self, node: Node) -> bool:
        """Whether the template's node has the form from which training has changed it."""
        origin = self._provenance.started_as.get(node.name)
        return origin is not None and forms.is_origin(origin, forms.form_of(node))

    def added_entries(self, node: Branch, stored: Branch, left_out: set[str]) -> dict[Any, Node]:
        """Returns the stored children that training has added to a dict, by their keys."""
        first_keys = self._provenance.started_as[node.name].get("keys")
        if first_keys is None or node.level.kind is None or not _can_take_entries(node.value):
            return {}
        known = {*first_keys, *map(key_text, node.level.keys)}
        return {
            key: child
            for key, child in zip(stored.level.keys, stored.children, strict=True)
            if key_text(key) not in known and not _lies_in(child, left_out)
        }

    def is_container_in_graph(self, stored: Branch) -> bool:
        """Whether an NNX object of the template has a module, list or dict there, with no state."""
        if stored.name in self._statics.owners:
            return True
        parent, _, key = stored.name.rpartition("/")
        owner = self._statics.owners.get(parent)
        return owner is not None and type(owner.statics.get(key)) in (list, dict)

    def twin_of(self, stored: Node) -> Any:
        """Returns a template for an added object, or None if there is none like it."""
        if isinstance(stored, Leaf):
            return None
        names = self._provenance.classes.get(stored.name)
        name = names[0] if names else named_values.class_name(type(stored.value))
        twin = self._twins.template_for(name, stored)
        if twin is not None:
            self._statics.added.add(stored.name)
        return twin

    def with_classes(self, stored: Node, recipe: Any) -> Any:
        """Wraps the recipe of plain values in the classes that they had.

        Raises:
            CannotDecode: One of the classes cannot be made from those values.
        """
        trial = stored.value
        for name in reversed(self._provenance.classes.get(stored.name, ())):
            kind = self._classes.find(name)
            if kind is None:
                raise CannotDecode(f"this program has not defined its class, {name}")
            statics = self._statics.all_of(stored.name)
            trial = _rebuilt(kind, statics, [trial])  # It fails now, and not after all is read.
            recipe = Recipe(functools.partial(_rebuilt, kind, statics), [recipe])
        return recipe

    def named_value(self, stored: Leaf, needs_enums: bool) -> Any:
        """For text that has no template. A path becomes one again, and an enum if it must."""
        name = self._provenance.classes[stored.name][-1]
        kind = self._classes.find(name) if needs_enums or name == named_values.PATH else None
        if kind is None or not issubclass(kind, enum.Enum | pathlib.PurePath):
            return stored.value
        try:
            return named_values.from_text(kind, stored.value)
        except ValueError as error:
            raise MismatchError(f"{shown(stored.name)} cannot be restored: {error}.") from None


def needs_replacing(
    node: Node, stored: Node, origin: forms.Origin, pairs: Counterparts, left_out: set[str]
) -> bool:
    """Whether the stored node is so unlike the template's that it is restored without that."""
    if isinstance(node, Branch) and node.level.is_cache:
        return False
    if forms.unwrapped(node) is not node and not named_values.is_named_value(node.value):
        # A variable stays, and its content is looked at in its turn.
        return stored.value is None and forms.kind_of(forms.form_of(node)) == "dict"
    if _lies_in(stored, left_out) or isinstance(stored.value, HostValues):
        return False
    inner = node.children[0] if isinstance(node, Branch) and node.children else node
    if inner.name in pairs.stored_names:  # One of the two is in Linen's box.
        return False
    if stored.value is None and pairs.constants.place_of(node.name) is not None:
        return False  # `eqx.filter` has put None there.
    live, saved = forms.form_of(node), forms.form_of(stored)
    if isinstance(live, forms.ArrayForm) and isinstance(saved, forms.ArrayForm):
        if saved.shape not in (live.shape, live.shape[1:]):  # The first may be `pmap`'s axis.
            return "shape" in origin
        return array_kind(node.value) == "jax" and not fits_jax(saved.dtype)
    if isinstance(live, forms.Container) and isinstance(saved, forms.Container):
        return live.is_sequence != saved.is_sequence and not live.keys
    return live != "object" and forms.kind_of(live) != forms.kind_of(saved)


def sharded_like(template: Any, stored: Any) -> jax.ShapeDtypeStruct | None:
    """Returns a template for an array that grew in training, if the old one's sharding fits it."""
    if not (_is_spread(template) and isinstance(stored, LazyArray)):
        return None
    if stored.key_impl or len(stored.shape) != template.ndim or not fits_jax(stored.dtype):
        return None
    with contextlib.suppress(ValueError):  # The new shape cannot be divided among the devices.
        template.sharding.shard_shape(stored.shape)
        return jax.ShapeDtypeStruct(stored.shape, stored.dtype, sharding=template.sharding)
    return None


def _is_spread(value: Any) -> bool:
    """Whether it is an array, live or abstract, on a mesh of several devices."""
    sharding = getattr(value, "sharding", None) if array_kind(value) == "jax" else None
    return isinstance(sharding, jax.sharding.NamedSharding) and sharding.mesh.size > 1


def _lies_in(stored: Node, names: set[str]) -> bool:
    """Whether the node has leaves, and all are among those."""
    leaves = leaves_of(stored) if names else []
    return bool(leaves) and all(leaf.name in names for leaf in leaves)


def _rebuilt(kind: Any, statics: dict[str, Any], parts: list[Any]) -> Any:
    """Gives a restored container or text its class. Only a class that holds plain data is called.

    Raises:
        CannotDecode: The class is none of those.
    """
    [stored] = parts
    if issubclass(kind, enum.Enum | pathlib.PurePath):
        try:
            return named_values.from_text(kind, stored)
        except ValueError as error:
            raise CannotDecode(str(error)) from error
    if derives_from(kind, "flax", "Variable"):
        return kind(stored)
    if kind is collections.deque and type(stored) is list:
        return collections.deque(stored, statics.get("maxlen"))
    if not isinstance(stored, dict) or flax_versions.is_graph_class(kind):
        raise CannotDecode(f"a {kind.__name__} cannot be made from the saved values alone")
    if kind is list or kind is tuple:  # NNX has numbered the items.
        if set(stored) != set(range(len(stored))):
            raise CannotDecode("only a part of the list's items were saved")
        return kind(stored[index] for index in range(len(stored)))
    is_flax_mapping = any(derives_from(kind, "flax", each) for each in ("FrozenDict", "State"))
    if is_flax_mapping or kind in (dict, collections.OrderedDict, collections.Counter):
        return kind(dict(stored))
    return new_record(kind, dict(stored) | statics)


def with_entries(container: Any, entries: dict[Any, Any]) -> Any:
    """Adds to a container that has just been built."""
    if derives_from(type(container), "flax", "FrozenDict"):
        return container.copy(entries)
    for key, value in entries.items():
        if hasattr(type(container), "__setitem__"):
            container[key] = value
        else:
            setattr(container, key, value)
    return container


def _can_take_entries(container: Any) -> bool:
    kind = type(container)
    if kind is NotedDict:  # Its notes name the positions of the keys that it has.
        return False
    return (
        hasattr(kind, "__setitem__")
        or derives_from(kind, "flax", "FrozenDict")
        or kind.__name__ in ("Namespace", "SimpleNamespace")
    )


class _Twins:
    """Finds an object of the template that is built like one that training has added.

    An EMA or a best model starts as None and becomes a copy of the model. With the model as its
    template, it gets its class, its functions and its sharding.
    """

    def __init__(self, templates: list[Flat], owners: Mapping[str, Owner]) -> None:
        """Matching fills both arguments before it asks for a twin."""
        self._templates = templates
        self._owners = owners
        self._by_class: dict[str, list[Any]] | None = None
        self._by_leaves: dict[str, dict[frozenset[Any], Any]] = {}

    def template_for(self, class_name: str, stored: Node) -> Any:
        """Returns None if there is no twin."""
        if self._by_class is None:
            self._by_class = {}
            for each in self._objects():
                self._by_class.setdefault(named_values.class_name(type(each)), []).append(each)
        if class_name not in self._by_leaves:
            flats = (Flat(each) for each in self._by_class.get(class_name, ()))
            self._by_leaves[class_name] = {
                _leaves_under(flat.root): flat.root.value for flat in flats if _can_be_copied(flat)
            }
        twin = self._by_leaves[class_name].get(_leaves_under(stored))
        if flax_versions.is_graph_class(type(twin)):
            return flax_versions.clone(twin)
        return twin

    def _objects(self) -> Iterator[Any]:
        # A plain container has nothing to lend but the shardings of its arrays.
        has_shards = any(_is_spread(leaf.value) for leaf in self._templates[0].leaves)
        for branch in self._templates[0].branches:
            is_plain = type(branch.value) in PLAIN_CONTAINERS
            if not is_plain or (has_shards and any(_is_spread(e.value) for e in leaves_of(branch))):
                yield branch.value
        for owner in self._owners.values():
            if flax_versions.is_graph_class(type(owner.value)):
                yield owner.value


def _can_be_copied(flat: Flat) -> bool:
    """An object that is restored in place would get the values of both."""
    holders = [branch for branch in flat.branches if branch.level.holder]
    return not holders or (holders == [flat.root] and holders[0].level.holder is NNX)


def _leaves_under(node: Node) -> frozenset[Any]:
    leaves = set()
    for leaf in leaves_of(node):
        leaves.add((leaf.name.removeprefix(node.name).removeprefix("/"), forms.form_of(leaf)))
    return frozenset(leaves)
