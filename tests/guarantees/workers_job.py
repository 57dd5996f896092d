"""Scenes with workers: `python -m tests.guarantees.workers_job SCENE FOLDER`.

Each runs in a session of its own, and fails by an assertion. Only the main process imports JAX.
"""

import contextlib
import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import signal
import subprocess
import sys
import threading
import time

import jaxckpt

METHODS = ("fork", "spawn", "forkserver")
PATIENCE_SECS = 120
FORK = multiprocessing.get_context("fork")


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def exit_code(process):
    wait_until(lambda: process.exitcode is not None)
    return process.exitcode


def sleep(pipe):
    pipe.send(os.getpid())
    time.sleep(600)


def stay_in_native_code(pipe):
    pipe.send(os.getpid())
    sum(range(10**13))  # One call, which keeps the GIL and runs no Python signal handler.


def clean_up_on_sigterm(pipe):
    assert signal.signal(signal.SIGTERM, lambda *_: sys.exit(7)) is signal.SIG_DFL
    sleep(pipe)


def echo(pipe):
    while True:
        pipe.send(pipe.recv())


def start(context, target):
    ours, theirs = context.Pipe()
    process = context.Process(target=target, args=(theirs,))
    process.start()
    theirs.close()
    return process, ours


def start_busy_pool(context, task):
    """Returns a pool and its one worker, which has begun the task."""
    ours, theirs = context.Pipe()
    pool = context.Pool(1)
    pool.apply_async(task, [theirs])
    pid = ours.recv()
    time.sleep(0.05)
    [worker] = [each for each in multiprocessing.active_children() if each.pid == pid]
    return pool, worker


def deaf_programs(path):
    """Starts a program by every means. Returns those in which it blocks or ignores a signal."""
    command = ["sh", "-c", f"exec grep -E '^Sig(Blk|Ign)' /proc/self/status > {path}"]

    def fork_and_exec():
        if os.fork() == 0:
            os.execvp("sh", command)
        os.wait()

    means = {
        "system": lambda: os.system(command[2]),
        "posix_spawn": lambda: os.waitpid(os.posix_spawnp("sh", command, os.environ), 0),
        "subprocess": lambda: subprocess.run(command, check=True),
        "exec": fork_and_exec,
    }
    ours = sum(1 << (number - 1) for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1))
    deaf = []
    for name, run in means.items():
        run()
        with open(path) as file:
            blocked, ignored = (int(line.split()[1], 16) for line in file)
        os.unlink(path)
        if (blocked | ignored) & ours:
            deaf.append(name)
    return deaf


def signal_state():
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    return mask, signal.getsignal(signal.SIGTERM), threading.active_count()


def no_harm(folder):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
    for is_open in (False, True):
        with jaxckpt.Checkpointer(folder) if is_open else contextlib.nullcontext():
            for context in map(multiprocessing.get_context, METHODS):
                with context.Pool(1) as pool:
                    assert pool.apply(deaf_programs, [f"{folder}.signals"]) == []
                    assert pool.apply(signal_state) == (set(), signal.SIG_DFL, 1)
            assert pickle.loads(pickle.dumps(os.kill)) is os.kill

    # With no Checkpointer open, anyone's SIGTERM ends a worker, wherever that is.
    with jaxckpt.Checkpointer(folder):
        pool = FORK.Pool(1)
        [worker] = multiprocessing.active_children()
    ours, theirs = FORK.Pipe()
    pool.apply_async(stay_in_native_code, [theirs])
    subprocess.run(["sh", "-c", f"kill {ours.recv()}"], check=True)
    assert exit_code(worker) == -signal.SIGTERM


def terminate(folder):
    pool, worker = start_busy_pool(FORK, stay_in_native_code)
    pool.terminate()
    assert worker.exitcode == -signal.SIGTERM

    with jaxckpt.Checkpointer(folder) as ckpt:
        for context in map(multiprocessing.get_context, METHODS):
            pool, worker = start_busy_pool(context, sleep)
            pool.terminate()
            assert worker.exitcode == -signal.SIGTERM

            starting, _ = start(context, echo)
            starting.terminate()
            assert exit_code(starting) == -signal.SIGTERM

        process, pipe = start(FORK, sleep)
        os.kill(pipe.recv(), signal.SIGTERM)
        assert exit_code(process) == -signal.SIGTERM

        process, pipe = start(FORK, clean_up_on_sigterm)
        pipe.recv()
        process.terminate()
        assert exit_code(process) == 7

        pool, worker = start_busy_pool(FORK, stay_in_native_code)
        pool.terminate()
        assert not worker.is_alive() and not ckpt.preempted()


def lone_signal(folder):
    with jaxckpt.Checkpointer(folder) as ckpt:
        process, pipe = start(FORK, sleep)
        subprocess.run(["sh", "-c", f"kill {pipe.recv()}"], check=True)
        assert exit_code(process) == -signal.SIGTERM and not ckpt.preempted()


def own_handler(folder):
    """Without `with`, the exit is left to the handler. Python then waits for the worker."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
    _, pipe = start(multiprocessing.get_context("spawn"), sleep)
    pipe.recv()
    global ckpt
    ckpt = jaxckpt.Checkpointer(folder)
    ckpt.maybe_save(1, {"w": 1})
    os.killpg(0, signal.SIGTERM)
    ckpt.maybe_save(2, {"w": 2})


def beside_wandb(folder):
    """The only state that can be saved comes after `wandb.log` has met its dead helper."""
    import psutil
    import wandb

    wandb.init(mode="offline", dir=os.path.dirname(folder))
    helpers = psutil.Process().children(recursive=True)
    with jaxckpt.Checkpointer(folder) as ckpt:
        for process in (*helpers, psutil.Process()):  # The helper has a session of its own.
            process.terminate()
        psutil.wait_procs(helpers)
        for step in range(20):
            wandb.log({"loss": step})
        ckpt.maybe_save(20, {"w": 1})


def train(pipe, folder):
    with jaxckpt.Checkpointer(folder, every_secs=300) as ckpt:
        pipe.send("training")
        wait_until(ckpt.preempted)
        ckpt.maybe_save(1, {"w": 1})


def echo_through_a_pool(pipe):
    with FORK.Pool(1) as pool:
        while True:
            pipe.recv()
            pipe.send(pool.apply(os.getpid))


def awkward_moments(folder):
    multiprocessing.forkserver.ensure_running()
    with jaxckpt.Checkpointer(folder, every_secs=300) as ckpt:
        _, nested = start(FORK, echo_through_a_pool)
        nested.send("who works?")
        grandchild = nested.recv()

        ours, theirs = FORK.Pipe()
        trainer = FORK.Process(target=train, args=(theirs, f"{folder}.child"))
        trainer.start()
        assert ours.recv() == "training"

        starting = [start(multiprocessing.get_context(each), echo) for each in reversed(METHODS)]
        os.killpg(0, signal.SIGTERM)
        for process, pipe in starting:
            pipe.send("alive")
            assert pipe.recv() == "alive" and process.is_alive()
        nested.send("who works?")
        assert nested.recv() == grandchild
        assert exit_code(trainer) == 143 and jaxckpt.steps(f"{folder}.child") == [1]
        ckpt.maybe_save(1, {"w": 1})


def ended_at_once(folder):
    """As when a write has stalled. Only the parent got the signal."""
    from jaxckpt.saving.watchdog import end_now

    with jaxckpt.Checkpointer(folder):
        for target in (sleep, stay_in_native_code):
            start(FORK, target)[1].recv()
        end_now(143)


def killed_parent(folder):
    with jaxckpt.Checkpointer(folder):
        pools = [start_busy_pool(multiprocessing.get_context(each), sleep) for each in METHODS]
        pools.append(start_busy_pool(FORK, stay_in_native_code))
        pipes = [start(multiprocessing.get_context(each), sleep)[1] for each in METHODS]
        for pipe in pipes:
            pipe.recv()
        os.killpg(0, signal.SIGTERM)
        signal.raise_signal(signal.SIGKILL)


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
