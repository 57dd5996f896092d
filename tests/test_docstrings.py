"""What an editor shows: docstrings with examples that run, and types."""

import doctest
import importlib
import inspect
import os
import re
import subprocess
import sys
import tempfile
import textwrap
import typing
from pathlib import Path

import pytest

from jaxckpt.restoring.options import LoadKeywords, LoadOptions
from tests.test_public_interface import MODULES

ROOT = Path(__file__).parents[1]


def public_members():
    """Not a tracker's overrides, which `BaseTracker` describes."""
    for module in (importlib.import_module("jaxckpt" + suffix) for suffix in MODULES):
        for name in module.__all__:
            member = getattr(module, name)
            yield f"{module.__name__}.{name}", member
            for key in vars(member) if inspect.isclass(member) else ():
                method = getattr(member, key, None)
                is_ours = getattr(method, "__module__", "").startswith("jaxckpt")
                is_new = not any(hasattr(base, key) for base in member.__bases__)
                if inspect.isroutine(method) and is_ours and is_new and not key.startswith("_"):
                    yield f"{module.__name__}.{name}.{key}", method


MEMBERS = dict(public_members())


@pytest.mark.parametrize("name", MEMBERS)
def test_each_public_name_is_described(name):
    member = MEMBERS[name]
    text = inspect.getdoc(member)
    assert ">>>" in text or "`Experiment` has an example" in text
    if inspect.isclass(member) and member.__init__ is Exception.__init__:
        return
    signature = inspect.signature(member)
    described = re.findall(r"^    \**(\w+): ", text, re.MULTILINE)
    assert set(signature.parameters) - {"self"} <= set(described)
    if not inspect.isclass(member):
        gives_something = signature.return_annotation not in (None, typing.NoReturn)
        assert ("\nReturns:" in text) == gives_something


def run_examples():
    runner, parser = doctest.DocTestRunner(), doctest.DocTestParser()
    for name, member in MEMBERS.items():
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            runner.run(parser.get_doctest(inspect.getdoc(member), {}, name, None, 0))
            os.chdir(ROOT)
    assert runner.tries > len(MEMBERS) and not runner.failures


@pytest.mark.slow
def test_the_examples_give_what_they_say():
    # In a process of their own, as they define absl's flags and raise signals.
    program = f"import {__name__} as tests; tests.run_examples()"
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]


def test_the_typed_options_are_those_that_a_load_takes():
    options = typing.get_type_hints(LoadOptions)
    del options["reset"], options["skip_if_absent"]  # A restore sets these by itself.
    assert typing.get_type_hints(LoadKeywords) == options


USERS_PROGRAM = """
    from typing import Any, NamedTuple, assert_type

    import jaxckpt

    class State(NamedTuple):
        epoch: int

    like, ckpt = State(0), jaxckpt.Checkpointer("run", keep=jaxckpt.Keep(last=3))
    assert_type(ckpt.resume(like, skip=["epoch"], strict=False), tuple[State, int])
    assert_type(ckpt.restore(like, step="best"), jaxckpt.Restored[State] | None)
    assert_type(jaxckpt.load("run", like, dtypes="template"), State)
    assert_type(jaxckpt.load("run", arrays="lazy"), Any)
    assert_type(jaxckpt.average(["a", "b"], like=like), State)
    assert_type(next(jaxckpt.follow("run", like, only="model")).state, State)
    plain: jaxckpt.Restored | None = ckpt.restore()

    ckpt.resume(like, stric=False)  # flagged
    ckpt.restore(like, skips="epoch")  # flagged
    jaxckpt.load("run", like, dtypes="cast")  # flagged
    jaxckpt.follow("run", onyl="model")  # flagged
    jaxckpt.lod("run")  # flagged
"""


@pytest.mark.ci
def test_mypy_knows_the_templates_type_and_flags_a_misspelt_option(tmp_path):
    lines = textwrap.dedent(USERS_PROGRAM).splitlines()
    (program := tmp_path / "train.py").write_text("\n".join(lines))
    # With the project's own settings, so that it finds what `make lint` has cached.
    command = [sys.executable, "-m", "mypy", program]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    flagged = {int(number) for number in re.findall(r"train\.py:(\d+): error", output)}
    assert flagged == {n for n, line in enumerate(lines, 1) if "# flagged" in line}, output
