"""Each folder version_*/ was written by the first code of its format. Never regenerate them."""

import argparse
import fractions
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxckpt
from jaxckpt import cli
from tests.support import assert_same, flip_bit

SAMPLES = [Path(__file__).parent / f"version_{number}" for number in (1, 2, 3)]
VERSION_1, VERSION_2, VERSION_3 = SAMPLES
each_version = pytest.mark.parametrize("samples", SAMPLES, ids=["1", "2", "3"])


def plain_state():
    return {
        "params": {"w": jnp.arange(6.0).reshape(2, 3), "half": jnp.arange(3, dtype="bfloat16")},
        "small": [np.arange(3).astype("int4"), np.arange(3).astype("float8_e4m3fn")],
        "wide": (
            np.array([2**40]),
            np.complex128(1 + 2j),
            np.arange(2, dtype=">f4"),
            np.zeros((0, 2)),
        ),
        "record": np.array([(1, [0.5, 1.5])], [("a", "i2"), ("b", "f8", 2)]),
        "key": jax.random.key(7),
        "weak": jnp.asarray(0.5),
        "scalars": [None, True, 3, 2**100, -0.0, float("inf"), 1j, "é", "\ud800", b"\0"],
        "keys": {1: "int", "1": "text", ("a", 2): "tuple", "a/b": {}},
    }


def sharded_state():
    values = np.arange(32).reshape(8, 4)
    return {
        "f32": values.astype("f4"),
        "bf16": values.astype("bfloat16"),
        "int4": (values % 8).astype("int4"),
    }


@each_version
@pytest.mark.parametrize("name", ["plain", "one-file.safetensors"])
def test_plain_and_one_file_open(samples, name):
    assert_same(jaxckpt.load(samples / name), plain_state())
    assert jaxckpt.load(samples / name, plain_state())["weak"].weak_type
    assert jaxckpt.info(samples / name).metadata == {"note": ("first", 1)}


@each_version
def test_a_run_resumes_and_goes_on(samples, tmp_path):
    run = shutil.copytree(samples / "plain", tmp_path / "run")
    assert jaxckpt.info(run, step="best").metrics == {"loss": 0.25}
    with jaxckpt.Checkpointer(run) as checkpointer:
        state, step = checkpointer.resume(plain_state())
        checkpointer.save(step, state)
        checkpointer.save(step + 1, state)
    assert jaxckpt.steps(run) == [10, 11]


@pytest.mark.parametrize("name", ["sharded", "sharded-constants"])
def test_a_sharded_run_goes_on_and_is_pruned_by_the_rules_that_a_job_gives(tmp_path, name):
    run = shutil.copytree(VERSION_1 / name, tmp_path / "dims[64,64] 5%\\é")
    with jaxckpt.Checkpointer(run, keep=jaxckpt.Keep()) as checkpointer:
        state = checkpointer.restore().state
        checkpointer.save(10, state, metrics={"loss": 1})
        assert checkpointer.restore().metrics["loss"] == 1
        first = jax.tree.leaves(state)[-1]
        first.view("u1").flat[-1] ^= 1
        with pytest.raises(jaxckpt.ConflictError, match="other values"):
            checkpointer.save(10, state)
        checkpointer.save(11, state)
        assert checkpointer.steps() == [10, 11]
        checkpointer.save(12, state)
    assert sorted(path.name for path in run.iterdir()) == ["step_00000011", "step_00000012"]


@pytest.mark.parametrize("harm", ["flip", "cut", "delete"])
def test_no_harm_to_a_sharded_file_gives_wrong_values(tmp_path, harm):
    run = shutil.copytree(VERSION_1 / "sharded", tmp_path / "run")
    caught = 0
    for file in [file for file in run.glob("*/sharded-*/**/*") if file.is_file()]:
        data = file.read_bytes()
        if harm == "flip":
            flip_bit(file, len(data) // 2)
        elif harm == "cut":
            file.write_bytes(data[: len(data) // 2])
        else:
            file.unlink()
        try:
            assert_same(jaxckpt.load(run, step=10, only="state"), sharded_state())
        except jaxckpt.CorruptError as error:
            assert "sharded-" in str(error)
            caught += 1
        file.write_bytes(data)
    assert caught >= 3


@each_version
def test_sharded_opens(samples):
    assert_same(jaxckpt.load(samples / "sharded", only="state"), sharded_state())
    assert [each.tolist() for each in jaxckpt.load(samples / "sharded")["own"]] == [[0, 0], [1, 1]]


def test_a_sharded_step_that_is_far_smaller_than_its_arrays_opens():
    layer = {"bias": np.zeros(768, "f4"), "scale": np.ones(768, "f4")}
    assert_same(
        jaxckpt.load(VERSION_1 / "sharded-constants"), {f"layer{n}": layer for n in range(8)}
    )


def test_an_array_in_several_pieces_opens():
    assert_same(jaxckpt.load(VERSION_1 / "cut"), {"w": np.arange(70, dtype="f4").reshape(7, 10)})


@each_version
def test_pickle_opens_with_its_objects_and_without(samples):
    loaded = jaxckpt.load(samples / "pickle", allow_pickle=True)
    assert loaded["arguments"] == argparse.Namespace(ratio=fractions.Fraction(1, 3))
    assert loaded["partial"]().tolist() == [0, -1, -2]
    assert (type(loaded["struct"]).__name__, loaded["struct"].label) == ("Struct", "static")
    assert_same(jax.tree.leaves(loaded["struct"]), [np.ones(2)])
    assert_same(jaxckpt.load(samples / "pickle")["struct"].value, np.ones(2))


@each_version
def test_every_byte_verifies(samples):
    assert {cli.main(["verify", str(each)]) for each in samples.iterdir()} == {0}


def test_what_two_hosts_shared_opens():
    loaded = jaxckpt.load(VERSION_2 / "shared")
    assert_same(loaded["w"], np.arange(210, dtype="f4").reshape(3, 70))
    assert_same(loaded["b"], np.ones(9, "f4"))
    assert loaded["data"] == [[bytes(20000), ""], [b"\1" * 20000, "é" * 20000]]
