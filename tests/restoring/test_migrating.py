"""A run whose state changes between two starts. `on_*` runs on every host."""

from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxckpt
from jaxckpt import Checkpointer, MismatchError, PerHost
from tests.cluster.pod import run_pod
from tests.cluster.test_pod_state import assert_holds, shard
from tests.guarantees.runs import warnings_heard
from tests.support import array_file, assert_same, bits, counting_reads, flip_bit


def state_with(words, value=0.0):
    return {"embedding": jnp.full((words, 2), value), "head": jnp.full(3, value), "count": 0}


def add_two_words(tree):
    return tree | {"embedding": np.pad(tree["embedding"], ((0, 2), (0, 0)))}


def saved(folder, *states):
    with Checkpointer(folder) as ckpt:
        for step, state in enumerate(states, 1):
            ckpt.save(step, state)
    return Checkpointer(folder)


def test_the_same_command_migrates_once(tmp_path):
    saved(tmp_path, state_with(4, 1.0))
    migrate = mock.Mock(side_effect=add_two_words)
    for start in (1, 2, 3):
        with Checkpointer(tmp_path) as ckpt, warnings_heard() as heard:
            state, step = ckpt.resume(state_with(6), migrate=migrate)
            assert state["embedding"][:, 0].tolist() == [start] * 4 + [start - 1] * 2
            ckpt.save(step + 1, jax.tree.map(lambda x: x + 1, state))
        assert (step, migrate.call_count, heard) == (start, 1, [])


def test_a_migration_that_does_not_fit_or_fails_changes_nothing(tmp_path):
    ckpt = saved(tmp_path, state_with(4), state_with(4))
    with pytest.raises(MismatchError, match=r"(?s)Even after migrate.*float32\[6,2\].*\[7,2\]"):
        ckpt.resume(state_with(7), migrate=add_two_words)
    with pytest.raises(KeyError):
        ckpt.resume(state_with(7), migrate=lambda tree: tree["absent"])
    with pytest.raises(MismatchError, match="returned None"):
        ckpt.resume(state_with(7), migrate=lambda tree: None)
    assert jaxckpt.steps(tmp_path) == [1, 2]


def test_a_migration_falls_back_past_damage(tmp_path):
    ckpt = saved(tmp_path, state_with(4, 1.0), state_with(4, 2.0))
    flip_bit(array_file(tmp_path / "step_00000002"))
    state, step = ckpt.resume(state_with(6), migrate=add_two_words)
    assert (step, state["embedding"].sum()) == (1, 8)


@pytest.mark.parametrize("remedy", ["migrate", "init"])
def test_damage_in_another_checkpoint_does_not_cost_the_run_a_step(tmp_path, remedy):
    ckpt, other = saved(tmp_path / "run", state_with(6), state_with(4)), tmp_path / "other"
    jaxckpt.save(other, {"embedding": jnp.ones((6, 2))})
    flip_bit(array_file(other))
    options = {
        "migrate": {"migrate": lambda tree: tree | jaxckpt.load(other, arrays="lazy")},
        "init": {"init": lambda: jaxckpt.load(other), "skip": "embedding"},
    }
    with pytest.raises(MismatchError, match=f"{remedy}.*other.* is damaged"):
        ckpt.resume(state_with(6), **options[remedy])
    assert ckpt.steps() == [1, 2]


def test_live_objects_stay_the_templates_own(tmp_path):
    def init(seed=1):
        return {"dropout": nnx.Dropout(0.1), "random": np.random.default_rng(seed), "n": 1}

    ckpt, like = saved(tmp_path, init(2)), init(3)
    ckpt.resume(like, init=mock.Mock(side_effect=AssertionError))
    state, _ = ckpt.resume(like, init=init, skip="random")
    assert state["dropout"] is like["dropout"] and state["random"] is like["random"]
    assert like["random"].random() == init()["random"].random()


def test_a_mismatch_of_shapes_advises_what_helps(tmp_path):
    with pytest.raises(MismatchError, match=r"skip=.*migrate=") as raised:
        saved(tmp_path, state_with(4)).resume(state_with(6))
    assert "strict" not in str(raised.value)


def test_what_is_skipped_or_missing_comes_from_init(tmp_path):
    init = mock.Mock(side_effect=lambda: state_with(4, 7.0) | {"new": jnp.ones(1)})
    ckpt, like = saved(tmp_path, state_with(4, 1.0)), jax.eval_shape(init.side_effect)
    state, _ = ckpt.resume(like, init=init, skip="head", strict=False)
    assert [float(state[name].max()) for name in ("embedding", "head", "new")] == [1, 7, 1]
    ckpt.resume(state_with(4), init=init)
    assert init.call_count == 1
    with warnings_heard() as heard:
        state, _ = ckpt.resume(like, skip="head", strict=False)
    assert state["head"] is like["head"] and any("values: head, new." in each for each in heard)


@pytest.mark.parametrize("skip", ["model/bias", "model"])
def test_an_abstract_module_gets_what_is_skipped_from_init(tmp_path, skip):
    def init(seed=5):
        return {"model": nnx.Linear(2, 2, bias_init=jax.random.normal, rngs=nnx.Rngs(seed)), "n": 1}

    like = {"model": nnx.eval_shape(lambda: init()["model"]), "n": 0}
    model = saved(tmp_path, init(0)).resume(like, init=init, skip=skip)[0]["model"]
    assert bits(model.bias[...]) == bits(init()["model"].bias[...])
    assert bits(model.kernel[...]) == bits(init(5 * (skip == "model"))["model"].kernel[...])


def test_a_template_can_be_filled_on_the_host(tmp_path):
    state = {"model": nnx.state(nnx.Linear(2, 4, rngs=nnx.Rngs(0))), "key": jax.random.key(1)}
    jaxckpt.save(tmp_path / "a", state)
    like = jax.eval_shape(lambda: state)
    with jax.transfer_guard("disallow_explicit"):
        loaded = jaxckpt.load(tmp_path / "a", like, arrays="host")
    assert {type(leaf) for leaf in jax.tree.leaves(loaded)} == {np.ndarray}
    assert_same(loaded["model"], state["model"])
    assert bits(loaded["key"]) == bits(jax.random.key_data(state["key"]))


def on_hosts_that_migrate(host, folder):
    layers = np.random.default_rng(0).random((4, 256, 256), "f4")
    like = {"stack": shard(0 * layers, "host"), "own": PerHost(0), "new": shard(layers[0], "host")}

    def migrate(tree):
        return {"stack": np.stack(tree["layers"]), "own": tree["own"], "new": like["new"]}

    for name, run in {"shared": Path(folder, "a"), "unseen": Path(folder, str(host))}.items():
        with Checkpointer(run) as ckpt:
            ckpt.save(1, {"layers": list(layers), "own": PerHost(host)})
            ckpt.wait()
            with counting_reads() as sizes:
                state, _ = ckpt.resume(like, migrate=migrate)
        assert_holds(state["stack"], layers)
        assert_holds(state["new"], layers[0])
        assert state["own"].value == host
        assert name == "unseen" or sum(sizes) < 0.6 * layers.nbytes
    tree = np.stack(jaxckpt.load(Path(folder, "a"), only="layers", arrays="lazy"))
    with counting_reads() as sizes:
        assert_holds(jaxckpt.load(tree, like["stack"]), layers)
    assert sum(sizes) < 0.6 * layers.nbytes


@pytest.mark.slow
def test_each_host_reads_only_its_part_of_a_changed_tree(tmp_path):
    run_pod(2, on_hosts_that_migrate, tmp_path)


def test_a_mismatch_gives_the_advice_that_fits(tmp_path):
    class Replay:
        pass

    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {"replay": [1, 2], "head": np.ones(2)})
        with pytest.raises(MismatchError, match=r"Replay was saved through jaxckpt\.register"):
            ckpt.resume({"replay": Replay(), "head": np.ones(2)})
        with pytest.raises(MismatchError, match="use another folder"):
            ckpt.resume({"w": np.ones(2)})
        with pytest.raises(MismatchError, match="that subtree itself"):
            ckpt.resume({"replay": [0, 0]}, only="replay")
        with pytest.raises(MismatchError, match="'old' matches nothing"):
            ckpt.resume({"replay": [0, 0], "head": np.ones(2)}, rename={"old": "head"})
        with pytest.raises(MismatchError, match=r"(?s)Even after migrate.*float64\[3\]$"):
            ckpt.resume({"replay": [0, 0], "head": np.ones(3)}, migrate=lambda tree: tree)
