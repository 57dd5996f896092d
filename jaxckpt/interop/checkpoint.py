"""A checkpoint whose tree was parsed from another tool's files."""

import functools
from typing import Any

from jaxckpt.format.checkpoint import Checkpoint
from jaxckpt.interop.problems import explained
from jaxckpt.interop.trees import settle
from jaxckpt.storage import Location, Source


class ForeignCheckpoint(Checkpoint):
    def __init__(
        self, location: Location, format_name: str, tree: Any, size: int | None, step: int | None
    ) -> None:
        """`size` is that of the files, where it bounds the size of the arrays."""
        settled = settle(
            tree, size, functools.partial(explained, location, f"{format_name} checkpoint")
        )
        super().__init__(location, format_name, settled.tree, step)
        self.optional_names = settled.optional_names
        self.source: Source | None = None
        """Kept open, so that a file that is replaced meanwhile is never read as a mixture."""

    def close(self) -> None:
        source, self.source = self.source, None
        if source is not None:
            source.close()
