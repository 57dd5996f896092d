"""The state that `init` makes, which a restore holds only for as long as it needs it.

Without a template, that state is the template. Its arrays would fill the memory that the restored
ones need, so stand-ins take their places, and the arrays are let go before anything is read. They
are never deleted, as the program may share them, for example with a frozen teacher. An NNX module
gets its stand-ins in place, so the arrays that it had before `init` ran are kept, to be put back if
the restore fails.
"""

import contextlib
import gc
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

from jaxckpt import flax_versions
from jaxckpt.arrays.kinds import array_kind, describe
from jaxckpt.cluster import Cluster
from jaxckpt.devices.programs import allowing_transfers
from jaxckpt.devices.targets import StandIn
from jaxckpt.errors import CorruptError, MismatchError, StepChangedError
from jaxckpt.gc_pause import collection_paused
from jaxckpt.tree.flatten import Branch, Flat, Leaf, Node, leaves_of
from jaxckpt.tree.holders import NNX

_NOT_MADE = object()


class InitNeeded(Exception):
    """Matching needs the state of `init`, and starts again once all hosts have made it."""


class FreshState:
    """Calls `init` when its state is first needed, and again only if that was let go since."""

    def __init__(self, init: Callable[[], Any], state: Any = _NOT_MADE) -> None:
        """`state` is what `init` gave earlier, or a later state. The caller must not keep it."""
        self._init = init
        self._state = state
        self._flat: Flat | None = None
        self._template: Any = _NOT_MADE
        self._arrays: dict[str, Any] = {}
        """The arrays that are still held, by the names of their stand-ins."""
        self._older: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """The arrays that the program had before `init` ran, by their `id`."""
        self._shared: dict[str, Any] = {}
        """Those of them that were taken out of NNX modules, by the names of their stand-ins."""

    @property
    def is_made(self) -> bool:
        return self._state is not _NOT_MADE

    @property
    def is_the_template(self) -> bool:
        return self._template is not _NOT_MADE

    def state(self) -> Any:
        if self._state is _NOT_MADE:
            if "flax.nnx" in sys.modules:
                self._older.update((id(array), array) for array in jax.live_arrays())
            self._state = self._init()
        return self._state

    def make(self) -> None:
        """Calls `init` if need be, in the middle of a restore."""
        try:
            with allowing_transfers():
                self.state()
        except (CorruptError, StepChangedError) as error:  # It is no reason to leave this step.
            raise MismatchError(f"init failed. {error}") from error

    def flat(self, root: str) -> Flat:
        """Returns the state's nodes, in the middle of a restore."""
        if self._flat is None:
            self.make()
            self._flat = Flat(self._state, root)
        return self._flat

    def template(self) -> Any:
        """Returns the state with stand-ins for its JAX arrays. NNX modules get theirs in place."""
        if not self.is_the_template:
            self._template = _with_leaves(self.state(), self._stand_in_for, self._keep_shared)
            self._state = _NOT_MADE
        return self._template

    def _stand_in_for(self, leaf: Leaf) -> Any:
        if not _is_on_the_devices(leaf.value):
            return leaf.value
        self._arrays[leaf.name] = leaf.value
        return StandIn(leaf.name, leaf.value)

    def _keep_shared(self, module: Branch) -> None:
        for leaf in leaves_of(module):
            # `live_arrays` has only the data of typed keys, which are small enough to keep.
            if id(leaf.value) in self._older or getattr(describe(leaf.value), "key_impl", None):
                self._shared[leaf.name] = leaf.value

    def let_go(self, unloaded: Iterable[Leaf]) -> None:
        """Drops the state, except for the arrays of those leaves of the template."""
        names = {leaf.value.name for leaf in unloaded if isinstance(leaf.value, StandIn)}
        self._arrays |= self._shared
        # After a fall-back, the older step may lack leaves whose arrays were already dropped, so
        # call `init` again. A module that the program shares has stand-ins by then.
        if not names <= self._arrays.keys():
            self._arrays = {leaf.name: leaf.value for leaf in self.flat("").leaves} | self._arrays
        if self._flat is not None:
            dropped = [leaf.value for leaf in self._flat.leaves]
        else:
            dropped = [array for name, array in self._arrays.items() if name not in names]
        # An array that is still being computed keeps its memory until that is done.
        references = [weakref.ref(each) for each in jax.block_until_ready(_on_devices(dropped))]
        del dropped
        self._arrays = {name: array for name, array in self._arrays.items() if name in names}
        self._state, self._flat = _NOT_MADE, None
        if any(reference() is not None for reference in references):
            gc.collect()  # A cycle among the program's objects may be all that holds them.

    def filled(self, state: Any) -> Any:
        """Returns the state with the arrays that are still held in place of their stand-ins."""
        if not self._arrays:
            return state
        return _with_leaves(state, lambda leaf: self.value_of(leaf.value))

    def value_of(self, value: Any) -> Any:
        return self._arrays.get(value.name, value) if isinstance(value, StandIn) else value

    @contextlib.contextmanager
    def put_back_on_failure(self) -> Iterator[None]:
        """Gives NNX modules the arrays that are still held, as the program may share a module."""
        try:
            yield
        except BaseException:
            self._arrays |= self._shared
            self.filled(self._template)
            raise


def together_with_init(
    cluster: Cluster,
    fresh: FreshState | None,
    topic: str,
    work: Callable[[], Any],
    decide: Callable[[list[Any]], Any] = lambda results: None,
) -> Any:
    """Like `Cluster.together`. If `work` raises `InitNeeded`, all hosts call `init`, and repeat it.

    `init` may be a collective program. Called in the middle of `work`, it would wait for ever for
    a host that has failed before it.
    """
    if fresh is None or fresh.is_the_template:
        return cluster.together(topic, work, decide)

    def attempt() -> list[Any] | None:
        try:
            return [work()]
        except InitNeeded:
            return None

    def decide_if_all_are_done(reports: list[Any]) -> list[Any] | None:
        return None if None in reports else [decide([report[0] for report in reports])]

    if answer := cluster.together(topic, attempt, decide_if_all_are_done):
        return answer[0]
    cluster.together("call init", fresh.make)
    return cluster.together(topic, work, decide)


def _is_on_the_devices(value: Any) -> bool:
    if array_kind(value) != "jax" or isinstance(value, jax.ShapeDtypeStruct | jax.core.Tracer):
        return False
    return describe(value) is not None and not value.is_deleted()


def _on_devices(values: Iterable[Any]) -> list[Any]:
    return list(filter(_is_on_the_devices, values))


def _with_leaves(
    tree: Any,
    change: Callable[[Leaf], Any],
    on_module: Callable[[Branch], None] = lambda module: None,
) -> Any:
    """Returns the tree with other leaves. What it has under several names stays one object."""
    rebuilt: dict[int, Any] = {}

    def visit(node: Node, is_bare_attribute: bool) -> Any:
        if isinstance(node, Leaf):
            # NNX would take a stand-in outside a variable for a static value.
            return node.value if is_bare_attribute else change(node)
        if id(node.value) not in rebuilt:
            rebuilt[id(node.value)] = visit_branch(node, is_bare_attribute)
        return rebuilt[id(node.value)]

    def visit_branch(branch: Branch, is_in_module: bool) -> Any:
        holder = branch.level.holder
        if holder not in (None, NNX):  # Its methods may compute with what they are given.
            return branch.value
        if holder is NNX:
            on_module(branch)
            is_in_module = True
        elif flax_versions.is_variable(branch.value):
            is_in_module = False
        children = [visit(child, is_in_module) for child in branch.children]
        if all(new is old.value for new, old in zip(children, branch.children, strict=True)):
            return branch.value
        if holder is NNX:
            NNX.set(branch.value, children[0])
        try:
            return branch.level.build(children)
        except Exception:  # A pytree that checks or converts its leaves has to keep its arrays.
            return branch.value

    try:
        with collection_paused():
            flat = Flat(tree)
            return visit(flat.root, False)
    finally:
        rebuilt.clear()  # The two functions above form a cycle, which would hold the arrays.
