"""Memory that a save must not take: for inputs past a limit, and in forked workers."""

import multiprocessing
import os
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import jaxckpt
from jaxckpt import PerHost, UnsupportedError
from jaxckpt.buffers import MIB

PAST_A_LIMIT = {
    "one long key in many dicts": lambda: [{"k" * MIB: 0}] * 2000,
    "keys that only the manifest cannot hold": lambda: [{"k" * MIB: 0}] * 600,
    "a long key inside a tuple": lambda: [{("k" * MIB, 1): [0] * 100}] * 2000,
    "one list many times": lambda: [[0] * 200_000] * 21,
    "long integers": lambda: [1 << 8_000_000] * 1000,
    "short strings": lambda: ["a" * 16000] * 40_000,
}


def memory_of_refusal(work):
    tracemalloc.start()
    try:
        with pytest.raises(UnsupportedError):
            work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_a_state_past_a_limit_is_refused_before_memory_is_taken(tmp_path, case):
    state = {"x": PAST_A_LIMIT[case]()}
    assert memory_of_refusal(lambda: jaxckpt.save(tmp_path / "a", state)) < 64 * MIB
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("case", ["long integers", "short strings"])
def test_the_limits_hold_inside_a_per_host_and_for_metadata(tmp_path, case):
    value, path = PAST_A_LIMIT[case](), tmp_path / "a"
    assert memory_of_refusal(lambda: jaxckpt.save(path, {"x": PerHost(value)})) < 64 * MIB
    assert memory_of_refusal(lambda: jaxckpt.save(path, {}, metadata={"x": value})) < 64 * MIB


@pytest.mark.parametrize("shape", [(50_000_000,), (50_000_000, 0), (3_000_000, 1)])
def test_an_array_in_the_metadata_counts_as_the_lists_that_it_becomes(tmp_path, shape):
    metadata = {"curve": np.broadcast_to(np.float32(1.5), shape)}
    assert memory_of_refusal(lambda: jaxckpt.save(tmp_path / "a", {}, metadata=metadata)) < MIB


@pytest.mark.parametrize("to", ["safetensors", "jaxckpt"])
def test_an_export_of_too_much_text_is_refused_before_memory_is_taken(tmp_path, to):
    tree = {"notes": ["a" * MIB] * 3000}
    assert memory_of_refusal(lambda: jaxckpt.export(tmp_path / "a", tree, to=to)) < 64 * MIB


def private_memory(pid):
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) << 10 for line in lines if line.startswith("Private_Dirty"))


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_keeps_no_copy_of_the_snapshot(tmp_path):
    weights = np.ones(64 * MIB, np.uint8)
    with jaxckpt.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {"weights": weights})
        checkpointer.wait()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            worker = pool.apply(os.getpid)
            before = private_memory(worker)
            checkpointer.save(2, {"weights": weights})
            checkpointer.wait()
            assert private_memory(worker) - before < weights.nbytes / 2
    assert jaxckpt.load(tmp_path)["weights"].all()
