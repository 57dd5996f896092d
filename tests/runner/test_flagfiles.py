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
