"""The reader for a tree that was parsed from another tool's files."""

from typing import Any

from jaxckpt.buffers import Array
from jaxckpt.foreign.problems import explained
from jaxckpt.foreign.trees import settle
from jaxckpt.format.reader import WholeArrayReader
from jaxckpt.storage import Location, Source
from jaxckpt.tree.stored import StoredArray


class FileReader(WholeArrayReader):
    """Reads a tree whose arrays are loaded by calling their `source`."""

    def __init__(
        self, location: Location, format_name: str, tree: Any, size: int | None, step: int | None
    ) -> None:
        """`size` is that of the files, where it bounds the size of the arrays."""
        settled = settle(tree, size)
        super().__init__(location, format_name, settled.tree, step)
        self.optional_names = settled.optional_names
        self.source: Source | None = None
        """Kept open, so that a file that is replaced meanwhile is never read as a mixture."""

    def read_array(self, array: StoredArray) -> Array:
        with explained(self.location, f"{self.format_name} checkpoint"):
            values: Array = array.source()
            return values

    def close(self) -> None:
        source, self.source = self.source, None
        if source is not None:
            source.close()
