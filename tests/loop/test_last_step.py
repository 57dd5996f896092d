"""A loop that ends saves its last step, with the values that `maybe_save` was given."""

import collections
import dataclasses
import gc
import math
import random
import subprocess
import sys
import types
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import jax_utils, nnx, struct
from flax.training.train_state import TrainState

import jaxckpt
from jaxckpt import Checkpointer, StorageError
from jaxckpt.cluster import schedule
from jaxckpt.loop import capture
from tests.guarantees.runs import save_steps, state_of, versions, warnings_heard
from tests.support import assert_same, needs_refs


def offer_steps(ckpt, steps):
    for step in steps:
        ckpt.maybe_save(step, state_of(step), metrics={"loss": jnp.float32(step) / 2})


@pytest.mark.parametrize(
    ("interval", "saved"),
    [({"every_steps": 5}, [10, 12]), ({"every_secs": 3600}, [12]), ({}, [12])],
)
def test_leaving_with_saves_the_last_step(tmp_path, interval, saved):
    with Checkpointer(tmp_path, **interval) as ckpt:
        offer_steps(ckpt, range(1, 13))
    assert versions(tmp_path) == {step: step for step in saved}
    assert jaxckpt.info(tmp_path).metrics == {"loss": 6.0}


def test_close_saves_the_last_step_once(tmp_path):
    ckpt = Checkpointer(tmp_path)
    offer_steps(ckpt, [1, 2])
    ckpt.close()
    ckpt.close()
    assert (versions(tmp_path), ckpt.cost.saves) == ({2: 2}, 1)


def test_an_exit_with_status_zero_saves_the_last_step(tmp_path):
    with pytest.raises(SystemExit), Checkpointer(tmp_path) as ckpt:
        offer_steps(ckpt, [1, 2])
        sys.exit()
    assert versions(tmp_path) == {2: 2}


@pytest.mark.parametrize(("every_secs", "saved"), [(None, [3, 6]), (math.inf, [])])
def test_without_an_interval_a_save_is_due_every_five_minutes(
    tmp_path, monkeypatch, every_secs, saved
):
    clock = [0.0]
    monkeypatch.setattr(schedule, "monotonic", lambda: clock[0])
    due = []
    with Checkpointer(tmp_path, every_secs=every_secs) as ckpt:
        for step in range(1, 8):
            clock[0] += 101
            if ckpt.maybe_save(step, state_of(step)):
                due.append(step)
                ckpt.wait()
    assert due == saved


@dataclasses.dataclass
class Progress:
    epoch: int
    losses: list


@dataclasses.dataclass(slots=True)
class Slotted:
    epoch: int


class Counting:
    """An iterator with the methods that Grain's have."""

    def __init__(self):
        self.position = 0

    def __next__(self):
        self.position += 1

    def get_state(self):
        return {"position": self.position}

    def set_state(self, state):
        self.position = state["position"]


def trained_net():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))


Pair = collections.namedtuple("Pair", "left right")

# For each kind: how to make a state, and how to change it in place.
CHANGED_IN_PLACE = {
    "dict": (lambda: {"n": 1}, lambda s: s.update(n=2, new=3)),
    "list": (lambda: [1, [2]], lambda s: s[1].append(3)),
    "ordered dict": (lambda: collections.OrderedDict(b=1, a=2), lambda s: s.update(a=9)),
    "default dict": (lambda: collections.defaultdict(int, a=1), lambda s: s.update(b=9)),
    "named tuple": (lambda: Pair([1], 2), lambda s: s.left.append(3)),
    "namespace": (lambda: types.SimpleNamespace(n=1), lambda s: setattr(s, "n", 2)),
    "dataclass": (lambda: Progress(1, [0.5]), lambda s: s.losses.append(0.25)),
    "slots": (lambda: Slotted(1), lambda s: setattr(s, "epoch", 2)),
    "small array": (lambda: np.ones(8), lambda s: s.fill(2)),
    "large array": (lambda: np.ones(1 << 16), lambda s: s.fill(2)),
    "view": (lambda: np.ones((8, 8)).T[::2], lambda s: s.base.fill(2)),
    "generator": (lambda: np.random.default_rng(0), lambda s: s.random()),
    "random state": (lambda: np.random.RandomState(0), lambda s: s.rand()),
    "python random": (lambda: random.Random(0), lambda s: s.random()),
    "iterator": (Counting, next),
    "per host": (lambda: jaxckpt.PerHost(np.ones(3)), lambda s: s.value.fill(2)),
    "train state": (
        lambda: TrainState.create(apply_fn=None, params={"w": np.ones(3)}, tx=optax.sgd(1, 0.9)),
        lambda s: s.params.update(w=np.zeros(3)),
    ),
    "equinox": (
        lambda: jax.tree.map(np.array, eqx.nn.Linear(2, 2, key=jax.random.key(0))),
        lambda s: s.weight.fill(2),
    ),
}


@pytest.mark.parametrize("kind", CHANGED_IN_PLACE)
def test_what_changes_after_the_last_call_is_saved_as_it_was_given(tmp_path, kind):
    make, change = CHANGED_IN_PLACE[kind]
    state = {"part": make()}
    jaxckpt.save(tmp_path / "expected", state)
    with Checkpointer(tmp_path / "run") as ckpt:
        ckpt.maybe_save(1, state)
        change(state["part"])
    jaxckpt.save(tmp_path / "changed", state)

    with np.printoptions(threshold=sys.maxsize):
        saved, expected, changed = (
            repr(jaxckpt.load(tmp_path / name)) for name in ("run", "expected", "changed")
        )
    assert saved == expected != changed


def test_an_nnx_model_that_is_changed_after_the_last_call_is_saved_as_it_was_given(tmp_path):
    net = trained_net()
    net(jnp.arange(8.0).reshape(2, 4))
    given = jax.tree.leaves(nnx.state(net))  # This keeps the arrays alive.
    with Checkpointer(tmp_path) as ckpt:
        ckpt.maybe_save(1, net)
        net(jnp.ones((2, 4)))
    assert_same(jax.tree.leaves(nnx.state(jaxckpt.load(tmp_path, trained_net()))), given)


@struct.dataclass
class WithStatics:
    w: np.ndarray
    seen: list = struct.field(pytree_node=False)


@struct.dataclass
class WithStaticGenerator:
    w: np.ndarray
    generator: np.random.Generator = struct.field(pytree_node=False)


def test_static_values_that_change_after_the_last_call_are_saved_as_they_were_given(tmp_path):
    def new_state():
        return WithStatics(np.ones(2), []), WithStaticGenerator(
            np.ones(2), np.random.default_rng(0)
        )

    with Checkpointer(tmp_path) as ckpt:
        (listing, drawing), _ = ckpt.resume(new_state())
        listing.seen.append("before")
        drawing.generator.random()
        ckpt.maybe_save(1, (listing, drawing))
        listing.seen.append("after")
        next_number = drawing.generator.random()
    with Checkpointer(tmp_path) as ckpt:
        (listing, drawing), _ = ckpt.resume(new_state())
    assert (listing.seen, drawing.generator.random()) == (["before"], next_number)


def test_an_object_that_is_pickled_is_saved_as_it_was_given(tmp_path):
    state = {"recent": collections.deque([1], maxlen=2), "seen": {1}, "other": Plain([1])}
    with Checkpointer(tmp_path, allow_pickle=True) as ckpt:
        ckpt.maybe_save(1, state)
        state["recent"].append(2)
        state["seen"].add(2)
        state["other"].items.append(2)
    saved = jaxckpt.load(tmp_path, allow_pickle=True)
    assert (list(saved["recent"]), saved["seen"], saved["other"].items) == ([1], {1}, [1])


class Plain:
    def __init__(self, items):
        self.items = items


def test_metrics_and_metadata_are_saved_as_they_were_given(tmp_path):
    metrics, metadata = {"loss": 1.0}, {"phase": ["warm-up"]}
    with Checkpointer(tmp_path) as ckpt:
        ckpt.maybe_save(1, state_of(1), metrics=metrics, metadata=metadata)
        metrics["loss"] = 2.0
        metadata["phase"].append("decay")
    info = jaxckpt.info(tmp_path)
    assert (info.metrics, info.metadata) == ({"loss": 1.0}, {"phase": ["warm-up"]})


add_one_in_place = jax.jit(lambda x: x + 1, donate_argnums=0)


def test_a_donating_loop_saves_its_last_step(tmp_path):
    with Checkpointer(tmp_path) as ckpt:
        w = jnp.zeros(3)
        for step in range(1, 4):
            w = add_one_in_place(w)
            ckpt.maybe_save(step, {"w": w})
    assert_same(jaxckpt.load(tmp_path, step=3), {"w": np.full(3, 3, "float32")})


@pytest.mark.parametrize("next_step", [add_one_in_place, lambda x: x + 1], ids=["donated", "freed"])
def test_a_last_state_that_is_gone_is_reported_and_no_other_is_saved(tmp_path, next_step):
    with warnings_heard() as heard, Checkpointer(tmp_path, every_steps=2) as ckpt:
        state = {"w": jnp.zeros(3)}
        for step in range(1, 4):
            ckpt.maybe_save(step, state)
            ckpt.wait()
            state["w"] = next_step(state["w"])
    assert jaxckpt.steps(tmp_path) == [2]
    [warning] = heard
    assert warning.startswith("Step 3 is lost")


@needs_refs
@pytest.mark.parametrize("is_written_after", [False, True])
def test_a_ref_is_saved_as_it_was_given_or_not_at_all(tmp_path, is_written_after):
    ref = jax.new_ref(jnp.ones(3))
    with warnings_heard() as heard, Checkpointer(tmp_path) as ckpt:
        ckpt.maybe_save(1, {"ref": ref})
        if is_written_after:
            ref[...] = jnp.zeros(3)
    if jaxckpt.steps(tmp_path):
        assert jaxckpt.load(tmp_path)["ref"].tolist() == [1, 1, 1]
    else:
        assert is_written_after and "lost" in heard[0]


def test_an_idle_call_keeps_no_array_alive(tmp_path):
    state = {"w": jnp.zeros(3), "net": trained_net(), "buffer": np.zeros(1 << 16)}
    arrays = [state["w"], state["buffer"], *jax.tree.leaves(nnx.state(state["net"]))]
    references = [weakref.ref(array) for array in arrays]
    with Checkpointer(tmp_path) as ckpt:
        assert not ckpt.maybe_save(1, state)
        del state, arrays
        gc.collect()
        assert [reference() for reference in references] == [None] * len(references)


def test_large_arrays_are_copied_for_under_a_hundredth_of_the_loops_time(tmp_path, monkeypatch):
    clock, copying = [0.0], [0.0]

    class Slow(np.ndarray):
        def copy(self):
            clock[0] += 0.02
            copying[0] += 0.02
            return np.array(self)

    monkeypatch.setattr(capture, "perf_counter", lambda: clock[0])
    state = {"buffer": np.zeros(1 << 16).view(Slow)}
    with Checkpointer(tmp_path) as ckpt:
        for step in range(2000):
            clock[0] += 0.1
            ckpt.maybe_save(step, state)
    assert 0.005 < copying[0] / clock[0] < 0.01


def test_one_slow_capture_does_not_cost_the_later_ones(tmp_path, monkeypatch):
    clock = [0.0]

    class Pausing(Counting):
        def get_state(self):
            clock[0] += 0.5 if self.position == 3 else 1e-5
            return super().get_state()

    monkeypatch.setattr(capture, "perf_counter", lambda: clock[0])
    data = Pausing()
    with Checkpointer(tmp_path) as ckpt:
        for step in range(1, 101):
            clock[0] += 1
            next(data)
            ckpt.maybe_save(step, {"data": data})
    assert jaxckpt.load(tmp_path, step=100) == {"data": {"position": 100}}


def test_a_training_generator_that_is_left_early_saves_its_last_step(tmp_path):
    def train():
        with Checkpointer(tmp_path) as ckpt:
            for step in range(1, 100):
                offer_steps(ckpt, [step])
                yield step

    assert any(step == 3 for step in train())
    assert versions(tmp_path) == {3: 3}


NEVER_CLOSES = """
import sys, numpy as np, jaxckpt
ckpt, state = jaxckpt.Checkpointer(sys.argv[2]), {"w": np.ones(3)}
ckpt.maybe_save(7, state)
state["w"] += 1
assert sys.argv[1] == "well"
"""


@pytest.mark.parametrize("ends", ["well", pytest.param("badly", marks=pytest.mark.slow)])
def test_a_program_that_never_closes_saves_its_last_step_if_it_ends_well(tmp_path, ends):
    command = [sys.executable, "-c", NEVER_CLOSES, ends, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    if ends == "well":
        assert done.returncode == 0, done.stderr
        assert jaxckpt.load(tmp_path, step=7)["w"].tolist() == [1, 1, 1]
    else:
        assert "up to 7 are lost" in done.stderr and jaxckpt.steps(tmp_path) == []


@pytest.mark.parametrize("call", ["rewind", "resume", "restore"])
def test_a_state_from_before_a_rewind_or_a_restore_is_not_saved(tmp_path, call):
    with Checkpointer(save_steps(tmp_path, [1, 2])) as ckpt:
        ckpt.resume(state_of(0))
        offer_steps(ckpt, [3])
        getattr(ckpt, call)(1 if call == "rewind" else state_of(0))
    assert jaxckpt.steps(tmp_path) == ([1] if call == "rewind" else [1, 2])


def test_a_step_is_not_saved_again_or_after_a_later_one(tmp_path):
    with Checkpointer(tmp_path) as ckpt:
        offer_steps(ckpt, [1])
        ckpt.save(2, state_of(2))
    with Checkpointer(tmp_path) as ckpt:
        state, step = ckpt.resume(state_of(0))
        ckpt.maybe_save(step, state)
    assert (versions(tmp_path), ckpt.cost.saves) == ({2: 2}, 0)


@pytest.mark.parametrize("error", [FloatingPointError(), KeyboardInterrupt(), SystemExit(1)])
@pytest.mark.parametrize("way", ["with", "finally"])
def test_nothing_is_saved_while_an_exception_is_propagating(tmp_path, error, way):
    ckpt = Checkpointer(tmp_path)
    try:
        raise type(error)
    except type(error):
        offer_steps(ckpt, [0])  # This exception is handled, and says nothing about later ones.
    with warnings_heard() as heard, pytest.raises(type(error)):
        if way == "with":
            with ckpt:
                offer_steps(ckpt, [1])
                raise error
        try:
            offer_steps(ckpt, [1])
            raise error
        finally:
            ckpt.close()
    assert jaxckpt.steps(tmp_path) == [] and "up to 1 are lost" in heard[0]


def test_a_loop_that_runs_inside_an_except_block_saves_its_last_step(tmp_path):
    try:
        raise MemoryError("The first batch size was too large.")
    except MemoryError:
        ckpt = Checkpointer(tmp_path)
        offer_steps(ckpt, [1])
        ckpt.close()
    assert versions(tmp_path) == {1: 1}


def test_a_last_step_whose_write_was_allowed_to_fail_is_written_again(tmp_path, writes):
    writes.fail_next(1)
    with Checkpointer(tmp_path, every_steps=2, max_failed_saves=1) as ckpt:
        offer_steps(ckpt, [1, 2])
    assert versions(tmp_path) == {2: 2}


def test_a_last_step_that_cannot_be_written_is_an_error(tmp_path, writes):
    writes.fail_next(1)
    with pytest.raises(StorageError), Checkpointer(tmp_path, max_failed_saves=9) as ckpt:
        offer_steps(ckpt, [1])


def test_a_step_with_a_device_axis_is_a_step(tmp_path):
    with Checkpointer(tmp_path, every_steps=2, replicated=True) as ckpt:
        for step in (1, 2, 3):
            state = jax_utils.replicate({"step": jnp.int32(step)})
            assert ckpt.due(state["step"]) == (step == 2)
            ckpt.maybe_save(state["step"], state)
    assert jaxckpt.steps(tmp_path) == [2, 3]
