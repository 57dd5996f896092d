import collections
import json
import pickle
import shlex
import shutil
import subprocess
import sys

import dill
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax import nnx, serialization

import jaxckpt
from jaxckpt.cli import main
from tests.cli.commands import CORPUS, cli, cli_json, contents, flip_a_bit, state_at, step_folder
from tests.support import assert_same
from tests.tree.test_objects import train_state

TARGETS = [
    ["out", "--to", "jaxckpt"],
    ["out.safetensors", "--to", "jaxckpt"],
    ["out", "--to", "orbax"],
    ["out.safetensors", "--to", "safetensors"],
    ["out", "--to", "safetensors", "--max_file_size", "400"],
]
each_target = pytest.mark.parametrize("target", TARGETS, ids=" ".join)
Pair = collections.namedtuple("Pair", "w f")


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_safetensors_library_opens_an_export(run):
    output = cli("convert", run, "m.safetensors", "--to", "safetensors", "--step", "best")
    assert "step 20" in output and "uint32 data: rng" in output
    with safetensors.safe_open("m.safetensors", "numpy") as file:
        assert file.metadata() == {"format": "pt", "name": "first"}
        assert file.get_tensor("step") == 20
        assert file.get_tensor("params/dense/bias").dtype == ml_dtypes.bfloat16
        assert file.get_tensor("rng").tolist() == jax.random.key_data(jax.random.key(20)).tolist()
        np.testing.assert_array_equal(
            file.get_tensor("params/dense/kernel"), state_at(20)["params"]["dense"]["kernel"]
        )


def test_orbax_opens_an_export_with_and_without_a_template(run, tmp_path):
    cli("convert", run, "out", "--to", "orbax")
    expected = state_at(30)
    with ocp.StandardCheckpointer() as orbax:
        plain = orbax.restore(tmp_path / "out")
    like = jax.tree.map(jnp.zeros_like, expected["params"])
    cli("convert", run, "params", "--to", "orbax", "--only", "params")
    with ocp.StandardCheckpointer() as orbax:
        params = orbax.restore(tmp_path / "params", like)
    for actual, wanted in ((plain, expected), (params, expected["params"])):
        assert jax.tree.all(jax.tree.map(lambda a, b: bool(np.all(a == b)), actual, wanted))
    assert plain["params"]["dense"]["bias"].dtype == params["dense"]["bias"].dtype == jnp.bfloat16


@each_target
def test_only_skip_rename_step_and_dtype_apply_to_every_format(run, target):
    options = (
        "--step 10 --rename params/dense=model/out --rename opt/0=model/n --only model --dtype fp16"
    )
    cli("convert", run, *target, *options.split(), "--skip", "**/bias")
    leaves = jaxckpt.info(target[0]).leaves
    assert leaves == {"out/kernel": ((3, 4), np.float16), "n": ((1,), np.int32)}
    assert jaxckpt.load(target[0], only="out/kernel")[0].tolist() == [10, 11, 12, 13]


@each_target
@pytest.mark.parametrize(
    "source", ["byol/pretrain.pkl", "orbax-0.5.20", "flax-msgpack", "torch-pth-tar/000010.pth.tar"]
)
def test_other_tools_arrays_come_through_unchanged(source, target):
    cli("convert", CORPUS / source, *target)
    result = cli_json("diff", CORPUS / source, target[0], status=None)
    assert result["leaves"] > 3
    # Arrays only, as safetensors has no Python values.
    assert [each for each in result["differences"] if "[" in (each["a"] or "[")] == []


def test_max_file_size_gives_a_set_with_its_index(tmp_path):
    state = {f"w{n}": np.full(100 + n, n, np.float32) for n in range(10)} | {"huge": np.ones(999)}
    jaxckpt.save("c", state)
    assert "own: huge" in cli(
        "convert", "c", "out", "--to", "safetensors", "--max_file_size", "2kB"
    )
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(each.nbytes for each in state.values())
    assert sorted(set(index["weight_map"].values())) == [
        f"model-0000{n}-of-00004.safetensors" for n in (1, 2, 3, 4)
    ]
    for name, values in state.items():
        file = tmp_path / "out" / index["weight_map"][name]
        np.testing.assert_array_equal(safetensors.numpy.load_file(file)[name], values)
        assert file.stat().st_size <= 2000 or name == "huge"


def test_a_new_export_leaves_no_stale_file_of_the_last(run, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/config.json").write_text("{}")
    for step, size in ((10, None), (20, 300), (30, 300), (10, 1000), (20, None)):
        sharding = ["--max_file_size", size] if size else []
        flags = ["--to", "safetensors", "--step", step, "--overwrite", *sharding]
        output = cli_json("convert", run, "out", *flags)["output"]
        assert {str(each) for each in tmp_path.glob("out/*")} == {
            *output["files"],
            str(tmp_path / "out/config.json"),
        }
        assert jaxckpt.load(output["path"])["step"] == step


@each_target
def test_nothing_is_overwritten_unless_told_nor_by_a_failed_export(run, tmp_path, target):
    cli("convert", run, *target, "--step", 10)
    flip_a_bit(step_folder(run, 30))
    before = contents(tmp_path)
    assert "--overwrite" in cli("convert", run, *target, "--step", 20, status=2)
    assert "step_00000030" in cli("convert", run, *target, "--overwrite", status=1)
    assert contents(tmp_path) == before
    cli("convert", run, *target, "--step", 20, "--overwrite")
    assert jaxckpt.load(target[0])["step"] == 20


@each_target
def test_a_checkpoint_can_be_converted_in_place(run, target):
    cli("convert", run, *target)
    cli("convert", target[0], *target, "--only", "params", "--dtype", "float64", "--overwrite")
    assert jaxckpt.load(target[0], only="dense/kernel")[0].tolist() == [30, 31, 32, 33]


@pytest.mark.parametrize("kind", ["jaxckpt", "orbax"])
def test_overwrite_never_replaces_a_folder_of_other_things(run, tmp_path, kind):
    before = contents(tmp_path)
    assert "new folder" in cli("convert", run, run, "--to", kind, "--overwrite", status=2)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("state", "flags", "message"),
    [
        ({"w": np.float32([1e5])}, "--dtype float16", "w has values that are too large"),
        ({"w": np.float32([1e3])}, "--dtype float8_e4m3fn --to orbax", "too large"),
        ({"w": np.ones(2, ml_dtypes.int4)}, "--to safetensors", "w is int4[2]"),
        ({"w": np.ones(0)}, "--to orbax", "w is float64[0]"),
        ({"a.b": np.ones(1), "a": {"b": np.ones(1)}}, "--to orbax", "mix up a.b, a/b"),
        ({1: np.ones(1), "1": {"b": np.ones(1)}}, "--to orbax", "mix up two keys"),
        ({"w": 1}, "--skip v", "matches nothing"),
        ({"w": 1}, "--skip w", "leaves nothing"),
        ({"params": 1}, "--only param", "Did you mean 'params'"),
        ({"w": 1}, "--rename v=u", "matches nothing"),
        ({"w": 1}, "--to orbax --max_file_size 1GB", "only for --to safetensors"),
    ],
)
def test_what_cannot_be_written_faithfully_is_refused(tmp_path, state, flags, message):
    jaxckpt.save("c", state)
    assert message in cli("convert", "c", "out", *flags.split(), status=2)
    assert [each.name for each in tmp_path.iterdir()] == ["c"]


def test_a_copy_in_our_format_keeps_labels_objects_and_each_hosts_values():
    state = {
        "pair": Pair(np.ones(2), jax.tree_util.Partial(abs)),
        "f": np.ones(3).sum,
        "own": jaxckpt.PerHost(np.arange(2)),
    }
    with jaxckpt.Checkpointer("a", allow_pickle=True) as run:
        run.save(7, state, metrics={"loss": 1.5}, metadata={"note": "x"})
    cli("convert", "a", "b", "--dtype", "float32")
    copy, about = jaxckpt.load("b", allow_pickle=True), jaxckpt.info("b")
    assert (type(copy["pair"]), copy["pair"].w.dtype, copy["f"]()) == (Pair, np.float32, 3)
    assert copy["own"][0].tolist() == [0, 1]
    assert (about.step, about.metrics, about.metadata) == (7, {"loss": 1.5}, {"note": "x"})
    assert "objects are left out" in cli("convert", "a", "c", "--skip", "own")
    assert jaxckpt.load("c", allow_pickle=True)["pair"].w.tolist() == [1, 1]


def resume_as_the_error_says(folder, like):
    with pytest.raises(jaxckpt.ConflictError) as caught:
        jaxckpt.Checkpointer(folder).resume(like)
    cli(*shlex.split(str(caught.value).partition("run: jaxckpt ")[2]))
    with jaxckpt.Checkpointer(folder) as run:
        state, step = run.resume(like)
        run.save(step, state, metrics={"again": 1})  # As a loop that was already at its end does.
        assert run.restore(like).metrics == {"again": 1} and not run.cost.saves
        run.save(step + 1, state)
    assert jaxckpt.steps(folder) == [step, step + 1]
    return state, step


def test_the_command_that_a_checkpointer_names_resumes_an_orbax_run_of_nnx(tmp_path):
    trained, fresh = (nnx.Linear(2, 3, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    with ocp.CheckpointManager(tmp_path / "my run") as manager:
        manager.save(10, args=ocp.args.StandardSave(nnx.state(trained)))
    _, step = resume_as_the_error_says(tmp_path / "my run", fresh)
    assert step == 10
    np.testing.assert_array_equal(fresh.kernel[...], trained.kernel[...])


@pytest.mark.parametrize("dumps", [dill.dumps, serialization.to_bytes])
def test_a_converted_train_state_resumes_into_a_trained_template(tmp_path, dumps):
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "checkpoint_7").write_bytes(dumps(train_state(0).replace(step=7)))
    like = train_state(1).replace(step=jnp.int32(0))
    state, step = resume_as_the_error_says(tmp_path / "old", like)
    assert step == state.step == 7
    assert_same(state.params, train_state(0).params)


def test_a_converted_pickle_resumes_without_its_static_fields(tmp_path):
    folder = shutil.copytree(CORPUS / "stylegan2-jax0.3.15", tmp_path / "old")
    folder.chmod(0o755)
    like = jaxckpt.load(folder, skip=["*/tx", "*/apply_*", "**/growth_*", "**/backoff_factor"])
    state, step = resume_as_the_error_says(folder, like)
    assert step == state["step"] == 10


def test_code_in_a_source_never_runs(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / "old.pkl").write_bytes(pickle.dumps({"w": np.ones(2), "trap": Trap()}))
    cli("convert", "old.pkl", "new")
    assert jaxckpt.load("new", allow_pickle=True)["w"].tolist() == [1, 1]
    assert not (tmp_path / "ran").exists()


@pytest.mark.ci
def test_pytorch_opens_an_export_of_its_own_weights():
    import safetensors.torch
    import torch

    source = CORPUS / "torch-pth-tar/best.pth.tar"
    cli("convert", source, "m.safetensors", "--only", "model")
    ours, theirs = safetensors.torch.load_file("m.safetensors"), torch.load(source)["model"]
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)


_PEAKS = """
import sys
import orbax.checkpoint
from jaxckpt.cli import main

def peak_mib():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10

start = peak_mib()
for flags in sys.argv[1:]:
    assert main(["convert", "large", *flags.split()]) == 0
    print(peak_mib() - start, file=sys.stderr)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_an_export_holds_only_a_few_leaves_in_memory(tmp_path):
    leaf = np.ones(4 << 20, np.float32)
    jaxckpt.save("large", {f"w{n}": leaf for n in range(40)})
    exports = ["a --max_file_size 200MB --dtype bfloat16", "b.safetensors", "c --to orbax"]
    done = subprocess.run([sys.executable, "-c", _PEAKS, *exports], capture_output=True, text=True)
    shutil.rmtree(tmp_path)
    assert done.returncode == 0, done.stderr
    assert int(done.stderr.split()[-1]) < 320  # of 640 MiB


@pytest.mark.parametrize("writer", ["msgpack", "dill"])
def test_orbax_restores_a_converted_train_state_into_its_class(tmp_path, writer):
    state = train_state(0)
    (tmp_path / "old").write_bytes(
        (dill.dumps if writer == "dill" else serialization.to_bytes)(state)
    )
    assert main(["convert", str(tmp_path / "old"), str(tmp_path / "new"), "--to", "orbax"]) == 0
    restored = ocp.StandardCheckpointer().restore(tmp_path / "new", train_state(1))
    assert_same(jax.tree.leaves(restored), jax.tree.leaves(state))


def test_slips_in_the_arguments_are_named(tmp_path, capsys):
    jaxckpt.save(tmp_path / "a.pkl.run/step_00000009", np.ones(1))
    assert main(["show", "x", "--step", "abc", "--json"]) == 2
    assert "abc" in json.loads(capsys.readouterr().out)["error"]
    assert main(["convert", str(tmp_path / "a.pkl.run"), str(tmp_path / "out.npz")]) == 2
    assert not (tmp_path / "out.npz").exists()
    main(["show", str(tmp_path / "a.pkl")])
    assert "a.pkl.run holds" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "inside"),
    [
        ("convert run x.safetensors/", "model.safetensors"),
        ("convert run x.safetensors/ --to jaxckpt", "manifest.json"),
        ("convert run x.safetensors/ --all_steps", "step_00000030"),
        ("convert run x.pt/", "manifest.json"),
        ("average run -o x/ --to safetensors", "model.safetensors"),
    ],
)
def test_a_trailing_slash_means_a_folder(run, tmp_path, monkeypatch, command, inside):
    monkeypatch.chdir(tmp_path)
    (target,) = [each for each in command.split() if each.endswith("/")]
    cli(*command.split())
    assert (tmp_path / target / inside).exists()
    assert "params/dense/kernel" in cli("show", target)


@pytest.mark.parametrize("to", ["safetensors", "jaxckpt"])
def test_a_trailing_slash_means_a_folder_in_python_and_never_replaces_a_file(tmp_path, to):
    jaxckpt.export(f"{tmp_path}/x.safetensors/", {"w": np.ones(1)}, to=to)
    assert (tmp_path / "x.safetensors").is_dir()
    assert jaxckpt.load(tmp_path / "x.safetensors") == {"w": 1}
    jaxckpt.export(tmp_path / "y.safetensors", {"w": np.ones(1)}, to=to)
    with pytest.raises(jaxckpt.ConflictError, match="is a file"):
        jaxckpt.export(f"{tmp_path}/y.safetensors/", {"w": np.ones(1)}, to=to, overwrite=True)
