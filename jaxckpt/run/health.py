"""Refuses the newest checkpoint of a run that has diverged.

A run has diverged if most of the float blocks that changed since its last healthy checkpoint hold
NaN. The manifest says how many blocks hold NaN, and the two checkpoints' checksums say how many
changed. So frozen weights hide nothing, and a stray NaN among trained weights stops nothing.

Infinity is also what masks are made of. So it counts only in an array that is infinite throughout,
and only if no array that changed is still finite.
"""

import collections
import contextlib
import itertools
import math
import shlex
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxckpt.arrays import boxes
from jaxckpt.arrays.dtypes import is_float
from jaxckpt.arrays.lazy import LazyArray, Request, read_all
from jaxckpt.buffers import Array
from jaxckpt.errors import ConflictError, CorruptError, NotFoundError
from jaxckpt.format.checksums import LARGEST_BLOCK
from jaxckpt.format.chunks import ChunkedArray
from jaxckpt.format.leaves import leaves_of_all_hosts
from jaxckpt.format.manifest import Manifest
from jaxckpt.format.opening import NativeCheckpoint
from jaxckpt.format.spares import RunSpares
from jaxckpt.health import NonFinite, RecoveryPoints, StepSummary, healthiest
from jaxckpt.run import listing
from jaxckpt.run.choosing import Choice
from jaxckpt.storage import Location
from jaxckpt.text import listing as listed
from jaxckpt.wording import worded

FloatLeaves: TypeAlias = Mapping[str, list[Any]]
"""Lazy arrays or Python numbers by name. A leaf has several if hosts or replicas differ."""

_SAMPLE_ITEMS = 1 << 14


class _Tally(NamedTuple):
    """Of the float blocks that changed since the last healthy checkpoint."""

    changed_blocks: int
    bad_blocks: int
    bad_leaves: list[str]
    counts_infinity: bool


def check_not_diverged(run: Location, choice: Choice) -> None:
    """Raises a `ConflictError` if that step has diverged. Damage is left for its reader to find."""
    if choice.kind != "step" or choice.step is None:
        return
    with contextlib.suppress(NotFoundError, CorruptError):
        manifest = listing.manifest_of(run, choice.step, with_contents=True)
        if not _may_have_diverged(manifest, choice.step):
            return
        steps = [step for step in listing.step_entries(run) if step < choice.step]
        saved = listing.sound_manifests(run, steps) | {choice.step: manifest}
        saved = listing.of_current_model(saved)
        healthy = _last_healthy({step: saved[step] for step in saved if step < choice.step})
        tally = _tally(run, choice.step, manifest, healthy)
        if 2 * tally.bad_blocks > tally.changed_blocks:
            points = RecoveryPoints(each.summary(step) for step, each in saved.items())
            raise ConflictError(_refusal(run, choice.step, tally, healthy, points.before_spread))


def _may_have_diverged(manifest: Manifest, step: int) -> bool:
    summary = manifest.summary(step)
    if manifest.nonfinite is not None:
        return bool(summary.unhealthy_leaves)
    return manifest.version == 1 or bool(summary.problems)  # Format 1 did not look for NaN.


def _last_healthy(earlier: Mapping[int, Manifest]) -> StepSummary | None:
    """A step with a bad metric will do if there is no other, but none with a bad leaf."""
    candidates = []
    for step, manifest in earlier.items():
        summary = manifest.summary(step)
        # Format 2 also marked a NaN that had always been there, so its marks rule no step out.
        if manifest.nonfinite is None or not summary.unhealthy_leaves:
            candidates.append(summary)
    return healthiest(candidates)


def _tally(run: Location, step: int, manifest: Manifest, healthy: StepSummary | None) -> _Tally:
    with contextlib.ExitStack() as cleanup:

        def float_leaves_of(step: int, manifest: Manifest) -> FloatLeaves:
            checkpoint = NativeCheckpoint(listing.step_location(run, step), manifest)
            cleanup.enter_context(checkpoint)
            checkpoint.payload.use_spares(RunSpares(checkpoint, lambda: None))
            checkpoint.payload.indexes(checkpoint.payload.hosts)  # In parallel; all are needed.
            return _float_leaves(checkpoint)

        now = float_leaves_of(step, manifest)
        if healthy is not None:
            # If that step is damaged, it must not hide the divergence.
            with contextlib.suppress(NotFoundError, CorruptError):
                baseline = listing.manifest_of(run, healthy.step, with_contents=True)
                before = float_leaves_of(healthy.step, baseline)
                record = manifest.nonfinite
                if record is None:
                    record = _sampled_record(now, before)
                placeholders = baseline.nonfinite or {}
                finite = {name: each for name, each in before.items() if name not in placeholders}
                return _count(now, finite, record)
        return _count(now, None, manifest.nonfinite or {})


def _count(now: FloatLeaves, before: FloatLeaves | None, record: Mapping[str, NonFinite]) -> _Tally:
    """`before` has the leaves that were finite. Without it, every block counts as changed."""
    changed_blocks, has_finite_change = 0, False
    nan_blocks: dict[str, int] = {}
    infinite_blocks: dict[str, int] = {}
    for name, values in now.items():
        found = record.get(name)
        was_finite = found.was_finite if found else before is None or name in before
        if not was_finite:
            continue
        blocks = sum(map(_block_count, values))
        with_nan = found.nan_blocks if found else 0
        earlier = before.get(name, []) if before else []
        changed = blocks
        if with_nan < blocks and earlier:
            # Hosts that did not differ then all had the first value.
            pairs = itertools.zip_longest(values, earlier[: len(values)], fillvalue=earlier[0])
            changed = sum(itertools.starmap(_changed_blocks, pairs))
        changed_blocks += max(changed, with_nan)
        if with_nan:
            nan_blocks[name] = with_nan
        # A scalar, such as a learning rate or a best score, says nothing about the weights.
        if not changed or not isinstance(values[0], LazyArray) or math.prod(values[0].shape) == 1:
            continue
        if found and with_nan + found.infinite_blocks >= blocks and _is_blown_up(values[0]):
            if found.infinite_blocks:
                infinite_blocks[name] = min(changed, blocks)
        else:
            has_finite_change = True
    if has_finite_change:
        infinite_blocks = {}
    bad = nan_blocks | infinite_blocks
    return _Tally(changed_blocks, sum(bad.values()), list(bad), bool(infinite_blocks))


def _is_blown_up(array: LazyArray) -> bool:
    """Whether none of its first values is finite. If they are damaged, a restore will say so."""
    with contextlib.suppress(CorruptError), np.errstate(invalid="ignore"):
        return not np.isfinite(_sample(array)).any()
    return False


def _float_leaves(checkpoint: NativeCheckpoint) -> FloatLeaves:
    """Returns the float arrays. Only in a state that has none do Python's floats stand in."""
    arrays, numbers = collections.defaultdict(list), collections.defaultdict(list)
    for _, name, value in leaves_of_all_hosts(checkpoint.tree, checkpoint.scopes):
        if isinstance(value, LazyArray) and value.nbytes and is_float(value.dtype):
            arrays[name].append(value)
        elif isinstance(value, float | complex):
            numbers[name].append(value)
    return dict(arrays or numbers)


def _block_count(value: Any) -> int:
    if isinstance(value, ChunkedArray):
        return sum(1 for _ in value.blocks())
    if isinstance(value, LazyArray):
        return -(-value.nbytes // LARGEST_BLOCK)
    return 1


def _changed_blocks(now: Any, before: Any) -> int:
    are_chunked = isinstance(now, ChunkedArray) and isinstance(before, ChunkedArray)
    if are_chunked and now.dtype == before.dtype and now.grid.has_same_blocks(before.grid):
        pairs = zip(now.blocks(), before.blocks(), strict=True)
        return sum(1 for new, old in pairs if new.checksum != old.checksum)
    # After a change of sharding or format, the checksums cannot be compared. A sample tells
    # frozen weights from trained ones.
    if _sample(now).tobytes() == _sample(before).tobytes():
        return 0
    return _block_count(now)


def _sampled_record(now: FloatLeaves, before: FloatLeaves) -> dict[str, NonFinite]:
    """Estimates the record that formats 1 and 2 lack. A diverged leaf is NaN throughout."""
    record = {}
    for name, values in now.items():
        with np.errstate(invalid="ignore"):  # A signalling NaN.
            is_nan = np.isnan(_sample(values[0]))
            if not is_nan.any():
                continue
            was_finite = name in before and bool(np.isfinite(_sample(before[name][0])).all())
        nan_blocks = sum(map(_block_count, values)) if is_nan.mean() > 0.5 else 1
        record[name] = NonFinite(nan_blocks, 0, was_finite)
    return record


def _sample(value: Any) -> Array:
    """Reads the first values of a leaf."""
    if not isinstance(value, LazyArray):
        return np.asarray(value)
    first_part = next(boxes.split(boxes.whole(value.shape), _SAMPLE_ITEMS))
    return read_all([Request(value, first_part or None)])[0]


def _refusal(
    run: Location,
    step: int,
    tally: _Tally,
    healthy: StepSummary | None,
    before_spread: StepSummary | None,
) -> str:
    def rewind_to(summary: StepSummary) -> str:
        return f"jaxckpt rewind {shlex.quote(str(run))} {summary.step} --yes"

    held = "NaN or infinity" if tally.counts_infinity else "NaN"
    lines = [
        f"The run in {run} has diverged: in step {step}, {tally.bad_blocks:,} of the "
        f"{tally.changed_blocks:,} float blocks that changed hold {held}, in "
        f"{listed(tally.bad_leaves, 3)}."
    ]
    if healthy is None:
        lines.append("No healthy step is left. To start anew, use another folder.")
    else:
        lines.append(
            f"Step {healthy.step} is the last healthy one. To go back to it and set the later "
            f"steps aside, run: {rewind_to(healthy)}"
        )
    stray = before_spread.unhealthy_leaves if before_spread else {}
    if before_spread and stray:
        lines.append(
            f"Step {before_spread.step} is later, and finite but for {listed(list(stray), 3)}. To "
            f"go back only that far, run: {rewind_to(before_spread)}"
        )
    by_name = "To take a step without changing the run, even this one, name it with "
    lines.append(worded(f"{by_name}step=.", cli=f"{by_name}--step.", runner=""))
    return "\n".join(filter(None, lines))
