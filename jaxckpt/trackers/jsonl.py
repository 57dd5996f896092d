"""The tracker that writes JSON lines, and the reader of its files."""

import contextlib
import json
import logging
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import xxhash

from jaxckpt.errors import NotFoundError
from jaxckpt.storage import Location, Path, locate
from jaxckpt.text import counted, decoded, printable
from jaxckpt.trackers.base import BaseTracker
from jaxckpt.trackers.images import to_pictures
from jaxckpt.trackers.journal import Journal, Layout, find_parts
from jaxckpt.trackers.values import as_step, flatten, is_plain, refuse_others, settings, to_json

OWN_KEYS = ("step", "wall_time")

_MALFORMED = (ValueError, TypeError, RecursionError)
_logger = logging.getLogger("jaxckpt")


class JsonlTracker(BaseTracker):
    """Writes `<name>.jsonl`, one line for each `log`. `BaseTracker` describes the methods.

    Settings, resumes and the captions of images go to `<name>.events.jsonl`, and images to
    `images/`. The lines that a resume takes out are kept in `<name>.jsonl.cut-1`, and so on.

    Args:
        data_path: The tracker's folder, on any storage. By default it is a new one.
        name: Jobs that share a folder each need their own.

    Raises:
        ValueError: `name` is empty, or a path.

    Example:
        >>> import json, pathlib
        >>> from jaxckpt.trackers import JsonlTracker
        >>> with JsonlTracker("lines") as tracker:
        ...     tracker.log({"loss": 0.5}, step=10)
        >>> json.loads(pathlib.Path("lines/metrics.jsonl").read_bytes())["loss"]
        0.5
    """

    def __init__(self, data_path: Path | None = None, *, name: str = "metrics") -> None:
        if not name or "/" in name:
            raise ValueError(f"name must be a file's name without its ending, not {name!r}.")
        super().__init__(data_path)
        self._points = Journal(self._folder, _layout(name))
        self._events = Journal(self._folder, _layout(f"{name}.events"))
        self._already_there: set[tuple[int, str]] = set()

    def init(self, /, **config: Any) -> None:
        self._events.append(_line(event="init", config=settings(config)))

    def resume(self, step: int) -> None:
        super().resume(step)
        step = as_step(step)
        self._already_there.clear()

        def keep(line: bytes) -> bool:
            record = _parse(line)
            if record and record["step"] == step > 0:
                self._already_there.update((step, name) for name in record)
            return step > 0 and (record is None or record["step"] <= step)

        def keep_event(line: bytes) -> bool:
            record = _parse(line)
            return step > 0 and (record is None or record["step"] <= step)

        try:
            self._points.cut(keep)
        finally:
            mark = [_line(step=step, event="resume")] if step else []
            self._events.cut(keep_event, then=mark)

    def log(self, log: Mapping[Any, Any], **kwargs: Any) -> None:
        values = flatten(log)
        given = kwargs.get("step")
        if given is None and isinstance(values.get("step"), int):
            given = values["step"]
        step = self._step_of(given, advance=True)
        if values.get("step") == step:
            del values["step"]
        named = {f"logged/{k}" if k in OWN_KEYS else k: v for k, v in values.items() if is_plain(v)}
        if new := {k: v for k, v in named.items() if (step, k) not in self._already_there}:
            self._points.append(_line(step=step, **new))
        refuse_others(values)

    def log_images(
        self,
        images: Any,
        captions: Iterable[Any] | None = (),
        image_section: str = "images",
        **kwargs: Any,
    ) -> None:
        pictures = to_pictures(images, captions)
        step = self._step_of(kwargs.get("step"), advance=False)
        folder = self._folder / "images"
        folder.make_folder()
        stem = re.sub(r"[^\w-]", "_", image_section, flags=re.ASCII)[:100]
        listed = []
        for picture in pictures:
            png = picture.png()
            # Named for its content, so that no later call replaces an image that is listed.
            name = f"{stem}_{step}_{xxhash.xxh3_64_hexdigest(png)}.png"
            (folder / name).publish_bytes(png, replace=True)
            listed.append({"file": f"images/{name}", "caption": picture.caption})
        self._events.append(_line(step=step, event="images", section=image_section, images=listed))

    def flush(self) -> None:
        self._points.flush()
        self._events.flush()


def read_points(directory: Path | Location, name: str = "metrics") -> list[dict[str, Any]]:
    """The records of `<name>.jsonl` that have a step, in order; none if there is no such file."""
    records = []
    for part in find_parts(locate(directory), _layout(name)).values():
        with contextlib.suppress(NotFoundError):
            records += _records_in(part)
    return [record for record in records if "step" in record]


def read_resumes(directory: Path | Location, name: str = "metrics") -> list[int]:
    """The steps that the run was resumed from."""
    events = read_points(directory, f"{name}.events")
    return [event["step"] for event in events if event.get("event") == "resume"]


def _layout(name: str) -> Layout:
    return Layout(
        part_name=lambda part: f"{name}.{part}.jsonl" if part else f"{name}.jsonl",
        cut_name=lambda number: f"{name}.jsonl.cut-{number}",
        split=_whole_lines,
    )


def _line(**fields: Any) -> bytes:
    step = {"step": fields.pop("step")} if "step" in fields else {}
    return f"{to_json(step | {'wall_time': round(time.time(), 3)} | fields)}\n".encode()


def _records_in(part: Location) -> list[dict[str, Any]]:
    records, faults = [], []
    for number, line in enumerate(_all_lines(part.read_bytes()), 1):
        try:
            records.append(_record(line))
        except _MALFORMED as error:
            if line.strip():
                reason = str(error)
                if isinstance(error, json.JSONDecodeError):  # Its own text would say "line 1".
                    reason = f"It is not JSON ({error.msg}, column {error.pos + 1})."
                faults.append(f"line {number} is left out. {reason}")
    if faults:
        others = f" {counted(len(faults), 'line')} are malformed in all." if faults[1:] else ""
        _logger.warning("%s, %s%s", part, printable(faults[0][:200]), others)
    return records


def _all_lines(content: bytes) -> list[bytes]:
    return decoded(content, "replace").encode().splitlines(keepends=True)


def _whole_lines(content: bytes) -> Iterator[bytes]:
    for line in _all_lines(content):
        if line.endswith((b"\n", b"\r")):
            yield line
        elif _parse(line):  # whole, but an editor has dropped its line end
            yield line + b"\n"


def _record(line: bytes) -> dict[str, Any]:
    record = json.loads(line.decode())
    match record:
        case {"step": step}:
            return {**record, "step": as_step(step)}
        case {"event": "init"}:
            return dict(record)
    raise ValueError('It is not an object with a "step".')


def _parse(line: bytes) -> dict[str, Any] | None:
    """None unless the line is a record with a step."""
    try:
        record = _record(line)
    except _MALFORMED:
        return None
    return record if "step" in record else None
