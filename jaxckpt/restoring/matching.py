"""Pairs a template's leaves with a checkpoint's by name, and lists every difference."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from jaxckpt.arrays.kinds import describe, is_same_type
from jaxckpt.arrays.lazy import LazyArray, MemoryArray
from jaxckpt.arrays.spec import ArraySpec
from jaxckpt.cluster import job_size
from jaxckpt.devices.placing import Assembly
from jaxckpt.devices.targets import CannotPlace, Target
from jaxckpt.errors import UnsupportedError
from jaxckpt.format import origin
from jaxckpt.format.checkpoint import Checkpoint
from jaxckpt.format.lending import Loan
from jaxckpt.restoring import targets
from jaxckpt.restoring.in_place import Update, serves_as_template, shape_differences
from jaxckpt.restoring.options import LoadOptions
from jaxckpt.restoring.pickles import Pickles
from jaxckpt.restoring.reading import Loads
from jaxckpt.restoring.targets import Difference
from jaxckpt.restoring.unloaded import Unloaded
from jaxckpt.text import shown
from jaxckpt.transforms.select import without
from jaxckpt.tree.containers import assemble, opener_for
from jaxckpt.tree.flatten import Branch, Flat, Leaf, Node, fold, join, leaves_of
from jaxckpt.tree.holders import Holder
from jaxckpt.tree.patterns import Subtrees, root_of
from jaxckpt.tree.per_host import PerHost
from jaxckpt.tree.pickling import SLOT
from jaxckpt.tree.sketch import sketch
from jaxckpt.tree.stored import SCALAR_TYPES, HostValues, Opaque


@dataclasses.dataclass(slots=True)
class Recipe:
    """Makes a value from its parts, once the arrays among them are read."""

    make: Callable[[list[Any]], Any]
    parts: list[Any]


def build(value: Any) -> Any:
    if isinstance(value, Assembly):
        return value.result
    return value.make([build(part) for part in value.parts]) if type(value) is Recipe else value


class Saved:
    """A stored tree by name, and what of it the template has not yet claimed."""

    def __init__(self, tree: Any, name: str) -> None:
        flat = Flat(tree, name)
        self.root = flat.root
        self.unclaimed = {leaf.name: leaf.value for leaf in flat.leaves}
        self._flat = flat
        self._nodes: dict[str, Node] = {}

    def node(self, name: str) -> Node | None:
        if not self._nodes:
            nodes: list[Node] = [*self._flat.leaves, *self._flat.branches]
            self._nodes = {node.name: node for node in nodes}
        return self._nodes.get(name)


_ABSENT = object()


class Matcher:
    """Builds recipes. It reads nothing and changes nothing."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        loads: Loads,
        options: LoadOptions,
        init: Callable[[], Any] | None = None,
    ) -> None:
        root = root_of(options.only)
        self.unloaded = Unloaded(init, root)
        self.pickles = Pickles(checkpoint)
        self.differences: list[tuple[str, str]] = []
        self.missing: list[str] = []
        self.extra: dict[str, Any] = {}
        self.not_unpickled: list[str] = []
        self.updates: list[Update] = []
        self.matched = 0
        self.skip = Subtrees("skip", options.skip or (), root)
        self.replicated = Subtrees("replicated", options.replicated, root)
        self._loads = loads
        self._loan = Loan(checkpoint) if options.arrays == "lazy" else None
        self._options = options
        self._saving_hosts = checkpoint.hosts
        self._is_foreign = checkpoint.format_name != "jaxckpt" or origin.is_converted(
            checkpoint.metadata
        )
        self._optional = checkpoint.names_needing_no_template()
        self._per_host_depth = 0

    def plain(
        self, node: Node, *, as_saved: bool = False, guides: dict[str, Any] | None = None
    ) -> Any:
        """A stored subtree with no template. `guides` are leaves to follow where they fit."""
        if self.skip:
            node = Flat(without(node, self.skip, guides), node.name).root

        def on_branch(branch: Branch, parts: list[Any]) -> Recipe:
            return Recipe(functools.partial(assemble, branch.level.kind, branch.level.keys), parts)

        return fold(
            node, lambda leaf: self._plain_leaf(leaf.name, leaf.value, as_saved, guides), on_branch
        )

    def whole(self, template: Any, tree: Any, name: str) -> Any:
        """A template against a stored tree, both of which stand at `name`."""
        saved = Saved(tree, name)
        recipe = self._node(Flat(template, name).root, saved)
        self.extra |= {
            name: leaf
            for name, leaf in saved.unclaimed.items()
            if name not in self.skip and not origin.needs_no_counterpart(name, leaf, self._optional)
        }
        return recipe

    def _node(self, node: Node, saved: Saved) -> Any:
        if isinstance(node, Leaf):
            return self._leaf(node, saved)
        if node.level.holder:
            return self._holder(node, node.level.holder, saved)
        return Recipe(node.level.build, [self._node(child, saved) for child in node.children])

    def _leaf(self, leaf: Leaf, saved: Saved) -> Any:
        name, template = leaf.name, leaf.value
        if name in self.skip:
            return self._unloaded(leaf)
        if template is None:  # What the checkpoint holds here stays unclaimed: a difference.
            return None
        value = saved.unclaimed.pop(name, _ABSENT)
        if value is _ABSENT and self._is_foreign:
            value = saved.unclaimed.pop(join(name, origin.NNX_VALUE), _ABSENT)
        if value is _ABSENT:
            if self._is_foreign and callable(template):
                return template
            self.missing.append(name)
            return self._unloaded(leaf)
        self.matched += 1
        try:
            return self._pair(leaf, value)
        except Difference as difference:
            self.differences.append((name, str(difference)))
            return None
        except CannotPlace as reason:
            raise UnsupportedError(f"The template's {shown(name)} {reason}.") from None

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
            self.updates.append(Update(node.name, node.value, holder, holder.get(value)))
            return node.value

        return Recipe(fill, [])

    def _load(self, name: str, array: LazyArray, target: Target) -> Any:
        if self._options.arrays == "host" and target.kind != "scalar":
            target = Target("numpy", target.dtype, target.copies)
        return self._loads.add(name, array, target)

    def _pair(self, leaf: Leaf, value: Any) -> Any:
        name, template = leaf.name, leaf.value
        if template is SLOT:
            return self._plain_leaf(name, value, False, None)
        replicated = not leaf.held and self._is_replicated(name)
        wanted = self._wanted(template)
        if wanted is not None:
            dtypes = self._options.dtypes
            if isinstance(value, LazyArray):
                return self._load(
                    name, value, targets.like_template(value, template, wanted, replicated, dtypes)
                )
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
            raise Difference(f"saved {sketch(value)}, template a {type(template).__name__}")
        if value.index is None:
            return template
        if not self._options.allow_pickle:
            raise UnsupportedError(
                f"{shown(name)} is a pickled {value.description}. If you trust the checkpoint, "
                f"pass allow_pickle=True; to keep the template's, skip=[{name!r}]."
            )
        return self.pickles.leaf(value.index)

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
                return self._loan.lend(value)
            guide = guides.get(name) if guides else None
            if (wanted := self._wanted(guide)) and is_same_type(value, wanted):
                return self._load(
                    name, value, targets.like_template(value, guide, wanted, False, "match")
                )
            if as_saved:
                return self._load(name, value, targets.as_saved(value, False))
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
            yield self.plain(Flat(value, join(name, host)).root)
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
        if (host := self._own_value(values)) is not None:
            self._per_host_depth += 1
            own = self.whole(template.value, values[host], join(name, host))
            self._per_host_depth -= 1
            return Recipe(lambda parts: PerHost(parts[0], resize), [own])
        if resize is None:
            raise Difference(
                f"a PerHost saved by {len(values)} hosts, and this job has {job_size()[1]}. "
                'Give it on_resize="reset", or a function of all saved values'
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
        inner, stored = branch.children[0], saved.node(branch.name)
        if branch.name and branch.name in self.skip:
            return self._unloaded(branch)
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
            state = self.plain(stored, as_saved=True, guides=guides)

        def update(parts: list[Any]) -> Any:
            self.updates.append(Update(branch.name, branch.value, holder, parts[0]))
            return branch.value

        return Recipe(update, [state])
