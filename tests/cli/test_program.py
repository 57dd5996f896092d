"""What all commands have in common, and `plot`."""

import io
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxckpt
from jaxckpt.cli import main, terminal, usage
from tests.cli.commands import cli, cli_json, step_folder

READING = [
    ["ls"],
    ["show"],
    ["verify"],
    ["convert", "out"],
    ["average", "-o", "out"],
    ["rewind", 1],
    ["prune"],
    ["plot"],
    ["diff", "."],
]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("command", READING, ids=lambda each: each[0])
def test_a_missing_path_is_one_line_and_status_2(command):
    output = cli(command[0], "nowhere", *command[1:], status=2)
    assert output.count("\n") == 1 and "nowhere" in output
    assert "nowhere" in cli_json(command[0], "nowhere", *command[1:], status=2)["error"]
    assert "usage: jaxckpt" in cli(command[0], "--help")
    assert "not a path" in cli(command[0], "", *command[1:], status=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required"),
        ("ls s3://", "name of a bucket"),
        ("diff run run --skip **", "leaves nothing"),
        ("list run", "invalid choice"),
        ("show run --step latest", "neither the number"),
        ("show run --step 15", "Its steps are 10, 20, 30"),
        ("verify run --step 15", "Its steps are 10, 20, 30"),
        ("convert run out --to onnx", "invalid choice"),
        ("convert run out --dtype int8", "floating-point"),
        ("convert run out --rename a", "OLD=NEW"),
        ("convert run out --max_file_size 1,5GB", "such as 500MB"),
        ("convert run run/step_00000010/manifest.json/out", "manifest.json"),
        ("convert run out.safetensors --to orbax --overw", "unrecognized"),
        ("average run -o out --decay 99", "from 0 to 1"),
        ("ema run --output_path other", "Give the folder once"),
        ("ema --gamma nan", "from 0 to 1"),
        ("prune run --keep_last 0", "at least 1"),
        ("prune run --keep_best 1", "need --keep_last"),
        ("diff run run --only nothing", "matches nothing"),
        ("plot run -o curves.jpg", ".png or .svg"),
    ],
)
def test_mistakes_are_explained_with_status_2(run, arguments, message):
    assert message in cli(*arguments.split(), status=2)


@pytest.mark.parametrize(("text", "files"), [("5GB", 1), ("0.5 kb", 2), ("1KiB", 1), ("500", 2)])
def test_sizes_are_taken_as_people_type_them(run, text, files):
    output = cli_json("convert", run, "out", "--max-file-size", text)["output"]
    assert len(output["files"]) == files + 1


def test_stored_text_cannot_steer_the_terminal(tmp_path):
    evil = "a\x1b[2J\x07\r\n\x9b\u202e\udc80b"
    folder = tmp_path / "r\x1b[0mun"
    with jaxckpt.Checkpointer(folder) as run:
        for step in (1, 2):
            state = {evil: np.ones(step), "text": evil * step, f"{evil}2": b"x"}
            run.save(step, state, metrics={evil: 1.0}, metadata={evil: evil})
    outputs = [
        cli("ls", folder),
        cli("show", folder, "--stats"),
        cli("show", folder, "--json"),
        cli("show", folder, "--only", evil + "?", status=2),
        cli("show", folder, evil, status=2),
        cli("diff", folder, step_folder(folder, 1), status=1),
        cli("convert", folder, "out.safetensors"),
        cli("average", folder, "-o", "mean", status=2),
        cli("rewind", folder, 1, status=2),
    ]
    assert all(line.isprintable() for output in outputs for line in output.split("\n"))
    assert r"a\x1b[2J\x07\r\n\x9b\u202e\udc80b " in outputs[1]
    assert cli_json("show", folder)["leaves"][0]["name"] == evil


def test_names_that_the_terminal_cannot_encode_are_escaped(monkeypatch):
    jaxckpt.save("c", {"größe": 10**5000})
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["show", "c"]) == 0
    assert rb"gr\xf6\xdfe" in sys.stdout.buffer.getvalue()


def test_progress_shows_only_on_a_terminal(run, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(terminal, "_BAR_DELAY_SECS", 0)
    assert "%|" not in cli("verify", run)
    monkeypatch.setattr("sys.stderr", Terminal())
    cli_json("convert", run, "out")
    assert "writing:" in sys.stderr.getvalue() and "%|" in sys.stderr.getvalue()


def test_plot_draws_a_picture_and_overwrites_only_if_told(run, tmp_path):
    cli("plot", run)
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
    (tmp_path / "curves.svg").write_text("mine")
    assert "--overwrite" in cli("plot", run, "-o", "curves.svg", status=2)
    cli("plot", run, "--output", "curves.svg", "--overwrite")
    assert "loss" in (tmp_path / "curves.svg").read_text()


@pytest.mark.slow
def test_python_dash_m_needs_no_device_and_ends_quietly_on_a_closed_pipe(run):
    command = [sys.executable, "-m", "jaxckpt", "diff", run, step_folder(run, 10)]
    env = os.environ | {"JAX_PLATFORMS": "no_such_accelerator"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "") and "params/dense/kernel" in done.stdout
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize("command", [[], *([name] for name in usage.COMMANDS)], ids=str)
def test_each_help_ends_in_an_example_that_parses(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    *lines, heading, example = cli(*command, "--help").splitlines()
    assert heading == "example:" and max(map(len, [*lines, example])) <= 80
    name, *arguments = shlex.split(example)
    assert name == "jaxckpt" and arguments[: len(command)] == command
    assert usage.make_parser().parse_args(arguments).command == arguments[0]


def test_the_docs_name_every_flag_and_their_commands_parse():
    docs = Path(__file__).parents[2] / "docs"
    text = (docs / "cli.md").read_text()
    for line in re.findall(r"^\$ jaxckpt (.*)", text + (docs / "moving-over.md").read_text(), re.M):
        usage.make_parser().parse_args(shlex.split(line))
    for command in usage.COMMANDS:
        flags = set(re.findall(r"--[a-z_]+", cli(command, "--help"))) - {"--help"}
        assert f"\n## {command}\n" in text and all(flag in text for flag in flags)
