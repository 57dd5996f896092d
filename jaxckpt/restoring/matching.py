"""Pairs a template's leaves with a checkpoint's by name, and lists every difference."""

import dataclasses
import functools
from collections import deque
from collections.abc import Iterator
from typing import Any

from jaxckpt.arrays.kinds import describe, is_same_type
from jaxckpt.arrays.lazy import LazyArray, MemoryArray
from jaxckpt.arrays.spec import ArraySpec
from jaxckpt.cluster import job_size
from jaxckpt.devices.targets import CannotPlace, Target
from jaxckpt.errors import MismatchError, UnsupportedError
from jaxckpt.format import origin
from jaxckpt.format.checkpoint import Checkpoint
from jaxckpt.format.lending import Loan
from jaxckpt.restoring import targets
from jaxckpt.restoring.dict_changes import deleted_entries, in_saved_order, without_entries
from jaxckpt.restoring.in_place import Update, serves_as_template, shape_differences
from jaxckpt.restoring.memory_maps import MemoryMaps, is_writable_map
from jaxckpt.restoring.options import LoadOptions, Remedies
from jaxckpt.restoring.pickles import Pickles
from jaxckpt.restoring.places import ShardingResolver
from jaxckpt.restoring.reading import Loads
from jaxckpt.restoring.recipes import Recipe, of_strings
from jaxckpt.restoring.regrowing import Growth, needs_replacing, sharded_like, with_entries
from jaxckpt.restoring.reordering import reorderings
from jaxckpt.restoring.sparse import check_sparse
from jaxckpt.restoring.static_matching import StaticMatcher
from jaxckpt.restoring.targets import Difference
from jaxckpt.restoring.tied import Tied, settle, shared_builds
from jaxckpt.restoring.unloaded import Unloaded
from jaxckpt.text import kind_text, shown
from jaxckpt.transforms.cast import cast
from jaxckpt.transforms.select import without
from jaxckpt.tree import nnx_states, strings
from jaxckpt.tree.constants import (
    contradicts,
    description_of,
    is_constant,
    may_replace_pickled,
    was_constant,
)
from jaxckpt.tree.counterparts import Counterparts, pair_up
from jaxckpt.tree.flatten import Branch, Flat, Leaf, Node, leaves_of
from jaxckpt.tree.heritage import heritage_of, notes_by_name
from jaxckpt.tree.holders import Holder
from jaxckpt.tree.keys import join
from jaxckpt.tree.levels import Build, assemble, opener_for
from jaxckpt.tree.named_values import LoadedClasses, is_named_value
from jaxckpt.tree.patterns import Subtrees, root_of
from jaxckpt.tree.per_host import PerHost
from jaxckpt.tree.pickling import SLOT
from jaxckpt.tree.provenance import Provenance
from jaxckpt.tree.sketch import sketch
from jaxckpt.tree.static_values import CannotDecode
from jaxckpt.tree.stored_types import SCALAR_TYPES, HostValues, NotedDict, Notes, Opaque, class_of
from jaxckpt.wording import worded


@dataclasses.dataclass(frozen=True)
class Saved:
    """A stored tree, while a template's leaves claim its own."""

    pairs: Counterparts
    unclaimed: dict[str, Any]
    tied: dict[str, Tied]
    builds: dict[Branch, Build]
    """In place of those of the template's containers."""

    def has_elsewhere(self, branch: Branch) -> bool:
        """Whether the template has that object under another name too, which was stored."""
        others, stored = self.pairs.live.branches if self.pairs.ties else (), self.pairs.stored
        return any(each.value is branch.value and stored.node(each.name) for each in others)


_ABSENT = object()


class Matcher:
    """Builds recipes. It changes nothing, and reads only to compare the values of a tied weight."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        loads: Loads,
        options: LoadOptions,
        remedies: Remedies,
        provenance: Provenance,
        places: ShardingResolver,
    ) -> None:
        root = root_of(options.only)
        self.unloaded = Unloaded(remedies.init, root)
        self.memory_maps = MemoryMaps()
        self.places = places
        self.templates = places.templates
        self.other_dtypes: list[str] = []
        """Those of `differences` that fit in all but their dtype."""
        self.pickles = Pickles(checkpoint)
        self.differences: list[tuple[str, str]] = []
        self.missing: list[str] = []
        self.extra: dict[str, Any] = {}
        self.not_unpickled: list[str] = []
        self.by_position: list[str] = []
        self.numbers_in_doubt: list[str] = []
        self.filtered_out: list[str] = []
        self.filled_in: list[str] = []
        self.unknown_classes: list[str] = []
        """Of the template's leaves in whose place several values were stored."""
        self.unchecked_sparse: list[str] = []
        self.stored_caches: list[str] = []
        self.live_caches: list[str] = []
        self.updates: list[Update] = []
        self.matched = 0
        self.skip = Subtrees("skip", options.skip or (), root, options.reset)
        self._skip_if_absent = Subtrees("skip", options.skip_if_absent, root)
        self._classes = LoadedClasses()
        self.statics = StaticMatcher(provenance, self.skip, self._classes, remedies.is_resuming)
        self._growth = Growth(provenance, self.statics, self._classes, self.templates)
        self._provenance = provenance
        self._will_train = remedies.is_resuming
        self.replicated = Subtrees("replicated", options.replicated, root)
        self._loads = loads
        self._loan = Loan(checkpoint) if options.arrays == "lazy" else None
        self._options = options
        self._saving_hosts = checkpoint.hosts
        self._is_foreign = checkpoint.format_name != "jaxckpt" or origin.is_converted(
            checkpoint.metadata
        )
        self._optional = checkpoint.names_needing_no_template()
        self._is_keyed = checkpoint.is_keyed
        self._notes: dict[str, Notes] = {}
        self._tied_recipes: dict[Tied, Any] = {}
        self._per_host_depth = 0

    def plain(self, tree: Any, name: str) -> Any:
        """A stored tree with no template."""
        flat = Flat(tree, name)
        self._learn_positions(flat)
        if self._loan:
            self._notes |= notes_by_name(flat)
        return self._plain(flat.root, False, None)

    def _plain(self, root: Node, as_saved: bool, guides: dict[str, Any] | None) -> Any:
        """`guides` are leaves to follow where they fit."""
        if self.skip:
            root = Flat(without(root, self.skip, guides), root.name).root
        return self._plain_node(root, as_saved, guides)

    def _plain_node(self, node: Node, as_saved: bool, guides: dict[str, Any] | None) -> Any:
        if isinstance(node, Leaf):
            if type(node.value) is str and node.name in self._provenance.classes:
                return self._growth.named_value(node, as_saved)
            return self._plain_leaf(node.name, node.value, as_saved, guides)
        kind: Any = node.level.kind
        if strings.is_packed(node.value):
            return of_strings(node.name, node.value, self._loads)
        parts = [self._plain_node(child, as_saved, guides) for child in node.children]
        return Recipe(functools.partial(assemble, class_of(kind), node.level.keys), parts)

    def whole(self, template: Any, tree: Any, name: str) -> Any:
        """A template against a stored tree, both of which stand at `name`."""
        pairs = pair_up(
            Flat(template, name), tree, is_foreign=self._is_foreign, is_keyed=self._is_keyed
        )
        self.templates.append(pairs.live)
        self._learn_positions(pairs.live)
        self._learn_positions(pairs.stored)
        self._note_doubts(pairs)
        self.differences += reorderings(pairs, self.skip)
        unchecked, builds = check_sparse(pairs, self.skip, self.differences)
        self.unchecked_sparse += unchecked
        tied, claimed = settle(pairs, self.skip, self.differences)
        builds |= shared_builds(pairs) | self.statics.match(pairs.live)
        saved = Saved(pairs, dict(pairs.leaves), tied, builds)
        for each in claimed:
            del saved.unclaimed[each]
        recipe = self._node(pairs.live.root, saved)
        self.extra |= {
            name: leaf
            for name, leaf in saved.unclaimed.items()
            if name not in self.skip and not origin.needs_no_counterpart(name, leaf, self._optional)
        }
        return recipe

    def _note_doubts(self, pairs: Counterparts) -> None:
        dropped = [n for n, value in pairs.filtered_out.items() if not was_constant(value)]
        kept = [
            name
            for name, value in pairs.filled_in.items()
            if type(value) not in SCALAR_TYPES and not is_constant(value)
        ]
        for noted, names in (
            (self.by_position, pairs.by_position),
            (self.numbers_in_doubt, pairs.in_doubt),
            (self.stored_caches, pairs.stored_caches),
            (self.filtered_out, dropped),
            (self.filled_in, kept),
        ):
            noted.extend(name for name in names if name not in self.skip)

    def _learn_positions(self, flat: Flat) -> None:
        self.skip.learn_positions(flat)
        self.replicated.learn_positions(flat)

    def _node(self, node: Node, saved: Saved) -> Any:
        if node.name in self._provenance.started_as and node.name not in self.skip:
            recipe = self._as_training_left_it(node, saved)
            if recipe is not _ABSENT:
                return recipe
        if isinstance(node, Leaf):
            return self._leaf(node, saved)
        if node.level.holder:
            return self._holder(node, node.level.holder, saved)
        if node.level.kind is None and is_named_value(node.value):
            return self._named_value(node, saved)
        if type(node.value) is deque and isinstance(saved.unclaimed.get(node.name), Opaque):
            return self._leaf(Leaf(node.name, node.value, False), saved)  # Format 2 pickled it.
        build = saved.builds.get(node, node.level.build)
        return Recipe(build, [self._node(child, saved) for child in node.children])

    def _named_value(self, branch: Branch, saved: Saved) -> Any:
        """An enum or a path is built at once, so that a member that is gone is a difference."""
        stored = saved.unclaimed.get(branch.name)
        if isinstance(stored, Opaque) and branch.name not in self.skip:  # Format 2 pickled it.
            del saved.unclaimed[branch.name]
            return self._matched(Leaf(branch.name, branch.value, False), stored, saved)
        text = self._node(branch.children[0], saved)
        try:
            return branch.level.build([text])
        except MismatchError:
            line = f"saved {sketch(text)}, which is no member of {type(branch.value).__name__}"
            self.differences.append((branch.name, line))
            return None

    def _as_training_left_it(self, node: Node, saved: Saved) -> Any:
        """For a node whose form training has changed. Returns `_ABSENT` to match it as usual."""
        stored = saved.pairs.stored.node(node.name)
        if stored is None or not self._growth.has_changed(node):
            return _ABSENT
        # A cache or a sown value may be a recurrent state or a sum, which only training needs.
        left_out = set() if self._will_train else set(saved.pairs.stored_caches)
        first_form = self._provenance.started_as[node.name]
        if needs_replacing(node, stored, first_form, saved.pairs, left_out):
            # A job that saves only a part of its state has None in place of the rest.
            may_be_left_out = node.name in self._skip_if_absent or not self._options.strict
            if stored.value is None and may_be_left_out:
                return _ABSENT
            grown_array = sharded_like(node.value, stored.value)
            if grown_array is None or self._is_replicated(node.name):
                return self._added(stored, saved)
            return self._leaf(Leaf(node.name, grown_array, held=False), saved)
        if not (isinstance(node, Branch) and isinstance(stored, Branch)):
            return _ABSENT
        if type(node.value) in (list, tuple, deque) and type(stored.value) in (list, tuple):
            return self._changed_sequence(node, stored, saved)
        return self._changed_dict(node, stored, saved, left_out)

    def _changed_sequence(self, node: Branch, stored: Branch, saved: Saved) -> Any:
        count, maxlen = len(stored.children), getattr(node.value, "maxlen", None)
        if maxlen is not None and maxlen < count and node not in saved.builds:
            line = f"saved {count} items, template a deque of at most {maxlen}"
            self.differences.append((node.name, line))
        parts = [self._node(child, saved) for child in node.children[:count]]
        parts += [self._added(child, saved) for child in stored.children[len(parts) :]]
        return Recipe(saved.builds.get(node, node.level.build), parts)

    def _changed_dict(self, node: Branch, stored: Branch, saved: Saved, left_out: set[str]) -> Any:
        first_form = self._provenance.started_as[node.name]
        added, deleted = {}, {}
        if self._options.strict or self._will_train:
            added = self._growth.added_entries(node, stored, left_out)
            added = {key: child for key, child in added.items() if child.name not in self.skip}
        # To any other restore, a checkpoint that lacks a part of the template is a mismatch.
        if self._options.strict and self._will_train:
            deleted = deleted_entries(node, stored, first_form, saved.pairs, self._is_skipped)
        if not added and (node.level.kind is None or not isinstance(node.value, dict)):
            return _ABSENT
        build, count = saved.builds.get(node, node.level.build), len(node.children)

        def changed(parts: list[Any]) -> Any:
            container = without_entries(build(parts[:count]), list(deleted))
            if added:
                container = with_entries(container, dict(zip(added, parts[count:], strict=True)))
            if added or len(stored.children) == count - len(deleted):
                return in_saved_order(container, stored, first_form)
            return container  # The order of a part says nothing about that of the whole.

        parts = [
            None if key in deleted else self._node(child, saved)
            for key, child in zip(node.level.keys, node.children, strict=True)
        ]
        return Recipe(changed, parts + [self._entry(node, each, saved) for each in added.values()])

    def _is_skipped(self, name: str) -> bool:
        return name in self.skip or name in self._skip_if_absent

    def _entry(self, parent: Branch, stored: Node, saved: Saved) -> Any:
        """For a key that training has added. `nnx.state` leaves out what holds no state yet."""
        if parent.name not in self.statics.owners or type(parent.value) is not dict:
            return self._added(stored, saved)
        return self._graph_entry(stored, saved)

    def _graph_entry(self, stored: Node, saved: Saved) -> Any:
        if isinstance(stored, Branch) and self._growth.is_container_in_graph(stored):
            parts = [self._graph_entry(child, saved) for child in stored.children]
            return Recipe(functools.partial(assemble, dict, stored.level.keys), parts)
        return Recipe(lambda parts: nnx_states.Added(parts[0]), [self._added(stored, saved)])

    def _added(self, stored: Node, saved: Saved) -> Any:
        """Restores a stored node that has no counterpart in the template, with its classes."""
        names = {leaf.name for leaf in leaves_of(stored)}
        for name in names:
            saved.unclaimed.pop(name, None)
        self.stored_caches = [name for name in self.stored_caches if name not in names]
        self.matched += 1
        try:
            return self._regrown(stored)
        except CannotDecode as reason:
            line = f"added in training, but {reason}. Give the template one of its own"
            self.differences.append((stored.name, line))
            return None

    def _regrown(self, stored: Node) -> Any:
        twin = self._growth.twin_of(stored)
        if twin is not None:
            return self.whole(twin, stored.value, stored.name)
        if isinstance(stored, Leaf):
            recipe = self._regrown_leaf(stored)
        elif strings.is_packed(stored.value):
            recipe = of_strings(stored.name, stored.value, self._loads)
        else:
            kind = class_of(stored.level.kind or dict)
            parts = [self._regrown(child) for child in stored.children]
            recipe = Recipe(functools.partial(assemble, kind, stored.level.keys), parts)
        return self._growth.with_classes(stored, recipe)

    def _regrown_leaf(self, stored: Leaf) -> Any:
        name, value = stored.name, stored.value
        if isinstance(value, LazyArray):
            return self._load_added(name, value, self._is_replicated(name))
        if isinstance(value, Opaque) and value.index is not None:
            return self._unpickled(name, value, value.index)
        if isinstance(value, Opaque | HostValues):
            raise CannotDecode(f"{shown(name)} is {sketch(value)}")
        return value

    def _leaf(self, leaf: Leaf, saved: Saved) -> Any:
        name, template = leaf.name, leaf.value
        if saved.tied and name in saved.tied:
            return self._tied(leaf, saved.tied[name], saved)
        if name in self.skip or (
            saved.pairs.stored_names and saved.pairs.stored_names.get(name, name) in self.skip
        ):
            saved.unclaimed.pop(name, None)
            return self._unloaded(leaf)
        if template is None:  # What the checkpoint holds here stays unclaimed: a difference.
            return None
        value = saved.unclaimed.pop(name, _ABSENT)
        is_lacking = value is _ABSENT or (value is None and type(template) not in SCALAR_TYPES)
        if is_lacking and name in self._skip_if_absent:
            return self._unloaded(leaf)
        if value is _ABSENT:
            return self._absent(leaf, saved)
        if saved.pairs.filled_in and name in saved.pairs.filled_in:
            return template
        return self._matched(leaf, value, saved)

    def _absent(self, leaf: Leaf, saved: Saved) -> Any:
        stored = saved.pairs.stored.node(leaf.name)
        if stored and strings.is_packed(stored.value):
            for part in leaves_of(stored):
                del saved.unclaimed[part.name]
            return self._matched(leaf, stored.value, saved)
        if stored and not (type(leaf.value) in SCALAR_TYPES or describe(leaf.value)):
            self.unknown_classes.append(type(leaf.value).__name__)
        (self.live_caches if leaf.name in saved.pairs.live_caches else self.missing).append(
            leaf.name
        )
        return self._unloaded(leaf)

    def _tied(self, leaf: Leaf, tied: Tied, saved: Saved) -> Any:
        _ = leaf.name in self.skip  # The pattern has matched, though another name may load.
        if tied.is_skipped:
            return self._unloaded(leaf)
        if tied in self._tied_recipes:
            self.matched += 1
        else:
            self._tied_recipes[tied] = self._matched(leaf, tied.value, saved)
        return self._tied_recipes[tied]

    def _matched(self, leaf: Leaf, value: Any, saved: Saved) -> Any:
        self.matched += 1
        try:
            return self._pair(leaf, value, saved)
        except Difference as difference:
            self.differences.append((leaf.name, str(difference)))
            if isinstance(difference, targets.OtherDtype):
                self.other_dtypes.append(leaf.name)
            return None
        except CannotPlace as reason:
            raise UnsupportedError(f"The template's {shown(leaf.name)} {reason}.") from None

    def _unloaded(self, node: Node) -> Any:
        if node.value is SLOT or node.value is None:
            return None
        # All hosts must call `init`, or none.
        if self._per_host_depth or not leaves_of(node):
            return node.value
        self.unloaded.add(node)

        def fill(_: list[Any]) -> Any:
            value = self.unloaded.value_of(node)
            if isinstance(node, Leaf) or value is node.value:
                return value
            holder = node.level.holder  # The program goes on with the template's object.
            assert holder is not None
            # First, as it may share a weight with an object that is loaded.
            self.updates.insert(0, Update(node.name, node.value, holder, holder.get(value)))
            return node.value

        return Recipe(fill, [])

    def _load(self, name: str, array: LazyArray, target: Target) -> Any:
        if self._options.arrays == "host" and target.kind != "scalar":
            target = Target("numpy", target.dtype, target.copies)
        return self._loads.add(name, array, target)

    def _load_added(self, name: str, array: LazyArray, is_replicated: bool) -> Any:
        target = self.places.for_addition(name, array, targets.as_saved(array, is_replicated))
        return self._load(name, array, target)

    def _pair(self, leaf: Leaf, value: Any, saved: Saved) -> Any:
        name, template = leaf.name, leaf.value
        if type(value) is NotedDict:
            like = None if template is SLOT else template
            return of_strings(name, value, self._loads, like, self._options.dtypes)
        if template is SLOT:
            return self._plain_leaf(name, value, False, None)
        replicated = not leaf.held and self._is_replicated(name)
        wanted = self._wanted(template)
        if wanted is not None:
            dtypes = self._options.dtypes
            if self._growth.has_changed(leaf) and (dtypes == "match" or self._will_train):
                dtypes = "saved"
            if isinstance(value, LazyArray):
                target = targets.like_template(value, template, wanted, replicated, dtypes)
                is_filled = self._will_train and is_writable_map(template) and not replicated
                if is_filled and target.dtype == template.dtype:
                    return self.memory_maps.add(cast(value, target.dtype, name), template)
                # All hosts must call `init`, or none.
                target = self.places.for_template(
                    name, value, template, target, may_call_init=not self._per_host_depth
                )
                return self._load(name, value, target)
            values = targets.number_as_array(value, wanted, dtypes)
            target = targets.like_template(
                ArraySpec((), wanted.dtype), template, wanted, replicated, dtypes
            )
            return self._load(name, MemoryArray.of(values), target)
        if type(template) in SCALAR_TYPES:
            if type(value) in SCALAR_TYPES:
                return value
            if isinstance(value, LazyArray) and not value.shape:
                return self._load(name, value, targets.as_saved(value, replicated))
            raise Difference(f"saved {sketch(value)}, template {sketch(template)}")
        if isinstance(template, PerHost) and isinstance(value, HostValues):
            return self._per_host(name, template, value)
        if not isinstance(value, Opaque):
            raise Difference(f"saved {sketch(value)}, template {kind_text(template)}")
        if contradicts(value.description, template):
            raise Difference(f"saved {value.description}, template {description_of(template)}")
        if value.index is None or (
            not self._options.allow_pickle
            and saved.pairs.constants.has(name, template)
            and may_replace_pickled(template, value.description)
        ):
            return template
        return self._unpickled(name, value, value.index)

    def _unpickled(self, name: str, value: Opaque, index: int) -> Any:
        if not self._options.allow_pickle:
            raise UnsupportedError(
                f"{shown(name)} is a pickled {value.description}. "
                + worded(
                    "If you trust the checkpoint, pass allow_pickle=True; to keep the template's, "
                    f"skip=[{name!r}].",
                    runner=f"To start from the rest, pass --init_from with --init_skip={name}.",
                )
            )
        return self.pickles.leaf(index)

    def _wanted(self, template: Any) -> ArraySpec | None:
        wanted = describe(template)
        if wanted and wanted.kind != "scalar" and self._options.arrays == "host":
            return dataclasses.replace(wanted, kind="numpy")
        return wanted

    def _plain_leaf(
        self, name: str, value: Any, as_saved: bool, guides: dict[str, Any] | None
    ) -> Any:
        if isinstance(value, LazyArray):
            if self._loan:
                heritage = heritage_of(name, self._notes, self._is_keyed, self._provenance)
                return self._loan.lend(value, heritage)
            guide = guides.get(name) if guides else None
            if (wanted := self._wanted(guide)) and is_same_type(value, wanted):
                return self._load(
                    name, value, targets.like_template(value, guide, wanted, False, "match")
                )
            if as_saved:
                return self._load_added(name, value, False)
            target_of = (
                targets.as_saved if self._options.arrays == "saved" else targets.without_template
            )
            return self._load(name, value, target_of(value, self._is_replicated(name)))
        if isinstance(value, HostValues):
            return Recipe(HostValues, list(self._each_host(name, value)))
        if isinstance(value, Opaque) and value.index is not None:
            if self._options.allow_pickle:
                return self.pickles.leaf(value.index)
            self.not_unpickled.append(name)
        return value

    def _each_host(self, name: str, values: HostValues) -> Iterator[Any]:
        self._per_host_depth += 1
        for host, value in enumerate(values):
            yield self.plain(value, join(name, host))
        self._per_host_depth -= 1

    def _is_replicated(self, name: str) -> bool:
        return name in self.replicated and not self._per_host_depth

    def _own_value(self, values: HostValues) -> int | None:
        index, count = job_size()
        if len(values) == count:
            return index
        saved_alone = len(values) == 1 and self._saving_hosts == count
        return 0 if saved_alone else None

    def _per_host(self, name: str, template: PerHost[Any], values: HostValues) -> Any:
        resize = template.on_resize
        host = self._own_value(values)
        if host is None and resize == "first":
            host = 0
        if host is not None:
            self._per_host_depth += 1
            own = self.whole(template.value, values[host], join(name, host))
            self._per_host_depth -= 1
            return Recipe(lambda parts: PerHost(parts[0], resize), [own])
        if resize is None:
            raise Difference(
                f"a PerHost saved by {len(values)} hosts, and this job has {job_size()[1]}. "
                'Give it an on_resize: a function of all saved values, or else "first" or "reset"'
            )
        if not callable(resize):
            return template

        def resized(saved: list[Any]) -> PerHost[Any]:
            new, owner = resize(saved), template.value
            opener = opener_for(owner)
            holder = opener(owner).holder if opener else None
            if holder is None or isinstance(new, type(owner)):
                return PerHost(new, resize)
            self.updates.append(Update(name, owner, holder, new))
            return template

        return Recipe(resized, list(self._each_host(name, values)))

    def _holder(self, branch: Branch, holder: Holder, saved: Saved) -> Any:
        inner, stored = branch.children[0], saved.pairs.stored.node(branch.name)
        if branch.name and branch.name in self.skip:
            return self._unloaded(branch)
        if (
            stored
            and isinstance(pickled := stored.value, Opaque)
            and pickled.index is not None
            and pickled.description == type(branch.value).__qualname__
        ):
            self.matched += 1  # It was saved before its class was known, or registered.
            saved.unclaimed.pop(branch.name, None)
            return self._unpickled(branch.name, pickled, pickled.index)
        if stored is None and holder.fixed != "names" and saved.has_elsewhere(branch):
            return branch.value
        guides = {leaf.name: leaf.value for leaf in leaves_of(inner)}
        current = {name: value for name, value in guides.items() if name not in self.skip}
        held = {
            leaf.name: leaf.value
            for leaf in (leaves_of(stored) if stored else ())
            if leaf.name not in self.skip
        }
        if stored is None or serves_as_template(holder, current, held, self._options.strict):
            matched = self.matched
            state = self._node(inner, saved)
            if self.matched == matched:
                return self._unloaded(branch)
        else:
            for name in held:
                saved.unclaimed.pop(name, None)
            self.differences += shape_differences(holder, current, held)
            self.matched += 1
            state = self._plain(stored, True, guides)

        def update(parts: list[Any]) -> Any:
            self.updates.append(Update(branch.name, branch.value, holder, parts[0]))
            return branch.value

        return Recipe(update, [state])
