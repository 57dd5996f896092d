"""What a job passes from its start to each of its checkpoints, for the next `resume`.

A requeued job builds the same template as the first one. So whatever a saved state has that the
job's template lacked is the work of training, and the next `resume` must bring it back.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxckpt import flax_versions
from jaxckpt.cluster import job_size
from jaxckpt.devices import meshes
from jaxckpt.gc_pause import collection_paused
from jaxckpt.tree import forms, saved_shardings, static_values
from jaxckpt.tree.flatten import Flat
from jaxckpt.tree.keys import join, key_text
from jaxckpt.tree.named_values import class_name
from jaxckpt.tree.patterns import is_within
from jaxckpt.tree.per_host import PerHost
from jaxckpt.tree.provenance import Provenance
from jaxckpt.tree.saved_shardings import FirstShardings
from jaxckpt.tree.statics import PLAIN_CONTAINERS, owners_in, stored_statics


class Outline(NamedTuple):
    """A tree without its leaves' values. It keeps no array or module alive."""

    forms: dict[str, forms.Form]
    statics: dict[str, dict[str, Any]]


class Lineage:
    """Remembers how a job started, and tells each save what has happened to the state since."""

    def __init__(self) -> None:
        self._start: Outline | None = None
        self._has_template = False
        self._has_rewound = False
        self._history = Provenance()
        self._first_shardings: FirstShardings = {}
        self._compared: Any = None
        """The stored form of the shardings for which `_resharded_from` was found."""
        self._resharded_from: FirstShardings = {}

    def start(self, template: Any, root: str = "", applied: Iterable[str] = ()) -> None:
        """Notes the template of a job that found no checkpoint, and its rules of `applied.py`."""
        outline = None if template is None else _outline_of(template, root)
        self.note_restore(outline, Provenance(applied=set(applied)), is_resume=False)

    def note_shardings(self, template: Flat, earlier: Provenance | None = None) -> None:
        """Notes how a resumed job's template is sharded. `earlier` tells what that leaves open."""
        inherited = earlier.shardings | earlier.resharded_from if earlier else {}
        own = meshes.first_shardings_of((leaf.name, leaf.value) for leaf in template.leaves)
        # A later template may be the trained state itself.
        self._first_shardings = inherited | own | self._first_shardings
        self._compared = None

    def note_rewind(self) -> None:
        """Notes that the job will go on from the next checkpoint that it restores, in any way."""
        self._has_rewound = True

    def note_restore(self, template: Outline | None, earlier: Provenance, is_resume: bool) -> None:
        """Notes a restore: its template as it was before, and the checkpoint's provenance."""
        # The job goes on from this state, which has had only its own rules. Any other restore may
        # be just a look at an older checkpoint, and the state in training keeps the rules it had.
        if is_resume or (self._has_rewound and template is not None):
            self._history.applied, self._has_rewound = set(), False
        origins = {
            name: {member: each for member, each in origin.items() if member != "order"}
            for name, origin in earlier.started_as.items()
        }
        self._history |= Provenance(
            changed=earlier.changed, started_as=origins, applied=earlier.applied
        )
        if template is None:
            return
        if self._start is not None:  # A later template may be the trained state itself.
            template = Outline(
                template.forms | self._start.forms, template.statics | self._start.statics
            )
        self._start, self._has_template = template, True

    def with_own_changes(self, saved: Provenance) -> Provenance:
        """Returns a checkpoint's provenance with what this job has changed.

        After a rewind the template is the trained state, so those changes must be restored too.
        """
        containers = {}
        for name, origin in self._history.started_as.items():
            if origin.get("kind") == "list":
                containers[name] = {"kind": "list"}
            elif origin.get("kind") == "dict" and name not in saved.started_as:
                containers[name] = {"kind": "dict"}  # It gets the saved order back.
        return saved | Provenance(changed=self._history.changed, started_as=containers)

    def start_if_unset(self, state: Any) -> None:
        """Takes the state as the job's start, if it had no template. Only the first call counts."""
        if self._start is None:
            self._start = _outline_of(state, "")

    def provenance(self, described: dict[str, Any], flats: Iterable[Flat]) -> dict[str, Any]:
        """Returns the provenance to save, given the one that the state's description has."""
        flats, own = list(flats), Provenance.from_plain(described)
        now = Outline(forms.forms_in(flats), own.statics)
        if self._start is None:
            self._start = now
        self._history |= Provenance(
            changed=set(_changed_statics(self._start, now)),
            started_as=dict(self._changed_forms(self._start, now)),
        )
        saved = own | self._history
        saved.has_start = self._has_template
        # Shardings seldom change after the first step, so most saves compare no single leaf.
        if (stored := described.get("shardings", [])) != self._compared:
            self._resharded_from = saved_shardings.resharded(self._first_shardings, own.shardings)
            self._compared = stored
        saved.resharded_from = self._resharded_from
        if saved.started_as:
            saved.classes |= _classes_within(flats, saved.started_as)
            if job_size()[1] > 1:
                saved.started_as |= _with_key_orders(saved.started_as, now)
        if saved.changed:
            saved.statics |= _with_whole_values(flats, saved)
        return saved.to_plain()

    def _changed_forms(self, start: Outline, now: Outline) -> Iterator[tuple[str, forms.Origin]]:
        for name, form in now.forms.items():
            first = start.forms.get(name, form)
            if first == form:
                continue
            # A job that never resumed may save unrelated models, one after the other.
            origin = forms.origin_of(first, form, has_template=self._has_template)
            if origin:
                yield name, origin


def _outline_of(tree: Any, root: str) -> Outline:
    with collection_paused():
        flats = [Flat(tree, root)]
        flats += [
            Flat(leaf.value.value, join(leaf.name, job_size()[0]))
            for leaf in flats[0].leaves
            if isinstance(leaf.value, PerHost)
        ]
        owners = (owner for flat in flats for owner in owners_in(flat))
        return Outline(forms.forms_in(flats), stored_statics(owners))


def _changed_statics(start: Outline, now: Outline) -> Iterator[str]:
    for owner, statics in now.statics.items():
        first = start.statics.get(owner, statics)
        if first != statics:
            for name, _ in static_values.different_fields(owner, first, statics):
                # An attribute that is or was a leaf is matched as a leaf.
                if name not in now.forms and name not in start.forms:
                    yield name


def _with_key_orders(origins: dict[str, forms.Origin], now: Outline) -> dict[str, forms.Origin]:
    """The stored tree has the first host's order of keys, and another host's may differ."""
    ordered = {}
    for name, origin in origins.items():
        form = now.forms.get(name)
        if "keys" in origin and isinstance(form, forms.Container) and form.dict_class:
            ordered[name] = origin | {"order": [key_text(key) for key in form.keys]}
    return ordered


def _classes_within(flats: Sequence[Flat], places: Mapping[str, Any]) -> dict[str, list[str]]:
    classes: dict[str, list[str]] = {}
    for flat in flats:
        for branch in reversed(flat.branches):
            if type(branch.value) not in PLAIN_CONTAINERS and is_within(branch.name, places):
                kind = type(branch.value)
                if flax_versions.is_variable(branch.value):
                    kind = flax_versions.variable_class(branch.value)
                classes.setdefault(branch.name, []).append(class_name(kind))
        # `nnx.state` has dicts in place of all that an NNX object is made of.
        for owner in owners_in(flat) if classes else ():
            if type(owner.value) is not dict and is_within(owner.name, places):
                classes.setdefault(owner.name, [class_name(type(owner.value))])
    return classes


def _with_whole_values(flats: Sequence[Flat], saved: Provenance) -> dict[str, dict[str, Any]]:
    """A description has only the digest of a large value, and a changed one must come back."""
    places = set(saved.changed)
    for name in saved.changed:
        while name:
            name = name.rpartition("/")[0]
            places.add(name)
    budget, statics = static_values.LARGE, {}
    for owner in (owner for flat in flats for owner in owners_in(flat) if owner.name in places):
        stored = statics[owner.name] = dict(saved.statics.get(owner.name, {}))
        for attribute in stored.keys() & owner.statics.keys():
            if join(owner.name, attribute) in places:
                encoder = static_values.Encoder(budget)
                whole = encoder.encode(attribute, owner.statics[attribute])
                if whole is not static_values.UNSTORABLE and encoder.size <= budget:
                    stored[attribute] = whole
                    budget -= encoder.size
    return statics
