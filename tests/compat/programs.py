"""What the small training programs and their tests share."""

import argparse
import signal

import jax
import numpy as np

from tests.runner.jobs import Job, newest_step, start_pod

ENDLESS = 10**9


def main(train):
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("max_steps", type=int)
    parser.add_argument("--coordinator_address")
    parser.add_argument("--num_processes", type=int)
    parser.add_argument("--process_id", type=int)
    args = parser.parse_args()
    if args.coordinator_address:
        jax.distributed.initialize(
            args.coordinator_address,
            args.num_processes,
            args.process_id,
            cluster_detection_method="deactivate",
        )
    train(args.folder, args.max_steps)


def kill_once_saved(module, folder, run):
    """Starts the program with no end, and kills it once `run` has a step. Returns that step."""
    with Job(module, [folder, ENDLESS]) as job:
        job.wait_until(lambda: newest_step(run) > 1)
        job.process.kill()
        job.finish(-signal.SIGKILL)
    return newest_step(run)


def kill_and_resume_a_pod(module, folder, run):
    """Two hosts with two devices each. Returns the last step."""
    env = {"JAX_NUM_CPU_DEVICES": "2"}
    with start_pod(module, [folder, ENDLESS], env) as jobs:
        jobs[0].wait_until(lambda: newest_step(run) > 1)
    saved = newest_step(run)
    with start_pod(module, [folder, saved + 4], env) as jobs:
        assert all(f"starting at {saved}\n" in job.finish() for job in jobs)
    return saved + 4


def replicate(tree):
    return jax.pmap(lambda _: tree)(np.arange(jax.local_device_count()))


def towards_noise(params, key):
    """A loss for any parameters, whose gradient differs from device to device."""
    target = jax.random.normal(jax.random.fold_in(key, jax.lax.axis_index("devices")))
    return sum(((each - target) ** 2).sum() for each in jax.tree.leaves(params))


def assert_same_values(one, other, tolerance=0):
    ours, theirs = (jax.tree.leaves(each) for each in (one, other))
    assert ours
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(np.float64(a), np.float64(b), rtol=tolerance, atol=tolerance)
