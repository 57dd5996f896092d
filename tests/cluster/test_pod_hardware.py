"""A pod on the accelerators' way. `on_*` runs on every host."""

import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

import jaxckpt
from jaxckpt import Checkpointer
from jaxckpt.cluster import Cluster, agreement
from tests.cluster.pod import run_pod
from tests.cluster.test_pod_state import shard
from tests.support import as_accelerators, assert_same, counting_compiles, random_bits


def on_hosts_that_save_for_the_first_time(host, folder):
    random = np.random.default_rng(0)
    shapes = [(1000, 500), (900, 400), (4, 100_000), (8,), (12, 3), (16, 3)]
    values = [random_bits(random, shape, "bfloat16") for shape in shapes]
    replicated = [shard(each) for each in values]
    sharded = [shard(each, "host") for each in values]
    narrow = {"pinned_window": 1 << 16}  # The gathered arrays are larger.
    for name, changes, state, options in (
        ("gpu", {}, replicated, {}),
        ("tpu", {}, replicated, {"staging": "device"}),
        ("gpu", narrow, sharded, {"gather": True}),
        ("tpu", {}, sharded, {"gather": True, "host_memory": 1}),
    ):
        run = Path(folder, f"{name} {len(options)}")
        with as_accelerators(name, **changes), Checkpointer(run, **options) as checkpointer:
            checkpointer.resume(state)
            with counting_compiles() as compiles:
                checkpointer.save(1, state, metrics={"mean": sharded[3]})
                checkpointer.wait()
        assert len(compiles) <= 1
        assert_same(jaxckpt.load(run), values)

    # A long wait hears Ctrl-C, and leaves no thread behind that would spoil the exit.
    agreement._SLICE_SECS = 3600
    if host == 1:
        # A shell starts its background jobs with this signal ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            Cluster.of_job().together("wait for a host that never comes")


@pytest.mark.slow
@pytest.mark.ci
def test_a_pods_first_save_compiles_one_program_and_a_long_wait_can_be_interrupted(tmp_path):
    run_pod(2, on_hosts_that_save_for_the_first_time, tmp_path)
