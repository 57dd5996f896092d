"""`resume` applies `skip` and `rename` once, and no advice in an error loses values."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxckpt
from jaxckpt import Checkpointer, MismatchError


def train(folder, like, until, saved_part=lambda state: state, **options):
    """Adds 1 to every leaf at each step, and returns the first number of each."""
    with Checkpointer(folder, every_steps=1) as ckpt:
        state, step = ckpt.resume(like, **options)
        while step < until:
            state, step = jax.tree.map(lambda leaf: leaf + 1, state), step + 1
            ckpt.maybe_save(step, saved_part(state))
    return jax.tree.map(lambda leaf: float(np.ravel(leaf)[0]), state)


def model(classes=3):
    return {"body": np.zeros(3), "head": np.zeros(classes)}


@pytest.mark.parametrize("classes", [3, 7])
def test_a_requeue_does_not_skip_again(tmp_path, classes, caplog):
    train(tmp_path, model(), 2)
    assert train(tmp_path, model(classes), 3, skip="head") == {"body": 3, "head": 1}
    with caplog.at_level(logging.INFO, "jaxckpt"):
        assert train(tmp_path, model(classes), 4, skip="head") == {"body": 4, "head": 2}
    assert "not applied again: skip head" in caplog.text
    assert train(tmp_path, model(classes), 4, skip=["head", "body"]) == {"body": 0, "head": 2}
    assert not Checkpointer(tmp_path).restore(model(classes), skip="head").state["head"].any()
    assert train(tmp_path, model(9), 4, skip="head") == {"body": 4, "head": 0}


def test_a_run_that_began_with_a_skip_keeps_its_training(tmp_path):
    train(tmp_path, model(), 2, skip="head")
    assert train(tmp_path, model(), 3, skip="head") == {"body": 3, "head": 3}


def test_a_skip_of_what_the_template_dropped_is_no_error_at_a_requeue(tmp_path):
    train(tmp_path, model(), 1)
    for until in (2, 3):
        assert train(tmp_path, {"body": np.zeros(3)}, until, skip="head") == {"body": until}


@pytest.mark.parametrize("rename", [{"a": "b", "b": "a"}, {"a": "b", "b": "a"}.get])
def test_a_requeue_does_not_rename_again(tmp_path, rename):
    train(tmp_path, {"a": 0, "b": 10}, 1)
    for until in (2, 3):
        expected = {"a": 10 + until, "b": until}
        assert train(tmp_path, {"a": 0, "b": 0}, until, rename=rename) == expected


def by_table(**table):
    """All of these functions have one name and one code."""
    return lambda name: table.get(name, name)


def test_another_rename_function_is_applied_and_only_once(tmp_path):
    train(tmp_path, {"old": 0, "q": 10, "k": 20}, 1)
    like = {"new": 0, "q": 0, "k": 0}
    assert train(tmp_path, like, 2, rename=by_table(old="new")) == {"new": 2, "q": 12, "k": 22}
    swapped = {"new": 3, "q": 23, "k": 13}
    assert train(tmp_path, like, 3, rename=by_table(q="k", k="q")) == swapped
    assert train(tmp_path, like, 3, rename={"new": "new", "q": "k", "k": "q"}.get) == swapped


def test_a_function_that_would_repeat_a_move_among_new_ones_is_refused(tmp_path):
    like = {"a": 0, "b": 10, "q": 20, "k": 30}
    train(tmp_path, like, 1)
    train(tmp_path, like, 2, rename=by_table(a="b", b="a"))
    with pytest.raises(MismatchError, match="only the new moves"):
        train(tmp_path, like, 3, rename=by_table(a="b", b="a", q="k", k="q"))


def test_a_function_is_known_again_after_the_state_has_grown(tmp_path):
    def swap(name):
        return {"a": "b", "b": "a"}[name[0]] + name[1:]

    for step in (1, 2, 3):
        with Checkpointer(tmp_path) as ckpt:
            state, _ = ckpt.resume({"a": [], "b": []}, rename=swap)
            ckpt.save(step, {"a": [*state["a"], step], "b": [*state["b"], -step]})
    assert jaxckpt.load(tmp_path) == {"a": [1, 2, 3], "b": [-1, -2, -3]}


def test_a_run_that_began_with_one_function_applies_another(tmp_path):
    train(tmp_path, {"q": 10, "k": 20}, 1, rename=by_table(old="new"))
    assert train(tmp_path, {"q": 0, "k": 0}, 1, rename=by_table(q="k", k="q")) == {"q": 21, "k": 11}


@pytest.mark.parametrize(("way", "head"), [("resume", 0), ("restore", 0), ("look", 1)])
def test_a_checkpoint_claims_only_the_rules_that_its_state_has_had(tmp_path, way, head):
    train(tmp_path, model(), 1)
    with Checkpointer(tmp_path) as ckpt:
        state, _ = ckpt.resume(model(), skip="head")
        state["head"] = np.ones(3)
        ckpt.save(2, state)
        if way == "look":
            ckpt.restore(model(), step=1)
        else:
            ckpt.rewind(1)
            state = ckpt.resume(model())[0] if way == "resume" else ckpt.restore(model()).state
        ckpt.save(3, state)
    assert train(tmp_path, model(), 3, skip="head")["head"] == head


@pytest.mark.parametrize("rest", [{}, {"body": None}], ids=["left_out", "none"])
def test_a_skip_always_covers_what_the_checkpoint_lacks(tmp_path, rest):
    def adapters(state):
        return rest | {"head": state["head"]}

    for until in (1, 2, 3):
        assert train(tmp_path, model(), until, adapters, skip="body") == {"body": 1, "head": until}


def test_each_replica_gets_its_own_values_once_a_skip_is_spent(tmp_path):
    def rows(start):
        return {"position": jax.pmap(lambda n: n)(start * np.arange(jax.local_device_count()))}

    with Checkpointer(tmp_path, replicated=True) as ckpt:
        ckpt.resume(rows(0), skip="position")
        ckpt.save(1, rows(1))
        state, _ = ckpt.resume(rows(0), skip="position")
    assert state["position"].tolist() == list(range(jax.local_device_count()))


def test_a_skip_that_matches_nothing_is_an_error(tmp_path):
    train(tmp_path, {"params": model()}, 1)
    for like in ({"params": model()}, None):
        with pytest.raises(MismatchError, match=r"'head' matches nothing.*params/head"):
            jaxckpt.load(tmp_path, like, skip="head")
    with pytest.raises(MismatchError, match="'head' matches nothing"):
        train(tmp_path, {"params": model()}, 2, skip="head")
    only_in_one = {"params": {"body": np.zeros(3), "new": np.zeros(1)}}
    assert jaxckpt.load(tmp_path, only_in_one, skip=["params/head", "params/new"])


@pytest.mark.parametrize(
    ("like", "advice"),
    [
        ({"w": jnp.zeros(2, "bfloat16"), "n": jnp.zeros(2, "i4")}, 'dtypes="saved"'),
        ({"w": jnp.zeros(2), "n": jnp.zeros(2)}, 'dtypes="saved"'),
        ({"weights": jnp.zeros(2), "n": jnp.zeros(2, "i4")}, "rename="),
        ({"n": jnp.zeros(2, "i4")}, "Add w to the template"),
    ],
    ids=["narrower", "int_as_float", "renamed", "dropped"],
)
def test_advice_never_loses_values(tmp_path, like, advice):
    train(tmp_path, {"w": jnp.zeros(2), "n": jnp.zeros(2, "i4")}, 1)
    with pytest.raises(MismatchError, match=advice) as raised:
        train(tmp_path, like, 2)
    assert type(raised.value) is MismatchError
    assert 'dtypes="template"' not in str(raised.value) and "strict" not in str(raised.value)


def test_a_cast_that_loses_nothing_is_advised(tmp_path):
    jaxckpt.save(tmp_path, {"w": jnp.ones(2, "bfloat16")})
    with pytest.raises(MismatchError, match='dtypes="template"'):
        jaxckpt.load(tmp_path, {"w": jnp.ones(2)})
