"""Saves a model with its optimizers and schedules: Flax NNX, PyTorch, or any `state_dict`."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

import jaxckpt
from jaxckpt.compat._runs import (
    BesideOldFiles,
    first_sound,
    is_ours,
    logger,
    newest_first,
    save_anew,
    step_number,
)
from jaxckpt.compat._utilities import (
    count_parameters,
    infinite_range,
    is_multi_gpu,
    pad_sequence,
    set_seed,
)
from jaxckpt.run.listing import step_location
from jaxckpt.storage import Location, Path, locate

__all__ = [
    "count_parameters",
    "infinite_range",
    "is_multi_gpu",
    "load_ckpt",
    "load_ckpt_list",
    "load_model",
    "pad_sequence",
    "save_ckpt",
    "save_ckpt_list",
    "set_seed",
]

_OLD_NAME = r"([0-9]+)\.pth\.tar"
_OLD_BEST = "best.pth.tar"
# Its value is the step, so of all the steps that were best in their time, the latest wins.
_BEST_METRIC = "best_at_step"
_IN_LISTS = ("optimizer", "scheduler_lr", "scheduler_warmup")


def save_ckpt(
    checkpoint_dir: Path,
    model: Any,
    cfg: Any = None,
    optimizer: Any = None,
    scheduler_lr: Any = None,
    scheduler_warmup: Any = None,
    stats: Any = None,
    train_vars: Any = None,
) -> None:
    """Saves step `stats.step`, or without `stats` the next one, and returns once it is durable.

    All steps are kept. Of several processes, only one should save.

    Args:
        checkpoint_dir: The run's folder.
        model: An NNX module, or anything with `state_dict`. A data-parallel wrapper is unwrapped.
        cfg: The settings, with `to_dict` and `load_dict`.
        optimizer: An NNX optimizer, or anything with `state_dict`.
        scheduler_lr: Likewise.
        scheduler_warmup: Likewise.
        stats: As `cfg`, with a `step`, and perhaps `is_best()`.
        train_vars: As `cfg`.

    Raises:
        ConflictError: The run is past this step.
        StorageError: The write failed.

    Example:
        >>> from flax import nnx
        >>> from jaxckpt.compat import bundle
        >>> model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
        >>> bundle.save_ckpt("bundles/a", model)
    """
    parts = dict(zip(_IN_LISTS, (optimizer, scheduler_lr, scheduler_warmup), strict=True))
    _save(checkpoint_dir, model, parts | {"cfg": cfg, "stats": stats, "train_vars": train_vars})


def save_ckpt_list(
    checkpoint_dir: Path,
    model: Any,
    cfg: Any = None,
    optimizers: Sequence[Any] | None = None,
    scheduler_lrs: Sequence[Any] | None = None,
    scheduler_warmups: Sequence[Any] | None = None,
    stats: Any = None,
    train_vars: Any = None,
) -> None:
    """As `save_ckpt`, with several optimizers and schedules.

    Args:
        checkpoint_dir: The run's folder.
        model: An NNX module, or anything with `state_dict`. A data-parallel wrapper is unwrapped.
        cfg: The settings, with `to_dict` and `load_dict`.
        optimizers: A list, which may hold None.
        scheduler_lrs: Likewise.
        scheduler_warmups: Likewise.
        stats: As `cfg`, with a `step`, and perhaps `is_best()`.
        train_vars: As `cfg`.

    Raises:
        ConflictError: The run is past this step.
        StorageError: The write failed.

    Example:
        >>> from flax import nnx
        >>> from jaxckpt.compat import bundle
        >>> model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
        >>> bundle.save_ckpt_list("bundles/b", model, optimizers=[None])
    """
    lists = zip(_IN_LISTS, (optimizers, scheduler_lrs, scheduler_warmups), strict=True)
    parts: dict[str, Any] = {f"{name}s": list(items) for name, items in lists if items is not None}
    _save(checkpoint_dir, model, parts | {"cfg": cfg, "stats": stats, "train_vars": train_vars})


def load_ckpt(
    checkpoint_dir: Path | None,
    model: Any,
    cfg: Any = None,
    optimizer: Any = None,
    scheduler_lr: Any = None,
    scheduler_warmup: Any = None,
    stats: Any = None,
    train_vars: Any = None,
) -> bool:
    """Restores the objects in place. The model keeps its dtypes.

    What the model and the checkpoint do not have in common is logged, and passed over.

    Args:
        checkpoint_dir: A folder, for its newest step, or one checkpoint. In a run, "000010.pth.tar"
            means step 10, and "best.pth.tar" the last at which `stats.is_best()` held.
        model: An NNX module, or anything with `state_dict`. A data-parallel wrapper is unwrapped.
        cfg: The settings, with `to_dict` and `load_dict`.
        optimizer: An NNX optimizer, or anything with `state_dict`.
        scheduler_lr: Likewise.
        scheduler_warmup: Likewise.
        stats: As `cfg`, with a `step`, and perhaps `is_best()`.
        train_vars: As `cfg`.

    Returns:
        Whether there was a checkpoint.

    Raises:
        MismatchError: A shape differs, or an NNX optimizer does not fit.
        CorruptError: Every checkpoint is damaged.

    Example:
        >>> from flax import nnx
        >>> from jaxckpt.compat import bundle
        >>> model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
        >>> bundle.load_ckpt("bundles/none", model)
        False
    """
    return load_ckpt_list(
        checkpoint_dir,
        model,
        cfg,
        [optimizer],
        [scheduler_lr],
        [scheduler_warmup],
        stats,
        train_vars,
    )


def load_ckpt_list(
    checkpoint_dir: Path | None,
    model: Any,
    cfg: Any = None,
    optimizers: Sequence[Any] | None = None,
    scheduler_lrs: Sequence[Any] | None = None,
    scheduler_warmups: Sequence[Any] | None = None,
    stats: Any = None,
    train_vars: Any = None,
) -> bool:
    """As `load_ckpt`, with several optimizers and schedules.

    Args:
        checkpoint_dir: As for `load_ckpt`.
        model: An NNX module, or anything with `state_dict`. A data-parallel wrapper is unwrapped.
        cfg: The settings, with `to_dict` and `load_dict`.
        optimizers: A list, which may hold None.
        scheduler_lrs: Likewise.
        scheduler_warmups: Likewise.
        stats: As `cfg`, with a `step`, and perhaps `is_best()`.
        train_vars: As `cfg`.

    Returns:
        Whether there was a checkpoint.

    Raises:
        MismatchError: A shape differs, or an NNX optimizer does not fit.
        CorruptError: Every checkpoint is damaged.

    Example:
        >>> from flax import nnx
        >>> from jaxckpt.compat import bundle
        >>> model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
        >>> bundle.save_ckpt_list("bundles/c", model)
        >>> bundle.load_ckpt_list("bundles/c", model)
        True
    """
    if not checkpoint_dir:
        return False
    parts = {"cfg": cfg, "stats": stats, "train_vars": train_vars}
    for name, items in zip(_IN_LISTS, (optimizers, scheduler_lrs, scheduler_warmups), strict=True):
        parts |= {f"{name}s/{number}": item for number, item in enumerate(items or ())}
    given = {name: part for name, part in parts.items() if part is not None}
    checkpoints = _checkpoints(locate(checkpoint_dir))
    return bool(first_sound(checkpoints, lambda each: _restore(str(each), model, given)))


def load_model(checkpoint_path: Path, model: Any) -> Any:
    """Restores only the weights, in place.

    Args:
        checkpoint_path: As the folder of `load_ckpt`.
        model: As for `load_ckpt`.

    Returns:
        The model.

    Raises:
        NotFoundError: There is no checkpoint.
        MismatchError: A shape differs.

    Example:
        >>> from flax import nnx
        >>> from jaxckpt.compat import bundle
        >>> model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
        >>> bundle.save_ckpt("bundles/d", model)
        >>> bundle.load_model("bundles/d", model) is model
        True
    """
    if not load_ckpt_list(checkpoint_path, model):
        raise jaxckpt.NotFoundError(f"There is no checkpoint at {checkpoint_path}.")
    return model


def _unwrapped(model: Any) -> Any:
    return model.module if is_multi_gpu(model) else model


def _save(directory: Path, model: Any, parts: dict[str, Any]) -> None:
    stats = parts["stats"]
    state = {"model": _unwrapped(model)} | {
        name: part for name, part in parts.items() if part is not None
    }
    step = max(jaxckpt.steps(directory), default=-1) + 1 if stats is None else stats.step
    is_best = hasattr(stats, "is_best") and stats.is_best()
    keep = jaxckpt.Keep(last=None, metric=_BEST_METRIC if is_best else None, mode="max")
    with contextlib.closing(BesideOldFiles(directory, keep=keep)) as run:
        metrics = {_BEST_METRIC: step_number(step)} if is_best else {}
        save_anew(run, locate(directory), step, state, metrics=metrics)


def _checkpoints(path: Location) -> list[Location]:
    """What a path means, newest first. The old helper's names also stand for our steps."""
    run, numbered = path.parent, re.fullmatch(_OLD_NAME, path.name)
    if numbered and is_ours(step := step_location(run, int(numbered[1]))):
        return [step]
    if path.name == _OLD_BEST and jaxckpt.steps(str(run)):
        with contextlib.suppress(jaxckpt.NotFoundError):
            return [step_location(run, jaxckpt.info(str(run), step="best").step or 0)]
    if path.size() is not None or is_ours(path):
        return [path]
    if found := newest_first(path, _OLD_NAME):
        return found
    return [path / _OLD_BEST] if (path / _OLD_BEST).size() is not None else []


def _restore(path: str, model: Any, parts: dict[str, Any]) -> bool:
    stored = {_part_of(name) for name in jaxckpt.info(path).leaves}
    if model is not None:
        # A file of weights alone has no "model". Casting is what `load_state_dict` does.
        only = "model" if "model" in stored else None
        jaxckpt.load(path, _unwrapped(model), only=only, strict=False, dtypes="template")
    like = {}
    for name, part in parts.items():
        # What save_ckpt calls "optimizer" is the first of save_ckpt_list's "optimizers".
        if found := stored & {name, name.removesuffix("s/0")}:
            like[max(found)] = part
        else:
            logger.warning(
                "%s holds no %s, so that stays as it is.", path, name.removesuffix("s/0")
            )
    if like:
        jaxckpt.load(path, like, skip=sorted(stored - set(like)))
    return True


def _part_of(leaf_name: str) -> str:
    first, *rest = leaf_name.split("/", 2)
    return f"{first}/{rest[0]}" if rest and first in (f"{name}s" for name in _IN_LISTS) else first
