"""Trains the GAN twice, interrupts the second run, and checks that both end with the same bits.

python -m experiments.demo          one process with two CPU devices: SIGKILL, then SIGTERM
python -m experiments.demo --pod    two such processes: SIGTERM to one of them
"""

import contextlib
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from absl import app, flags

import jaxckpt

FLAGS = flags.FLAGS
_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "2",
    # With few cores, processes that share a machine need more threads than JAX gives them.
    "PJRT_NPROC": "8",
}


def main(argv: Sequence[str]) -> int:
    steps = FLAGS.max_steps or (400 if FLAGS.pod else 3000)
    FLAGS.output_dir = os.path.abspath(os.path.expanduser(FLAGS.output_dir))
    os.makedirs(FLAGS.output_dir, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="demo-", dir=FLAGS.output_dir))
    # So that the jobs end with this program, however it is stopped.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))

    def train(name: str, stop: signal.Signals | None = None, after_step: int = 0) -> None:
        options = [
            f"--checkpoint_dir={folder / name}",
            f"--max_steps={steps}",
            f"--log_interval={max(1, min(100, steps // 10))}",
            "--save_checkpoint_interval=5",
            f"--eval_interval={max(1, steps // 8)}",
            *argv[1:],
        ]
        _run_job(options, folder / name, stop, after_step)

    _announce("A run that nobody interrupts")
    train("straight")
    if not FLAGS.pod:
        _announce("A second run, which will be killed")
        train("interrupted", signal.SIGKILL, steps // 4)
    _announce("A second run, which will be preempted" if FLAGS.pod else "The same command again")
    train("interrupted", signal.SIGTERM, steps // 2)
    _announce("The same command again, to the end")
    train("interrupted")

    straight, interrupted = (_bits(folder / name) for name in ("straight", "interrupted"))
    if straight != interrupted:
        _announce(f"FAILED: the two runs in {folder} differ")
        return 1
    _announce(f"At step {steps}, all {len(straight)} arrays of both runs have the same bits")
    print(f"Samples: {folder}/interrupted/images/samples_{steps:08d}.png")
    return 0


def _run_job(options: list[str], run: Path, stop: signal.Signals | None, after_step: int) -> None:
    """Runs the GAN to its end, or sends `stop` to its last process once `after_step` is saved."""
    commands = [[sys.executable, "-m", "experiments.gan", *options, *host] for host in _hosts()]
    with contextlib.ExitStack() as stack:
        processes = []
        for command in commands:
            print("$ python", shlex.join(command[1:]), flush=True)
            process = stack.enter_context(subprocess.Popen(command, env=os.environ | _ENVIRONMENT))
            stack.callback(process.kill)
            processes.append(process)
        while stop and all(process.poll() is None for process in processes):
            if max(jaxckpt.steps(run), default=0) >= after_step:
                processes[-1].send_signal(stop)
                _announce(f"Sent {stop.name} to process {len(processes) - 1}")
                break
            time.sleep(0.05)
        statuses = [process.wait() for process in processes]
    expected = 0 if stop is None else 143 if stop == signal.SIGTERM else -stop
    if any(status != expected for status in statuses):
        sys.exit(f"FAILED: the exit statuses are {statuses}, not {expected}")


def _hosts() -> list[list[str]]:
    if not FLAGS.pod:
        return [[]]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"--coordinator_address=127.0.0.1:{probe.getsockname()[1]}"
    return [[address, "--num_processes=2", f"--process_id={host}"] for host in range(2)]


def _bits(run: Path) -> list[bytes]:
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(jaxckpt.load(run))]


def _announce(text: str) -> None:
    print(f"\n=== {text}", flush=True)


if __name__ == "__main__":
    flags.DEFINE_bool("pod", False, "Train on two processes.")
    flags.DEFINE_integer("max_steps", None, "By default 3000, or 400 with --pod.", lower_bound=100)
    flags.DEFINE_string("output_dir", "runs", "Where the demo makes its own new folder.")
    app.run(main)
