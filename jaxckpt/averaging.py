"""The mean or the EMA of checkpoints, which are read one at a time."""

import contextlib
import dataclasses
import numbers
import os
from collections.abc import Generator, Iterable, Sequence
from typing import Any

import numpy as np

from jaxckpt.buffers import Array
from jaxckpt.errors import MismatchError
from jaxckpt.format.reader import Reader, Request, batches
from jaxckpt.functions import checked_step
from jaxckpt.restoring.options import LoadOptions
from jaxckpt.restoring.restore import restore
from jaxckpt.restoring.targets import sketch
from jaxckpt.storage import Path, StorageName, locate
from jaxckpt.store.choosing import Step
from jaxckpt.store.finding import open_exactly
from jaxckpt.text import shown
from jaxckpt.tree.dtypes import is_float
from jaxckpt.tree.flatten import map_leaves, named_leaves
from jaxckpt.tree.regions import region_index
from jaxckpt.tree.rename import renamed
from jaxckpt.tree.select import Subtrees, root_of, subtree
from jaxckpt.tree.stored import StoredArray

_ITEMS_IN_CACHE = 1 << 15


def average(
    paths: Iterable[Path],
    *,
    decay: float | None = None,
    like: Any = None,
    step: Step = None,
    storage: StorageName = "auto",
    **load_options: Any,
) -> Any:
    """Averages checkpoints in any format that `load` opens.

    Floats are accumulated in float32 or wider, and come back in their stored dtypes. All other
    leaves are the last checkpoint's. A damaged checkpoint raises: no other is taken in its place.

    Args:
        paths: Each is one checkpoint, or a run's folder, which means its newest step.
        decay: None is the uniform mean. Otherwise the first checkpoint is the start, and each
            later one gives `ema * decay + weights * (1 - decay)`.
        like: As for `load`, and so are `step`, `storage` and `load_options`.
    """
    if isinstance(paths, str | bytes | os.PathLike):
        raise TypeError(f"average takes a list of paths, not the one path {paths!r}.")
    options, step = LoadOptions(**load_options), checked_step(step)
    running = RunningAverage(decay, options)
    locations = [locate(path, storage) for path in paths]
    if not locations:
        raise ValueError("average needs at least one path.")
    for location in locations[:-1]:
        with open_exactly(location, step) as reader:
            running.add(reader)
    with open_exactly(locations[-1], step) as reader:
        running.add(reader)
        will_be_cast = like is not None and options.dtypes == "template"
        return restore(running.result(reader, unrounded=will_be_cast), like, options).state


@dataclasses.dataclass
class _Mean:
    leaf: Any
    """A float, or an array without its source: that could hold a whole file in memory."""
    values: Array


class RunningAverage:
    """Holds one accumulator for each float leaf that the options select."""

    def __init__(self, decay: float | None, options: LoadOptions) -> None:
        is_number = isinstance(decay, numbers.Real) and not isinstance(decay, bool)
        if decay is not None and not (is_number and 0 <= decay <= 1):
            raise ValueError(f"decay must be a number from 0 to 1, not {decay!r}.")
        self._decay = None if decay is None else float(decay)
        self._options = options
        self._count = 0
        self._first = ""
        self._means: dict[str, _Mean] = {}
        self._stored_names: dict[str, str] = {}
        """For each selected name, that of the leaf in the latest checkpoint."""

    def add(self, reader: Reader) -> None:
        leaves = self._float_leaves(reader.tree)
        if self._count:
            self._check(reader, leaves)
            self._means = {name: mean for name, mean in self._means.items() if name in leaves}
            leaves = {name: leaves[name] for name in self._means}
        else:
            self._first = str(reader.location)
        self._count += 1
        names = {leaf: name for name, leaf in leaves.items() if isinstance(leaf, StoredArray)}
        for name, leaf in leaves.items():
            if not isinstance(leaf, StoredArray):
                self._blend(name, leaf, np.array(leaf))
        for batch in batches([Request(array) for array in names]):
            with contextlib.closing(reader.read(batch)) as arriving:
                for number, values in arriving:
                    array = batch[number].array
                    self._blend(names[array], dataclasses.replace(array, source=None), values)

    def result(self, last: Reader, *, unrounded: bool) -> Reader:
        """`last` was the last to be added. `unrounded` keeps the dtypes of the accumulators."""
        means = {self._stored_names[name]: mean.values for name, mean in self._means.items()}

        def averaged(name: str, leaf: Any) -> Any:
            if name not in means:
                return leaf
            if not isinstance(leaf, StoredArray):
                return means[name].item()
            dtype = means[name].dtype if unrounded else leaf.dtype
            return dataclasses.replace(leaf, dtype=dtype, source=_Mean(leaf, means[name]))

        return _Averaged(last, map_leaves(last.tree, averaged))

    def _float_leaves(self, tree: Any) -> dict[str, Any]:
        options, root = self._options, root_of(self._options.only)
        names = renamed(map_leaves(tree, lambda name, _: name), options.rename)
        skip = Subtrees("skip", options.skip or (), root)
        selected = named_leaves(subtree(names, root), root)
        self._stored_names = {name: stored for name, stored in selected if name not in skip}
        stored_leaves = dict(named_leaves(tree))
        leaves = {name: stored_leaves[stored] for name, stored in self._stored_names.items()}
        return {
            name: leaf
            for name, leaf in leaves.items()
            if type(leaf) is float or (isinstance(leaf, StoredArray) and is_float(leaf.dtype))
        }

    def _check(self, reader: Reader, leaves: dict[str, Any]) -> None:
        earlier = {name: mean.leaf for name, mean in self._means.items()}
        lines = [
            f"\n  {shown(name)}  {_sketch(leaves.get(name))}, against {_sketch(earlier.get(name))}"
            for name in earlier | leaves
            if not self._fit(leaves.get(name), earlier.get(name))
        ]
        if lines:
            raise MismatchError(
                f"{reader.location} cannot be averaged with {self._first}:{''.join(lines)}\n"
                "Leave these out with the option only or skip."
            )

    def _fit(self, one: Any, other: Any) -> bool:
        arrays = [each for each in (one, other) if isinstance(each, StoredArray)]
        if not arrays:  # Python floats come and go, as in a list of the losses so far.
            return True
        if one is None or other is None:
            return False
        if len(arrays) == 1:
            return not arrays[0].shape and arrays[0].dtype.kind != "c"
        may_differ = (
            self._options.dtypes != "match" and "c" not in one.dtype.kind + other.dtype.kind
        )
        return bool(one.shape == other.shape and (one.dtype == other.dtype or may_differ))

    def _blend(self, name: str, leaf: Any, values: Array) -> None:
        wide = np.promote_types(values.dtype if values.itemsize > 2 else np.float32, np.float32)
        if self._count == 1:
            self._means[name] = _Mean(leaf, np.asarray(values, wide, order="C"))
            return
        mean = self._means[name]
        mean.values = mean.values.astype(np.promote_types(wide, mean.values.dtype), copy=False)
        weight = 1 / self._count if self._decay is None else 1 - self._decay
        _move_towards(mean.values.reshape(-1), values.reshape(-1), weight)


def _sketch(leaf: Any) -> str:
    return "no floats" if leaf is None else sketch(leaf)


def _move_towards(mean: Array, values: Array, weight: float) -> None:
    """A weighted mean and not a sum, which would overflow in a mask of the lowest float."""
    exact = np.promote_types(mean.dtype, np.float64)
    with np.errstate(invalid="ignore"):
        for start in range(0, mean.size if weight else 0, _ITEMS_IN_CACHE):
            part = slice(start, start + _ITEMS_IN_CACHE)
            old, new = mean[part].astype(exact), values[part].astype(exact)
            moved = new if weight == 1 else old * (1 - weight) + new * weight
            mean[part] = np.where(old == new, old, moved)  # Frozen weights keep every bit.


class _Averaged(Reader):
    """The last checkpoint, with the means in place of its floats."""

    def __init__(self, last: Reader, tree: Any) -> None:
        super().__init__(last.location, last.format_name, tree, last.step)
        self.hosts = last.hosts
        self.metadata = last.metadata  # But not its metrics, which were measured on other weights.
        self.optional_names = last.optional_names
        self.object_arrays = last.object_arrays
        self._last = last

    def read(self, requests: Sequence[Request]) -> Generator[tuple[int, Array], None, None]:
        others = []
        for number, (array, region) in enumerate(requests):
            if isinstance(array.source, _Mean):
                yield number, array.source.values[region_index(region or ())].astype(array.dtype)
            else:
                others.append(number)
        with contextlib.closing(self._last.read([requests[n] for n in others])) as arriving:
            for number, values in arriving:
                yield others[number], values

    def pickled(self) -> bytes | None:
        return self._last.pickled()
