"""What all trackers share."""

import os
import pathlib
import posixpath
import secrets
import time
from collections.abc import Iterable, Mapping
from typing import Any, Self

import jaxckpt
from jaxckpt.storage import Location, Path, locate
from jaxckpt.trackers.sources import find_source
from jaxckpt.trackers.values import as_step

_DEFAULT_PARENT = ".tracker-data"
_SAVE_OPTIONS = ("replicated", "metadata", "overwrite", "allow_pickle")


class BaseTracker:
    """Takes a run's numbers, images and files. A subclass implements `log`, and more if it likes.

    Every method passes over keyword arguments that are meant for another kind of tracker. Each
    process that makes a tracker reports, so on several hosts make it on host 0 only.

    Args:
        data_path: The tracker's folder, on any storage. It is made if it is not there. By default
            it is a new folder in `./.tracker-data`, which no other run shares. A run that will be
            resumed must name its folder, so that all its jobs add to one curve.

    Raises:
        StorageError: The folder cannot be made.

    Example:
        >>> from jaxckpt.trackers import BaseTracker
        >>> class Printer(BaseTracker):
        ...     def log(self, log, **kwargs):
        ...         print(log)
        >>> Printer("tracked").log({"loss": 0.5})
        {'loss': 0.5}
    """

    def __init__(self, data_path: Path | None = None) -> None:
        if data_path is None:
            name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"
            data_path = os.path.join(_DEFAULT_PARENT, name)
        self._folder = locate(data_path)
        self._folder.make_folder()
        local = self._folder.local_path
        self.data_path: pathlib.Path | str = pathlib.Path(local) if local else str(self._folder)
        self._last_step: int | None = None

    def init(self, /, **config: Any) -> None:
        """Starts the run.

        Args:
            **config: Its settings, to record. Secrets such as `api_key` are left out.

        Example:
            >>> from jaxckpt.trackers import ConsoleTracker
            >>> ConsoleTracker("tracked").init(rate=0.1)
            config={"rate": 0.1}
        """

    def resume(self, step: int) -> None:
        """Takes the later steps out of the curve, as training replays them. Call it before `init`.

        Args:
            step: What `Checkpointer.resume` gave. 0 is a start from nothing.

        Example:
            >>> from jaxckpt.trackers import ConsoleTracker
            >>> ConsoleTracker("tracked").resume(100)
            resuming from step 100
        """
        self._last_step = as_step(step)

    def log(self, log: Mapping[Any, Any], **kwargs: Any) -> None:
        """Records named values.

        Args:
            log: Scalars, text, or nested dicts and lists of them, whose keys are joined by "/". An
                array with one axis is taken for `pmap`'s devices, and averaged.
            **kwargs: `step`, which by default is one after the last.

        Raises:
            TypeError: A value is of another kind. The others are recorded, and W&B takes any.

        Example:
            >>> from jaxckpt.trackers import ConsoleTracker
            >>> ConsoleTracker("tracked").log({"loss": {"train": 0.5}}, step=10)
            step 10: loss/train=0.5
        """
        raise NotImplementedError(f"{type(self).__name__} does not implement log.")

    def log_images(
        self,
        images: Any,
        captions: Iterable[Any] | None = (),
        image_section: str = "images",
        **kwargs: Any,
    ) -> None:
        """Records images.

        Args:
            images: A list or batch of `(height, width)`, with or without 1, 3 or 4 channels at
                either end. They are uint8, or floats from 0 to 1, which are clipped. Floats that go
                below -0.5 are read as -1 to 1, and those that pass 8 as 0 to 255.
            captions: For the first images, or all.
            image_section: Their name.
            **kwargs: `step`, which by default is the last.

        Raises:
            ValueError: The images have another shape.

        Example:
            >>> import numpy as np
            >>> from jaxckpt.trackers import ConsoleTracker
            >>> ConsoleTracker("tracked").log_images(np.zeros((2, 8, 8, 3)), step=10)
            step 10: images=2 images
        """

    def flush(self) -> None:
        """Stores what was logged. Call it before a save: a resume does not log those steps anew.

        Raises:
            StorageError: The write failed. The next call tries again.

        Example:
            >>> from jaxckpt.trackers import JsonlTracker
            >>> tracker = JsonlTracker("flushed")
            >>> tracker.log({"loss": 0.5}, step=10)
            >>> tracker.flush()
        """

    def close(self) -> None:
        """Flushes, and ends the run. Leaving `with` calls it.

        Raises:
            StorageError: The write failed.

        Example:
            >>> from jaxckpt.trackers import JsonlTracker
            >>> tracker = JsonlTracker("ended")
            >>> tracker.log({"loss": 0.5}, step=10)
            >>> tracker.close()
        """
        self.flush()

    def save_state_dict(self, state_dict: Any, relative_path: Path, **kwargs: Any) -> None:
        """Saves a one-file checkpoint, whatever its name, in place of any earlier one.

        Args:
            state_dict: Any state that `jaxckpt.save` takes.
            relative_path: The file's name under `data_path`.
            **kwargs: `replicated`, `metadata`, `overwrite` and `allow_pickle` go to `jaxckpt.save`.

        Raises:
            ValueError: The path leaves `data_path`.

        Example:
            >>> import jaxckpt
            >>> from jaxckpt.trackers import ConsoleTracker
            >>> ConsoleTracker("tracked").save_state_dict({"epoch": 3}, "latest.pth")
            >>> jaxckpt.load("tracked/latest.pth")
            {'epoch': 3}
        """
        place = self._inside(relative_path)
        options = {key: kwargs[key] for key in _SAVE_OPTIONS if key in kwargs}
        options.setdefault("overwrite", True)
        jaxckpt.save(str(place), state_dict, one_file=True, **options)

    def recall_state_dict(self, recall_source: str, *args: Any, **kwargs: Any) -> Any:
        """Loads a file in any format that `jaxckpt.load` opens, on any kind of tracker.

        Args:
            recall_source: "local", "wandb", or a name that was given to `add_source`.
            *args: For "local", the file's path. For "wandb", "entity/project/run_id" and its name.
            **kwargs: They go to `jaxckpt.load`, as `like` does.

        Returns:
            The state, with NumPy, JAX or PyTorch arrays as they were saved.

        Raises:
            ValueError: There is no such source.
            NotFoundError: There is no such file.

        Example:
            >>> from jaxckpt.trackers import ConsoleTracker
            >>> tracker = ConsoleTracker("tracked")
            >>> tracker.save_state_dict({"epoch": 4}, "best.pth")
            >>> tracker.recall_state_dict("local", "tracked/best.pth")
            {'epoch': 4}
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
