"""The checkpoint helpers of Flax StyleGAN2, on jaxckpt's format."""

import argparse
import contextlib
from collections.abc import Mapping
from typing import Any, NoReturn

import jax

import jaxckpt
from jaxckpt.compat._runs import (
    BesideOldFiles,
    beside,
    first_sound,
    is_ours,
    newest_first,
    save_anew,
)
from jaxckpt.storage import Location, Path, locate
from jaxckpt.tree.stored_types import Opaque

__all__ = [
    "get_latest_checkpoint",
    "load_checkpoint",
    "pickle_dump",
    "pickle_load",
    "save_checkpoint",
]

_OLD_NAME = r"ckpt_([0-9]+)\.pickle"
_REPLICATED = ("state_G", "state_D", "pl_mean")
_STATES = (*_REPLICATED, "params_ema_G")
_ADD_LIKE = (
    "The code in an old checkpoint never runs, so its states are plain values. To train on, pass "
    'the fresh ones: load_checkpoint(path, like={"state_G": state_G, "state_D": state_D}).'
)


class _UnloadedFunction(Opaque):
    """Stands for a function in an old file. Each way to train with it says what to add."""

    def __repr__(self) -> str:  # JAX quotes this when it refuses a leaf.
        return f"<{self.description}. {_ADD_LIKE}>"

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise jaxckpt.UnsupportedError(f"{self.description} was not loaded. {_ADD_LIKE}")

    __call__ = __array__ = _refuse


def save_checkpoint(
    ckpt_dir: Path,
    state_G: Any,
    state_D: Any,
    params_ema_G: Any,
    pl_mean: Any,
    config: Any,
    step: Any,
    epoch: Any,
    fid_score: Any = None,
    keep: int = 2,
) -> None:
    """Saves a step from this process alone, and returns once it is durable.

    Args:
        ckpt_dir: The run's folder. The old helper's files in it stay.
        state_G: The generator. It has `pmap`'s device axis, and is saved without it.
        state_D: The discriminator, likewise.
        params_ema_G: The generator's moving average, with no device axis.
        pl_mean: The mean path length, with the device axis.
        config: The run's settings.
        step: The count of finished updates.
        epoch: The count of passes over the data.
        fid_score: It is also recorded as a metric.
        keep: How many of the newest steps stay.

    Raises:
        ConflictError: The run is past this step.
        StorageError: The write failed.

    Example:
        >>> import jax, numpy as np
        >>> from jaxckpt.compat import stylegan2
        >>> each = np.ones(jax.local_device_count())
        >>> stylegan2.save_checkpoint("faces/a", each, each, 1.0, each, None, step=10, epoch=1)
    """
    state = {
        "state_G": state_G,
        "state_D": state_D,
        "params_ema_G": params_ema_G,
        "pl_mean": pl_mean,
        "config": config,
        "step": step,
        "epoch": epoch,
        "fid_score": fid_score,
    }
    checkpointer = BesideOldFiles(
        ckpt_dir, keep=jaxckpt.Keep(last=keep), replicated=_REPLICATED, allow_pickle=True
    )
    with contextlib.closing(checkpointer):
        save_anew(checkpointer, locate(ckpt_dir), step, state, metrics={"fid_score": fid_score})


def get_latest_checkpoint(ckpt_dir: Path) -> str | None:
    """Finds the newest sound checkpoint, which it reads to be sure. To poll, use `jaxckpt.follow`.

    Args:
        ckpt_dir: The run's folder.

    Returns:
        Its path, or None if there is none.

    Raises:
        CorruptError: All are damaged.

    Example:
        >>> import jax, numpy as np
        >>> from jaxckpt.compat import stylegan2
        >>> each = np.ones(jax.local_device_count())
        >>> stylegan2.save_checkpoint("faces/b", each, each, 1.0, each, None, step=10, epoch=1)
        >>> stylegan2.get_latest_checkpoint("faces/b").endswith("step_00000010")
        True
    """

    def check(checkpoint: Location) -> str:
        jaxckpt.load(str(checkpoint))
        return str(checkpoint)

    run = locate(ckpt_dir)
    while True:
        checkpoints = newest_first(run, _OLD_NAME)
        try:
            return first_sound(checkpoints, check)
        except jaxckpt.NotFoundError:  # The trainer may have pruned it as we read.
            if list(map(str, checkpoints)) == list(map(str, newest_first(run, _OLD_NAME))):
                raise


def load_checkpoint(filename: Path, like: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Loads what `save_checkpoint` was given. It unpickles jaxckpt's own steps.

    Args:
        filename: What `get_latest_checkpoint` returned, or one of the old helper's files.
        like: Fresh values, with no device axis, for any of `state_G`, `state_D`, `params_ema_G` and
            `pl_mean`. These come back in its classes. An old file needs this to give working
            `TrainState`s, as its code never runs. Without it, training with them raises.

    Returns:
        A dict from `state_G` to `fid_score`, with no device axis.

    Raises:
        NotFoundError: There is no checkpoint.
        MismatchError: It does not fit `like`.

    Example:
        >>> import jax, numpy as np
        >>> from jaxckpt.compat import stylegan2
        >>> each = np.ones(jax.local_device_count())
        >>> stylegan2.save_checkpoint("faces/c", each, each, 1.0, each, None, step=10, epoch=1)
        >>> stylegan2.load_checkpoint("faces/c")["step"]
        10
    """
    checkpoint = locate(filename)
    if checkpoint.size() is None and not is_ours(checkpoint):
        checkpoint = locate(get_latest_checkpoint(filename) or filename)
    path = str(checkpoint)
    templates = {name: like[name] for name in _STATES if like and like.get(name) is not None}
    try:
        loaded = dict(jaxckpt.load(path, skip=list(templates), allow_pickle=is_ours(checkpoint)))
    except jaxckpt.UnsupportedError:
        if not templates:
            raise
        loaded = dict(jaxckpt.load(path, skip=list(templates)))  # Its own classes may be gone.
    if templates:
        others = [name for name in loaded if name not in templates]
        loaded |= jaxckpt.load(path, templates, skip=others, allow_pickle=is_ours(checkpoint))
    if not is_ours(checkpoint):
        for name in ("state_G", "state_D"):
            if name in loaded and name not in templates:
                loaded[name] = jax.tree.map(_explaining_its_use, loaded[name])
    # A Namespace that was not unpickled is a kind of dict.
    config = loaded.get("config")
    if isinstance(config, dict) and type(config) is not dict:
        loaded["config"] = argparse.Namespace(**config)
    return loaded


def _explaining_its_use(leaf: Any) -> Any:
    return _UnloadedFunction(leaf.description) if isinstance(leaf, Opaque) else leaf


def pickle_dump(obj: Any, filename: Path) -> None:
    """Saves any object as a checkpoint, which is a folder, and replaces an earlier one.

    Args:
        obj: Anything that can be pickled.
        filename: If a file has that name, it stays, and the checkpoint is `<filename>.run`.

    Raises:
        StorageError: The write failed.

    Example:
        >>> from jaxckpt.compat import stylegan2
        >>> stylegan2.pickle_dump({"fid": 4.5}, "scores.pickle")
    """
    place = locate(filename)
    if place.size() is not None or is_ours(beside(place)):
        place = beside(place)
    jaxckpt.save(str(place), obj, overwrite=True, allow_pickle=True, one_file=False)


def pickle_load(filename: Path) -> Any:
    """Loads what `pickle_dump` saved, or an old file, whose code never runs.

    Args:
        filename: As it was given to `pickle_dump`.

    Returns:
        The object; from an old file, its plain values.

    Raises:
        NotFoundError: There is nothing of that name.

    Example:
        >>> from jaxckpt.compat import stylegan2
        >>> stylegan2.pickle_dump({1, 2}, "seen.pickle")
        >>> stylegan2.pickle_load("seen.pickle")
        {1, 2}
    """
    place = locate(filename)
    if is_ours(beside(place)):
        place = beside(place)
    return jaxckpt.load(str(place), allow_pickle=is_ours(place))
