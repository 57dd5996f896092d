"""One restore from an open checkpoint: match, read, and only then change anything."""

import logging
from collections.abc import Iterable
from typing import Any

import jax

from jaxckpt import jax_versions
from jaxckpt.cluster import job_size
from jaxckpt.devices.programs import allowing_transfers
from jaxckpt.devices.targets import lacks_sharding
from jaxckpt.errors import MismatchError, UnsupportedError
from jaxckpt.format.checkpoint import Checkpoint
from jaxckpt.gc_pause import collection_paused
from jaxckpt.restoring import in_place
from jaxckpt.restoring.advice import FOR_THE_RUNNER, advice_for
from jaxckpt.restoring.equinox_order import named_in_order
from jaxckpt.restoring.foreign_names import with_template_names
from jaxckpt.restoring.host_statics import own_provenance
from jaxckpt.restoring.lineage import Outline
from jaxckpt.restoring.matching import Matcher
from jaxckpt.restoring.options import LoadOptions, Remedies, Restored
from jaxckpt.restoring.places import ShardingResolver
from jaxckpt.restoring.reading import Loads
from jaxckpt.restoring.recipes import build
from jaxckpt.text import listing, shown
from jaxckpt.transforms.rename import renamed_with_provenance
from jaxckpt.transforms.select import narrowed
from jaxckpt.tree.flatten import Flat, named_leaves
from jaxckpt.tree.forms import forms_in
from jaxckpt.tree.keys import join
from jaxckpt.tree.patterns import root_of, suggestion
from jaxckpt.tree.provenance import Provenance
from jaxckpt.tree.sketch import sketch
from jaxckpt.wording import worded

logger = logging.getLogger("jaxckpt")


class Unfit(MismatchError):
    """A template does not fit. `names` are the leaves that differ, and `summary` has no advice.

    It does not leave this package: users get a plain `MismatchError` with the same text.
    """

    def __init__(self, summary: str, advice: str, names: list[str]) -> None:
        super().__init__(f"{summary}\n{advice}")
        self.summary = summary
        self.names = names


@allowing_transfers()
def restore(checkpoint: Checkpoint, like: Any, options: LoadOptions) -> Restored:
    """In this process alone."""
    try:
        restoring = Restore(checkpoint, like, options, Loads(), Remedies())
    except Unfit as error:
        raise MismatchError(str(error)) from None
    restoring.read()
    return restoring.finish()


def spans_hosts(like: Any) -> bool:
    """Whether a restore into this template may give an array of which other hosts have parts."""
    return job_size()[1] > 1 and any(_may_span_hosts(leaf.value) for leaf in Flat(like).leaves)


def _may_span_hosts(template: Any) -> bool:
    sharding = getattr(template, "sharding", None)
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        return True
    if isinstance(sharding, jax.sharding.Sharding):
        return not sharding.is_fully_addressable
    return lacks_sharding(template)


class Restore:
    """Making one raises what is wrong with the template. Hosts agree between its stages."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        like: Any,
        options: LoadOptions,
        loads: Loads,
        remedies: Remedies,
        applied: Iterable[str] = (),
    ) -> None:
        """`applied` are the rules of `skip` and `rename` that later checkpoints will have had."""
        if options.arrays == "lazy" and (like is not None or options.replicated):
            raise ValueError(
                'arrays="lazy" takes no template, and no replicated. Give those to a second load, '
                "with the lazy tree in place of the path."
            )
        self._checkpoint = checkpoint
        self._options = options
        self._loads = loads
        root = root_of(options.only)
        self._remedies = remedies
        with collection_paused():
            recorded, unresolved = own_provenance(checkpoint, remedies)
            self._tree, provenance = renamed_with_provenance(
                checkpoint.tree, recorded, options.rename
            )
            self._provenance = provenance | Provenance(applied=set(applied))
            if remedies.lineage:
                provenance = remedies.lineage.with_own_changes(provenance)
            places = ShardingResolver(self._tree, provenance, remedies, root)
            self._matcher = Matcher(checkpoint, loads, options, remedies, provenance, places)
            self._recipe = self._match(like, root)
        line = "differed between the hosts, whose number has changed, so it needs an on_resize"
        skip = self._matcher.skip
        self._matcher.differences += [(name, line) for name in unresolved if name not in skip]
        self._check_skip()
        self._check(has_template=like is not None, root=root)
        if self._matcher.unloaded.needs_init:
            places.follow_init()
        self._check_places()

    @property
    def size(self) -> int:
        return self._loads.size

    @property
    def updates(self) -> list[in_place.Update]:
        return self._matcher.updates

    def read(self) -> None:
        self._matcher.unloaded.take_from_init()
        with collection_paused():
            self._loads.read()
        self._matcher.memory_maps.check()

    def discard(self) -> None:
        """Frees what has been read. An error's traceback would keep it on the devices."""
        self._loads.discard()

    def finish(self) -> Restored:
        matcher, template = self._matcher, None
        with collection_paused():
            self._loads.finish()
            state = build(self._recipe)
            if self._remedies.lineage and matcher.templates:
                template = Outline(forms_in(matcher.templates), matcher.statics.statics)
        matcher.memory_maps.fill()
        in_place.apply(matcher.updates, self._checkpoint.location)
        for effect in matcher.statics.effects:
            effect()
        if self._remedies.lineage:
            self._remedies.lineage.note_restore(
                template, self._provenance, is_resume=self._remedies.applies_once
            )
            if self._remedies.is_resuming and matcher.templates:
                self._remedies.lineage.note_shardings(matcher.templates[0], self._provenance)
        self._warn()
        checkpoint = self._checkpoint
        return Restored(
            state,
            checkpoint.step or 0,
            checkpoint.metrics,
            checkpoint.metadata,
            self._matcher.missing,
        )

    def _match(self, like: Any, root: str) -> Any:
        options = self._options
        tree = narrowed(self._tree, root)
        is_plain = options.rename or options.arrays == "lazy"
        if like is None and options.allow_pickle and not is_plain:
            if options == LoadOptions(allow_pickle=True, arrays=options.arrays) and (
                real := self._matcher.pickles.real_objects()
            ):
                return real[0]
            like = self._matcher.pickles.template(root)
        if like is not None:
            tree = named_in_order(self._checkpoint, tree, like, options)
            tree = with_template_names(self._checkpoint, tree, like)
            return self._matcher.whole(like, tree, root)
        if root and root in self._matcher.skip:
            raise MismatchError(f"skip leaves nothing of only={root!r}.")
        return self._matcher.plain(tree, root)

    def _check_skip(self) -> None:
        """A mistyped pattern would load what the caller wants to start afresh."""
        skip = self._matcher.skip
        if not skip.unused:
            return
        for flat in [*self._matcher.templates, Flat(self._tree)]:
            skip.note_matches(branch.name for branch in flat.branches)
            skip.note_matches(leaf.name for leaf in flat.leaves)
        for owner, statics in self._provenance.statics.items():
            skip.note_matches(join(owner, attribute) for attribute in statics)
        if skip.unused:
            skip.note_matches(name for name, _ in named_leaves(self._tree))
        if skip.unused:
            pattern = min(skip.unused)
            raise MismatchError(
                f"The {worded('skip', runner='--init_skip')} pattern {pattern!r} matches nothing "
                f"in {self._checkpoint.location} or in the template. "
                + suggestion(self._tree, pattern)
            )

    def _check(self, has_template: bool, root: str) -> None:
        matcher, where = self._matcher, self._checkpoint.location
        extra = matcher.extra
        differences = matcher.differences + matcher.statics.differences
        if self._options.strict:
            differences += [(name, "missing from the checkpoint") for name in matcher.missing]
            differences += [
                (name, f"saved {sketch(leaf)}, not in the template") for name, leaf in extra.items()
            ]
        if differences:
            total = matcher.matched + len(matcher.missing) + len(extra)
            width = min(60, max(len(shown(name)) for name, _ in differences))
            lines = "".join(f"\n  {shown(name):{width}}  {line}" for name, line in differences)
            advice = advice_for(matcher, root, self._checkpoint.tree, self._remedies.is_resuming)
            raise Unfit(
                f"{where} does not fit the template ({len(differences)} of {total} leaves):{lines}",
                worded(advice, runner=FOR_THE_RUNNER),
                [name for name, _ in differences],
            )
        if (matcher.missing or extra) and not matcher.matched:
            raise MismatchError(
                f"No leaf of {where} matches the template. It has "
                f"{listing(list(extra), 5) or 'none'}; the template has "
                f"{listing(matcher.missing, 5) or 'none'}. "
                + worded("Try only=... or rename=...", runner=FOR_THE_RUNNER)
            )
        if matcher.replicated.unused and not (has_template or root or matcher.skip):
            for branch in Flat(self._checkpoint.tree).branches:
                _ = branch.name in matcher.replicated
            if matcher.replicated.unused:
                raise MismatchError(
                    f"replicated names {min(matcher.replicated.unused)!r}, which is not in {where}."
                )

    def _check_places(self) -> None:
        unplaced = self._matcher.places.unplaced
        if unplaced and self._remedies.needs_shardings:
            raise UnsupportedError(
                f"These leaves were sharded when {self._checkpoint.location} was saved, and would "
                f"now be whole on one device: {listing(list(map(shown, unplaced)))}. The template "
                "has no shardings for them, and the checkpoint none that fit this job's devices. "
                "Call resume(init=new_state), give the template's leaves shardings, or restore "
                f"inside `with {jax_versions.MESH_SETTER}(mesh):` with the saved mesh's axes."
            )

    def _warn(self) -> None:
        matcher, where = self._matcher, self._checkpoint.location
        for names, message in (
            (matcher.missing, "Not in %s, so kept as the template or init has them: %s."),
            (
                matcher.unloaded.placeholders,
                "Not loaded from %s, and still abstract, with no values: %s. Fill them in"
                + worded(", or pass init=... to resume.", runner=" in the experiment's init()."),
            ),
            (list(matcher.extra), "In %s but not in the template, so passed over: %s."),
            (
                matcher.by_position,
                "%s has no keys for these mappings, so their values were matched by position. "
                "Check that their order is as it was: %s.",
            ),
            (
                matcher.numbers_in_doubt,
                "The numbers that %s has for these mappings were taken for their keys. If it was "
                "written by position, as Orbax writes, their values have changed places: %s.",
            ),
            (matcher.filtered_out, "In %s but None in the template, so passed over: %s."),
            (matcher.filled_in, "None in %s, so kept as the template has them: %s."),
            (
                matcher.unchecked_sparse,
                "%s has no shapes for these sparse arrays, so they were not compared: %s.",
            ),
            (
                matcher.stored_caches,
                "Decode caches or sown values in %s but not in the template, so passed over: %s.",
            ),
            (
                matcher.live_caches,
                "Decode caches or sown values not in %s, so kept as they are: %s.",
            ),
            (
                matcher.statics.not_stored,
                "Training deleted these static values, or changed them to what %s could not "
                "store, so they are as the template has them: %s.",
            ),
            (
                matcher.statics.in_doubt,
                "%s has other values for these static fields or attributes, which stay as the "
                "template has them. Only a run that began with resume() knows what training "
                "changed: %s.",
            ),
            (
                matcher.not_unpickled,
                "Stand-ins replace what is pickled in %s, as allow_pickle is off: %s.",
            ),
        ):
            if names:
                logger.warning(message, where, listing(names))
