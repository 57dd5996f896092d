"""The files that this host wrote for earlier steps, and which of them a new step may take.

The source is always the very step that the newest one follows. So no step shares a file with the
one before it: two copies take turns. If that source is gone, everything is written.
"""

import contextlib
import json
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from jaxckpt.errors import CheckpointError
from jaxckpt.format import names, values
from jaxckpt.format.contents import index_sources
from jaxckpt.format.index import FileRecord, WrittenFile
from jaxckpt.format.manifest import read_manifest
from jaxckpt.format.payload import Payload
from jaxckpt.health import NonFinite
from jaxckpt.saving.agreeing import Agreement
from jaxckpt.saving.steadiness import NONE_STEADY, Sizes, Steady, group_steady
from jaxckpt.storage import Location
from jaxckpt.threads import run_all

_MOST_FRUITLESS_SAVES = 8
_SAVES_OF_REST = 16
"""After those, or after a refusal: looking costs a new plan, or a second pass over the bytes."""


class Trust(NamedTuple):
    """This job has written the file's bytes, or checked them."""

    version: Hashable
    """As `Location.version` gave it."""
    reuses: int
    """Since then."""


class PastFile(NamedTuple):
    record: FileRecord
    sizes: Sizes
    checksums: Sequence[list[str]]
    trust: Trust | None = None
    nonfinite: Mapping[int, NonFinite] | None = None
    """As in `WrittenFile`. None for a file of an earlier job."""

    @classmethod
    def of(cls, name: str, file: WrittenFile, trust: Trust | None) -> "PastFile":
        record = FileRecord(name, file.size, file.head, file.checksum)
        sizes = {tensor.key: tensor.size for tensor in file.layout.tensors}
        return cls(record, sizes, file.checksums, trust, file.nonfinite)


class PastStep(NamedTuple):
    folder: Location
    follows: str | None
    files: Sequence[PastFile]


class Prospect(NamedTuple):
    """What one save may reuse."""

    steady: Steady = NONE_STEADY
    source: PastStep | None = None
    before: PastStep | None = None
    """The step that the new one follows."""


class Outcome(NamedTuple):
    step: PastStep
    was_fruitless: bool
    """It had steady files, and reused none."""
    was_refused: bool
    """The storage would not link or copy."""


class History:
    def __init__(self, host: int) -> None:
        self._host = host
        self._steps: dict[str, PastStep] = {}
        """By token."""
        self._ever_changed: set[str] = set()
        self._fruitless_saves = 0
        self._rest = 0

    def prospect_for(self, agreement: Agreement) -> Prospect:
        known, self._steps = self._steps, {}

        def recall(token: str | None, folders: Sequence[Location]) -> PastStep | None:
            if token and (found := known.get(token) or _find(token, folders, self._host)):
                return self._steps.setdefault(token, found)
            return None

        before = recall(agreement.follows, agreement.earlier)
        # An overwrite takes from the step that it replaces, which shares nothing with `before`.
        if agreement.repeats:
            source = recall(agreement.repeats, [agreement.attempt.folder])
            older, newer = before if before and _is_there(before) else None, source
        else:
            source = recall(before and before.follows, agreement.earlier)
            older, newer = source, before
        if self._rest or not (older and newer):
            return Prospect()
        files, changed = [file.sizes for file in newer.files], _changed_between(older, newer)
        self._ever_changed = changed | {
            k for file in files for k in file.keys() & self._ever_changed
        }
        return Prospect(group_steady(files, changed, self._ever_changed), source, before)

    def record(self, token: str, outcome: Outcome) -> None:
        """It may come before the commit, as only a committed step is ever followed."""
        self._steps[token] = outcome.step
        self._fruitless_saves = self._fruitless_saves + 1 if outcome.was_fruitless else 0
        must_rest = outcome.was_refused or self._fruitless_saves >= _MOST_FRUITLESS_SAVES
        self._rest = _SAVES_OF_REST if must_rest else max(0, self._rest - 1)

    def distrust(self) -> None:
        """Some step is damaged, so each source is checked before it is next reused."""
        self._steps = {}


def _changed_between(older: PastStep, newer: PastStep) -> set[str]:
    before: dict[str, list[str]] = {}
    for file in older.files:
        before.update(zip(file.sizes, file.checksums, strict=True))
    chunks = (pair for file in newer.files for pair in zip(file.sizes, file.checksums, strict=True))
    return {key for key, checksums in chunks if before.get(key) != checksums}


def _is_there(step: PastStep) -> bool:
    with contextlib.suppress(CheckpointError):
        return (step.folder / names.MANIFEST).size() is not None
    return False


def _find(token: str, folders: Sequence[Location], host: int) -> PastStep | None:
    """Reads what an earlier job wrote. Whatever cannot be read is simply not reused."""
    for folder in folders:
        with contextlib.suppress(CheckpointError):
            manifest = read_manifest(folder)
            if manifest.token != token:
                continue
            if manifest.version < 2 or host >= len(manifest.contents["writers"]):
                return None
            with values.decoding(folder):
                payload = Payload(folder, token, index_sources(manifest), lambda: False, None)
            return PastStep(folder, manifest.follows, _files_of(payload, host))
    return None


def _files_of(payload: Payload, host: int) -> list[PastFile]:
    index = payload.index(host)
    chunks: dict[FileRecord, list[tuple[int, list[str]]]] = {file: [] for file in index.files}
    for file, _, size, checksums in index.chunks.values():
        chunks[file].append((size, checksums))

    def read(file: FileRecord) -> PastFile | None:
        with contextlib.suppress(CheckpointError, ValueError, TypeError):
            # By key, as an array's number changes when a leaf is put in before it.
            keys = json.loads(payload.read_head(file)[8:])
            sizes, checksums = zip(*chunks[file], strict=True)
            return PastFile(file, dict(zip(keys, sizes, strict=True)), checksums)
        return None

    return list(filter(None, run_all(read, index.files)))
