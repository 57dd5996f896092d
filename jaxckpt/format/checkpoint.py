"""An open checkpoint, ours or another tool's."""

from typing import Any, Self

from jaxckpt.arrays.lazy import LazyArray
from jaxckpt.format import origin
from jaxckpt.policy import BestRule
from jaxckpt.storage import Location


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
        self.best: BestRule | None = None
        self.identity = ""
        """Differs between two saves to the same place, where the format can tell."""
        self.hosts = 1
        """How many processes the job that saved it had."""
        self.optional_names: set[str] = set()
        """Leaves and subtrees that a template need not have."""
        self.has_pickle = False
        self.object_arrays: list[LazyArray] = []
        """The arrays that `pickled` refers to by number."""

    def names_needing_no_template(self) -> set[str]:
        """`optional_names`, and those that a conversion has carried over."""
        return self.optional_names | origin.optional_names(self.metadata)

    def pickled(self) -> bytes | None:
        """What a save with `allow_pickle` added."""
        return None

    def verify_rest(self) -> None:
        """Checks the stored bytes that belong to no leaf, such as headers."""

    def close(self) -> None:
        """Lets go of open files."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
