"""Generators, enums, paths, memory maps, keys from a callback, and sown values."""

import dataclasses
import enum
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental import io_callback

import jaxckpt
from jaxckpt import Checkpointer, CorruptError, MismatchError
from tests.support import array_file, assert_same, flip_bit


@pytest.mark.parametrize("bits", [np.random.PCG64, np.random.MT19937, np.random.Philox])
def test_a_generator_spawns_the_same_children_after_a_load(tmp_path, bits):
    saved = {"rng": np.random.Generator(bits()), "seeds": np.random.SeedSequence([1, 2])}
    for each in saved.values():
        each.spawn(3)
    saved["rng"].random()
    jaxckpt.save(tmp_path, saved)
    like = {"rng": np.random.Generator(bits(0)), "seeds": np.random.SeedSequence()}
    loaded = jaxckpt.load(tmp_path, like)

    def draws(state):
        child, seeds = state["rng"].spawn(1)[0], state["seeds"].spawn(1)[0]
        return state["rng"].random(), child.random(), seeds.generate_state(2).tolist()

    assert loaded["rng"] is like["rng"] and draws(loaded) == draws(saved)


def test_a_generator_that_was_saved_without_its_seeds_resumes_and_saves_again(tmp_path):
    saved = np.random.default_rng(1)
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {"rng": saved.bit_generator.state})
    with Checkpointer(tmp_path) as ckpt:
        state, _ = ckpt.resume({"rng": np.random.default_rng(2)})
        ckpt.save(1, state)
    assert state["rng"].random() == saved.random()


class Schedule(enum.Enum):
    FLAT = "flat"
    COSINE = "cosine"


class Level(enum.IntEnum):
    LOW = 0
    HIGH = 1


class Parts(enum.Flag):
    BODY = 1
    HEAD = 2


@dataclasses.dataclass
class Config:
    schedule: Schedule = Schedule.FLAT
    level: Level = Level.LOW
    parts: Parts = Parts.BODY
    data: pathlib.Path = pathlib.Path("data")


def test_enums_and_paths_are_leaves(tmp_path):
    config = Config(Schedule.COSINE, Level.HIGH, Parts.BODY | Parts.HEAD, pathlib.Path("/mnt/a"))
    jaxckpt.save(tmp_path, config)
    loaded = jaxckpt.load(tmp_path, Config())
    assert loaded == config and loaded.level is Level.HIGH
    plain = jaxckpt.load(tmp_path)
    assert (plain["schedule"], plain["data"]) == ("COSINE", config.data)
    with pytest.raises(MismatchError, match=r"schedule .*COSINE.* no member of Level"):
        jaxckpt.load(tmp_path, Config(schedule=Level.LOW))


def test_resume_fills_a_writable_memory_map_in_place(tmp_path):
    run, file = tmp_path / "run", tmp_path / "replay"
    replay = np.memmap(file, "f4", "w+", shape=(8, 3))
    with Checkpointer(run) as ckpt:
        for step in (1, 2):
            replay[:] = step
            ckpt.save(step, {"replay": replay})
    replay[:] = 3
    assert jaxckpt.load(run, {"replay": replay})["replay"].max() == 2
    read_only = np.memmap(file, "f4", "r", shape=(8, 3))
    assert Checkpointer(run).resume({"replay": read_only})[0]["replay"].max() == 2
    flip_bit(array_file(run / "step_00000002"))
    with pytest.raises(CorruptError):
        Checkpointer(run).resume({"replay": replay}, step=2)
    assert (replay == 3).all()
    state, step = Checkpointer(run).resume({"replay": replay})
    assert state["replay"] is replay and (np.fromfile(file, "f4") == step).all()


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_keys_that_went_through_io_callback_fit_a_key_template(tmp_path, impl):
    def keys(seed):
        key = jax.random.key(seed, impl=impl)
        return {"one": key, "many": jax.random.split(key, 3)}

    def save(state):
        jaxckpt.save(tmp_path, state)

    jax.jit(lambda state: io_callback(save, None, state, ordered=True))(keys(1))
    jax.effects_barrier()
    assert_same(jaxckpt.load(tmp_path, keys(0)), keys(1))


class Sowing(nnx.Module):
    def __init__(self, seed, batches=()):
        self.layer = nnx.Linear(2, 2, rngs=nnx.Rngs(seed))
        for size in batches:
            self.sow(nnx.Intermediate, "hidden", self.layer(jnp.ones((size, 2))))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Newer Flax prefers `nnx.capture`.
@pytest.mark.parametrize(("saved", "live"), [([1], []), ([], [1]), ([1, 1], [3]), ([1], [1, 2])])
def test_a_sown_value_does_not_block_a_load(tmp_path, saved, live):
    jaxckpt.save(tmp_path, Sowing(1, saved))
    loaded = jaxckpt.load(tmp_path, Sowing(2, live))
    assert_same(loaded.layer.kernel[...], Sowing(1).layer.kernel[...])
