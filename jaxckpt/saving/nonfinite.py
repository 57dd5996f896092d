"""Makes a manifest's record of the leaves that hold NaN or infinity.

Each host reports what the scan of its files has found. Host 0 adds the reports up, and looks in the
run's earlier checkpoints for whether each of those leaves was finite before. For a run's first
checkpoint, it goes by the state that the job began with.
"""

import cmath
import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from jaxckpt.arrays.dtypes import is_float
from jaxckpt.arrays.lazy import LazyArray
from jaxckpt.arrays.streaming import Progress, parts_of, streamed
from jaxckpt.buffers import as_bytes
from jaxckpt.errors import UNREADABLE
from jaxckpt.format.index import WrittenFile
from jaxckpt.format.leaves import stored_leaves
from jaxckpt.format.manifest import Manifest, read_manifest
from jaxckpt.format.opening import NativeCheckpoint
from jaxckpt.format.scanning import is_finite
from jaxckpt.format.siblings import sibling_folders
from jaxckpt.health import NonFinite
from jaxckpt.saving.describe import Description
from jaxckpt.saving.fresh_state import finite_arrays
from jaxckpt.storage import Location
from jaxckpt.tree.keys import join

Report: TypeAlias = list[tuple[str, int, int]]
"""One host's findings, which travel as JSON: a leaf's name, and its NaN and infinite blocks."""

_MOST_UNSCANNED_STEPS = 16
"""How far to look back among the steps of formats 1 and 2, whose values must be read."""


class LeafNames:
    """What one host needs for its report. Unlike a `Description`, it holds none of the arrays."""

    def __init__(self, description: Description, host: int) -> None:
        self._arrays = [(leaf.name, leaf.reach == "own") for leaf in description.arrays]
        self._per_host = {join(name, host): name for name in description.own}
        values = list(description.leaves.items()) if host == 0 else []
        for name, tree in description.own.items():
            values += [(leaf.common_name, leaf.value) for leaf in stored_leaves(tree, name, name)]
        self._numbers: Report = []
        for name, value in values:
            if type(value) in (float, complex) and not cmath.isfinite(value):
                self._numbers.append((name, 1, 0) if cmath.isnan(value) else (name, 0, 1))

    def report(self, files: Sequence[WrittenFile]) -> Report:
        findings = list(self._numbers)
        for file in files:
            for tensor, found in file.nonfinite.items():
                name = self._common_name(file.layout.tensors[tensor].array)
                findings.append((name, found.nan_blocks, found.infinite_blocks))
        totals = added_up([findings])
        return [(name, each.nan_blocks, each.infinite_blocks) for name, each in totals.items()]

    def _common_name(self, array: int) -> str:
        """All hosts' and replicas' values of one leaf count under the same name."""
        name, is_own = self._arrays[array]
        if not is_own:
            return name
        for prefix, per_host in self._per_host.items():
            if name == prefix or name.startswith(f"{prefix}/"):
                return (per_host + name.removeprefix(prefix)).removeprefix("/")
        return name.rpartition("@")[0]


def added_up(reports: Iterable[Sequence[tuple[str, int, int]]]) -> dict[str, NonFinite]:
    totals: dict[str, NonFinite] = {}
    for report in reports:
        for name, nan_blocks, infinite_blocks in report:
            total = totals.get(name, NonFinite(0, 0))
            totals[name] = NonFinite(
                total.nan_blocks + nan_blocks, total.infinite_blocks + infinite_blocks
            )
    return totals


class FiniteBefore:
    """Tells, on host 0, which of a new checkpoint's non-finite leaves were once finite.

    It remembers the last save's record, so that a mask costs no request to the storage.
    """

    def __init__(self) -> None:
        self._last: tuple[str, Mapping[str, NonFinite]] | None = None
        """The token and the record of the last save."""
        self._finite_at_start: set[str] = set()

    def start_from(self, state: Any) -> None:
        """Notes the state with which a new run begins. It keeps none of the arrays."""
        self._finite_at_start = finite_arrays(state)

    def completed(
        self,
        manifest: Manifest,
        folder: Location,
        other_model_until: Callable[[], int],
        progress: Progress,
    ) -> Manifest:
        """Returns the manifest with `was_finite` filled in for each leaf of its record.

        `other_model_until` gives the last step that says nothing about this model's leaves.
        """
        record = manifest.nonfinite or {}
        verdicts: dict[str, bool] = {}
        if self._last is not None and self._last[0] == manifest.follows:
            verdicts = {name: leaf.was_finite for name, leaf in self._last[1].items()}
        elif manifest.follows is None:
            # The start may have been a template of zeros, in which a mask is finite too. So it is
            # believed only if most of its arrays have gone bad, as they do when a run diverges.
            gone_bad = self._finite_at_start & record.keys()
            if 2 * len(gone_bad) > len(self._finite_at_start):
                verdicts = dict.fromkeys(gone_bad, True)
        new = record.keys() - verdicts.keys()
        if new and manifest.step is not None:
            earlier = _earlier_checkpoints(folder, manifest.step, other_model_until())
            verdicts |= _look_back(new, earlier, progress)
        record = {
            name: leaf._replace(was_finite=verdicts.get(name, False))
            for name, leaf in record.items()
        }
        self._last = manifest.token, record
        return dataclasses.replace(manifest, nonfinite=record)


def _look_back(
    names: set[str], checkpoints: Iterable[tuple[Location, Manifest]], progress: Progress
) -> dict[str, bool]:
    """Returns whether each leaf was finite before. A leaf that is left out never was."""
    verdicts: dict[str, bool] = {}
    for looks, (earlier, manifest) in enumerate(checkpoints, 1):
        for name, leaf in (manifest.nonfinite or {}).items():
            if name in names:
                verdicts.setdefault(name, leaf.was_finite)
        unknown = names - verdicts.keys()
        if not unknown:
            break
        with contextlib.suppress(*UNREADABLE):
            verdicts |= dict.fromkeys(_finite_among(unknown, earlier, manifest, progress), True)
            # A record also speaks for all the steps before its own.
            if manifest.nonfinite is not None:
                break
        if looks >= _MOST_UNSCANNED_STEPS:
            break
    return verdicts


def _earlier_checkpoints(
    folder: Location, step: int, other_model_until: int
) -> Iterator[tuple[Location, Manifest]]:
    """Yields this model's checkpoints before `step` whose manifests can be read, newest first."""
    for number, earlier in reversed(sibling_folders(folder).items()):
        if other_model_until < number < step:
            try:
                manifest = read_manifest(earlier)
            except UNREADABLE:
                continue
            other_model_until = max(other_model_until, manifest.rules.other_model_until)
            yield earlier, manifest


def _finite_among(
    names: set[str], folder: Location, manifest: Manifest, progress: Progress
) -> set[str]:
    """Returns those of the leaves that the checkpoint has, with finite values.

    The leaves are known not to be in its record. If it has no record, their values are read.
    """
    finite, not_finite = set(), set()
    with NativeCheckpoint(folder, manifest) as checkpoint:
        for _, name, value in stored_leaves(checkpoint.tree):
            if name not in names or not isinstance(value, LazyArray | int | float | complex):
                continue
            if manifest.nonfinite is not None or _read_is_finite(value, progress):
                finite.add(name)
            else:
                not_finite.add(name)
    return finite - not_finite


def _read_is_finite(value: Any, progress: Progress) -> bool:
    if not isinstance(value, LazyArray):
        return isinstance(value, int) or cmath.isfinite(value)
    if not value.nbytes or not is_float(value.dtype):
        return True
    with streamed(parts_of([value]), progress) as parts:
        return all(is_finite(as_bytes(part), value.dtype) for part in parts)
