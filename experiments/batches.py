"""Shuffled batches as a pure function of the step, so that a resume finds its place in the data."""

import functools
from typing import Any

import jax
import numpy as np
from absl.app import UsageError
from numpy.typing import NDArray


class Batches:
    """An endless stream of the rows of `data`: each row once per epoch, in a new order each time.

    `batch_size` counts over all hosts, so the stream is the same on any number of devices.
    """

    def __init__(self, data: NDArray[Any], batch_size: int, seed: int) -> None:
        if batch_size <= 0 or batch_size % jax.device_count():
            raise UsageError(
                f"the batch size, {batch_size}, must be a multiple of the number of devices, "
                f"{jax.device_count()}"
            )
        self._data = data
        self._batch_size = batch_size
        self._seed = seed

    def at(self, step: int) -> NDArray[Any]:
        """This host's part of the batch after `step` updates: `(local devices, rows, ...)`."""
        count = len(self._data)
        shape = (jax.process_count(), jax.local_device_count(), -1)
        positions = step * self._batch_size + np.arange(self._batch_size).reshape(shape)
        epochs, offsets = np.divmod(positions[jax.process_index()], count)
        rows = np.empty_like(offsets)
        for epoch in np.unique(epochs):
            within = epochs == epoch
            rows[within] = _order(self._seed, int(epoch), count)[offsets[within]]
        batch: NDArray[Any] = self._data[rows]
        return batch

    def epoch(self, step: int) -> int:
        """How many passes over the data `step` updates have finished."""
        return step * self._batch_size // len(self._data)


@functools.lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(count)
