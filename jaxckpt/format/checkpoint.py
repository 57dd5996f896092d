"""An open checkpoint, ours or another tool's."""

import weakref
from collections.abc import Callable
from typing import Any, Self

from jaxckpt.arrays.lazy import LazyArray
from jaxckpt.format import origin
from jaxckpt.format.scopes import Scope
from jaxckpt.policy import BestRule
from jaxckpt.storage import Location
from jaxckpt.storage.local import LocalLocation


class Checkpoint:
    """Opening reads its description, and no array where the format allows."""

    def __init__(self, location: Location, format_name: str, tree: Any, step: int | None) -> None:
        self.location = location
        self.format_name = format_name
        self.tree = tree
        """A stored tree, whose lazy arrays can be read until `close`."""
        self.step = step
        self.saved_at: float | None = None
        self.metrics: dict[str, float] = {}
        self.metadata: dict[str, Any] = {}
        self.provenance: dict[str, Any] = {}
        """As in `Manifest`."""
        self.scopes: list[Scope] = []
        """The nodes that differed between hosts or replicas. The tree has the first one's."""
        self.best: BestRule | None = None
        self.identity = ""
        """Differs between two saves to the same place, where the format can tell."""
        self.hosts = 1
        """How many processes the job that saved it had."""
        self.optional_names: set[str] = set()
        """Leaves and subtrees that a template need not have."""
        self.is_keyed = True
        """Numbers that are a mapping's keys mean those keys. An earlier writer's are positions."""
        self.has_pickle = False
        self.object_arrays: list[LazyArray] = []
        """The arrays that `pickled` refers to by number."""
        self.own_objects: dict[int, Callable[[], Any]] = {}
        """By `Opaque.index`, what unpickles this host's value of a leaf that differed."""
        self._is_lent = False

    def names_needing_no_template(self) -> set[str]:
        """`optional_names`, and those that a conversion has carried over."""
        return self.optional_names | origin.optional_names(self.metadata)

    def pickled(self) -> bytes | None:
        """What a save with `allow_pickle` added."""
        return None

    def verify_rest(self) -> None:
        """Checks the stored bytes that belong to no leaf, such as headers."""

    def telltale_files(self) -> list[Location]:
        """Files of which one changes when the checkpoint is deleted or replaced."""
        return [self.location]

    def was_replaced(self) -> bool:
        """Asked once one of `telltale_files` has changed."""
        return True

    def keep_open_for(self, borrower: object) -> None:
        """It then closes when that is collected, and not on leaving `with`."""
        self._is_lent = True
        weakref.finalize(borrower, self.close)

    def close(self) -> None:
        """Lets go of open files."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._is_lent:
            self.close()


class Reworked(Checkpoint):
    """An open checkpoint with another tree in place of its own."""

    def __init__(self, source: Checkpoint, tree: Any) -> None:
        super().__init__(source.location, source.format_name, tree, source.step)
        self.metrics = source.metrics
        self.metadata = source.metadata
        self.provenance = source.provenance
        self.hosts = source.hosts
        self.is_keyed = source.is_keyed
        self.optional_names = source.optional_names
        self.object_arrays = source.object_arrays
        self.own_objects = source.own_objects
        self._source = source

    def pickled(self) -> bytes | None:
        return self._source.pickled()

    def telltale_files(self) -> list[Location]:
        return self._source.telltale_files()

    def keep_open_for(self, borrower: object) -> None:
        self._source.keep_open_for(borrower)


class TreeInHand(Checkpoint):
    """A stored tree that no file holds. It fits a template as leniently as another tool's does."""

    def __init__(self, tree: Any, is_keyed: bool, provenance: dict[str, Any] | None = None) -> None:
        super().__init__(LocalLocation("the tree"), "tree", tree, None)
        self.is_keyed = is_keyed
        self.provenance = provenance or {}

    def telltale_files(self) -> list[Location]:
        return []
