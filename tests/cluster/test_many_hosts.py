import numpy as np
import pytest

import jaxckpt
from tests.cluster.simulation import messages_per_save, simulated_hosts


def test_messages_grow_in_step_with_the_hosts(tmp_path):
    few, many = (messages_per_save(hosts, tmp_path / str(hosts)) for hosts in (3, 64))
    assert many / 63 <= few / 2
    assert jaxckpt.load(tmp_path / "64")["position"] == list(range(64))


@pytest.mark.parametrize("gather", [False, True])
def test_old_messages_are_deleted(tmp_path, gather):
    messages, save_on_all = simulated_hosts(3, tmp_path, np.arange, gather=gather)
    sizes = set()
    for step in range(10):
        save_on_all(step)
        sizes.add(sum(not key.endswith("/progress") for key in list(messages.values)))
    assert len(sizes) == 1
