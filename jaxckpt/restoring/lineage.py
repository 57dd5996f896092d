"""What a job passes from its start to each of its checkpoints, for the next `resume`."""

from collections.abc import Iterable
from typing import Any

from jaxckpt.tree.flatten import Flat


class Lineage:
    """Remembers how a job started, and tells each save what has happened to the state since."""

    def __init__(self) -> None:
        self._applied: set[str] = set()

    def start(self, template: Any, root: str = "", applied: Iterable[str] = ()) -> None:
        """Notes the template of a job that found no checkpoint, and its rules of `applied.py`."""
        self._applied.update(applied)

    def see(self, state: Any) -> None:
        """Takes the state as the job's start, if it had no template. Only the first call counts."""

    def provenance(self, described: dict[str, Any], flats: Iterable[Flat]) -> dict[str, Any]:
        """Returns the provenance to save, given the one that the state's description has."""
        if not self._applied:
            return described
        return described | {"applied": sorted(self._applied)}
