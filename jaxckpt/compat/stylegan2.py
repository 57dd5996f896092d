"""The checkpoint helpers of Flax StyleGAN2, on jaxckpt's format."""

import argparse
import contextlib
from collections.abc import Mapping
from typing import Any

import jaxckpt
from jaxckpt.compat._runs import beside, first_sound, is_ours, logger, newest_first, save_anew
from jaxckpt.storage import Location, Path, locate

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

    `state_G`, `state_D` and `pl_mean` have `pmap`'s device axis, and are saved without it. The
    newest `keep` steps stay, and so do all of the old helper's files.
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
    checkpointer = jaxckpt.Checkpointer(
        ckpt_dir,
        keep=jaxckpt.Keep(last=keep),
        replicated=_REPLICATED,
        coordinate=False,
        allow_pickle=True,
    )
    with contextlib.closing(checkpointer):
        save_anew(checkpointer, locate(ckpt_dir), step, state, metrics={"fid_score": fid_score})


def get_latest_checkpoint(ckpt_dir: Path) -> str | None:
    """The path of the newest sound checkpoint, which it reads to be sure; None if there is none."""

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
    """What `save_checkpoint` was given, from `state_G` to `fid_score`, with no device axis.

    Args:
        filename: What `get_latest_checkpoint` returned, or one of the old helper's files.
        like: Fresh values, with no device axis, for any of `state_G`, `state_D`, `params_ema_G` and
            `pl_mean`. These come back in its classes. An old file needs this to give working
            `TrainState`s, as its code never runs.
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
    elif not is_ours(checkpoint):
        logger.warning(
            "%s is an old file, whose code never runs: its states are plain values. "
            "For working TrainStates, pass like={'state_G': ..., 'state_D': ...}.",
            path,
        )
    # A Namespace that was not unpickled is a kind of dict.
    config = loaded.get("config")
    if isinstance(config, dict) and type(config) is not dict:
        loaded["config"] = argparse.Namespace(**config)
    return loaded


def pickle_dump(obj: Any, filename: Path) -> None:
    """Saves any object as a checkpoint, which is a folder, and replaces an earlier one.

    A file of that name stays as it is: the checkpoint is then `<filename>.run`.
    """
    place = locate(filename)
    if place.size() is not None or is_ours(beside(place)):
        place = beside(place)
    jaxckpt.save(str(place), obj, overwrite=True, allow_pickle=True, one_file=False)


def pickle_load(filename: Path) -> Any:
    """What `pickle_dump` saved; or the values in an old file, whose code never runs."""
    place = locate(filename)
    if is_ours(beside(place)):
        place = beside(place)
    return jaxckpt.load(str(place), allow_pickle=is_ours(place))
