import itertools
import pickle
import random
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxckpt
from jaxckpt.errors import CorruptError, NotFoundError, UnsupportedError
from jaxckpt.interop import torch_chunks
from tests.cli.commands import cli
from tests.interop.reading import LFS, SAMPLES, assert_same, opened, read

WRITTEN = SAMPLES / "torch-distributed"
CUBE = np.arange(5 * 7 * 3, dtype="f4").reshape(5, 7, 3)
MODEL = {
    "rows.weight": CUBE,
    "columns.weight": CUBE.astype(jnp.bfloat16),
    "blocks": CUBE.astype("i8"),
    "copies": CUBE[0],
    "short": CUBE[0, :1],
}
STATE = {
    "model": MODEL,
    "optimizer": {
        "state": {"0": {"step": np.array(3, "f4")}},
        "groups": [{"betas": (0.5, 0.25), "params": [0, 1]}, {"name": None}],
    },
    "history": [[CUBE[0].T, "a"], None, np.zeros((0, 2), "f4")],
    "pair": (np.array([True]), 2),
    "step": 20,
}


@pytest.fixture
def step(tmp_path):
    return shutil.copytree(WRITTEN / "step_20", tmp_path / "step_20")


def check(folder, ranks):
    assert_same(read(folder / "step_20"), STATE)
    assert_same(read(folder / "apart"), {"model": MODEL, **{f"seed{n}": n for n in range(ranks)}})


@pytest.mark.parametrize("is_small", [True, False])
def test_the_state_comes_back_whole_and_nested_as_it_was_saved(monkeypatch, is_small):
    if not is_small:
        monkeypatch.setattr(torch_chunks, "_WORTH_SEVERAL_READS", 0)
    check(WRITTEN, 3)


@pytest.mark.ci
def test_what_four_ranks_of_pytorch_write_on_a_mesh_of_two_axes_opens(tmp_path):
    script = SAMPLES / "write_torch_distributed.py"
    subprocess.run([sys.executable, script, tmp_path / "a", "4"], check=True, timeout=300)
    check(tmp_path / "a", 4)


def test_it_is_a_step_of_a_run(tmp_path, step):
    (tmp_path / "step_10.pkl").write_bytes(pickle.dumps({"step": 10}))
    (step / "trainer_3.pt").write_bytes((SAMPLES / "torch/zip.pt").read_bytes())
    assert_same(jaxckpt.load(tmp_path), STATE)
    assert jaxckpt.load(tmp_path, step=10) == {"step": 10}
    assert jaxckpt.Checkpointer(tmp_path, read_only=True).resume(0, only="step") == (20, 20)
    cli("convert", tmp_path, tmp_path / "ours", "--to", "jaxckpt")
    assert_same(jaxckpt.load(tmp_path / "ours"), STATE)


def test_it_goes_onto_a_mesh_that_cuts_it_otherwise(step):
    sharding = NamedSharding(Mesh(jax.devices()[:3], "x"), PartitionSpec(None, None, "x"))
    like = jax.ShapeDtypeStruct(CUBE.shape, CUBE.dtype, sharding=sharding)
    loaded = jaxckpt.load(step, like, only="model/rows.weight")
    assert loaded.sharding == sharding
    assert_same(np.asarray(loaded), CUBE)


def test_a_part_reads_and_checks_only_the_chunks_under_it(step):
    data = bytearray((step / "__2_0.distcp").read_bytes())
    data[data.index(CUBE[4].tobytes()) + 5] ^= 1
    (step / "__2_0.distcp").write_bytes(data)
    rows = jaxckpt.load(step, arrays="lazy")["model"]["rows.weight"]
    assert_same(np.asarray(rows[1:4, 2:]), CUBE[1:4, 2:])
    with pytest.raises(CorruptError, match="checksum"):
        np.asarray(rows[4])


def test_a_lazy_array_raises_once_any_rank_has_written_again(step):
    rows = jaxckpt.load(step, arrays="lazy")["model"]["rows.weight"]
    shutil.copy(step / "__1_0.distcp", step / "new").rename(step / "__1_0.distcp")
    with pytest.raises(NotFoundError, match="replaced"):
        np.asarray(rows)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("__1_0.distcp", None, "__1_0.distcp is missing"),
        ("__1_0.distcp", lambda data: data[:-1], "__1_0.distcp is cut off"),
        ("__1_0.distcp", lambda data: LFS, "__1_0.distcp is a Git LFS pointer"),
        ("__1_0.distcp", lambda data: bytes(len(data)), "__1_0.distcp has no value"),
        (".metadata", lambda data: data[:2000], "cut off"),
        (".metadata", lambda data: LFS, ".metadata is a Git LFS pointer"),
        (".metadata", lambda data: data.replace(b"__1_0", b"../_0"), "not inside"),
        (".metadata", lambda data: data.replace(b"K\x02K\x07K\x03", b"K\x01K\x07K\x03"), "gap"),
        (".metadata", lambda data: data.replace(b"int64", b"int16"), "does not hold the part"),
    ],
)
def test_damage_is_named_and_a_run_falls_back(tmp_path, step, name, change, message):
    data = (step / name).read_bytes()
    (step / name).write_bytes(change(data)) if change else (step / name).unlink()
    with pytest.raises(CorruptError, match=message):
        jaxckpt.load(step)
    (tmp_path / "step_10.pkl").write_bytes(pickle.dumps({"step": 10}))
    assert jaxckpt.Checkpointer(tmp_path, read_only=True).restore().state == {"step": 10}


def test_the_file_of_one_rank_is_not_taken_for_its_last_tensor(step):
    with pytest.raises(UnsupportedError, match="Give the folder"):
        jaxckpt.load(step / "__0_0.distcp")


def test_a_save_that_did_not_finish_says_so(tmp_path, step):
    (step / ".metadata").rename(step / ".metadata.tmp")
    with pytest.raises(CorruptError, match=r"without its \.metadata"):
        jaxckpt.load(step)
    with pytest.raises(UnsupportedError, match=r"without its \.metadata"):
        jaxckpt.load(tmp_path)


@pytest.mark.parametrize(
    ("lost", "message"), [("__1.metadata", r"__1\.metadata is missing"), ("__2*", "gap")]
)
def test_ranks_that_saved_apart_must_all_be_there(tmp_path, lost, message):
    shutil.copytree(WRITTEN / "apart", tmp_path / "a", ignore=shutil.ignore_patterns(lost))
    with pytest.raises(CorruptError, match=message):
        opened(tmp_path / "a")


def test_the_code_in_its_metadata_never_runs(tmp_path, step):
    (step / ".metadata").write_bytes(f"cos\nmkdir\n(V{tmp_path / 'ran'}\ntR.".encode())
    with pytest.raises(CorruptError, match="not a list of values"):
        jaxckpt.load(step, allow_pickle=True)
    assert not (tmp_path / "ran").exists()


def test_only_boxes_that_hold_each_item_once_fill_an_array():
    draw, filled = random.Random(0), 0
    ranges = list(itertools.combinations(range(4), 2))
    for _ in range(5000):
        parts = [(draw.choice(ranges), draw.choice(ranges)) for _ in range(draw.randint(1, 3))]
        counts = np.zeros((3, 3))
        for rows, columns in parts:
            counts[slice(*rows), slice(*columns)] += 1
        fills = (counts[:, :2] == 1).all() and not counts[:, 2].any()
        assert torch_chunks.fills_exactly(parts, (3, 2)) == fills
        filled += fills
    assert filled > 20
