"""Finds other tools' checkpoints among all else that a run's folder holds."""

import contextlib
import re
from typing import NamedTuple

from jaxckpt.errors import CorruptError, NotFoundError, StorageError
from jaxckpt.interop import orbax, sniffing
from jaxckpt.interop.layouts import INDEX, layout_of
from jaxckpt.interop.names import Verdict, is_temporary, judge_file, precedence, step_in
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


def find_steps(folder: Location) -> dict[int, Location]:
    """The checkpoints by their step, in ascending order.

    Where several series of files share the folder, it is the likeliest to be the run's. If two are
    as likely and have a step in common, such as `G_100.pth` and `D_100.pth`, there are no steps.
    """
    numbered = [entry for entry in folder.entries() if step_in(entry.name) is not None]
    found = [each for each in _checkpoints(folder, numbered) if each.finished]
    first = min((precedence(each.location.name) for each in found), default=0)
    series = [each for each in found if precedence(each.location.name) == first]
    steps = {each.step: each.location for each in series if each.step is not None}
    return steps if len(steps) == len(series) else {}


def find_any(folder: Location) -> list[Location]:
    """All the checkpoints: those without a step by name, then the others in order of step."""
    entries = folder.entries()
    found = [each.location for each in _checkpoints(folder, entries) if each.finished]
    indexes = sorted(entry.name for entry in entries if INDEX.fullmatch(entry.name))
    return [folder / name for name in indexes] + found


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
        if not is_temporary(entry.name)
        and (entry.is_folder or judge_file(entry.name) is not Verdict.NO)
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
    if layout.kind == "orbax":
        return _Found(place, step, not orbax.is_unfinished(place, entries))
    # A model in a folder with no number is an export or an input, not where the run got to.
    return _Found(place, step) if step is not None or layout.kind == "deepspeed" else None


def _file(place: Location) -> _Found | None:
    step = step_in(place.name)
    if judge_file(place.name) is Verdict.YES:
        return _Found(place, step)
    with place.open() as source, contextlib.suppress(EOFError):
        span = Span.of(source)
        kind = sniffing.sniff(span.head(sniffing.HEAD_SIZE))
        if kind in (None, "json", "npy"):
            return None
        sample = span.head(_SAMPLE_SIZE)
        if kind == "zip":  # The names of the members are at the end.
            sample += span.part(max(0, span.size - _SAMPLE_SIZE)).head(_SAMPLE_SIZE)
        if kind == "msgpack" and not re.search(rb"float\d\d|int\d", sample):
            return None
        if kind in ("pickle", "zip") and not _ARRAYS.search(sample):
            return None
        if _WEIGHTS.search(sample) or (step is not None and not _RECORDS.search(sample)):
            return _Found(place, step)
    return None
