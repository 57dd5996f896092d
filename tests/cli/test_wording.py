"""Advice names flags in the programs, and arguments in Python."""

import concurrent.futures
import re

import ml_dtypes
import numpy as np
import pytest

import jaxckpt
from jaxckpt import wording
from tests.cli.commands import cli


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state = {"a.b": np.float32([1e9]), "a": {"b": np.ones(99)}, "tiny": np.ones(2, ml_dtypes.int4)}
    jaxckpt.save("c", state)
    return state


@pytest.mark.parametrize(
    ("flags", "options", "on_the_command_line", "in_python"),
    [
        ("--only x", {"only": "x"}, "--only 'x' matches nothing", "only='x' matches nothing"),
        ("--skip x", {"skip": "x"}, "--skip 'x' matches nothing", "skip='x' matches nothing"),
        ("--rename x=y", {"rename": {"x": "y"}}, "The --rename rule", "The rename rule"),
        ("", {}, "with --skip, or take a part with --only", "with the option skip"),
        (
            "--skip tiny --dtype f16",
            {"skip": "tiny", "dtype": "f16"},
            "a wider range",
            "a wider range",
        ),
    ],
)
def test_one_mistake_is_advised_in_flags_and_then_in_arguments(
    saved, flags, options, on_the_command_line, in_python
):
    output = cli("convert", "c", "out.safetensors", *flags.split(), status=2)
    assert on_the_command_line in output and not re.search(r"\w=|the option", output)
    with pytest.raises(jaxckpt.CheckpointError, match=in_python) as raised:
        jaxckpt.export("out.safetensors", saved, **options)
    assert " --" not in str(raised.value)


def test_notes_and_other_commands_advise_flags_too(saved):
    assert "for --max_file_size" in cli("convert", "c", "set", "--only=a", "--max_file_size=300")
    assert "--storage local" in cli("ls", "s3://b/run", "--storage", "local", status=2)
    jaxckpt.save("d", {"a": np.ones(1)})
    assert "with --only or --skip" in cli("average", "c", "d", "-o", "mean", status=2)


def test_the_runner_advises_its_flags_on_any_thread_but_not_for_an_experiments_own_load(tmp_path):
    like = {"w": np.ones(3)}
    with jaxckpt.Checkpointer(tmp_path) as run:
        run.save(1, {"w": np.ones(2)})

    def resume():
        with jaxckpt.Checkpointer(tmp_path, read_only=True) as run:
            run.restore(like)

    with wording.for_program("runner"), concurrent.futures.ThreadPoolExecutor() as pool:
        message = str(pool.submit(resume).exception())
        assert "--init_skip" in message and "skip=" not in message
        with pytest.raises(jaxckpt.MismatchError, match="pass skip="):
            jaxckpt.load(tmp_path, like)
