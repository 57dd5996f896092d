import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import jaxckpt
from jaxckpt.gan import GANState


def new_state(dtype=jnp.float32):
    def network(value):
        params = {"w": jnp.full(3, value, dtype)}
        return TrainState.create(apply_fn=None, params=params, tx=optax.adam(0.1))

    return GANState.create(network(1.0), network(2.0))


def with_generator_at(state, value):
    params = jax.tree.map(lambda x: jnp.full_like(x, value), state.generator.params)
    return state.replace(generator=state.generator.replace(params=params))


def test_ema_starts_at_the_generator_and_moves_towards_it():
    state = new_state()
    assert state.ema_params["w"].tolist() == [1, 1, 1]
    state = with_generator_at(state, 5.0).update_ema(0.75)
    assert state.ema_params["w"].tolist() == [2, 2, 2]
    assert state.generator.params["w"].tolist() == [5, 5, 5]


def test_ema_keeps_the_dtype_of_the_parameters():
    state = with_generator_at(new_state(jnp.bfloat16), 5.0).update_ema(jnp.float32(0.75))
    assert state.ema_params["w"].dtype == jnp.bfloat16
    assert state.ema_params["w"].tolist() == [2, 2, 2]


def test_a_new_state_can_be_donated():
    state = jax.jit(GANState.update_ema, donate_argnums=0)(new_state())
    assert state.ema_params["w"].tolist() == pytest.approx([1, 1, 1])


def test_path_length_mean_is_a_running_mean_without_a_gradient():
    state = new_state().update_pl_mean(jnp.array([2.0, 6.0]), 0.5)
    assert state.pl_mean == 2
    assert state.update_pl_mean(jnp.array([6.0]), 0.75).pl_mean == 3
    assert jax.grad(lambda x: state.update_pl_mean(x).pl_mean)(1.0) == 0


def test_replicas_share_one_mean_and_the_state_is_saved_as_a_whole(tmp_path):
    def build(lengths):
        return new_state().update_pl_mean(lengths, 0.5, axis_name="i")

    state = jax.pmap(build, "i")(np.array([[1.0], [2.0], [3.0], [10.0]]))
    assert state.pl_mean.tolist() == [2, 2, 2, 2]

    jaxckpt.save(tmp_path / "gan", state, replicated=True)
    parts = {name.split("/")[0] for name in jaxckpt.info(tmp_path / "gan").leaves}
    assert parts == {"generator", "discriminator", "ema_params", "pl_mean", "epoch"}
    on_one_device = jaxckpt.load(tmp_path / "gan", new_state())
    assert isinstance(on_one_device, GANState)
    assert on_one_device.pl_mean == 2
