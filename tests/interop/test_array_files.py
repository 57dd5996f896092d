"""safetensors, .npz, .npy and Flax msgpack."""

import json
import pickle

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import tensorstore
from flax import serialization
from safetensors import safe_open
from safetensors.numpy import save_file

import jaxckpt
from jaxckpt.arrays.lazy import Request
from jaxckpt.arrays.lazy import read as read_lazily
from jaxckpt.errors import CorruptError
from jaxckpt.interop.files import read_source
from jaxckpt.interop.spans import MemorySource
from jaxckpt.storage import locate
from tests.interop.examples import GRID, UNCHANGED
from tests.interop.reading import SAMPLES, assert_same, opened, read, read_bytes

PLAIN = {
    **{code: np.arange(3).astype(code) for code in ["?", "i1", "u2", "i8", "f2", "f8", "c8"]},
    "a/b.c": GRID,
    "half": GRID.astype(jnp.bfloat16),
    "empty": GRID[:0],
    "scalar": np.array(2.0),
}


def test_safetensors_open_with_their_metadata(tmp_path):
    arrays = {**PLAIN, "fp8": GRID.astype(jnp.float8_e4m3fn)}
    save_file(arrays, tmp_path / "a", metadata={"format": "flax"})
    assert_same(read(tmp_path / "a"), arrays)
    with opened(tmp_path / "a") as checkpoint:
        assert (checkpoint.format_name, checkpoint.metadata) == ("safetensors", {"format": "flax"})


@pytest.mark.parametrize("code", ["F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F8_E8M0"])
def test_every_8_bit_float_of_safetensors_goes_in_and_out(tmp_path, code):
    name = {"F8_E4M3": "e4m3fn", "F8_E8M0": "e8m0fnu"}.get(code, code[3:].lower())
    if not hasattr(ml_dtypes, f"float8_{name}"):
        pytest.skip("This ml_dtypes lacks it.")
    values = np.arange(256, dtype="u1").view(getattr(ml_dtypes, f"float8_{name}"))
    jaxckpt.export(tmp_path / "a.safetensors", {"w": values})
    with safe_open(tmp_path / "a.safetensors", "numpy") as file:
        assert file.get_slice("w").get_dtype() == code
    assert_same(jaxckpt.load(tmp_path / "a.safetensors"), {"w": values})
    jaxckpt.save(tmp_path / "ours", {"w": values})
    assert_same(jaxckpt.load(tmp_path / "ours"), {"w": values})


@pytest.fixture
def sharded(tmp_path):
    files = {name: f"model-0000{n}-of-00002.safetensors" for n, name in enumerate("ab", 1)}
    for name, file in files.items():
        save_file({name: GRID + ord(name)}, tmp_path / file)
    (tmp_path / "config.json").write_text("{}")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": files}, indent=2))
    return index


def test_a_sharded_set_opens_by_its_folder_or_its_index(sharded):
    sharded.write_bytes(b"\xef\xbb\xbf" + sharded.read_bytes().replace(b"\n", b"\r\n"))
    for path in (sharded, sharded.parent):
        assert_same(read(path), {"a": GRID + 97, "b": GRID + 98})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("model-00002", "gone", "gone-of-00002.safetensors is missing"),
        ('"b"', '"c"', "does not hold 'c'"),
        ("model-00002", "../model-00002", "not inside its folder"),
        ("model-00002", "/model-00002", "not inside its folder"),
        ("model-00002-of-00002.safetensors", "model.safetensors.index.json", "text"),
    ],
)
def test_an_index_that_does_not_fit_its_files_is_refused(sharded, old, new, message):
    sharded.write_text(sharded.read_text().replace(old, new))
    with pytest.raises(Exception, match=message) as caught:
        read(sharded.parent)
    assert caught.type.__module__ == "jaxckpt.errors"


@pytest.mark.parametrize("stale", ["index and shards", "index", "shards", "index of PyTorch"])
@pytest.mark.parametrize("name", ["model", "checkpoint-5"])
def test_a_model_in_one_file_wins_over_a_stale_set(sharded, stale, name):
    folder = sharded.parent / name
    folder.mkdir()
    for file in sharded.parent.glob("model[-.]*"):
        if ("index" if file == sharded else "shards") in stale:
            file.rename(folder / file.name)
    if stale == "index of PyTorch":
        (folder / sharded.name).rename(folder / "pytorch_model.bin.index.json")
    save_file({"a": GRID}, folder / "model.safetensors")
    assert_same(jaxckpt.load(folder), {"a": GRID})


def test_an_index_that_lists_the_one_file_among_others_is_not_stale(sharded):
    first = "model-00001-of-00002.safetensors"
    (sharded.parent / first).rename(sharded.parent / "model.safetensors")
    sharded.write_text(sharded.read_text().replace(first, "model.safetensors"))
    assert_same(jaxckpt.load(sharded.parent), {"a": GRID + 97, "b": GRID + 98})


def test_what_an_index_omits_is_read_from_the_shards(sharded):
    first, second = (sharded.parent / f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
    save_file({"a": GRID, "c": GRID + 2}, first)
    save_file({"a": GRID * 0, "b": GRID + 1}, second)
    sharded.write_text(json.dumps({"weight_map": {"a": first.name}}))
    assert_same(jaxckpt.load(sharded.parent), {"a": GRID, "b": GRID + 1, "c": GRID + 2})
    save_file({"c": GRID}, second)
    with pytest.raises(CorruptError, match="omits 'c'"):
        jaxckpt.load(sharded.parent)


def test_shards_without_their_index_are_not_taken_for_steps(sharded):
    sharded.unlink()
    with pytest.raises(CorruptError, match="index"):
        read(sharded.parent)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_files_open(tmp_path, save):
    arrays = {**PLAIN, "fortran": GRID.T, "text": np.array(["ab"]), "records": UNCHANGED["records"]}
    arrays |= {"large": np.zeros(3_000_000, "f4"), "time": np.arange(2).astype("M8[s]")}
    save(tmp_path / "a.npz", **arrays, swapped=GRID.astype(">f4"), tree={"w": GRID})
    assert_same(read(tmp_path / "a.npz"), {**arrays, "swapped": GRID, "tree": {"w": GRID}})


def test_npy_files_open(tmp_path):
    for value in (GRID, {"w": GRID}):
        np.save(tmp_path / "a.npy", value)
        assert_same(read(tmp_path / "a.npy"), value)
    kernel = np.arange(6, dtype="f4").reshape(2, 3)
    assert_same(read(SAMPLES / "jax0.4.35/leaves.eqx"), [np.zeros(3, jnp.bfloat16), kernel])


@pytest.mark.parametrize("chunk_size", [2**30, 20])
def test_msgpack_opens_with_or_without_chunks(tmp_path, monkeypatch, chunk_size):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", chunk_size)
    numbers = [0, -1, -200, 300, 2**40, -(2**40), 0.5, 1j, None, True, np.float16(2)]
    tree = {**PLAIN, "other": [*numbers, "é" * 300, b"\xff", {}, list(range(70_000))]}
    assert_same(read_bytes(tmp_path, serialization.msgpack_serialize(tree)), tree)
    assert_same(read_bytes(tmp_path, serialization.msgpack_serialize(GRID)), GRID)


def test_msgpack_finds_the_arrays_that_flax_kept_beside_it(tmp_path):
    spec = {"driver": "zarr", "kvstore": f"file://{tmp_path}/checkpoint_1_gda/a/w/"}
    tensorstore.open(spec, create=True, dtype="float32", shape=GRID.shape).result()[...] = GRID
    data = serialization.msgpack_serialize({"a": {"w": "//GDAPlaceholder:a/w"}, "b": GRID})
    assert_same(read_bytes(tmp_path, data, "checkpoint_1"), {"a": {"w": GRID}, "b": GRID})


class Counting(MemorySource):
    count = 0

    def read_into(self, offset, buffer):
        self.count += len(buffer)
        super().read_into(offset, buffer)


WRITERS = {
    "safetensors": lambda tree, path: save_file(tree, path),
    "npz": lambda tree, path: np.savez(path, **tree),
    "msgpack": lambda tree, path: path.write_bytes(serialization.msgpack_serialize(tree)),
    **{
        f"pickle {n}": lambda tree, path, n=n: path.write_bytes(pickle.dumps(tree, n))
        for n in (2, 4, 5)
    },
}


@pytest.mark.parametrize("kind", WRITERS)
def test_only_the_arrays_that_are_asked_for_are_read(tmp_path, kind):
    tree = {name: np.full(4_000_000, 7, "u1") for name in "abcd"}
    WRITERS[kind](tree, tmp_path / "a.npz")
    source = Counting(locate(tmp_path), (tmp_path / "a.npz").read_bytes())
    checkpoint = read_source(source)
    assert source.count < 1_000_000
    assert_same(dict(read_lazily([Request(checkpoint.tree["c"])])), {0: tree["c"]})
    assert source.count < 5_000_000
