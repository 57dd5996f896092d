"""Puts a job of two hosts through a seeded series of mishaps, and compares it with a lucky one."""

import os
import random
import re
import signal
import time
from pathlib import Path

import jaxckpt
from tests.cli.commands import cli, cli_json
from tests.guarantees.runs import leftovers
from tests.runner import jobs

JOB = "tests.soak.job"
ENV = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "PJRT_NPROC": "8"}


class Weekend:
    def __init__(self, folder, seed):
        self.run = Path(folder, "run")
        self.luck = random.Random(seed)

    def start(self, *flags, faults=True):
        seed = self.luck.randrange(1, 1000) if faults else 0
        return jobs.start_pod(JOB, [self.run, f"--faults={seed}", *flags], ENV)

    def let_it_save(self, pod):
        [resumed] = pod[0].wait_until(lambda: re.findall(r"resumed (\d+)\.", pod[0].output))
        pod[0].wait_until(lambda: jobs.newest_step(self.run) > int(resumed))
        time.sleep(self.luck.uniform(0, 1))

    def stop(self, pod):
        number = self.luck.choice([signal.SIGTERM, signal.SIGHUP])
        signal_groups(self.luck.sample(pod, self.luck.choice([1, 2])), number)
        outputs = [job.finish(143) for job in pod]
        assert all(f"preempted {jobs.newest_step(self.run)}." in each for each in outputs), outputs
        return outputs[0]

    def preemption(self):
        with self.start() as pod:
            self.let_it_save(pod)
            assert "training goes on" in self.stop(pod)

    def kill(self):
        with self.start() as pod:
            self.let_it_save(pod)
            saved = jobs.newest_step(self.run)
            signal_groups([self.luck.choice(pod)], signal.SIGKILL)
            time.sleep(self.luck.uniform(0, 0.3))
        assert jobs.newest_step(self.run) >= saved

    def nan_and_rewind(self):
        nan_at = jobs.newest_step(self.run) + self.luck.randrange(60, 90)
        with self.start(f"--nan_at={nan_at}", faults=False) as pod:
            pod[0].wait_until(lambda: pod[0].output.count("is the last healthy one") >= 3)
            [healthy] = set(re.findall(r"jaxckpt rewind \S+ (\d+)", self.stop(pod)))
        marks = {each["step"]: each["unhealthy"] for each in cli_json("ls", self.run)["steps"]}
        assert [step for step, mark in marks.items() if not mark] == [int(healthy)]
        cli("rewind", self.run, healthy, "--yes")

    def stale_twin(self):
        with self.start(faults=False) as twin:
            self.let_it_save(twin)
            signal_groups(twin, signal.SIGSTOP)
            with self.start(faults=False) as pod:
                for _ in range(2):
                    self.let_it_save(pod)
                signal_groups(twin, signal.SIGCONT)
                assert "ConflictError" in twin[0].finish(1)
                self.stop(pod)


def signal_groups(hosts, number):
    for job in hosts:
        os.killpg(job.process.pid, number)


def soak(folder, seed, rounds, report=lambda text: None):
    """Each round has every kind of mishap once."""
    weekend = Weekend(folder, seed)
    mishaps = [weekend.preemption, weekend.kill, weekend.nan_and_rewind, weekend.stale_twin]
    for _ in range(rounds):
        for mishap in weekend.luck.sample(mishaps, len(mishaps)):
            mishap()
            report(f"{mishap.__name__}: at step {jobs.newest_step(weekend.run)}")
    last = f"--max_steps={jobs.newest_step(weekend.run) + 20}"
    for run in (weekend.run, Path(folder, "lucky")):
        jobs.run_pod(JOB, [run, last], ENV)
    jobs.assert_same_state(weekend.run, Path(folder, "lucky"))
    assert not leftovers(weekend.run)
    cli("verify", weekend.run)
    return jaxckpt.info(weekend.run).step
