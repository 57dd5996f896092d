"""The tracker that writes TensorBoard's event files.

The messages and checksums are tensorboardX's. Its writer is not used: that reaches fewer kinds of
storage, and its `flush` does not wait for what is in its queue.
"""

import re
import struct
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jaxckpt.storage import Path
from jaxckpt.trackers.base import BaseTracker
from jaxckpt.trackers.extras import require
from jaxckpt.trackers.images import to_pictures
from jaxckpt.trackers.journal import Journal, Layout
from jaxckpt.trackers.values import as_step, flatten, refuse_others, settings, to_json

_LENGTH = struct.Struct("<Q")
_CHECKSUM = struct.Struct("<I")
_HEAD = _LENGTH.size + _CHECKSUM.size
_EVENT_FILE = re.compile(r"events\.out\.tfevents\.([0-9]{1,10})")


class TensorBoardTracker(BaseTracker):
    """Writes TensorBoard's event files, without TensorFlow. `BaseTracker` describes the methods.

    The events that a resume takes out are kept in `events.cut-1`, and so on.

    Args:
        data_path: The folder, which is one run to TensorBoard. By default it is a new one.

    Raises:
        ImportError: The extra `jaxckpt[tensorboard]` is not installed.

    Example:
        >>> from jaxckpt.trackers import TensorBoardTracker
        >>> with TensorBoardTracker("tensorboard/train") as tracker:
        ...     tracker.log({"loss": 0.5}, step=10)
    """

    def __init__(self, data_path: Path | None = None) -> None:
        self._Event = require("tensorboardX.proto.event_pb2", "tensorboard").Event
        self._summary = require("tensorboardX.summary", "tensorboard")
        self._checksum = require("tensorboardX.record_writer", "tensorboard").masked_crc32c
        self._DecodeError = require("google.protobuf.message", "tensorboard").DecodeError
        super().__init__(data_path)
        # TensorBoard reads files in the order of their names. A count does not rely on clocks.
        layout = Layout(
            part_name="events.out.tfevents.{:010d}.jaxckpt".format,
            cut_name="events.cut-{}".format,  # TensorBoard reads only names with "tfevents".
            split=self._split,
            header=lambda: self._record(file_version="brain.Event:2"),
            lowest_new_part=_number_after_all,
        )
        self._journal = Journal(self._folder, layout)
        self._already_there: set[tuple[int, str]] = set()

    def init(self, /, **config: Any) -> None:
        if config := settings(config):
            self._add(self._last_step or 0, [self._text("config", to_json(config))])

    def resume(self, step: int) -> None:
        super().resume(step)
        step = as_step(step)
        self._already_there.clear()

        def keep(record: bytes) -> bool:
            try:
                event = self._Event.FromString(record[_HEAD : -_CHECKSUM.size])
            except self._DecodeError:  # A power cut can leave zeros at the end of a file.
                return False
            if event.step == step > 0:
                self._already_there.update((step, value.tag) for value in event.summary.value)
            return bool(event.file_version or (step > 0 and event.step <= step))

        # This makes a TensorBoard that is running forget what it has already read of those steps.
        start = self._record(step=step + 1 if step else 0, session_log={"status": "START"})
        # TensorBoard takes a run's first such event for its beginning, and other writers send none.
        self._journal.cut(keep, then=[start, start] if step else [start])

    def log(self, log: Mapping[Any, Any], **kwargs: Any) -> None:
        values = flatten(log)
        entries = []
        for name, value in values.items():
            if isinstance(value, str):
                entries.append(self._text(name, value))
            elif isinstance(value, int | float):
                entries.append(self._summary.Summary.Value(tag=name, simple_value=float(value)))
        self._add(self._step_of(kwargs.get("step"), advance=True), entries)
        refuse_others(values)

    def log_images(
        self,
        images: Any,
        captions: Iterable[Any] | None = (),
        image_section: str = "images",
        **kwargs: Any,
    ) -> None:
        entries = []
        for index, picture in enumerate(to_pictures(images, captions)):
            tag = f"{image_section}/{index}"
            sizes = dict(zip(("height", "width", "colorspace"), picture.pixels.shape, strict=True))
            image = sizes | {"encoded_image_string": picture.png()}
            entries.append(self._summary.Summary.Value(tag=tag, image=image))
            if picture.caption is not None:
                entries.append(self._text(f"{tag}/caption", picture.caption))
        self._add(self._step_of(kwargs.get("step"), advance=False), entries)

    def flush(self) -> None:
        self._journal.flush()

    def _text(self, tag: str, text: str) -> Any:
        # TensorBoard renders Markdown, but not in lines that are indented.
        literal = "\n".join(f"    {line}" for line in text.splitlines())
        entry = self._summary.text("text", literal).value[0]
        entry.tag = tag
        return entry

    def _add(self, step: int, entries: list[Any]) -> None:
        if new := [entry for entry in entries if (step, entry.tag) not in self._already_there]:
            self._journal.append(self._record(step=step, summary={"value": new}))

    def _record(self, **fields: Any) -> bytes:
        event = self._Event(wall_time=time.time(), **fields).SerializeToString()
        return self._checked(_LENGTH.pack(len(event))) + self._checked(event)

    def _checked(self, data: bytes) -> bytes:
        return data + _CHECKSUM.pack(self._checksum(data))

    def _split(self, content: bytes) -> Iterator[bytes]:
        start = 0
        while (head := content[start : start + _HEAD]) == self._checked(head[: _LENGTH.size]):
            if len(head) < _HEAD:
                return
            end = start + _HEAD + _LENGTH.unpack_from(head)[0] + _CHECKSUM.size
            if end > len(content):
                return
            yield content[start:end]
            start = end


def _number_after_all(names: list[str]) -> int:
    """Returns a number that makes our file sort after the others, which are named by their time.

    Of two points for one step, TensorBoard shows the one in the later file, and once it has read a
    file, it never looks at one whose name comes before.
    """
    found = (_EVENT_FILE.match(name) for name in names)
    return max((int(each[1].ljust(10, "0")) + 1 for each in found if each), default=0)
