"""The benchmark's command line. Its times are no test's business."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def bench(folder, *arguments):
    places = [f"--disk={folder}", f"--ram={folder}"]
    command = [sys.executable, "-m", "benchmarks", *places, *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("nothing", "no benchmark named nothing"),
        ("idle --rounds 0", "--rounds must be 1 or more"),
        ("idle --chart c.png", "--chart needs one of"),
        ("small --chart nowhere/c.png", "no folder nowhere"),
        ("idle --disk README.md", "cannot make the folder README.md"),
        ("idle --ram nowhere", "nowhere is not there"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_measured(tmp_path, arguments, cause):
    done = bench(tmp_path, *arguments.split())
    assert done.returncode == 2 and cause in done.stderr and "Measuring" not in done.stderr


@pytest.mark.slow
def test_a_part_prints_its_row_and_leaves_nothing_behind(tmp_path):
    done = bench(tmp_path, "idle", "--rounds=1")
    assert done.returncode == 0 and "| maybe_save with nothing due |" in done.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.ci
def test_the_accelerators_benchmark_runs_small_on_a_cpu(tmp_path):
    done = bench(tmp_path, "adam", "--mib=2", "--rounds=1")
    assert done.returncode == 0, done.stderr
    assert "| seconds lost per save | durable save | restore | MiB of host memory |" in done.stdout
    assert done.stdout.count("| Adam with 2 MiB on cpu |") == 5
