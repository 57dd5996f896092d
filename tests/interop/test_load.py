"""Other tools' files through the public interface."""

import importlib.util
import pickle
import random
import shutil
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training import dynamic_scale, train_state
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxckpt
from tests.interop.reading import CORPUS, SAMPLES, assert_same, leaves, read

KERNEL = np.arange(6, dtype="f4").reshape(2, 3)
ONE_OF_EACH = [
    "byol",
    "stylegan2-jax0.3.15",
    "flax-msgpack",
    "orbax-0.2.3",
    "orbax-0.5.20",
    "deepspeed",
    "deepspeed-expected",
    "torch-pth-tar",
    "../samples/torch/sharded",
]


def arrays_of(tree):
    return {path: leaf for path, leaf in leaves(tree) if isinstance(leaf, np.ndarray)}


def zeros_like(tree):
    return jax.tree.map(jnp.zeros_like, tree)


@pytest.mark.parametrize(
    ("folder", "newest"),
    [
        ("stylegan2-jax0.3.15", "ckpt_10.pickle"),
        ("flax-msgpack", "checkpoint_10"),
        ("orbax-new", "10"),
        ("deepspeed", "epoch=10-step=44.ckpt"),
        ("torch-pth-tar", "000020.pth.tar"),
        ("byol", "pretrain.pkl"),
    ],
)
def test_a_folder_means_its_highest_step(folder, newest):
    loaded = arrays_of(jaxckpt.load(CORPUS / folder))
    assert len(loaded) > 5
    expected = arrays_of(read(CORPUS / folder / newest))
    assert_same(loaded, {path: expected[path] for path in loaded})


def test_a_step_can_be_named_and_described():
    about = jaxckpt.info(CORPUS / "orbax-new", step=2)
    assert (about.step, about.leaves["embedding"].shape) == (2, (8, 3))
    assert jaxckpt.load(CORPUS / "stylegan2-jax0.3.15", step=2, only="step") == 2


@pytest.mark.parametrize("storage", ["obstore", pytest.param("gfile", marks=pytest.mark.slow)])
def test_every_kind_opens_on_other_storages(storage):
    if storage == "gfile" and importlib.util.find_spec("tensorflow") is None:
        pytest.skip("TensorFlow is not installed")
    for name in ONE_OF_EACH:
        path = (CORPUS / name).resolve()
        loaded = jaxckpt.load(f"file://{path}", storage=storage)
        assert_same(arrays_of(loaded), arrays_of(jaxckpt.load(path)))


@pytest.mark.parametrize("stack", ["jax0.4.18", "jax0.4.35"])
@pytest.mark.parametrize("name", ["train_state.dill", "flax"])
def test_an_old_train_state_goes_into_todays_and_trains_on(stack, name):
    params = {"dense": {"kernel": jnp.zeros((2, 3)), "bias": jnp.zeros(3, jnp.bfloat16)}}
    new = train_state.TrainState.create(apply_fn=nn.Dense(3).apply, params=params, tx=optax.adam(1))
    state = jaxckpt.load(SAMPLES / stack / name, new)
    assert_same(np.asarray(state.params["dense"]["kernel"]), KERNEL)
    state = state.apply_gradients(grads=params)
    assert (state.step, state.opt_state[0].count) == (2, 2)


class Critic(train_state.TrainState):
    dynamic_scale_main: Any
    dynamic_scale_reg: Any
    epoch: int


@pytest.mark.parametrize("folder", ["stylegan2-jax0.3.15", "stylegan2-jax0.4.13"])
def test_a_state_whose_classes_are_gone_goes_into_todays(folder):
    old = jaxckpt.load(CORPUS / folder, only="state_D")
    scale = old.dynamic_scale_main and dynamic_scale.DynamicScale()
    new = Critic.create(
        apply_fn=nn.Dense(1).apply,
        params=zeros_like(old.params),
        tx=optax.adam(1),
        dynamic_scale_main=scale,
        dynamic_scale_reg=scale,
        epoch=0,
    )
    state = jaxckpt.load(CORPUS / folder, new, only="state_D")
    assert isinstance(state, Critic) and state.step == old.step > 0
    assert_same(jax.device_get(state.opt_state[0].nu), old.opt_state[0].nu)


@pytest.mark.parametrize("name", ["nnx_state.pkl", "nnx_module.cloudpickle", "nnx_item"])
def test_an_old_nnx_model_goes_into_todays(name):
    model = nnx.Linear(2, 3, rngs=nnx.Rngs(1))
    jaxckpt.load(SAMPLES / "jax0.4.35" / name, model)
    assert_same(np.asarray(model.kernel[...]), KERNEL)


def test_pickled_random_generators_go_on_where_they_were(tmp_path):
    def generators(seed):
        return [np.random.default_rng(seed), np.random.RandomState(seed), random.Random(seed)]

    (tmp_path / "a.pkl").write_bytes(pickle.dumps(generators(1)))
    restored = jaxckpt.load(tmp_path / "a.pkl", generators(2))
    assert [each.random() for each in restored] == [each.random() for each in generators(1)]


def test_orbax_opens_onto_another_mesh():
    sharding = NamedSharding(Mesh(np.array(jax.devices()[:4]), ("x",)), PartitionSpec("x"))
    like = {
        "embedding": jax.ShapeDtypeStruct((8, 3), "f4", sharding=sharding),
        "rng": jax.random.key(0),
    }
    state = jaxckpt.load(CORPUS / "orbax-new", like, skip=["state", "epoch"])
    saved = read(CORPUS / "orbax-new/10")
    assert state["embedding"].sharding == sharding
    assert_same(np.asarray(state["embedding"]), saved["embedding"])
    assert_same(np.asarray(jax.random.key_data(state["rng"])), saved["rng"])


def test_pytorch_weights_can_be_renamed_and_cast():
    like = {"0": {"weight": jnp.zeros((3, 4), jnp.bfloat16)}}
    options = {"rename": lambda name: name.replace(".", "/"), "dtypes": "template", "strict": False}
    state = jaxckpt.load(SAMPLES / "torch/sharded", like, **options)
    assert_same(np.asarray(state["0"]["weight"]), np.arange(12).reshape(3, 4).astype(jnp.bfloat16))


def test_allow_pickle_gives_real_objects_or_else_the_values(tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(optax.TraceState(KERNEL)))
    assert isinstance(jaxckpt.load(tmp_path / "a.pkl", allow_pickle=True), optax.TraceState)
    assert jaxckpt.load(CORPUS / "stylegan2-jax0.3.15", allow_pickle=True)["state_G"].step > 0


def test_a_cut_off_newest_file_stops_a_load_and_a_resume_falls_back(tmp_path, caplog):
    run = shutil.copytree(CORPUS / "flax-msgpack", tmp_path / "run")
    (run / "checkpoint_10").write_bytes((run / "checkpoint_10").read_bytes()[:100])
    with pytest.raises(jaxckpt.CorruptError, match="pass step=2"):
        jaxckpt.load(run)
    restored = jaxckpt.Checkpointer(run, read_only=True).restore()
    assert_same(restored.state["params"], read(run / "checkpoint_2")["params"])
    assert restored.step == 2 and "cut off" in caplog.text


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_checkpointer_does_not_start_over_beside_them(tmp_path, name):
    run = shutil.copytree(CORPUS / name, tmp_path / "run")
    before = sorted(run.rglob("*"))
    refusal = pytest.raises(jaxckpt.ConflictError, match="jaxckpt convert")
    with refusal, jaxckpt.Checkpointer(run) as checkpointer:
        checkpointer.resume({"w": KERNEL})
    assert sorted(run.rglob("*")) == before
