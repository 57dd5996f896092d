import pytest
from absl.app import UsageError

from jaxckpt.runner.flagfiles import expand_flagfiles

FLAGS = ["--dir=my runs/a#1", "--gather", "--config.shape=(1, 2)", "--shift=-1"]
CLEAN = "\n".join(FLAGS) + "\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.strip().encode(),
        ("  # title\n\n// more\n" + CLEAN.replace("\n", "  \n\t")).encode(),
        CLEAN.replace("\n", "  # why --not\n").encode(),
        CLEAN.replace("\n", " \\\n").encode(),
        CLEAN.replace("\n", " ").encode(),
        CLEAN.replace("=", " ").encode(),
        CLEAN.replace("=", " = ").encode(),
        b"""--dir="my runs/a#1"\n--gather\n--config.shape '(1, 2)' # quoted\n--shift=-1""",
    ],
)
def test_a_flag_file_means_the_same_however_it_was_typed_or_saved(tmp_path, content):
    (tmp_path / "flags").write_bytes(content)
    args = ["--first", f"--flagfile={tmp_path}/flags", "--last"]
    assert expand_flagfiles(args) == ["--first", *FLAGS, "--last"]


def test_values_pass_through_as_absl_reads_them(tmp_path):
    lines = ["--empty=", "--name", "on its own line", r"--path=C:\it's\here", "--sum=a=b"]
    (tmp_path / "flags").write_text("\n".join([*lines, '--note="a # b --c"']))
    assert expand_flagfiles(["--flagfile", f"{tmp_path}/flags"]) == [*lines, "--note=a # b --c"]


def test_flag_files_nest_but_not_in_a_circle(tmp_path):
    (tmp_path / "base").write_text("--a=1")
    (tmp_path / "run").write_text(f"--flagfile={tmp_path}/base\n--a=2")
    assert expand_flagfiles([f"--flagfile={tmp_path}/run"]) == ["--a=1", "--a=2"]
    (tmp_path / "base").write_text(f"--flagfile={tmp_path}/run")
    with pytest.raises(UsageError, match="includes itself"):
        expand_flagfiles([f"--flagfile={tmp_path}/run"])


def expand(tmp_path, text):
    (tmp_path / "flags").write_text(text, "utf-8")
    return expand_flagfiles([f"--flagfile={tmp_path}/flags"])


@pytest.mark.parametrize(
    "text",
    [
        "--dir=$SCRATCH/a --n=1",
        "--dir ${SCRATCH}/a\n--n=1",
        '--dir="$SCRATCH/a" --n=1',
        '--dir="$SCRATCH"/a --n=1',
        "--dir=\u201c$SCRATCH/a\u201d --n=1",
        "--dir=\u201e/my disk/a\u201c --n=\u00ab1\u00bb",
        '--dir=\u201c/my disk/a" --n=1',
        "--dir=\u2018/my disk/a\u2019 --n=1",
        "\u2013dir=$SCRATCH/a \u2014n=1",
        "--dir\u00a0$SCRATCH/a\u00a0--n=1",
    ],
)
def test_variables_and_pasted_punctuation_mean_what_they_do_in_a_shell(tmp_path, monkeypatch, text):
    monkeypatch.setenv("SCRATCH", "/my disk")
    assert expand(tmp_path, text) == ["--dir=/my disk/a", "--n=1"]


def test_a_value_on_its_own_line_and_a_lists_item_are_read_like_any_other(tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/disk")
    text = '--dir\n"$SCRATCH/a"  # why\n--config.paths[0]=$SCRATCH --n=1'
    assert expand(tmp_path, text) == ["--dir", "/disk/a", "--config.paths[0]=/disk", "--n=1"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("'$HOME'", "$HOME"),
        (r"\$HOME", "$HOME"),
        ("^a.*b$", "^a.*b$"),
        ("costs $5", "costs $5"),
        ("Ann\u2019s", "Ann\u2019s"),
        ('"a \u201cb\u201d c"', "a \u201cb\u201d c"),
        ("'a','b'", "'a','b'"),
    ],
)
def test_a_dollar_sign_or_a_quote_that_is_meant_stays(tmp_path, typed, meant):
    assert expand(tmp_path, f"--note={typed}") == [f"--note={meant}"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--dir=$UNSET/a", r"\$UNSET, which is not set"),
        ("--dir=$EMPTY/a", r"\$EMPTY, which is not set"),
        ("--dir=runs/$(date)", "needs a shell"),
        ("--dir=runs/`date`", "needs a shell"),
        ("--dir=${UNSET:-runs}", "needs a shell"),
        ('--dir="runs/a', "not closed"),
        ("--dir=\u201cruns/a", "not closed"),
        ("--names=(\u201ca\u201d, \u201cb\u201d)", "curly quotes"),
        ("--dir=runs/a\u200b", "invisible"),
        ("dir=runs/a", "not a flag"),
        ("--password=pa$sword", "uses a variable, which"),
    ],
)
def test_a_line_whose_meaning_is_in_doubt_is_refused_by_number(
    tmp_path, monkeypatch, line, message
):
    monkeypatch.delenv("UNSET", raising=False)
    monkeypatch.setenv("EMPTY", "")
    with pytest.raises(UsageError, match=f"flags, line 3: .*{message}"):
        expand(tmp_path, f"# title\n--n=1\n{line}\n")
