"""Starts, interrupts and compares runs of programs on the runner, on any storage."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import jaxckpt

ROOT = Path(__file__).parents[2]
PATIENCE_SECS = 300

# The GAN at its smallest, with saves on a timer. Add --checkpoint_dir and --max_steps.
SMALL_GAN = [
    "--config.width=4",
    "--config.latent_size=4",
    "--config.batch_size=12",
    "--config.eval_samples=128",
    "--save_checkpoint_interval=0.05",
    "--log_interval=10",
]


def quick_compiles(cache):
    """An environment in which processes compile little, and once. Compare runs only within it."""
    return {
        "JAX_NUM_CPU_DEVICES": "2",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "JAX_COMPILATION_CACHE_DIR": str(cache),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


class Job:
    """`python -m module flags...`. Use it in `with`, so that it never outlives its test."""

    def __init__(self, module, flags, env=None):
        self._log = tempfile.NamedTemporaryFile(prefix="job-")  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-m", module, *map(str, flags)],
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=os.environ | (env or {}),
            cwd=ROOT,
            start_new_session=True,
        )
        self._final_output = None

    @property
    def output(self):
        if self._final_output is not None:
            return self._final_output
        return Path(self._log.name).read_text(errors="replace")

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE_SECS
        while True:
            has_ended = self.process.poll() is not None
            if result := condition():
                return result
            assert not has_ended and time.monotonic() < deadline, self.output
            time.sleep(0.02)

    def wait_for(self, text):
        self.wait_until(lambda: text in self.output)

    def finish(self, status=0):
        """Waits for the end, checks the exit status and returns the output."""
        assert self.process.wait(PATIENCE_SECS) == status, self.output
        return self.output

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)  # with the processes that it started
        self.process.wait()
        self._final_output = self.output
        self._log.close()


def run(module, flags, env=None, status=0):
    with Job(module, flags, env) as job:
        return job.finish(status)


@contextlib.contextmanager
def start_pod(module, flags, env=None, *, hosts=2, env_of_host=None):
    """One `Job` for each host, joined on loopback. `env_of_host` maps a host to more variables."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = [*flags, f"--coordinator_address=127.0.0.1:{port}", f"--num_processes={hosts}"]
    with contextlib.ExitStack() as stack:
        envs = [(env or {}) | (env_of_host or {}).get(host, {}) for host in range(hosts)]
        yield [
            stack.enter_context(Job(module, [*flags, f"--process_id={host}"], envs[host]))
            for host in range(hosts)
        ]


def run_pod(module, flags, env=None, status=0, **options):
    with start_pod(module, flags, env, **options) as jobs:
        return [job.finish(status) for job in jobs]


def newest_step(directory):
    return max(jaxckpt.steps(directory), default=0)


def interrupt(module, directory, flags, signum, env=None):
    """Starts a run that has no end, and signals it once it has saved a new step.

    Returns its output. This process too must be able to reach `directory`.
    """
    before = newest_step(directory)
    flags = [*flags, f"--checkpoint_dir={directory}", "--max_steps=1000000"]
    with Job(module, flags, env) as job:
        job.wait_until(lambda: newest_step(directory) > before)
        job.process.send_signal(signum)
        return job.finish(143 if signum == signal.SIGTERM else -signum)


def kill_and_resume(module, directory, flags, env=None, signals=(signal.SIGKILL, signal.SIGTERM)):
    """Interrupts a run once with each signal, and lets it finish 20 steps later.

    Returns its last step: an uninterrupted run with that `--max_steps` must have the same state.
    The experiment's updates must not depend on `--max_steps`.
    """
    for signum in signals:
        interrupt(module, directory, flags, signum, env)
    saved = newest_step(directory)
    flags = [*flags, f"--checkpoint_dir={directory}", f"--max_steps={saved + 20}"]
    assert f"resumed from step {saved} " in run(module, flags, env)
    return saved + 20


def state_bits(path, step=None):
    def bits(leaf):
        if isinstance(leaf, jax.Array):  # without a template, only a typed key is one
            leaf = np.asarray(jax.random.key_data(leaf))
        return (leaf.dtype, leaf.shape, leaf.tobytes()) if isinstance(leaf, np.ndarray) else leaf

    leaves = jax.tree.leaves_with_path(jaxckpt.load(path, step=step))
    return {jax.tree_util.keystr(name): bits(leaf) for name, leaf in leaves}


def assert_same_state(path, other):
    """The newest steps of both runs have the same number and the same bits."""
    assert jaxckpt.info(path).step == jaxckpt.info(other).step
    ours, theirs = state_bits(path), state_bits(other)
    assert ours and ours.keys() == theirs.keys()
    assert [name for name in ours if ours[name] != theirs[name]] == []
