"""Compares a template's static values with a checkpoint's, and restores those that were trained."""

import collections
import functools
from collections.abc import Callable
from typing import Any

from jaxckpt import flax_versions
from jaxckpt.text import listing, shown
from jaxckpt.tree import nnx_orders
from jaxckpt.tree.flatten import Branch, Flat, leaves_of
from jaxckpt.tree.keys import join
from jaxckpt.tree.levels import Build
from jaxckpt.tree.named_values import LoadedClasses
from jaxckpt.tree.order import is_reordered
from jaxckpt.tree.patterns import Subtrees, is_within
from jaxckpt.tree.provenance import Provenance
from jaxckpt.tree.static_tables import conflicts
from jaxckpt.tree.static_values import (
    CannotDecode,
    Decoder,
    fields_of,
    is_mode,
    is_same,
    tag_of,
    with_fields,
)
from jaxckpt.tree.statics import Owner, owners_in, stored_statics

_REFILLED = (list, set, dict, collections.deque)


class StaticMatcher:
    """Changes nothing itself. `builds` and `effects` put the saved values in place later.

    A flag for training or evaluation, such as `deterministic`, comes back only if `sets_modes`.
    """

    def __init__(
        self, saved: Provenance, skip: Subtrees, classes: LoadedClasses, sets_modes: bool
    ) -> None:
        self.differences: list[tuple[str, str]] = []
        self.not_stored: list[str] = []
        """Training has changed these to a value that could not be stored, or deleted them."""
        self.in_doubt: list[str] = []
        """These differ, and the checkpoint cannot tell whether training or the program did that."""
        self.owners: dict[str, Owner] = {}
        """The template's objects, by name."""
        self.statics: dict[str, dict[str, Any]] = {}
        """The template's static values, as a save would store them."""
        self.added: set[str] = set()
        """Objects that training has added. All their static values are the checkpoint's."""
        self._saved = saved
        self._skip = skip
        self._sets_modes = sets_modes
        self._decoder = Decoder(classes)

    @property
    def effects(self) -> list[Callable[[], object]]:
        return self._decoder.effects

    def match(self, live: Flat) -> dict[Branch, Build]:
        """Returns how to build the containers whose static values are not the template's."""
        owners = list(owners_in(live))
        statics = stored_statics(owners)
        self.statics |= statics
        self.owners |= {owner.name: owner for owner in owners}
        builds: dict[Branch, Build] = {}
        for owner in owners:
            if self._skip.unused:
                self._skip.note_matches(join(owner.name, each) for each in owner.statics)
            saved, own = self._saved.statics.get(owner.name), statics.get(owner.name, {})
            if saved is None or (saved == own and not self._saved.changed):
                continue
            try:
                new = self._trained_values(owner.name, owner.statics, own, saved)
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                self.differences.append((owner.name, f"unusable static values: {error!r}"))
                continue
            if new and owner.branch and type(owner.value) is collections.deque:
                builds[owner.branch] = functools.partial(collections.deque, maxlen=new["maxlen"])
            elif new and owner.branch:
                builds[owner.branch] = functools.partial(_built, owner.branch.level.build, new)
            elif new:
                self.effects.append(functools.partial(_assign, owner.value, new))
        self._check_orders(live)
        return builds

    def all_of(self, name: str) -> dict[str, Any]:
        """Returns the static values of an object that the template lacks."""
        return dict(self._decoder.decode(self._saved.statics.get(name, {})))

    def _trained_values(
        self,
        owner: str,
        live: dict[str, Any],
        live_encoded: dict[str, Any],
        saved_encoded: dict[str, Any],
    ) -> dict[str, Any]:
        """Returns the values that replace the template's, which are `live`, by attribute."""
        new = {}
        is_added = bool(self.added) and is_within(owner, self.added)
        for field, saved in saved_encoded.items():
            name, own = join(owner, field), live_encoded.get(field)
            if name in self._skip or (field in live_encoded and own == saved):
                continue
            # A generator or an iterator is state, and never a setting.
            is_state = tag_of(saved) == tag_of(own) == "state"
            if tag_of(saved) == "function" and not is_added:
                if name in self._saved.changed:
                    self.not_stored.append(name)
            elif name in self._saved.changed or is_added or is_state:
                if self._sets_modes or not is_mode(field, saved) or field not in live:
                    new[field] = self._decoded(name, saved, live.get(field))
            elif tag_of(saved) == tag_of(own) == "record":
                trained = self._trained_fields(name, live[field], live_encoded[field], saved)
                if trained:
                    new[field] = with_fields(live[field], trained)
            elif field in live_encoded:
                self._compare_setting(name, field, own, saved)
        unsaved = (join(owner, field) for field in live if field not in saved_encoded)
        self.not_stored += [n for n in unsaved if n in self._saved.changed and n not in self._skip]
        return new

    def _trained_fields(
        self, name: str, record: Any, live_encoded: Any, saved_encoded: Any
    ) -> dict[str, Any]:
        """Each field of a record, such as a config, is a setting or a trained value by itself."""
        fields = fields_of(record) or {}
        return self._trained_values(name, fields, live_encoded["fields"], saved_encoded["fields"])

    def _compare_setting(
        self, name: str, field: str, live_encoded: Any, saved_encoded: Any
    ) -> None:
        """Notes what is wrong with keeping the template's value, which is not the saved one."""
        found = conflicts(name, saved_encoded, live_encoded)
        self.differences += [each for each in found if each[0] not in self._skip]
        is_known = self._saved.has_start or tag_of(saved_encoded) == "dtype"
        if not (is_known or is_mode(field, saved_encoded) or is_same(saved_encoded, live_encoded)):
            self.in_doubt.append(name)

    def _decoded(self, name: str, stored: Any, like: Any) -> Any:
        try:
            return self._decoder.decode(stored, like)
        except CannotDecode as reason:
            self.differences.append((name, f"a static value that training changed, but {reason}"))
            return like

    def _check_orders(self, live: Flat) -> None:
        if not self._saved.orders:
            return
        for name, candidates in nnx_orders.orders_in(live).items():
            branch = live.node(name)
            if not (isinstance(branch, Branch) and nnx_orders.is_numbered(branch)):
                continue  # The template has the keys, and is matched by them.
            if all(leaf.name in self._skip for leaf in leaves_of(branch)):
                continue
            pairs = [(a, b) for a in self._saved.orders.get(name, ()) for b in candidates]
            for saved, own in pairs:
                if is_reordered(saved, own):
                    orders = [listing(list(map(shown, each))) for each in (saved, own)]
                    line = "saved by position in the order {}; a model here has {}".format(*orders)
                    self.differences.append((name, line))
                    break


def _built(build: Build, statics: dict[str, Any], children: list[Any]) -> Any:
    built = build(children)  # It is a new object, which no one has hashed yet.
    for attribute, value in statics.items():
        object.__setattr__(built, attribute, value)
    return built


def _assign(owner: Any, statics: dict[str, Any]) -> None:
    """A list or dict is refilled, as the program may hold it under another name too."""
    for attribute, value in statics.items():
        old: Any = getattr(owner, attribute, None)
        if type(old) is type(value) and type(old) in _REFILLED and old is not value:
            old.clear()
            if isinstance(old, set | dict):
                old.update(value)
            else:
                old.extend(value)
        elif flax_versions.is_graph_class(type(owner)) and not hasattr(owner, attribute):
            setattr(owner, attribute, value)  # NNX keeps a list of the attributes.
        else:
            object.__setattr__(owner, attribute, value)
