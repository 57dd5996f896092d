"""Gives each host and replica its own values back, where those differed when they were saved.

An open checkpoint shows the first one's values. This host's are put into its tree before that is
matched with the template, so matching needs to know nothing of them.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxckpt.arrays import operations
from jaxckpt.arrays.kinds import describe
from jaxckpt.arrays.lazy import LazyArray
from jaxckpt.cluster import Cluster
from jaxckpt.devices.replica_placing import Replicas, local_rows
from jaxckpt.devices.targets import CannotPlace, Target
from jaxckpt.errors import MismatchError
from jaxckpt.format.checkpoint import Checkpoint, Reworked, TreeInHand
from jaxckpt.format.scopes import (
    Copies,
    OwnPickle,
    Path,
    Scope,
    name_of,
    node_at,
    places_after,
    replaced,
)
from jaxckpt.restoring import applied, resizing, targets
from jaxckpt.restoring.fresh import together_with_init
from jaxckpt.restoring.options import LoadOptions, Remedies
from jaxckpt.restoring.pickles import Pickles
from jaxckpt.restoring.places import ShardingResolver
from jaxckpt.restoring.restore import restore
from jaxckpt.text import listing, shown
from jaxckpt.transforms.rename import renamed
from jaxckpt.tree import pickling
from jaxckpt.tree.flatten import Branch, Flat, Leaf
from jaxckpt.tree.patterns import Subtrees, is_within, root_of
from jaxckpt.tree.per_host import PerHost
from jaxckpt.tree.provenance import Provenance
from jaxckpt.tree.stored_types import HostValues, Opaque
from jaxckpt.wording import worded

logger = logging.getLogger("jaxckpt")


class _Wanted(NamedTuple):
    """A scope that this restore loads."""

    scope: Scope
    first: Any
    names: list[str]
    """In the template. There are several if `rename` takes the node apart."""
    template: Any
    """None if the template has nothing of that name, as before a `migrate`."""
    target: Target | None
    """What the template wants, if it is an array that the stored one fits."""


class OwnValues:
    """One host's side of a restore. All hosts make one together, as they must agree on a resize."""

    def __init__(
        self,
        cluster: Cluster,
        checkpoint: Checkpoint,
        like: Any,
        options: LoadOptions,
        remedies: Remedies,
    ) -> None:
        self._cluster = cluster
        self._checkpoint = checkpoint
        self._options = options
        self._remedies = remedies
        self._wanted: list[_Wanted] = []

        def find_misfits() -> list[int]:
            self._wanted = _wanted(checkpoint, like, options, remedies)
            return [number for number, each in enumerate(self._wanted) if not self._fits(each)]

        def join(misfits: list[list[int]]) -> list[int]:
            return sorted(set().union(*misfits))

        topic = "find its own values"
        self._misfits = set(together_with_init(cluster, remedies.init, topic, find_misfits, join))

    def put_in(self) -> tuple[Checkpoint, LoadOptions]:
        """Returns the checkpoint as this host is to see it, and the options to match it with."""
        nodes: dict[Path, Any] = {}
        shared, reset, refused = [], [], []
        on_resize, objects = self._remedies.on_resize, _OwnObjects(self._checkpoint)
        for number, wanted in enumerate(self._wanted):
            path = wanted.scope.path
            if _is_now_per_host(wanted):
                nodes[path] = HostValues(resizing.all_values(wanted.scope, wanted.first))
            elif number not in self._misfits:
                copies = wanted.scope.copies_of(self._cluster.index)
                nodes[path] = objects.stand_in(self._own_value(wanted, copies))
            elif wanted.scope.first_will_do or on_resize == "first":
                shared += wanted.names
            elif callable(on_resize):
                nodes[path] = _resized(wanted, on_resize, objects)
            elif on_resize == "reset":
                reset += wanted.names
            elif self._remedies.is_resuming:
                refused.append(wanted)
        if refused:
            raise self._refusal(refused)
        if shared and self._remedies.is_resuming and self._cluster.index == 0:
            logger.warning(
                "These differed between the hosts or replicas that saved %s, and now all take the "
                "first one's values: %s.",
                self._checkpoint.location,
                listing(list(map(shown, shared))),
            )
        own = Reworked(self._checkpoint, replaced(self._checkpoint.tree, nodes))
        own.own_objects = objects.makers
        return own, dataclasses.replace(self._options, reset=frozenset(reset))

    def _fits(self, wanted: _Wanted) -> bool:
        """Whether this job has the hosts and replicas between which the value differed."""
        scope, target = wanted.scope, wanted.target
        if scope.values is None or scope.hosts != self._cluster.count:
            return False
        if scope.between == "hosts":
            return target is None or _is_whole_on_each_host(target)
        if target is None:
            return scope.devices == jax.local_device_count()
        copies = scope.copies_of(self._cluster.index, reads_blobs=False)
        return bool(self._own_value(wanted, copies).fits(target))

    def _own_value(self, wanted: _Wanted, copies: Copies) -> Any:
        scope, first = wanted.scope, wanted.first
        if scope.between == "hosts":
            return copies.resolved(first)[0]
        return Replicas(
            *first.members(),
            first=first,
            values=copies.resolved(first),
            positions=copies.positions,
            shards=scope.shards if scope.between == "devices" else None,
            first_will_do=scope.first_will_do
            or self._remedies.on_resize == "first"
            or not self._remedies.is_resuming,
        )

    def _refusal(self, refused: list[_Wanted]) -> MismatchError:
        lines = "".join(
            f"\n  {shown(name)}  {self._why_not(each.scope)}"
            for each in refused
            for name in each.names
        )
        advice = worded(
            'Resume on the same hosts and devices, or pass on_resize to resume: "first" gives all '
            "the first one's values, so that they may repeat each other's data or noise; \"reset\" "
            "keeps the template's; a function gets the list of saved values, and returns this "
            "host's.",
            runner="Resume on the same hosts and devices. Or pass --on_resize=reset to start these "
            "afresh, or --on_resize=first to give all the first one's values, so that they may "
            "repeat each other's data or noise.",
        )
        return MismatchError(
            f"{self._checkpoint.location} has values that this job cannot give back to each host "
            f"or replica:{lines}\n{advice}"
        )

    def _why_not(self, scope: Scope) -> str:
        hosts, devices = self._cluster.count, jax.local_device_count()
        if scope.values is None:
            return "differed between hosts or replicas, and only the first one's was stored"
        if scope.hosts != hosts:
            unit = "hosts" if scope.between == "hosts" else "replicas"
            return f"differed between {unit}; hosts: {scope.hosts} then, {hosts} now"
        if scope.between != "hosts" and scope.devices != devices:
            return f"differed between replicas; devices a host: {scope.devices} then, {devices} now"
        return "differed between hosts or replicas, and the template is placed in another way"


def _is_pickled(value: Any) -> bool:
    """Whether a scope's value is in the checkpoint's pickle, or in one of its own."""
    if isinstance(value, Opaque):
        return value.index is not None
    return OwnPickle.decoded(value) is not None


class _OwnObjects:
    """This host's values of the pickled leaves that differed.

    Nothing is unpickled until matching asks for it, which it does only with `allow_pickle`.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.makers: dict[int, Callable[[], Any]] = {}
        """For `Checkpoint.own_objects`."""
        self._checkpoint = checkpoint

    def stand_in(self, value: Any) -> Any:
        """Returns what goes into the tree for this host's stored value."""
        own = OwnPickle.decoded(value)
        if own is None:
            return value
        return self._added(own.description, functools.partial(self._loaded, value))

    def resized(self, values: list[Any], on_resize: Callable[[list[Any]], Any]) -> Opaque:
        """Returns what goes into the tree for the result of the user's function."""
        return self._added("object", lambda: on_resize([self._loaded(each) for each in values]))

    def _added(self, description: str, make: Callable[[], Any]) -> Opaque:
        index = -1 - len(self.makers)  # The checkpoint's own objects have the other numbers.
        self.makers[index] = make
        return Opaque(description, index)

    def _loaded(self, value: Any) -> Any:
        if isinstance(value, Opaque) and value.index is not None:
            return Pickles(self._checkpoint).leaf(value.index)
        plain = restore(TreeInHand([value], is_keyed=True), None, LoadOptions(arrays="saved"))
        own = OwnPickle.decoded(plain.state[0])
        if own is None:
            return plain.state[0]
        return pickling.loads(own.data, own.arrays, self._checkpoint.location).objects[0]


def _wanted(
    checkpoint: Checkpoint, like: Any, options: LoadOptions, remedies: Remedies
) -> list[_Wanted]:
    options = applied.left_to_apply(options, checkpoint, remedies)
    root, tree = root_of(options.only), checkpoint.tree
    flat = Flat(like, root)
    skipped = Subtrees("skip", options.skip or (), root).learn_positions(flat)
    replicated = Subtrees("replicated", options.replicated, root).learn_positions(flat)
    passes_over_extras = like is not None and not options.strict and remedies.migrate is None

    def is_loaded(name: str) -> bool:
        if is_within(root, {name}):
            return True
        if not is_within(name, {root}) or name in skipped:
            return False
        return flat.node(name) is not None or not passes_over_extras

    scopes = checkpoint.scopes
    all_places = places_after(lambda tree: renamed(tree, options.rename), tree, scopes)
    provenance = Provenance.from_plain(checkpoint.provenance, checkpoint.location)
    shardings = ShardingResolver(tree, provenance, remedies, root)
    shardings.templates.append(flat)
    wanted = []
    for scope, places in zip(scopes, all_places, strict=True):
        names = [name_of(place.path) for place in places if is_loaded(name_of(place.path))]
        if not names:
            continue
        first = node_at(tree, scope.path)
        node = flat.node(names[0]) if places[0].is_whole else None
        while isinstance(node, Branch) and node.level.kind is None:  # Such as an NNX variable.
            node = node.children[0]
        template = node and node.value
        has_device_axis = isinstance(node, Leaf) and not node.held and names[0] in replicated
        target = _target(first, template, has_device_axis)
        if target is not None:
            try:
                target = shardings.for_template(
                    names[0], first, template, target, may_call_init=True
                )
            except CannotPlace:  # Matching reports it.
                target = None
        wanted.append(_Wanted(scope, first, names, template, target))
    return wanted


def _target(first: Any, template: Any, has_device_axis: bool) -> Target | None:
    spec = describe(template)
    if spec is None or not isinstance(first, LazyArray):
        return None
    try:
        return targets.like_template(first, template, spec, has_device_axis, "template")
    except (targets.Difference, CannotPlace):  # Matching reports it, or has a remedy.
        return None


def _is_whole_on_each_host(target: Target) -> bool:
    sharding = target.sharding
    if sharding is None or target.copies:
        return True
    return bool(sharding.is_fully_addressable or sharding.is_fully_replicated)


def _is_now_per_host(wanted: _Wanted) -> bool:
    """Whether the program has since put the value into a `PerHost`, which has its own rule."""
    has_all_hosts = wanted.scope.between == "hosts" and wanted.scope.values is not None
    return has_all_hosts and isinstance(wanted.template, PerHost)


def _resized(wanted: _Wanted, on_resize: Any, objects: _OwnObjects) -> Any:
    """For `pmap` state, the function may return one value for all rows, or all the rows."""
    first, target = wanted.first, wanted.target
    saved = resizing.all_values(wanted.scope, first)
    if any(map(_is_pickled, saved)):
        return objects.resized(saved, on_resize)
    value = resizing.resized(saved, on_resize)
    if target is None or not target.copies or not isinstance(value, LazyArray):
        return value
    positions = local_rows(target, first.shape)
    if value.shape != (len(positions), *first.shape):
        return value
    rows = [operations.indexed(value, (row,)) for row in range(len(positions))]
    return Replicas(
        first.shape,
        *value.members()[1:],
        first=rows[0],
        values=rows,
        positions=positions,
        shards=None,
        first_will_do=False,
    )
