"""Runs the command in this process, and makes the checkpoints that it is tried on."""

import contextlib
import io
import json
from pathlib import Path

import jax
import ml_dtypes
import numpy as np

import jaxckpt
from jaxckpt.cli import main

CORPUS = Path(__file__).parents[1] / "interop" / "corpus"


def cli(*arguments, status=0):
    """Returns all that the command printed."""
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        actual = main(list(map(str, arguments)))
    assert actual == status, output.getvalue()
    return output.getvalue()


def cli_json(*arguments, status=0):
    """A `status` of None allows a difference."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    output = io.StringIO()
    with contextlib.redirect_stdout(output):
        actual = main([*map(str, arguments), "--json"])
    assert actual in ((0, 1) if status is None else (status,)), output.getvalue()
    return json.loads(output.getvalue(), parse_constant=refuse)


def state_at(step):
    kernel = np.arange(12, dtype=np.float32).reshape(3, 4) + step
    return {
        "params": {"dense": {"kernel": kernel, "bias": np.ones(4, ml_dtypes.bfloat16)}},
        "opt": [np.int32([step]), None],
        "rng": jax.random.key(step),
        "step": step,
        "name": "first",
    }


def make_run(folder, steps=(10, 20, 30)):
    """Step 20 is the best."""
    with jaxckpt.Checkpointer(folder, keep=jaxckpt.Keep(last=None, metric="loss")) as run:
        for step in steps:
            run.save(step, state_at(step), metrics={"loss": abs(step - 20) + 0.5})
    return folder


def step_folder(run, step):
    return run / f"step_{step:08d}"


def flip_a_bit(folder, pattern="arrays-*", at=-1):
    (file,) = folder.glob(pattern)
    data = bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
