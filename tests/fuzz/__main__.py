"""Fuzzes the parsers with atheris, for a bounded time: `python -m tests.fuzz [--secs N]`.

An input may load or raise a `CheckpointError`. Any other error, a crash, a hang or a large
allocation ends the run, and the input is kept in build/fuzz. Once it is fixed, move that file to
tests/fuzz/findings, under a name that says what it found: test_findings.py runs them all.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

FINDINGS = Path("build/fuzz")
NOISE = re.compile(r"^INFO: Instrumenting|# Uses: |ecommended dictionary")
LIMITS = ["-timeout=30", "-rss_limit_mb=3072", "-max_len=40000"]


def fuzz(options):
    import atheris

    with atheris.instrument_imports(include=["jaxckpt"]):
        from tests.fuzz import mutations, targets

    names = options.target or list(targets.TARGETS)
    if unknown := set(names) - set(targets.TARGETS):
        sys.exit(f"No such target: {', '.join(unknown)}. There are: {', '.join(targets.TARGETS)}.")
    pool = options.scratch / "inputs"
    pool.mkdir()
    for number, seed in enumerate(targets.seeds(names)):
        (pool / str(number)).write_bytes(seed)
    FINDINGS.mkdir(parents=True, exist_ok=True)
    flags = [f"-max_total_time={options.secs}", f"-seed={options.seed}", "-print_final_stats=1"]
    flags += [f"-artifact_prefix={FINDINGS}/", "-verbosity=0", *LIMITS]
    atheris.Setup(
        [sys.argv[0], *flags, str(pool)],
        lambda data: targets.run(data, options.scratch),
        custom_mutator=lambda data, size, seed: mutations.mutate(data, size, seed, atheris.Mutate),
    )
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--secs", type=int, default=60, help="for all targets together")
    parser.add_argument("--target", action="append", help="only this one; may be repeated")
    parser.add_argument("--seed", type=int, default=0, help="0 picks one at random")
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.secs < 1:
        parser.error("--secs must be at least 1")
    if options.scratch:
        return fuzz(options)
    # libFuzzer ends its process without unwinding, so another one cleans up after it.
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "tests.fuzz", *sys.argv[1:], "--scratch", scratch]
        environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
        with subprocess.Popen(
            command, env=environment, stderr=subprocess.PIPE, text=True, errors="replace"
        ) as fuzzer:
            sys.stderr.writelines(line for line in fuzzer.stderr if not NOISE.search(line))
        status = fuzzer.returncode
    print(f"The fuzzer failed. Any finding is in {FINDINGS}." if status else "Nothing found.")
    return 1 if status else 0


if __name__ == "__main__":
    sys.exit(main())
