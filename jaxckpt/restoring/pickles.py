"""A checkpoint's pickled objects. Nothing here is touched without `allow_pickle`."""

import functools
import logging
from typing import Any

from jaxckpt.errors import CorruptError, UnsupportedError
from jaxckpt.format.checkpoint import Checkpoint
from jaxckpt.restoring import targets
from jaxckpt.restoring.reading import Loads
from jaxckpt.tree import pickling
from jaxckpt.tree.flatten import Branch, Flat
from jaxckpt.tree.positions import name_by_key

logger = logging.getLogger("jaxckpt")


class Pickles:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    def leaf(self, index: int) -> Any:
        if index in self._checkpoint.own_objects:
            return self._checkpoint.own_objects[index]()
        if self._loaded is None or index >= len(self._loaded.objects):
            raise CorruptError(f"{self._checkpoint.location} lacks a pickled object that it names.")
        return self._loaded.objects[index]

    def template(self, root: str) -> Any:
        """The saved tree's own classes, under `root`; None if there are none."""
        if self._loaded is None or not root:
            return self._loaded and self._loaded.template
        flat = Flat(self._loaded.template)
        found = flat.node(root) or flat.node(name_by_key(flat, root))
        return found.value if isinstance(found, Branch) else None  # Leaves need no template.

    def real_objects(self) -> list[Any]:
        """Another tool's pickle, really unpickled, in a list; an empty list if that fails."""
        try:
            return (
                [self._checkpoint.real_objects()]
                if hasattr(self._checkpoint, "real_objects")
                else []
            )
        except UnsupportedError as error:
            logger.warning("Returning plain values in place of the pickled objects. %s", error)
            return []

    @functools.cached_property
    def _loaded(self) -> pickling.Pickled | None:
        data = self._checkpoint.pickled()
        if data is None:
            return None
        loads = Loads()
        arrays = [
            loads.add("", each, targets.as_saved(each, False))
            for each in self._checkpoint.object_arrays
        ]
        loads.read()
        loads.finish()
        return pickling.loads(data, [each.result for each in arrays], self._checkpoint.location)
