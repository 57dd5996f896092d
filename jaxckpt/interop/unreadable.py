"""Notices checkpoints that we cannot read, so that an older one is not taken for the newest."""

import re

from jaxckpt.format import names
from jaxckpt.interop.layouts import is_scratch, layout_of
from jaxckpt.interop.names import (
    Verdict,
    judge_file,
    names_a_checkpoint,
    names_a_step,
    precedence,
    step_in,
)
from jaxckpt.interop.refusals import kind_by_name, unread_checkpoint_at
from jaxckpt.storage import Entry, Location

_PACKED = re.compile(r"(\.(gz|bz2|xz|zst|zstd|lz4|zip|7z|tgz|tar))+$", re.IGNORECASE)
_OTHER_FORMAT = re.compile(r"\.(h5|hdf5|keras|distcp|pdparams|joblib|data-\d+-of-\d+)$")
_DEEPEST = 3


def newest_unreadable(folder: Location, readable: dict[int, Location]) -> Location | None:
    """One with a later step than all of `readable`, which are the folder's other checkpoints."""
    newest = max(readable, default=-1)
    series = precedence(readable[newest].name) if readable else 1
    later = [
        (step, entry)
        for entry in folder.entries()
        if (step := step_in(_unpacked(entry.name))) is not None
        and step > newest
        and not is_scratch(entry)
        and precedence(_unpacked(entry.name)) <= max(series, 1)
    ]
    for _, entry in sorted(later, reverse=True):
        place = folder / entry.name
        if _is_unreadable(place, entry):
            return place
        # Beside finished steps it is a crash's leftover. Alone, it may be a copy without its mark.
        if not readable and _why_unfinished(place):
            return place
    return None


def why_unreadable(place: Location) -> str | None:
    """A sentence that names its format, where a name tells that."""
    if reason := _why_unfinished(place):
        return reason
    if error := unread_checkpoint_at(place):
        return str(error)
    files = [place, *(place / name for name in sorted(each.name for each in place.entries()))]
    return next((f"{file} {kind}." for file in files if (kind := kind_by_name(file.name))), None)


def _why_unfinished(place: Location) -> str | None:
    layout = layout_of(place, place.entries())
    return layout.why_unfinished() if layout else None


def _unpacked(name: str) -> str:
    return _OTHER_FORMAT.sub("", _PACKED.sub("", name))


def _is_unreadable(place: Location, entry: Entry) -> bool:
    name = _unpacked(entry.name)
    if not entry.is_folder:
        is_named = judge_file(name) is Verdict.YES or names_a_checkpoint(name)
        return name != entry.name and is_named and judge_file(entry.name) is not Verdict.YES
    if not (names_a_checkpoint(name) or names_a_step(name)):
        return False
    entries = place.entries()
    if any(names.is_ours(each.name) for each in entries) or layout_of(place, entries):
        return False  # An unfinished save, or a series that lost to another.
    return _holds_weights(place, entries, _DEEPEST)


def _holds_weights(folder: Location, entries: list[Entry], depth: int) -> bool:
    """Samples and logs also come in a folder for each step."""
    files = (_PACKED.sub("", each.name) for each in entries if not each.is_folder)
    if any(_OTHER_FORMAT.search(name) or judge_file(name) is Verdict.YES for name in files):
        return True
    inner = (folder / each.name for each in entries if each.is_folder and depth > 1)
    return any(_holds_weights(each, each.entries(), depth - 1) for each in inner)
