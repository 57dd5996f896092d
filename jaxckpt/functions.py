"""The functions that act in the calling process alone, and never wait for another host."""

import dataclasses
import logging
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Unpack, overload

import numpy as np

from jaxckpt.arrays.kinds import seen_as
from jaxckpt.arrays.lazy import LazyArray
from jaxckpt.cluster import job_size
from jaxckpt.errors import CorruptError, StepChangedError, UnsupportedError
from jaxckpt.format import names
from jaxckpt.format.checkpoint import Checkpoint
from jaxckpt.gc_pause import collection_paused
from jaxckpt.policy import check_secs
from jaxckpt.restoring.options import Arrays, Dtypes, LoadKeywords, LoadOptions, Restored, State
from jaxckpt.restoring.restore import restore, spans_hosts
from jaxckpt.run.choosing import Choice, Step
from jaxckpt.run.finding import open_choice, use_checkpoint
from jaxckpt.run.following import NewSteps
from jaxckpt.run.listing import committed_steps
from jaxckpt.saving.describe import Viewpoint, describe_state, in_hand
from jaxckpt.saving.destinations import Single
from jaxckpt.saving.labels import Labels, plain_metadata, plain_step
from jaxckpt.saving.pipeline import save_alone
from jaxckpt.storage import Location, Path, StorageName, locate
from jaxckpt.transforms.rename import Rename
from jaxckpt.tree.flatten import named_leaves
from jaxckpt.tree.patterns import Replicated
from jaxckpt.tree.stored_types import SCALAR_TYPES, Opaque
from jaxckpt.wording import for_direct_call

logger = logging.getLogger("jaxckpt")

_LONGEST_PAUSE_SECS = 2.0


class LeafInfo(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any


@dataclasses.dataclass(frozen=True)
class Info:
    """What `info` finds in a checkpoint.

    Attributes:
        step: None for a checkpoint that has no step.
        saved_at: Seconds since the epoch; None if another tool did not record it.
        metrics: The numbers that were saved with it.
        metadata: The other values that were saved with it.
        leaves: Each leaf's `.shape` and `.dtype` by name. A Python scalar has the shape `()`.

    Example:
        >>> import jaxckpt
        >>> jaxckpt.save("labelled", {"epoch": 3}, metadata={"data": "digits"})
        >>> jaxckpt.info("labelled").metadata
        {'data': 'digits'}
    """

    step: int | None
    saved_at: float | None
    metrics: dict[str, float]
    metadata: dict[str, Any]
    leaves: dict[str, LeafInfo] = dataclasses.field(repr=False)


@for_direct_call()
def save(
    path: Path,
    state: Any,
    *,
    replicated: Replicated = False,
    metadata: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    allow_pickle: bool = False,
    storage: StorageName = "auto",
    one_file: bool | None = None,
) -> None:
    """Saves one checkpoint from the calling process alone, and returns once it is durable.

    Args:
        path: A folder, or one file if the name ends in ".safetensors". A folder named like
            "step_00000010" is that step of the run around it.
        state: Any pytree. Its arrays may be lazy.
        replicated: True, or the names of the subtrees that carry `pmap`'s device axis.
        metadata: Numbers, text, lists and dicts to keep with it.
        overwrite: Replace a checkpoint that is there.
        allow_pickle: Also save classes, functions and unknown leaves. It needs a folder.
        storage: The back end, if not the one that the path implies.
        one_file: Write one file, or a folder, whatever the name.

    Raises:
        ConflictError: There is a checkpoint already, and `overwrite` is not set.
        UnsupportedError: A leaf cannot be saved. The message names it.
        StorageError: The write failed. What was there before is intact.

    Example:
        >>> import jaxckpt, numpy as np
        >>> jaxckpt.save("final", {"w": np.arange(3), "epoch": 7})
        >>> jaxckpt.load("final")
        {'w': array([0, 1, 2]), 'epoch': 7}
    """
    location = locate(path, storage)
    one_file = location.name.endswith(".safetensors") if one_file is None else one_file
    if one_file and allow_pickle:
        raise UnsupportedError("One file cannot hold pickled objects. Save to a folder.")
    process, hosts = job_size()
    save_alone(
        Single(location, overwrite, one_file),
        lambda: describe_state(state, replicated, allow_pickle, Viewpoint(0, process)),
        Labels(hosts, {}, plain_metadata(metadata)),
        names.step_of(location.name),
    )


@overload
def load(
    path: Path | Any,
    like: None = None,
    *,
    step: Step = None,
    storage: StorageName = "auto",
    **options: Unpack[LoadKeywords],
) -> Any: ...
@overload
def load(
    path: Path | Any,
    like: State,
    *,
    step: Step = None,
    storage: StorageName = "auto",
    **options: Unpack[LoadKeywords],
) -> State: ...
@for_direct_call()
def load(
    path: Path | Any,
    like: Any = None,
    *,
    step: Step = None,
    only: str | None = None,
    skip: str | Sequence[str] = (),
    rename: Rename | None = None,
    strict: bool = True,
    dtypes: Dtypes = "match",
    replicated: Replicated = False,
    allow_pickle: bool = False,
    storage: StorageName = "auto",
    arrays: Arrays = "numpy",
) -> Any:
    """Loads a checkpoint, ours or another tool's, and checks every byte that it returns.

    It never waits for another host. A leaf's name is its keys joined by "/".

    Args:
        path: One checkpoint, a run's folder, or a tree of lazy or real arrays.
        like: The template: live or abstract state, whose classes and shardings the result gets.
        step: In a run's folder, a number or "best". None is the newest.
        only: The name of the one subtree to read. `like` is then that subtree, and `skip` and
            `replicated` may leave its name out.
        skip: Subtrees to leave as the template has them, or out. Names start at the root. `*` is
            any part of a key, and `**/` any number of keys.
        rename: `{"old/prefix": "new/prefix"}`, of which the longest match applies, or a function of
            the stored name. It applies first. A rule that matches nothing is an error.
        strict: False keeps the template's value for what is missing, passes over what is extra, and
            logs both. A wrong shape is still an error, and so is a load that matches nothing.
        dtypes: "match" refuses another dtype. "template" casts, but never wraps an integer or makes
            a finite value infinite. "saved" keeps the stored dtype.
        replicated: True, or the names of the subtrees to broadcast along `pmap`'s device axis.
        allow_pickle: Run the code in the checkpoint, to get its classes and unknown leaves back.
        storage: The back end, if not the one that the path implies.
        arrays: "numpy" follows the template, and gives NumPy arrays without one.
            "host" gives NumPy arrays, also in a template's classes, and touches no device;
            typed keys become their data. Without a template, "lazy" gives arrays that are not read
            yet, and "saved" JAX arrays as such, and PyTorch's if it is imported.

    Returns:
        The state, of the template's type. Objects that hold state, such as NNX modules, are
        restored in place. Without a template: dicts, lists and tuples of NumPy arrays.

    Raises:
        NotFoundError: There is no such checkpoint or step.
        MismatchError: It does not fit the template. The message lists every difference.
        CorruptError: It is damaged. For a run's newest step, the message names the one before.
        UnsupportedError: It is in a format that jaxckpt does not read, or past a limit.
        StorageError: The storage failed or cannot be reached.

    Example:
        >>> import jax.numpy as jnp, jaxckpt
        >>> jaxckpt.save("pretrained", {"body": jnp.ones(2), "head": jnp.ones(10)})
        >>> model = {"body": jnp.zeros(2), "head": jnp.zeros(3)}
        >>> jaxckpt.load("pretrained", model, skip="head")["body"]
        Array([1., 1.], dtype=float32)
    """
    options = LoadOptions(
        arrays=arrays,
        only=only,
        skip=skip,
        rename=rename,
        strict=strict,
        dtypes=dtypes,
        replicated=replicated,
        allow_pickle=allow_pickle,
    )
    if _is_tree(path):
        if step is not None:
            raise ValueError("A tree has no steps. Give step to the load that makes it.")
        return restore(in_hand(path), like, options).state
    return use_checkpoint(
        locate(path, storage),
        checked_step(step),
        lambda checkpoint: restore(checkpoint, like, options).state,
        allow_pickle=allow_pickle,
    )


def info(path: Path, *, step: Step = None, storage: StorageName = "auto") -> Info:
    """Describes a checkpoint, ours or another tool's, without reading any array.

    Args:
        path: One checkpoint, or a run's folder.
        step: In a run's folder, a number or "best". None is the newest.
        storage: The back end, if not the one that the path implies.

    Returns:
        Its step, time, metrics and metadata, and each leaf's shape and dtype.

    Raises:
        NotFoundError: There is no such checkpoint or step.
        CorruptError: Its description is damaged.

    Example:
        >>> import jaxckpt, numpy as np
        >>> jaxckpt.save("dense", {"params": {"kernel": np.ones((4, 2))}})
        >>> jaxckpt.info("dense").leaves["params/kernel"].shape
        (4, 2)
    """
    return use_checkpoint(locate(path, storage), checked_step(step), _describe)


def steps(directory: Path, *, storage: StorageName = "auto") -> list[int]:
    """Lists the finished steps of a run.

    Args:
        directory: The run's folder.
        storage: The back end, if not the one that the path implies.

    Returns:
        The steps, oldest first. A folder that is not there has none.

    Raises:
        StorageError: The storage failed or cannot be reached.

    Example:
        >>> import jaxckpt
        >>> with jaxckpt.Checkpointer("runs/listed") as ckpt:
        ...     for step in (800, 900, 1000):
        ...         ckpt.save(step, {"epoch": 1})
        >>> jaxckpt.steps("runs/listed")
        [900, 1000]
    """
    return committed_steps(locate(directory, storage))


@overload
def follow(
    directory: Path,
    like: None = None,
    *,
    after: int | None = None,
    latest_only: bool = False,
    timeout_secs: float | None = None,
    storage: StorageName = "auto",
    **load_options: Unpack[LoadKeywords],
) -> Iterator[Restored[Any]]: ...
@overload
def follow(
    directory: Path,
    like: State,
    *,
    after: int | None = None,
    latest_only: bool = False,
    timeout_secs: float | None = None,
    storage: StorageName = "auto",
    **load_options: Unpack[LoadKeywords],
) -> Iterator[Restored[State]]: ...
def follow(
    directory: Path,
    like: Any = None,
    *,
    after: int | None = None,
    latest_only: bool = False,
    timeout_secs: float | None = None,
    storage: StorageName = "auto",
    **load_options: Unpack[LoadKeywords],
) -> Iterator[Restored]:
    """Yields each new step of a run once, in order. The folder need not exist yet.

    It passes over a step that is pruned under it or damaged, and yields again one that was saved
    anew after a rewind.

    Args:
        directory: The run's folder.
        like: The template, as for `load`.
        after: Start after this step.
        latest_only: Of several new steps, yield only the newest.
        timeout_secs: End after this long with nothing new. None waits for ever.
        storage: The back end, if not the one that the path implies.
        **load_options: As for `load`: `only`, `skip`, `rename` and the others.

    Returns:
        An iterator of `Restored`, whose `.state` has the template's type.

    Raises:
        MismatchError: A step does not fit the template.
        StorageError: The storage failed or cannot be reached.

    Example:
        >>> import jaxckpt
        >>> with jaxckpt.Checkpointer("runs/followed") as ckpt:
        ...     ckpt.save(10, {"loss": 0.5})
        >>> for restored in jaxckpt.follow("runs/followed", timeout_secs=0):
        ...     print(restored.step, restored.state)
        10 {'loss': 0.5}
    """
    if timeout_secs is not None:
        check_secs("timeout_secs", timeout_secs, zero_allowed=True)
    run, options = locate(directory, storage), LoadOptions(**load_options)
    patience = math.inf if timeout_secs is None else timeout_secs
    return _follow(run, NewSteps(run, after), like, options, latest_only, patience)


def checked_step(step: Any) -> Step:
    if isinstance(step, str) and step != "best":
        raise ValueError(f'step must be a number, "best" or None, not {step!r}.')
    return step if step is None or isinstance(step, str) else plain_step(step)  # type: ignore[return-value]


def _is_tree(source: Any) -> bool:
    return not isinstance(source, (os.PathLike, Location, *SCALAR_TYPES))


def _follow(
    run: Location,
    new_steps: NewSteps,
    like: Any,
    options: LoadOptions,
    latest_only: bool,
    patience: float,
) -> Iterator[Restored]:
    last_news = time.monotonic()
    while True:
        new = new_steps.look()
        for step, token in reversed(new) if latest_only else new:
            try:
                with open_choice(run, Choice.of_step(step)) as checkpoint:
                    if checkpoint.identity != token:
                        break  # Saved anew since the look, and so perhaps were the steps below.
                    restored: Restored | None = restore(checkpoint, like, options)
            except StepChangedError:
                continue
            except CorruptError as error:
                if spans_hosts(like):
                    raise
                logger.warning("Passing over step %d. %s", step, error)
                restored = None
            for each in new if latest_only and restored else [(step, token)]:
                new_steps.mark_seen(*each)
            if restored:
                yield restored
                last_news = time.monotonic()
                if latest_only:
                    break
        if not new:
            idle = time.monotonic() - last_news
            if idle >= patience:
                return
            time.sleep(min(max(0.02, idle / 10), _LONGEST_PAUSE_SECS, patience - idle))


def _describe(checkpoint: Checkpoint) -> Info:
    with collection_paused():
        leaves = {
            name: LeafInfo(*seen_as(leaf))
            if isinstance(leaf, LazyArray)
            else LeafInfo((), np.dtype(object if isinstance(leaf, Opaque) else type(leaf)))
            for name, leaf in named_leaves(checkpoint.tree)
            if leaf is not None
        }
    return Info(
        checkpoint.step, checkpoint.saved_at, checkpoint.metrics, checkpoint.metadata, leaves
    )
