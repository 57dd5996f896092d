"""The runs of Levanter, AXLearn, big_vision and JAX's `pytree_serialization`."""

import base64
import json
import shlex
import shutil
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import export

import jaxckpt
from jaxckpt.tree.stored_types import Opaque
from tests.cli.commands import cli, cli_json, contents
from tests.interop.reading import assert_same
from tests.interop.zarr_runs import (
    axlearn,
    big_vision,
    big_vision_not_kept,
    jax_pytree,
    levanter,
    levanter_ocdbt,
    rows,
    save_pytree,
    state_at,
    write_folders,
)

MARKING = [levanter, levanter_ocdbt, axlearn, big_vision, big_vision_not_kept]
WRITERS = [*MARKING, jax_pytree]


def remove_mark(folder):
    for mark in (folder / "metadata.json", folder / "index", folder.parent / "checkpoint.bv-LAST"):
        mark.unlink(missing_ok=True)


@pytest.mark.parametrize("write", WRITERS)
def test_a_run_is_read_converted_and_never_taken_for_a_new_one(tmp_path, write):
    run = tmp_path / "run"
    older, newest = write(run, 9), write(run, 20)
    (newest / ".DS_Store").write_bytes(b"")
    before = contents(run)
    assert_same(jax.device_get(jaxckpt.load(run)), state_at(20))
    assert_same(jaxckpt.load(run, state_at(0), step=9), state_at(9))
    assert jaxckpt.info(older).step == 9
    copy = shutil.copytree(older, tmp_path / "final")
    assert_same(jaxckpt.load(copy, state_at(0)), state_at(9))
    like = {"table": jax.ShapeDtypeStruct((8, 4), "float32", sharding=rows(2))}
    table = jaxckpt.load(newest, like, only="model", skip="layers")["table"]
    assert table.sharding == rows(2) and (table == state_at(20)["model"]["table"]).all()

    listing = cli_json("ls", run)
    assert ([each["step"] for each in listing["steps"]], listing["unfinished"]) == ([9, 20], [])
    assert cli_json("verify", run)["unfinished"] == []
    assert "model/layers/0/bias" in cli("show", newest, "--json")
    cli("convert", run, tmp_path / "ours", "--to", "jaxckpt", "--all_steps")
    assert jaxckpt.steps(tmp_path / "ours") == [9, 20]
    assert_same(
        tuple(jaxckpt.Checkpointer(tmp_path / "ours").resume(state_at(0))), (state_at(20), 20)
    )

    with jaxckpt.Checkpointer(run) as ours:
        for call in (lambda: ours.resume(state_at(0)), ours.steps, lambda: ours.save(20, {})):
            with pytest.raises(jaxckpt.ConflictError, match=rf"convert \S+{newest.name} \S+020 "):
                call()
    assert contents(run) == before


@pytest.mark.parametrize("write", WRITERS)
def test_a_resume_in_one_checkpoint_gives_a_command_that_works(tmp_path, write):
    folder = write(tmp_path / "run", 3)
    with pytest.raises(jaxckpt.ConflictError) as raised:
        jaxckpt.Checkpointer(folder).resume(state_at(0))
    cli(*shlex.split(str(raised.value).partition("run: jaxckpt ")[2]))
    resumed = jaxckpt.Checkpointer(f"{folder}-jaxckpt").resume(state_at(0))
    assert_same(tuple(resumed), (state_at(3), 3))


@pytest.mark.parametrize("write", MARKING)
def test_an_unfinished_save_is_no_step_and_no_new_run(tmp_path, write):
    unfinished = write(tmp_path, 20)
    remove_mark(unfinished)
    with pytest.raises(jaxckpt.CheckpointError, match="did not finish"):
        jaxckpt.Checkpointer(tmp_path).resume(state_at(0))
    write(tmp_path, 10)
    assert jaxckpt.load(tmp_path)["count"] == 10
    with pytest.raises(jaxckpt.CorruptError, match="did not finish"):
        jaxckpt.load(unfinished)


@pytest.mark.parametrize("write", [levanter, levanter_ocdbt, axlearn, big_vision, jax_pytree])
def test_a_lost_file_never_reads_as_other_values(tmp_path, write):
    step, refused = write(tmp_path, 3), 0
    for file in sorted(path for path in step.rglob("*") if path.is_file()):
        data = file.read_bytes()
        for damage in (lambda: file.write_bytes(data[: len(data) // 2]), file.unlink):  # noqa: B023
            damage()
            try:
                assert_same(jax.device_get(jaxckpt.load(step)), state_at(3))
            except jaxckpt.CorruptError:
                refused += 1
        file.write_bytes(data)
    assert refused >= 6


def test_axlearns_steps_outlive_our_run_in_the_same_folder(tmp_path):
    for step in (1, 3):
        axlearn(tmp_path, step)
    remove_mark(axlearn(tmp_path, 4))
    before = contents(tmp_path)
    cli("convert", tmp_path, tmp_path / "step_00000002", "--to", "jaxckpt", "--step", 1)
    with jaxckpt.Checkpointer(tmp_path, keep=jaxckpt.Keep(last=1)) as ours:
        state, _ = ours.resume(state_at(0))
        for step in (3, 4, 5):
            ours.save(step, state)
    cli("prune", tmp_path, "--unfinished", "--keep_last", 1, "--yes")
    assert contents(tmp_path).items() >= before.items()
    assert cli_json("ls", tmp_path)["unfinished"] == []
    assert cli_json("verify", tmp_path)["unfinished"] == []


def test_axlearns_iterators_need_no_counterpart(tmp_path):
    step = axlearn(tmp_path, 1, [["input_iter", "<class 'grain.DatasetIterator'>"], ["name", "a"]])
    assert isinstance(jaxckpt.load(step)["input_iter"], Opaque)
    assert_same(jaxckpt.load(step, state_at(0) | {"name": ""}), state_at(1) | {"name": "a"})


def test_big_visions_pointer_decides_which_folders_are_steps(tmp_path):
    shutil.rmtree(big_vision(tmp_path, 5, "-tmp") / "count")  # Its deletion was interrupted.
    for step, ending in [(10, "-tmp"), (10, ""), (30, ""), (20, ""), (20, "-tmp")]:
        big_vision(tmp_path, step, ending)
    names = [each["path"].rpartition(".bv-")[2] for each in cli_json("ls", tmp_path)["steps"]]
    assert names == ["000000010", "000000020-tmp"]
    assert jaxckpt.load(tmp_path / "checkpoint.bv")["count"] == 20
    with pytest.raises(jaxckpt.ConflictError, match="step_00000020"):
        jaxckpt.Checkpointer(tmp_path / "checkpoint.bv").resume(state_at(0))


def test_one_downloaded_step_of_big_vision_opens_by_its_path(tmp_path):
    step = big_vision(tmp_path, 5)
    remove_mark(step)
    assert_same(jaxckpt.load(step, state_at(0)), state_at(5))


def test_big_visions_numbered_fields_fit_an_optimizers_state(tmp_path):
    adam = {
        "0": np.array(7, "i4"),
        "1": {"w": np.full(2, 1, "f4")},
        "2": {"w": np.full(2, 2, "f4")},
    }
    big_vision(tmp_path / "run", 7, state={"opt": {"0": adam}})
    cli("convert", tmp_path / "run", tmp_path / "ours", "--to", "jaxckpt")
    for name in ("run", "ours"):
        like = {"opt": optax.adam(0.1).init({"w": jnp.zeros(2)})}
        state = jaxckpt.load(tmp_path / name, like)["opt"][0]
        assert (state.count, state.mu["w"][0], state.nu["w"][0]) == (7, 1, 2)


@jax.tree_util.register_pytree_node_class
class Named:
    def __init__(self, array):
        self.array = array

    def tree_flatten(self):
        return (self.array,), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


def test_levanters_arrays_fit_their_wrappers_and_python_numbers(tmp_path):
    levanter(tmp_path, 4)
    model = {"table": Named(jnp.zeros((8, 4))), "layers": [{"bias": jnp.zeros(3, jnp.bfloat16)}]}
    state = jaxckpt.load(tmp_path, {"model": model, "count": 0})
    assert (state["model"]["table"].array[7, 3], state["count"]) == (35, 4)


class Moments(NamedTuple):
    mean: Any
    variance: Any


def test_jaxs_trees_keep_their_containers_and_field_names(tmp_path):
    export.register_namedtuple_serialization(Moments, serialized_name="tests.Moments")
    one, two = np.ones(2, "f4"), np.full(2, 2, "f4")
    tree = {"a/b": [one, None, (two, {})], "é": Moments(one, two)}
    folder = save_pytree(tree, tmp_path / "a")
    expected = tree | {"é": {"mean": one, "variance": two}}
    assert_same(jax.device_get(jaxckpt.load(folder)), expected)
    assert_same(jaxckpt.load(folder, jax.tree.map(np.zeros_like, tree)), tree)
    assert_same(np.asarray(jaxckpt.load(save_pytree(two, tmp_path / "b"))), two)

    described = json.loads((folder / "pytreedef.json").read_text())
    structure = base64.b64decode(described["__jax_pytreedef_repr"])
    refused = 0
    for at in range(0, len(structure), 3):
        changed = structure[:at] + b"\xff" + structure[at + 1 :]
        described["__jax_pytreedef_repr"] = base64.b64encode(changed).decode()
        (folder / "pytreedef.json").write_text(json.dumps(described))
        try:
            jaxckpt.info(folder)
        except (jaxckpt.CorruptError, jaxckpt.UnsupportedError):
            refused += 1
    assert refused > 20


def test_a_zarr_dataset_in_a_runs_folder_is_no_checkpoint(tmp_path):
    write_folders(tmp_path / "cache/train", {"tokens": jnp.arange(4)})
    (tmp_path / "metadata.json").write_text("{}")
    assert jaxckpt.Checkpointer(tmp_path).resume({"w": 1})[1] == 0
