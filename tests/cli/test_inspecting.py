"""`ls`, `show`, `verify` and `diff`."""

import math
import shutil

import ml_dtypes
import numpy as np
import pytest

import jaxckpt
from tests.cli.commands import CORPUS, cli, cli_json, flip_a_bit, step_folder


def rows(output):
    return [line.split() for line in output.splitlines()]


def test_ls_gives_steps_ages_sizes_metrics_and_the_best(run):
    header, *steps = rows(cli("ls", run))
    assert header == ["step", "age", "size", "loss"]
    assert [[row[0], row[4], *row[5:]] for row in steps] == [
        ["10", "kB", "10.5"],
        ["20", "kB", "0.5", "best"],
        ["30", "kB", "10.5"],
    ]
    listed = cli_json("ls", run)["steps"][1]
    assert listed["bytes"] == sum(file.stat().st_size for file in step_folder(run, 20).iterdir())
    assert listed["saved_at"] == jaxckpt.info(run, step=20).saved_at
    assert (listed["step"], listed["best"], listed["metrics"]) == (20, True, {"loss": 0.5})


def test_ls_on_a_folder_of_runs_lists_them_beside_its_checkpoints(run, tmp_path):
    shutil.copytree(CORPUS / "orbax-new", tmp_path / "old")
    (tmp_path / "notes").mkdir()
    header, old, ours = rows(cli("ls", tmp_path))
    assert header[:3] == ["run", "steps", "newest"]
    assert (old[:3], old[-1]) == (["old", "2", "10"], "orbax")
    assert ours[:3] == ["run", "3", "30"] and "10.5" in ours
    jaxckpt.export(tmp_path / "model.safetensors", {"params": np.ones(2)})
    flip_a_bit(step_folder(run, 30), "manifest.json", 100)
    listed = cli_json("ls", tmp_path, status=1)
    assert [(each["steps"], each["newest"]["status"]) for each in listed["runs"]] == [
        ([2, 10], "ok"),
        ([10, 20, 30], "damaged"),
    ]
    assert [each["format"] for each in listed["steps"]] == ["safetensors"]


def test_ls_shows_a_damaged_manifest_and_a_missing_one(run):
    flip_a_bit(step_folder(run, 20), "manifest.json", 100)
    (step_folder(run, 30) / "manifest.json").unlink()
    listed = cli_json("ls", run, status=1)
    assert [(each["step"], each["status"]) for each in listed["steps"]] == [
        (10, "ok"),
        (20, "damaged"),
    ]
    assert (listed["unfinished"], listed["without_manifest"]) == ([], [30])


@pytest.mark.parametrize(
    ("folder", "steps"),
    [("deepspeed", [4, 12, 44]), ("orbax-new", [2, 10]), ("torch-pth-tar", [10, 20, None])],
)
def test_ls_and_verify_cover_every_checkpoint_of_another_tool(folder, steps):
    assert [each["step"] for each in cli_json("ls", CORPUS / folder)["steps"]] == steps
    assert [each["step"] for each in cli_json("verify", CORPUS / folder)["checkpoints"]] == steps
    assert "no checksums" in cli("verify", CORPUS / folder)


def test_show_gives_shapes_dtypes_sizes_and_values(run):
    output = cli("show", run, "--step", "best")
    assert "step_00000020 (jaxckpt, step 20)" in output and "loss=0.5" in output
    assert ["params/dense/kernel", "[3,4]", "float32", "48", "B"] in rows(output)
    assert ["rng", "[]", "key<fry>", "8", "B"] in rows(output)
    assert ["name", "str", "'first'"] in rows(output)
    shown = cli_json("show", run, "--only", "params", "--skip", "**/kernel")
    assert shown["leaves"] == [
        {"name": "params/dense/bias", "shape": [4], "dtype": "bfloat16", "bytes": 8}
    ]


def test_show_reads_no_array_unless_asked_for_stats(run):
    flip_a_bit(step_folder(run, 30))
    assert "step 30" in cli("show", run)
    assert "--step" in cli("show", run, "--stats", status=1)


def test_stats_give_the_finite_range_and_count_the_rest(tmp_path):
    state = {
        "mixed": np.array([np.nan, -2, np.inf, 3, np.nan], ml_dtypes.bfloat16),
        "all_nan": np.full(3, np.nan, np.float32),
        "large": np.array([2**64 - 1, 2**63], np.uint64),
        "int4": np.array([-8, 7], ml_dtypes.int4),
        "complex": np.complex64([3 + 4j]),
        "empty": np.zeros((0, 2)),
        "loss": math.nan,
        "text": np.array(["a"]),
    }
    jaxckpt.save(tmp_path / "c", state)
    leaves = cli_json("show", tmp_path / "c", "--stats")["leaves"]
    assert {
        each["name"]: [each.get(k) for k in ("min", "max", "nan", "inf")] for each in leaves
    } == {
        "mixed": [-2, 3, 2, 1],
        "all_nan": [None, None, 3, 0],
        "large": [2**63, 2**64 - 1, 0, 0],
        "int4": [-8, 7, 0, 0],
        "complex": [5, 5, 0, 0],
        "empty": [None, None, 0, 0],
        "loss": [None, None, 1, 0],
        "text": [None] * 4,
    }
    assert "6 NaN, 1 infinite" in cli("show", tmp_path / "c", "--stats")


@pytest.mark.parametrize(
    ("pattern", "at"), [("arrays-*", -1), ("arrays-*", 2000), ("manifest.json", 90)]
)
@pytest.mark.parametrize("step", [10, 30])
def test_verify_finds_damage_in_any_step(run, step, pattern, at):
    assert "3 of 3 checkpoints sound" in cli("verify", run)
    flip_a_bit(step_folder(run, step), pattern, at)
    results = cli_json("verify", run, status=1)["checkpoints"]
    assert [each["step"] for each in results if each["status"] != "ok"] == [step]
    cli("verify", step_folder(run, step), status=1)
    cli("verify", run, "--step", step, status=1)
    cli("verify", run, "--step", 20)


def test_verify_checks_pickled_objects_too(tmp_path):
    jaxckpt.save(tmp_path, {"f": abs}, allow_pickle=True)
    cli("verify", tmp_path)
    flip_a_bit(tmp_path, "objects-*")
    assert "checksum" in cli("verify", tmp_path, status=1)


def test_verify_checks_the_header_of_one_file(tmp_path):
    file = tmp_path / "c.safetensors"
    jaxckpt.save(file, {"kernel": np.ones(3)})
    cli("verify", file)
    flip_a_bit(tmp_path, file.name, file.read_bytes().rindex(b"kernel"))
    cli("verify", file, status=1)


def test_verify_finds_another_tools_file_cut_off(tmp_path):
    folder = shutil.copytree(CORPUS / "stylegan2-jax0.3.15", tmp_path / "old")
    file = folder / "ckpt_2.pickle"
    file.chmod(0o644)
    file.write_bytes(file.read_bytes()[:5000])
    output = cli("verify", folder, status=1)
    assert "cut off" in output and "1 of 2" in output


def test_diff_of_equal_checkpoints_exits_0(run):
    assert "No difference in 6 leaves" in cli("diff", run, step_folder(run, 30))
    cli("diff", run, run, "--step_a", 10, "--only", "params/dense/bias")
    cli("diff", run, run, "--step-a", 10, "--only", "params", "--atol", 20)
    cli("diff", run, run, "--step_a", 10, "--only", "params", "--atol", 19.9, status=1)


def test_diff_gives_structure_and_the_largest_difference_of_each_leaf(tmp_path):
    f32, low, high = np.float32, -(2**63), 2**63 - 1
    pairs = {
        "values": (f32([1, 2, 3]), f32([1, 2.5, 1]), ["values", 2, 2]),
        "shape": (f32([1]), f32([1, 1]), ["shape", None, None]),
        "dtype": (f32([1.25]), np.float16([1]), ["dtype", 0.25, 1]),
        "type": (1, np.int32(1), ["type", None, None]),
        "became_nan": (f32([1, 1]), f32([np.nan, 1]), ["values", "Infinity", 1]),
        "extremes": (np.int64([low]), np.int64([high]), ["values", 2**64 - 1, 1]),
        "near": (np.int64([high - 1]), np.int64([high]), ["values", 1, 1]),
        "unsigned": (np.uint8([1]), np.uint8([3]), ["values", 2, 1]),
        "rate": (0.5, 0.25, ["values", 0.25, 1]),
        "text": ("a", "b", ["values", None, 1]),
        "texts": (np.array(["a", "b"]), np.array(["a", "c"]), ["values", None, 1]),
        "gone": (1, None, ["only_in_a", None, None]),
        "new": (None, f32([1]), ["only_in_b", None, None]),
        "same": (f32([np.nan, np.inf]), f32([np.nan, np.inf]), None),
        "same_nan": (math.nan, math.nan, None),
    }
    for side in (0, 1):
        jaxckpt.save(tmp_path / str(side), {name: each[side] for name, each in pairs.items()})
    found = cli_json("diff", tmp_path / "0", tmp_path / "1", status=1)["differences"]
    assert {
        each["name"]: [each["kind"], each["largest_difference"], each["values_differing"]]
        for each in found
    } == {name: each[2] for name, each in pairs.items() if each[2]}
    assert "Differences in 13 of 15 leaves" in cli("diff", tmp_path / "0", tmp_path / "1", status=1)


def test_large_arrays_are_read_in_parts_with_the_same_results(tmp_path):
    values = np.arange(3 * 3_000_001, dtype=np.float32).reshape(3, -1)
    jaxckpt.save(tmp_path / "a", {"w": values})
    for copy in ("copy", "copy.safetensors"):
        cli("convert", tmp_path / "a", tmp_path / copy)
        np.testing.assert_array_equal(jaxckpt.load(tmp_path / copy)["w"], values)
    values[2, -1] = -1
    jaxckpt.save(tmp_path / "b", {"w": values})
    for copy in ("copy", "copy.safetensors"):
        (found,) = cli_json("diff", tmp_path / copy, tmp_path / "b", status=1)["differences"]
        assert (found["largest_difference"], found["values_differing"]) == (values.size, 1)
    (leaf,) = cli_json("show", tmp_path / "b", "--stats")["leaves"]
    assert (leaf["min"], leaf["max"]) == (-1, values.size - 2)
