"""Whole saves and restores, beside every peer."""

import jax
import numpy as np

from benchmarks.measuring import GIB, MIB, even_state, race, random_state, report, report_times
from benchmarks.peers import JAXCKPT, LIMITS, ORBAX, OTHERS, OURS, CheckedLoop

BOTH = ("save", "restore")


def _against_orbax(work, results, bounds):
    for measure, bound in zip(BOTH, bounds, strict=True):
        ratio = results[measure][ORBAX] / results[measure][JAXCKPT]
        report(work, f"{measure}: times as fast as Orbax", ratio, ">=", bound)


def _against_the_best(work, results, bound, but=None):
    for measure in BOTH:
        best = min(results[measure][kind.name] for kind in OTHERS if kind.name != but)
        report(
            work,
            f"{measure}: times as fast as the next peer",
            best / results[measure][JAXCKPT],
            ">=",
            bound,
        )


def disk(places, rounds):
    work = "1 GiB in 64 arrays, disk"
    results = race([*OURS, *OTHERS, *LIMITS], places.disk, even_state(GIB, 64), rounds)
    report_times(work, results)
    _against_orbax(work, results, (1, 1.3))
    for measure in BOTH:
        limit = min(results[measure][kind.name] for kind in LIMITS)
        report(
            work,
            f"{measure}: time over the bare loop's",
            results[measure][JAXCKPT] / limit,
            "<=",
            1.25,
        )
    processor = results["processor"]
    report(
        work,
        "save: times less processor time than Orbax",
        processor[ORBAX] / processor[JAXCKPT],
        ">=",
        2.5,
    )


def ram(places, rounds):
    work = "1 GiB in 64 arrays, RAM disk"
    peers = [*OURS, *OTHERS, LIMITS[0], CheckedLoop]
    results = race(peers, places.ram, even_state(GIB, 64), rounds)
    report_times(work, results)
    ratio = results["save"][JAXCKPT] / results["save"][CheckedLoop.name]
    report(work, "save: time over a bare loop that copies, hashes and scans", ratio, "<=", 1.1)
    _against_orbax(work, results, (4, 3))
    _against_the_best(work, results, 1.2, but=ORBAX)


def small(places, rounds):
    work = "1,000 arrays of 16 KiB, disk"
    results = race([*OURS, *OTHERS], places.disk, even_state(1000 * 16384, 1000), rounds)
    report_times(work, results)
    _against_orbax(work, results, (28, 25))


def _ahead_of_all(work, places, state, rounds, **options):
    results = race([*OURS, *OTHERS], places.ram, state, rounds, **options)
    report_times(work, results)
    _against_the_best(work, results, 1)


def gpt2(places, rounds):
    width = 768
    dense = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    layer = [*dense, *((outputs,) for _, outputs in dense), *[(width,)] * 4]
    parameters = [(50257, width), (1024, width), (width,), (width,), *layer * 12]
    _ahead_of_all("GPT-2 small with Adam, RAM disk", places, random_state(parameters * 3), rounds)


def huge(places, rounds):
    _ahead_of_all(
        "one array of 3 GiB, RAM disk", places, random_state([(3 << 14, 1 << 14)]), rounds
    )


def pmap(places, rounds):
    devices = jax.local_device_count()
    state = jax.pmap(lambda state, _: state, in_axes=(None, 0))(
        even_state(256 * MIB, 16), np.arange(devices)
    )
    _ahead_of_all(
        f"256 MiB under pmap on {devices} devices, RAM disk", places, state, rounds, replicated=True
    )
