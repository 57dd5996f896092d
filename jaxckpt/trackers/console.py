"""The tracker that prints."""

from collections.abc import Iterable, Mapping
from typing import Any

from jaxckpt.text import counted, printable
from jaxckpt.trackers.base import BaseTracker
from jaxckpt.trackers.images import to_pictures
from jaxckpt.trackers.values import as_step, flatten, settings, to_json


class ConsoleTracker(BaseTracker):
    """Prints one line for each call. `BaseTracker` describes the methods.

    Args:
        data_path: The tracker's folder, on any storage. By default it is a new one.

    Example:
        >>> from jaxckpt.trackers import ConsoleTracker
        >>> ConsoleTracker("tracked").log({"loss": 0.5}, step=1)
        step 1: loss=0.5
    """

    def init(self, /, **config: Any) -> None:
        print_values({"config": to_json(settings(config))}, None)

    def resume(self, step: int) -> None:
        super().resume(step)
        if self._last_step:
            print(f"resuming from step {self._last_step}", flush=True)

    def log(self, log: Mapping[Any, Any], **kwargs: Any) -> None:
        print_values(flatten(log), kwargs.get("step"))

    def log_images(
        self,
        images: Any,
        captions: Iterable[Any] | None = (),
        image_section: str = "images",
        **kwargs: Any,
    ) -> None:
        pictures = to_pictures(images, captions)
        texts = [picture.caption for picture in pictures if picture.caption is not None]
        summary = counted(len(pictures), "image")
        summary += f" ({', '.join(texts)})" if texts else ""
        print_values({image_section: summary}, kwargs.get("step"))


def print_values(values: Mapping[str, Any], step: Any) -> None:
    line = "" if step is None else f"step {as_step(step)}: "
    line += " ".join(
        f"{name}={value:.6g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in values.items()
    )
    print(printable(line), flush=True)
