"""The options of a load, and its result."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Literal, NamedTuple, TypeAlias, TypedDict

from typing_extensions import TypeVar

from jaxckpt.format.checkpoint import TreeInHand
from jaxckpt.restoring.fresh import FreshState
from jaxckpt.restoring.lineage import Lineage
from jaxckpt.transforms.rename import Rename
from jaxckpt.tree.patterns import Replicated, Subtrees
from jaxckpt.tree.per_host import OnResize

Dtypes: TypeAlias = Literal["match", "template", "saved"]
Arrays: TypeAlias = Literal["numpy", "saved", "host", "lazy"]
State = TypeVar("State", default=Any)


class LoadKeywords(TypedDict, total=False):
    """The members of `LoadOptions`, as a type checker sees them among keyword arguments."""

    only: str | None
    skip: str | Sequence[str]
    rename: Rename | None
    strict: bool
    dtypes: Dtypes
    replicated: Replicated
    allow_pickle: bool
    arrays: Arrays


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """See `jaxckpt.load`."""

    only: str | None = None
    skip: str | Sequence[str] = ()
    rename: Rename | None = None
    strict: bool = True
    dtypes: Dtypes = "match"
    replicated: Replicated = False
    allow_pickle: bool = False
    arrays: Arrays = "numpy"
    skip_if_absent: Sequence[str] = ()
    """Patterns of `skip` that an earlier job applied. They cover only what the checkpoint lacks."""
    reset: frozenset[str] = frozenset()
    """The exact names of subtrees that stay as the template has them, after a resize."""

    def __post_init__(self) -> None:
        if self.dtypes not in ("match", "template", "saved"):
            raise ValueError(f'dtypes must be "match", "template" or "saved", not {self.dtypes!r}.')
        if self.arrays not in ("numpy", "saved", "host", "lazy"):
            raise ValueError(
                f'arrays must be "numpy", "saved", "host" or "lazy", not {self.arrays!r}.'
            )
        if not isinstance(self.only, str | None):
            raise TypeError(f"only takes the name of one subtree, not {self.only!r}.")
        if not (self.rename is None or callable(self.rename) or isinstance(self.rename, Mapping)):
            raise TypeError(f"rename takes a dict of prefixes or a function, not {self.rename!r}.")
        Subtrees("skip", self.skip or ())
        Subtrees("replicated", self.replicated)


class Remedies(NamedTuple):
    """What `resume` has for a step that does not fill the template."""

    init: FreshState | None = None
    migrate: Callable[[Any], TreeInHand] | None = None
    """From a tree as `load` gives lazily to a stored tree."""
    is_resuming: bool = False
    """The program will train on from the result, and start again with the same options."""
    on_resize: OnResize = None
    """For values that differed between hosts or replicas, whose number has since changed."""
    lineage: Lineage | None = None
    """Is told of the template and the checkpoint, once the restore has succeeded."""
    applies_once: bool = False
    """`skip` and `rename` pass over a checkpoint that was saved since they were applied."""
    needs_shardings: bool = False
    """A leaf that was sharded may not come back whole just because no sharding can be found."""


@dataclasses.dataclass(frozen=True)
class Restored(Generic[State]):
    """A step as `Checkpointer.restore` and `follow` give it.

    Attributes:
        state: The restored tree, of the template's type.
        step: Its step; 0 for a checkpoint that has none.
        metrics: The numbers that were saved with it.
        metadata: The other values that were saved with it.
        missing: With `strict=False`, the leaves that kept the template's value.

    Example:
        >>> import jaxckpt
        >>> with jaxckpt.Checkpointer("runs/scored") as ckpt:
        ...     ckpt.save(5, {"epoch": 1}, metrics={"loss": 0.25})
        ...     restored = ckpt.restore()
        >>> restored.step, restored.metrics
        (5, {'loss': 0.25})
    """

    state: State = dataclasses.field(repr=False)
    step: int
    metrics: dict[str, float]
    metadata: dict[str, Any]
    missing: list[str]
