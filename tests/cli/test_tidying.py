"""`rewind` and `prune`."""

import io
import shutil

import pytest

import jaxckpt
from tests.cli.commands import (
    CORPUS,
    cli,
    cli_json,
    contents,
    flip_a_bit,
    make_run,
    state_at,
    step_folder,
)

IN_FLIGHT = "arrays-0123456789abcdef-000.safetensors"
ITS_MARK = "in-flight-0123456789abcdef"


class Person(io.StringIO):
    """Types an answer at a terminal, after doing something else first."""

    def __init__(self, answer, meanwhile=lambda: None):
        super().__init__(answer)
        self._meanwhile = meanwhile

    def isatty(self):
        return True

    def readline(self):
        self._meanwhile()
        return super().readline()


def folders(run):
    return sorted(int(each.name[5:]) for each in run.glob("step_*"))


def start_a_save(run, step):
    step_folder(run, step).mkdir(exist_ok=True)
    (step_folder(run, step) / ITS_MARK).touch()
    (step_folder(run, step) / IN_FLIGHT).write_bytes(b"half")
    return step_folder(run, step) / IN_FLIGHT


@pytest.mark.parametrize("stdin", [Person("n\n"), Person("\n"), Person(""), io.StringIO("y\n")])
@pytest.mark.parametrize("command", [["rewind", 10], ["prune", "--keep_last", 1]])
def test_without_a_yes_it_only_says_what_would_go_and_exits_2(run, monkeypatch, stdin, command):
    stdin.seek(0)
    monkeypatch.setattr("sys.stdin", stdin)
    before = contents(run)
    output = cli(command[0], run, *command[1:], status=2)
    assert "Nothing was changed" in output and ("20, 30" in output or "not kept" in output)
    assert contents(run) == before


def test_a_person_can_confirm(run, monkeypatch):
    monkeypatch.setattr("sys.stdin", Person("y\nYes\n"))
    assert "[y/N]" in cli("rewind", run, "best")
    assert (jaxckpt.steps(run), folders(run)) == ([10, 20], [10, 20, 30])
    assert cli("prune", run).count("rewound") == 1
    assert folders(run) == [10, 20]


def test_a_run_goes_on_from_where_it_was_rewound(run):
    assert cli_json("rewind", run, 10, "--yes")["set_aside"] == [20, 30]
    with jaxckpt.Checkpointer(run) as ckpt:
        assert ckpt.resume(state_at(0))[1] == 10
        ckpt.save(20, state_at(21))
    cli("prune", run, "--yes")
    assert folders(run) == [10, 20] and len(list(step_folder(run, 20).iterdir())) == 2
    assert jaxckpt.load(run)["step"] == 21
    assert "Nothing to delete" in cli("prune", run, "--yes")


def test_rewind_refuses_a_step_that_is_missing_or_damaged(run):
    assert "10, 20, 30" in cli("rewind", run, 15, "--yes", status=2)
    flip_a_bit(step_folder(run, 10))
    cli("rewind", run, 10, "--yes", status=1)
    assert jaxckpt.steps(run) == [10, 20, 30]


def test_only_what_was_shown_is_confirmed(run, monkeypatch):
    def job_saves():
        jaxckpt.save(step_folder(run, 40), state_at(40))

    monkeypatch.setattr("sys.stdin", Person("y\n", job_saves))
    assert "meanwhile" in cli("rewind", run, 10, status=2)
    monkeypatch.setattr("sys.stdin", Person("y\n", lambda: cli("rewind", run, 10, "--yes")))
    assert "meanwhile" in cli("prune", run, "--keep_last", 1, status=2)
    assert (jaxckpt.steps(run), folders(run)) == ([10], [10, 20, 30, 40])


def test_prune_spares_saves_in_flight_and_files_that_are_not_ours(run):
    cli("rewind", run, 20, "--yes")
    crashed = [start_a_save(run, step) for step in (5, 10)]
    in_flight = [start_a_save(run, step) for step in (20, 30, 40)]
    others = [run / "ckpt_5.pickle", step_folder(run, 5) / "notes.txt"]
    for file in others:
        file.write_text("mine")
    result = cli_json("prune", run, "--yes")
    assert [(each["step"], each["reason"]) for each in result["delete"]] == [
        (5, "unfinished"),
        (10, "unfinished"),
        (30, "rewound"),
    ]
    assert result["left_alone"] == [20, 30, 40]
    assert not any(each.exists() for each in crashed) and all(each.exists() for each in in_flight)
    assert {each.name for each in step_folder(run, 30).iterdir()} == {IN_FLIGHT, ITS_MARK}
    cli("prune", run, "--yes", "--unfinished")
    assert folders(run) == [5, 10, 20] and all(each.exists() for each in others)
    assert "2 of 2" in cli("verify", run)


def test_prune_deletes_a_step_that_a_resume_found_damaged(run):
    flip_a_bit(step_folder(run, 30), "manifest.json", 20)
    assert jaxckpt.Checkpointer(run).resume(state_at(0))[1] == 20
    assert "damaged" in cli("prune", run, "--yes")
    assert folders(run) == [10, 20]


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ("", [10, 20, 30, 40, 50, 60]),
        ("--keep_last 2", [20, 50, 60]),
        ("--keep_last 1 --keep_best 0", [60]),
        ("--keep-last 1 --keep_best 2 --keep_every_steps 35", [10, 20, 40, 60]),
    ],
)
def test_prune_deletes_finished_steps_only_by_the_rules_given(tmp_path, flags, kept):
    cli("prune", make_run(tmp_path, range(10, 70, 10)), "--yes", *flags.split())
    assert folders(tmp_path) == jaxckpt.steps(tmp_path) == kept


def test_prune_keeps_the_older_steps_while_the_newest_is_damaged(run):
    flip_a_bit(step_folder(run, 30))
    assert "Nothing was deleted" in cli("prune", run, "--keep_last", 1, "--yes", status=1)
    assert jaxckpt.steps(run) == [10, 20, 30]


def test_prune_does_not_reach_through_a_link(run, tmp_path):
    step_folder(run, 10).rename(tmp_path / "archive")
    step_folder(run, 10).symlink_to(tmp_path / "archive")
    cli("prune", run, "--keep_last", 1, "--keep_best", 0, "--yes")
    assert jaxckpt.steps(run) == [10, 30]


@pytest.mark.parametrize("command", [["rewind", 2], ["prune", "--keep_last", 1]])
def test_another_tools_checkpoints_are_never_touched(tmp_path, command):
    before = contents(shutil.copytree(CORPUS / "flax-msgpack", tmp_path / "old"))
    assert "not a run's folder" in cli(
        command[0], tmp_path / "old", *command[1:], "--yes", status=2
    )
    assert contents(tmp_path / "old") == before
