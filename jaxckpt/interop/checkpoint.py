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
        self.other_files: list[Location] = []
        """Those beside an index."""

    def telltale_files(self) -> list[Location]:
        return _topmost_files(self.location) or [self.location, *self.other_files]

    def close(self) -> None:
        source, self.source = self.source, None
        if source is not None:
            source.close()


def _topmost_files(folder: Location) -> list[Location]:
    """They describe a checkpoint, and are written anew with it."""
    entries = folder.entries()
    return [folder / each.name for each in entries if not each.is_folder] or [
        file for each in entries if not each.is_link for file in _topmost_files(folder / each.name)
    ]
