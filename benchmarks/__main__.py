"""Runs each benchmark in a process of its own, and prints the results as Markdown tables."""

import argparse
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

BENCHMARKS = {
    "throughput": ["disk", "ram", "small", "gpt2", "huge", "pmap"],
    "training": ["blocked", "donating"],
    "transformer": ["transformer"],
    "idling": ["idle"],
    "scaling": ["part", "memory", "leaves", "size", "hosts"],
    "remote": ["gfile", "s3", "latency"],
    "reuse": ["frozen", "frozen_s3", "changing"],
    "pod": ["sharded", "replicated", "shards", "s3_sharded", "messages"],
    "starting": ["start"],
    "accelerator": ["adam"],
}
MODULE_OF = {name: module for module, names in BENCHMARKS.items() for name in names}
ORBAX_PEERS = ("Orbax", "Orbax, no compression")
LONG = ("gpt2", "huge", "size", "donating", "shards", "adam")
CPU_ONLY = ("start", "memory", "idle", "hosts", *BENCHMARKS["pod"])


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"any of {', '.join(MODULE_OF)}; default: all but adam"
    )
    parser.add_argument(
        "--rounds", type=int, help=f"after one to warm up; default: 5, and 3 for {', '.join(LONG)}"
    )
    parser.add_argument("--disk", default="runs", help="a folder on the disk to measure")
    parser.add_argument("--ram", default="/dev/shm", help="a folder on a RAM disk")
    parser.add_argument("--gpu", action="store_true", help="keep the state on a GPU")
    parser.add_argument("--mib", type=int, default=8192, help="the size of the state for adam")
    parser.add_argument("--chart", type=Path, help="also draw the times into this PNG file")
    parser.add_argument("--in-this-process", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(MODULE_OF):
        parser.error(f"there is no benchmark named {min(unknown)}")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if arguments.mib < 1:
        parser.error("--mib must be 1 or more")
    if arguments.gpu and (names := set(arguments.names) & set(CPU_ONLY)):
        parser.error(f"{min(names)} runs on CPU devices only")
    if arguments.chart and arguments.names and not {*arguments.names} & {*BENCHMARKS["throughput"]}:
        parser.error(f"--chart needs one of {', '.join(BENCHMARKS['throughput'])}")
    if arguments.chart and not arguments.chart.parent.is_dir():
        parser.error(f"--chart: there is no folder {arguments.chart.parent}")
    if not os.path.isdir(arguments.ram):
        parser.error(f"{arguments.ram} is not there; name a RAM disk with --ram")
    try:
        os.makedirs(arguments.disk, exist_ok=True)
    except OSError as error:
        parser.error(f"--disk: cannot make the folder {arguments.disk}: {error.strerror}")
    return arguments


def run_here(arguments):
    (name,) = arguments.names
    benchmark = getattr(importlib.import_module(f"benchmarks.{MODULE_OF[name]}"), name)
    places = SimpleNamespace(
        disk=Path(arguments.disk).resolve(), ram=Path(arguments.ram), size=arguments.mib << 20
    )
    benchmark(places, arguments.rounds)


def environment(name, gpu):
    return os.environ | {
        "JAX_PLATFORMS": "cuda" if gpu else "cpu",
        "JAX_NUM_CPU_DEVICES": "4" if name == "pmap" else "1",
        "EPATH_USE_TF": "0",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def run_apart(name, arguments):
    """The benchmark's records; None if it failed."""
    print(f"Measuring: {name}", file=sys.stderr, flush=True)
    rounds = arguments.rounds or (3 if name in LONG else 5)
    with (  # Made here, so that a benchmark that is killed leaves nothing behind.
        tempfile.TemporaryDirectory(prefix="bench-", dir=arguments.disk) as disk,
        tempfile.TemporaryDirectory(prefix="bench-", dir=arguments.ram) as ram,
    ):
        options = [f"--rounds={rounds}", f"--disk={disk}", f"--ram={ram}", f"--mib={arguments.mib}"]
        command = [sys.executable, "-m", "benchmarks", name, "--in-this-process", *options]
        done = subprocess.run(
            command, env=environment(name, arguments.gpu), capture_output=True, text=True
        )
    if done.returncode == -signal.SIGKILL:
        print(f"{name} was killed, most likely for lack of memory.", file=sys.stderr)
        return None
    if done.returncode:
        print(
            f"{name} failed with status {done.returncode}:\n{done.stderr[-3000:]}", file=sys.stderr
        )
        return None
    lines = done.stdout.splitlines()
    records = [json.loads(line[len("RESULT") :]) for line in lines if line.startswith("RESULT")]
    for row in records:
        if row["kind"] == "row":
            print(f"  {row['measure']}: {row['value']:.2f}", file=sys.stderr, flush=True)
    return records


def print_table(head, rows):
    if rows:
        for row in (head, ["---"] * len(head), *rows):
            print("|", " | ".join(row), "|")
        print()


def print_times(times):
    def by_peer(title, peers, cell):
        rows = [
            [each["work"], *(cell(each, peer) if peer in each["save"] else "" for peer in peers)]
            for each in times
        ]
        print_table([title, *peers], rows)

    def seconds(each, peer):
        return f"{each['save'][peer]:.3f}; {each['restore'][peer]:.3f}"

    def ratios(each, peer):
        pairs = (each["save"], each["restore"])
        return "; ".join(f"{secs[peer] / secs['jaxckpt']:.1f}" for secs in pairs)

    peers = list({peer: None for each in times for peer in each["save"]})
    by_peer("Seconds to save; to restore", peers, seconds)
    by_peer("Times as fast to save; to restore", ORBAX_PEERS, ratios)
    by_peer("MiB stored by one save", peers, lambda each, peer: f"{each['stored'][peer]:.1f}")


def print_targets(rows):
    print_table(
        ["Work", "Measure", "Result", "Target", "Met"],
        [
            [
                r["work"],
                r["measure"],
                f"{r['value']:.2f}",
                r["target"],
                "yes" if r["met"] else "**no**",
            ]
            for r in rows
        ],
    )


def main():
    arguments = parse_arguments()
    if arguments.in_this_process:
        return run_here(arguments)
    if arguments.gpu:
        probe = [sys.executable, "-c", "import jax; print(jax.devices())"]
        if subprocess.run(probe, env=environment("", True), stderr=subprocess.DEVNULL).returncode:
            return "JAX finds no CUDA GPU on this machine."
    names = arguments.names or [name for name in MODULE_OF if name != "adam"]
    results = [run_apart(name, arguments) for name in names]
    records = [record for result in results for record in result or ()]
    times = [record for record in records if record["kind"] == "times"]
    for costs in (record for record in records if record["kind"] == "costs"):
        columns = costs["results"].values()
        rows = [[peer, *(f"{each[peer]:.3f}" for each in columns)] for peer in next(iter(columns))]
        print_table([costs["work"], *costs["results"]], rows)
    print_times(times)
    print_targets([record for record in records if record["kind"] == "row"])
    if arguments.chart and times:
        from benchmarks.chart import draw

        draw(times, arguments.chart)
    return int(None in results)


if __name__ == "__main__":
    sys.exit(main())
