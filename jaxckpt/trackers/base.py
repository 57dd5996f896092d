"""What all trackers share."""

import os
import pathlib
import posixpath
from collections.abc import Iterable, Mapping
from typing import Any, Self

import jaxckpt
from jaxckpt.storage import Location, Path, locate
from jaxckpt.trackers.sources import find_source
from jaxckpt.trackers.values import as_step

DEFAULT_DATA_PATH = "./.tracker-data"
_SAVE_OPTIONS = ("replicated", "metadata", "overwrite", "allow_pickle")


class BaseTracker:
    """Takes a run's numbers, images and files. A subclass implements `log`, and more if it likes.

    Every method passes over keyword arguments that are meant for another kind of tracker.

    Args:
        data_path: The tracker's folder, on any storage. It is made if it is not there.
    """

    def __init__(self, data_path: Path = DEFAULT_DATA_PATH) -> None:
        self._folder = locate(data_path)
        self._folder.make_folder()
        local = self._folder.local_path
        self.data_path: pathlib.Path | str = pathlib.Path(local) if local else str(self._folder)
        self._last_step: int | None = None

    def init(self, /, **config: Any) -> None:
        """Starts the run, and records its settings."""

    def resume(self, step: int) -> None:
        """Says that training goes on from `step`, so that what was logged after it is void.

        Step 0 is a start from nothing. Call this before `init`.
        """
        self._last_step = as_step(step)

    def log(self, log: Mapping[Any, Any], **kwargs: Any) -> None:
        """Records named values at `step=`, which by default is one after the last."""
        raise NotImplementedError(f"{type(self).__name__} does not implement log.")

    def log_images(
        self,
        images: Any,
        captions: Iterable[Any] | None = (),
        image_section: str = "images",
        **kwargs: Any,
    ) -> None:
        """Records a list or batch of images, uint8 or float, at `step=` or else the last step."""

    def flush(self) -> None:
        """Stores what was logged. Call it before a save: a resume does not log those steps anew."""

    def close(self) -> None:
        """Flushes, and ends the run."""
        self.flush()

    def save_state_dict(self, state_dict: Any, relative_path: Path, **kwargs: Any) -> None:
        """Saves one file under `data_path`, whatever its name, in place of any earlier one.

        `replicated`, `metadata`, `overwrite` and `allow_pickle` go to `jaxckpt.save`.
        """
        place = self._inside(relative_path)
        options = {key: kwargs[key] for key in _SAVE_OPTIONS if key in kwargs}
        options.setdefault("overwrite", True)
        jaxckpt.save(str(place), state_dict, one_file=True, **options)

    def recall_state_dict(self, recall_source: str, *args: Any, **kwargs: Any) -> Any:
        """Loads from `"local", file_path`, from `"wandb", run_path, file_path`, or an added source.

        Further keyword arguments, such as `like`, go to `jaxckpt.load`.
        """
        return find_source(recall_source)(*args, **kwargs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _step_of(self, step: Any, *, advance: bool) -> int:
        if step is None:
            step = 0 if self._last_step is None else self._last_step + advance
        self._last_step = as_step(step)
        return self._last_step

    def _inside(self, relative_path: Path) -> Location:
        given = os.fspath(relative_path)
        name = posixpath.normpath(given)
        leaves = name == "." or name.split("/")[0] in ("", "..") or "://" in given
        place = self._folder if leaves else self._folder / name
        root = self._folder.local_path or str(self._folder).removeprefix("file://")
        if not leaves and os.path.isabs(root):  # A symbolic link may lead out, too.
            real = pathlib.Path(root, name).resolve()
            leaves = not real.is_relative_to(os.path.realpath(root))
        if leaves:
            raise ValueError(
                f"relative_path must name a file inside {self._folder}, and {given!r} does not."
            )
        return place
