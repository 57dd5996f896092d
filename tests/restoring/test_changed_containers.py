"""Dicts and deques resume with the keys, the order and the length that training gave them."""

import collections
from collections import OrderedDict, deque

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from flax.core import FrozenDict

import jaxckpt
from jaxckpt import Checkpointer, MismatchError, UnsupportedError
from jaxckpt.tree import containers
from tests.restoring.test_trained_changes import job, whole_and_resumed
from tests.support import nnx_data


@pytest.mark.parametrize("kind", [dict, OrderedDict, collections.Counter])
def test_the_order_that_training_gave_a_dict_comes_back(tmp_path, kind):
    def advance(state, step):
        oldest = next(iter(state["pool"]))
        state["pool"][oldest] = state["pool"].pop(oldest) + step
        return state

    # At step 3, which ends a job, the keys happen to be sorted.
    whole, resumed = whole_and_resumed(
        tmp_path, lambda: {"pool": kind(b=0, c=0, d=0, a=0)}, advance
    )
    assert type(resumed["pool"]) is kind
    assert list(resumed["pool"].items()) == list(whole["pool"].items())


def test_a_dict_that_jit_has_sorted_keeps_the_templates_order(tmp_path):
    def fresh():
        return {"params": jnp.ones(2), "opt": jnp.zeros(2)}

    assert list(job(tmp_path, fresh, jax.jit(lambda state, step: state), 1)) == ["opt", "params"]
    assert list(job(tmp_path, fresh, None, 1)) == ["params", "opt"]


def test_an_order_that_training_never_changed_is_the_templates(tmp_path):
    job(tmp_path, lambda: OrderedDict(a=1, b=2), lambda state, step: state, 1)
    assert job(tmp_path, lambda: OrderedDict(b=0, a=0), None, 1) == OrderedDict(b=2, a=1)


@pytest.mark.parametrize("kind", [dict, OrderedDict, lambda d: collections.defaultdict(int, d)])
def test_a_key_that_training_deleted_stays_deleted(tmp_path, kind):
    def fresh():
        tasks = kind({0: np.zeros(2), 1: [], 2: None, 3: {"w": 1.0}})
        return {"tasks": tasks, "warmup": np.ones(2), "seen": kind({"a": 1})}

    def advance(state, step):
        state.pop("warmup", None)
        state["seen"].clear()
        del state["tasks"][step - 1]
        state["tasks"][step + 3] = step
        return state

    whole, resumed = whole_and_resumed(tmp_path, fresh, advance)
    assert repr(resumed) == repr(whole)


@pytest.mark.parametrize("options", [{"skip": "*/base"}, {"strict": False}])
def test_a_job_that_saves_a_part_keeps_the_rest_of_its_template(tmp_path, options):
    for step in (1, 2, 3):
        with Checkpointer(tmp_path) as ckpt:
            like = {"params": {"base": 7.0, "lora": 0.0}, "opt": ()}
            state, _ = ckpt.resume(like, **options)
            assert state == {"params": {"base": 7.0, "lora": step - 1}, "opt": ()}
            ckpt.save(step, {"params": {"lora": state["params"]["lora"] + 1}})
    with pytest.raises(MismatchError, match="params/base"):
        jaxckpt.load(tmp_path, like)


def test_a_key_that_the_run_never_had_is_still_missing(tmp_path):
    job(tmp_path, lambda: {"a": 1, "b": 2}, lambda state, step: {"b": 2}, 1)
    with pytest.raises(MismatchError, match=r"c +missing"):
        Checkpointer(tmp_path).resume({"a": 1, "b": 2, "c": 3})


class Heads(nnx.Module):
    def __init__(self, names):
        self.heads = nnx_data({name: nnx.Param(jnp.ones(2)) for name in names})


@pytest.mark.parametrize("kind", [Heads, lambda names: FrozenDict(dict.fromkeys(names, 1))])
def test_a_deletion_that_cannot_be_repeated_is_refused_with_advice_that_works(tmp_path, kind):
    job(tmp_path, lambda: kind("ab"), lambda state, step: kind("b"), 1)
    with pytest.raises(MismatchError, match="take them out of the template"):
        Checkpointer(tmp_path).resume(kind("ab"))
    assert Checkpointer(tmp_path).resume(kind("b"))[1] == 1


def test_a_deque_resumes_with_its_maxlen(tmp_path):
    def fresh():
        return {"recent": deque(maxlen=3), "todo": deque(range(7)), "late": None, "wide": deque()}

    def advance(state, step):
        state["recent"].append((step, np.float32(step)))
        state["todo"].popleft()
        state["late"] = state["late"] or deque(maxlen=2)
        state["late"].append(step)
        state["wide"] = deque([*state["wide"], step], maxlen=step + 1)
        return state

    whole, resumed = whole_and_resumed(tmp_path, fresh, advance)
    assert repr(resumed) == repr(whole)
    with pytest.raises(MismatchError, match="saved 3 items, template a deque of at most 2"):
        Checkpointer(tmp_path).resume(fresh() | {"recent": deque(maxlen=2)})


def test_a_deque_that_was_pickled_still_loads(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(containers, "live_opener_for", lambda value: None)
        jaxckpt.save(tmp_path, {"recent": deque([1, 2], maxlen=3)}, allow_pickle=True)
    loaded = jaxckpt.load(tmp_path, {"recent": deque([0], maxlen=3)}, allow_pickle=True)
    assert repr(loaded["recent"]) == "deque([1, 2], maxlen=3)"


@pytest.mark.parametrize(
    ("value", "text"), [(object(), "is an object"), (jnp.bfloat16, "is the class .*bfloat16")]
)
def test_an_error_says_what_cannot_be_stored(tmp_path, value, text):
    with pytest.raises(UnsupportedError, match=text):
        jaxckpt.save(tmp_path, {"a": value})
    with pytest.raises(UnsupportedError, match=text):
        jaxckpt.save(tmp_path, 1, metadata={"a": value})
