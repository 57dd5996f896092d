"""A hidden folder in a long run, by which its writer knows that no one else has changed the run.

A writer must notice another job's steps, but listing the run takes longer with each kept step. So
the writer puts a claim into this folder, lists the run once, and from then on lists only the
folder. Whoever commits or prunes a step deletes the claims of others. Whoever unpins a step leaves
a note, so that the writer need not look at each pin again. The folder may be deleted at any time.
"""

import contextlib
import re
from typing import NamedTuple

from jaxckpt.errors import StorageError
from jaxckpt.format import names
from jaxckpt.storage import Location

FOLDER = ".jaxckpt-writer"
_CLAIM = re.compile(rf"claim-{names.TOKEN.pattern}")
_NOTE = re.compile(r"unpinned-([0-9]+)")


class Claim(NamedTuple):
    """One writer's claim on a run."""

    run: Location
    name: str

    @classmethod
    def take(cls, run: Location) -> "Claim":
        """Makes a claim in place of all others. The run must be listed after this."""
        claim = cls(run, f"claim-{names.new_token()}")
        (run / FOLDER).make_folder()
        (run / FOLDER / claim.name).write([], 0)
        _delete_all_but(run, claim.name)
        return claim

    def collect_unpinned(self) -> list[int] | None:
        """Returns the steps that were unpinned since the last call, or None if it is revoked."""
        folder = self.run / FOLDER
        found = [entry.name for entry in folder.entries()]
        if [name for name in found if _CLAIM.fullmatch(name)] != [self.name]:
            return None
        notes = list(filter(None, map(_NOTE.fullmatch, found)))
        for note in notes:
            (folder / note[0]).delete()
        return [int(note[1]) for note in notes]


def revoke(run: Location) -> None:
    """Makes the run's writer, if there is one, list the run again."""
    _delete_all_but(run, None)
    (run / FOLDER).remove_folder()


def note_unpinned(run: Location, step: int) -> None:
    folder = run / FOLDER
    if folder.entries():
        with contextlib.suppress(StorageError):  # The claim may have been revoked meanwhile.
            (folder / f"unpinned-{step}").write([], 0)


def _delete_all_but(run: Location, own_name: str | None) -> None:
    folder = run / FOLDER
    for entry in folder.entries():
        is_ours = _CLAIM.fullmatch(entry.name) or _NOTE.fullmatch(entry.name)
        if is_ours and entry.name != own_name:
            (folder / entry.name).delete()
