import numpy as np
import pytest
from absl.app import UsageError

from experiments.batches import Batches


@pytest.mark.parametrize("rows", [3, 10])
def test_every_epoch_holds_every_row_once_in_a_new_order(rows):
    batches = Batches(np.arange(rows), 8, seed=0)
    assert batches.at(0).shape == (4, 2)
    epochs = np.concatenate([batches.at(step).ravel() for step in range(rows)]).reshape(8, rows)
    assert (np.sort(epochs) == np.arange(rows)).all()
    assert len({tuple(epoch) for epoch in epochs}) > 1
    assert batches.epoch(rows) == 8


def test_a_batch_depends_only_on_the_seed_and_the_step():
    data = np.arange(100)
    used = Batches(data, 8, seed=1)
    seen = [used.at(step) for step in range(40)]
    np.testing.assert_array_equal(Batches(data, 8, seed=1).at(37), seen[37])
    assert (Batches(data, 8, seed=2).at(37) != seen[37]).any()


def test_a_batch_that_does_not_divide_over_the_devices_is_refused():
    with pytest.raises(UsageError, match="6, must be a multiple of the number of devices, 4"):
        Batches(np.arange(10), 6, seed=0)
