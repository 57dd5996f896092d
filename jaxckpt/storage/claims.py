"""Lets one writer take a name on a storage that cannot create a file only if it is absent.

That is the case through gfile, on a mount without hard links, and for an upload in parts. Once a
writer has done the slow part of its work, it puts a small file beside the target: its *claim*.
Then it lists the folder. Of two writers, at least one sees the other's claim, and that one
withdraws and waits. A writer that sees no other claim, and no target, puts its file in place.

A writer may die with its claim standing. So a living one keeps adding files to its claim, and a
claim that has not changed for `PATIENCE_SECS` is deleted, together with its writer's temporary
file. If that writer was only slow, it has nothing left to rename, or finds its claim gone, and
raises. The time limit therefore never decides how many writers are told that they succeeded.
"""

import contextlib
import itertools
import random
import re
import threading
import time
from collections.abc import Callable
from typing import Self

import xxhash

from jaxckpt.errors import ConflictError, StorageError
from jaxckpt.storage.base import Location

PATIENCE_SECS = 10.0
"""How long a claim may stay unchanged before its writer counts as dead."""
_RENEWALS_PER_PATIENCE = 5
_FIRST_PAUSE_SECS = 0.02
_LONGEST_PAUSE_SECS = 1.0


def rename_if_absent(temporary: Location, target: Location, rename: Callable[[], None]) -> None:
    """Calls `rename`, which would replace the target, unless the name is or becomes another's."""
    with Claim(target, temporary) as claim:
        claim.take()
        try:
            rename()
        except StorageError:
            claim.confirm()  # A rival that has deleted the temporary file is the better reason.
            raise
        claim.confirm()


def wait_for_claims(target: Location) -> None:
    """Returns once no writer claims this name. It deletes the claims of dead writers."""
    first_seen: dict[frozenset[str], float] = {}
    pause = _FIRST_PAUSE_SECS
    while claims := _claims_on(target, _names_beside(target)):
        for temporary, files in claims.items():
            if time.monotonic() - first_seen.setdefault(files, time.monotonic()) > PATIENCE_SECS:
                # The temporary file goes first: it must not be renamed once the claim is gone.
                for name in (temporary, *files):
                    (target.parent / name).delete()
        pause = _sleep(pause)


class Claim:
    """One writer's claim on a name. Leaving `with` withdraws it.

    `temporary` has a name from `temporary_name`, which tells this writer from others. A file
    need not be there.
    """

    def __init__(self, target: Location, temporary: Location) -> None:
        self._target = target
        self._temporary = temporary
        self._numbers = itertools.count()
        self._files: list[Location] = []
        """The first is the claim itself. Any other only shows that the writer lives."""
        self._is_taken = False
        self._is_over = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="jaxckpt-claim", daemon=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_over.set()
        if self._renewer.is_alive():
            self._renewer.join()
        with contextlib.suppress(StorageError):  # A later writer deletes what stays.
            self._withdraw()

    def take(self) -> None:
        """Waits until this writer alone may make the target, and raises if that exists by then."""
        if self._is_taken:
            self.confirm()
            return
        pause = _FIRST_PAUSE_SECS
        while True:
            self._add_file()
            names = _names_beside(self._target)
            if _claims_on(self._target, names).keys() <= {self._temporary.name}:
                break
            self._withdraw()
            pause = _sleep(pause)
            wait_for_claims(self._target)
        # A listing can miss a file that appears while it runs, and a mount can cache an absence.
        if self._target.name in names or self._target.size() is not None:
            raise self._target.taken()
        self._is_taken = True
        with contextlib.suppress(RuntimeError):  # Some Pythons start no thread as they end.
            self._renewer.start()

    def confirm(self) -> None:
        """Raises if another writer has deleted the claim, and so may have made the target too."""
        if self._files[0].name not in _names_beside(self._target):
            raise ConflictError(
                f"Another process has also written {self._target}, so this write may not have "
                "counted. Give each process a path of its own."
            )

    def _add_file(self) -> None:
        # Each file has a new name, because GCS allows one write a second to a name.
        stem = self._temporary.name.removesuffix(".tmp")
        name = f"{stem}.claim-{_digest(self._target)}-{next(self._numbers)}.tmp"
        self._files.append(self._target.parent / name)
        self._files[-1].write([b"\n"], 1)

    def _renew(self) -> None:
        while not self._is_over.wait(PATIENCE_SECS / _RENEWALS_PER_PATIENCE):
            with contextlib.suppress(StorageError):
                self._add_file()
                while len(self._files) > 2:
                    self._files[1].delete()
                    del self._files[1]

    def _withdraw(self) -> None:
        while self._files:
            self._files.pop().delete()


def _names_beside(target: Location) -> set[str]:
    return {entry.name for entry in target.parent.entries()}


def _claims_on(target: Location, names: set[str]) -> dict[str, frozenset[str]]:
    """Returns the files of each claim, by the name of its writer's temporary file."""
    pattern = re.compile(rf"(\.jaxckpt-[0-9a-f]{{16}})\.claim-{_digest(target)}-[0-9]+\.tmp")
    claims: dict[str, frozenset[str]] = {}
    for found in filter(None, map(pattern.fullmatch, names)):
        temporary = f"{found[1]}.tmp"
        claims[temporary] = claims.get(temporary, frozenset()) | {found[0]}
    return claims


def _digest(target: Location) -> str:
    """Stands for the target's name, which may be too long to be a part of another name."""
    return xxhash.xxh32_hexdigest(target.name.encode(errors="surrogateescape"))


def _sleep(pause: float) -> float:
    """Sleeps for a random part of `pause`, so that two writers fall out of step, and doubles it."""
    # Not the shared generator, whose state may be a part of the user's run.
    time.sleep(random.SystemRandom().uniform(0, pause))
    return min(2 * pause, _LONGEST_PAUSE_SECS)
