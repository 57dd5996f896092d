"""Finds other tools' checkpoints among all else that a run's folder holds."""

import collections
import contextlib
import re
from typing import NamedTuple

from jaxckpt.errors import CorruptError, NotFoundError, StorageError, UnsupportedError
from jaxckpt.interop import orbax, sniffing
from jaxckpt.interop.compressed import compression_of, start_of_content
from jaxckpt.interop.layouts import indexes_in_force, is_scratch, layout_of
from jaxckpt.interop.names import Verdict, gives_way, is_temporary, judge_file, precedence, step_in
from jaxckpt.interop.spans import Span
from jaxckpt.storage import Entry, Location
from jaxckpt.threads import run_all

_SAMPLE_SIZE = 1 << 16
_ARRAYS = re.compile(rb"numpy|jax|torch|\.npy")
_WEIGHTS = re.compile(
    rb"params|kernel|weight|bias|opt_?state|optimizer|state_dict|TrainState|flax|optax|haiku"
)
_RECORDS = re.compile(
    rb"images|labels|targets|tokens|inputs|features|observations|[xXyY]_(train|test)|\x00[xXyY]\.npy"
)


class _Found(NamedTuple):
    location: Location
    step: int | None
    finished: bool = True
    gives_way: bool = False
    """To a checkpoint of any other kind with the same step, or like it with none."""


def find_steps(folder: Location) -> dict[int, Location]:
    """The checkpoints by their step, in ascending order.

    Where several series of files share the folder, it is the likeliest to be the run's. If two are
    as likely and have a step in common, such as `G_100.pth` and `D_100.pth`, there are no steps.
    """
    numbered = [entry for entry in folder.entries() if step_in(entry.name) is not None]
    found = [each for each in _checkpoints(folder, numbered) if each.finished]
    series = _joined(*(_likeliest([e for e in found if e.gives_way is b]) for b in (False, True)))
    steps = {each.step: each.location for each in series if each.step is not None}
    return dict(sorted(steps.items())) if len(steps) == len(series) else {}


def find_any(folder: Location, *, with_copies: bool = True) -> list[Location]:
    """The checkpoints: those without a step by name, then the others in order of step.

    One that gives way and has no step counts only `with_copies`, and where there are no others.
    """
    entries = folder.entries()
    layout = layout_of(folder, entries)
    if layout is not None and layout.kind == "zarr":
        return []  # It is itself one checkpoint, whose parts can look like Orbax's.
    found = [each for each in _checkpoints(folder, entries) if each.finished]
    indexes = indexes_in_force(folder, {entry.name for entry in entries})
    sure = [each.location for each in found if not each.gives_way or each.step is not None]
    if with_copies and not sure and not indexes:
        return [each.location for each in found]
    return [folder / name for name in indexes] + sure


def _likeliest(found: list[_Found]) -> list[_Found]:
    first = min((precedence(each.location.name) for each in found), default=0)
    return [each for each in found if precedence(each.location.name) == first]


def _joined(series: list[_Found], copies: list[_Found]) -> list[_Found]:
    """Those that give way fill in the steps that `series` lacks, unless one is of side files."""
    if not series or not copies:
        return series or copies
    own, other = (max(1, precedence(each[0].location.name)) for each in (series, copies))
    if own != other:
        return series if own < other else copies
    counts = collections.Counter(each.step for each in series + copies)
    newest = series[-1].step or 0
    return series + [each for each in copies if counts[each.step] == 1 or (each.step or 0) > newest]


def _checkpoints(folder: Location, entries: list[Entry]) -> list[_Found]:
    def look(entry: Entry) -> _Found | None:
        place = folder / entry.name
        try:
            return _folder(place) if entry.is_folder else _file(place)
        except (NotFoundError, CorruptError):  # It went away or shrank while we looked.
            return None
        except StorageError:
            # What looks like a step must not pass for absent. `lost+found` and its like may.
            if step_in(entry.name) is not None:
                raise
            return None

    candidates = [
        entry
        for entry in entries
        if not is_scratch(entry) and (entry.is_folder or judge_file(entry.name) is not Verdict.NO)
    ]
    found = [each for each in run_all(look, candidates) if each is not None]
    return sorted(found, key=lambda f: (-1 if f.step is None else f.step, f.location.name))


def _folder(place: Location) -> _Found | None:
    if place.name.endswith(".run"):
        return None
    entries, step = place.entries(), step_in(place.name)
    layout = layout_of(place, entries)
    if layout is None:
        return None
    if layout.kind == "zarr":
        return _Found(place, step, layout.why_unfinished() is None)
    if is_temporary(place.name):  # Only big_vision's steps are finished under such a name.
        return None
    if layout.kind == "orbax":
        return _Found(place, step, not orbax.is_unfinished(place, entries))
    if layout.kind == "torch-distributed":
        return _Found(place, step, gives_way=True)
    # A model in a folder with no number is an export or an input, not where the run got to.
    return _Found(place, step) if step is not None or layout.kind == "deepspeed" else None


def _file(place: Location) -> _Found | None:
    found = _Found(place, step_in(place.name), gives_way=gives_way(place.name))
    if judge_file(place.name) is Verdict.YES:
        return found
    with place.open() as source, contextlib.suppress(EOFError, UnsupportedError):
        span = Span.of(source)
        sample = span.head(_SAMPLE_SIZE)
        if compression := compression_of(sample):
            sample = start_of_content(source, compression, _SAMPLE_SIZE)
            found = found._replace(gives_way=True)
        kind = sniffing.sniff(sample[: sniffing.HEAD_SIZE])
        if kind in (None, "json", "npy"):
            return None
        if kind == "zip" and not compression:  # The names of the members are at the end.
            sample += span.part(max(0, span.size - _SAMPLE_SIZE)).head(_SAMPLE_SIZE)
        if kind == "msgpack" and not re.search(rb"float\d\d|int\d", sample):
            return None
        if kind in ("pickle", "zip") and not _ARRAYS.search(sample):
            return None
        if _WEIGHTS.search(sample) or (found.step is not None and not _RECORDS.search(sample)):
            return found
    return None
