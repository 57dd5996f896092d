"""A run that has diverged is refused, and nothing else is taken for one."""

import re
import shlex
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxckpt
from jaxckpt import Checkpointer, ConflictError
from jaxckpt.transforms.select import leaves_in
from tests.cli.commands import cli, cli_json
from tests.cluster.simulation import simulated_job
from tests.guarantees.runs import arrays_file, flip_bit, forged, step_folder

BLOCK = 1 << 15
"""How many float32 values the smallest block holds."""


def weights(step, diverges_at=3):
    value = np.nan if step >= diverges_at else step
    return {name: np.full(100, value, "float32") for name in ("w", "mu", "nu")}


def with_one_nan(values, is_due=True):
    values = np.array(values, "float32")
    values[-1] = np.nan if is_due else 0
    return values


def train(run, state_at, steps=range(1, 6)):
    with Checkpointer(run) as ckpt:
        for step in steps:
            ckpt.save(step, state_at(step))
    return run


def resumed_step(run, like, **options):
    with Checkpointer(run) as ckpt:
        return ckpt.resume(like, **options)[1]


def refusal(run, like):
    with pytest.raises(ConflictError, match="has diverged") as caught:
        resumed_step(run, like)
    return str(caught.value)


def commands_in(message):
    return [shlex.split(each) for each in re.findall(r"run: jaxckpt (.*)", message)]


def test_resume_refuses_a_diverged_run_and_its_command_goes_back(tmp_path):
    run = train(tmp_path / "my run", weights)
    message = refusal(run, weights(0))
    assert "Step 2 is the last healthy one" in message
    assert jaxckpt.steps(run) == [2, 4, 5]
    assert resumed_step(run, weights(0), step=5) == 5
    assert np.isnan(jaxckpt.load(run)["w"]).all()
    (command,) = commands_in(message)
    cli(*command)
    assert resumed_step(run, weights(0)) == 2


def test_a_real_model_that_blows_up_is_refused(tmp_path):
    graph, params = nnx.split(nnx.Linear(8, 8, rngs=nnx.Rngs(0)))
    tx = optax.sgd(0.1, momentum=0.9)
    state = first = {"params": params, "opt": tx.init(params), "rng": jax.random.key(0)}

    @jax.jit
    def update(state, batch):
        grads = jax.grad(lambda p: (nnx.merge(graph, p)(batch) ** 2).mean())(state["params"])
        updates, opt = tx.update(grads, state["opt"])
        return state | {"params": optax.apply_updates(state["params"], updates), "opt": opt}

    with Checkpointer(tmp_path, every_steps=1) as ckpt:
        for step in range(1, 9):
            state = update(state, jnp.full((4, 8), 1e30 if step == 4 else 1.0))
            ckpt.maybe_save(step, state)
    assert "Step 3 is the last healthy one" in refusal(tmp_path, first)


def test_convert_and_average_refuse_the_newest_step_unless_it_is_named(tmp_path):
    run, output = train(tmp_path / "run", weights), tmp_path / "model.safetensors"
    for command in (
        ["convert", run, output],
        ["convert", run, tmp_path / "all", "--all_steps", "--to=safetensors"],
        ["average", run, "-o", output],
        ["average", run, "--last=2", "-o", output],
        ["average", step_folder(run, 2), run, "-o", output],
    ):
        assert "Step 2 is the last healthy one" in cli(*command, status=2)
    with pytest.raises(ConflictError, match="has diverged"):
        jaxckpt.average([run])
    assert [each.name for each in tmp_path.iterdir()] == ["run"]

    cli("convert", run, output, "--step=5")
    cli("convert", step_folder(run, 5), output, "--overwrite")
    cli("average", run, "--step=4", "--step=5", "-o", output, "--overwrite")
    assert np.isnan(jaxckpt.average([run], step=5)["w"]).all()
    cli("convert", run, tmp_path / "copy", "--all_steps", "--to=jaxckpt")
    assert "Step 2 is the last healthy one" in refusal(tmp_path / "copy", weights(0))


BYSTANDERS = {
    "frozen weights": lambda step: np.arange(40 * BLOCK, dtype="float32"),
    "a mask": lambda step: np.full(40 * BLOCK, -np.inf, "float32"),
    "a placeholder": lambda step: np.float32(np.nan),
    "a history that starts as NaN": lambda step: np.where(np.arange(20 * BLOCK) < step, 1, np.nan),
    "a Python placeholder": lambda step: float("inf"),
    "integers": lambda step: np.full(40 * BLOCK, -step),
}


@pytest.mark.parametrize("bystander", BYSTANDERS.values(), ids=BYSTANDERS)
def test_masks_placeholders_and_frozen_weights_neither_trigger_nor_hide(tmp_path, bystander):
    def state_at(step):
        return weights(step, diverges_at=7) | {"other": bystander(step)}

    train(tmp_path, state_at, range(1, 7))
    assert resumed_step(tmp_path, state_at(0)) == 6 and jaxckpt.steps(tmp_path) == [5, 6]
    assert not any(each["unhealthy"] for each in cli_json("ls", tmp_path)["steps"])
    for step in (7, 8, 9):  # Each by a new job.
        train(tmp_path, state_at, [step])
    assert "Step 6 is the last healthy one" in refusal(tmp_path, state_at(0))


def new_run(run, fresh, state_at, **options):
    with Checkpointer(run) as ckpt:
        ckpt.resume(fresh, **options)
        for step in (1, 2, 3):
            ckpt.save(step, state_at(step))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_run_that_diverges_before_its_first_checkpoint_is_refused(tmp_path, bad):
    def fresh():
        model = nnx.Linear(4, 8, rngs=nnx.Rngs(0), param_dtype=jnp.bfloat16)
        return {"model": nnx.state(model), "history": jnp.full(8 * BLOCK, jnp.nan)}

    like, blown_up = jax.eval_shape(fresh), jax.tree.map(lambda each: each + bad, fresh())
    new_run(tmp_path, like, lambda step: blown_up, init=fresh)
    assert "No healthy step is left" in refusal(tmp_path, like)


@pytest.mark.parametrize("template", ["the first state", "zeros"])
@pytest.mark.parametrize("bystander", BYSTANDERS.values(), ids=BYSTANDERS)
def test_masks_and_placeholders_in_a_first_checkpoint_stop_nothing(tmp_path, bystander, template):
    def state_at(step):
        return {"w": np.full(3, step * 1.0), "other": [bystander(step)] * copies}

    copies = 1 if template == "zeros" else 3
    fresh = jax.tree.map(lambda each: np.zeros_like(each) if np.ndim(each) else each, state_at(0))
    new_run(tmp_path, fresh if template == "zeros" else state_at(0), state_at)
    assert resumed_step(tmp_path, state_at(0)) == 3
    assert not any(each["unhealthy"] for each in cli_json("ls", tmp_path)["steps"])


def test_all_hosts_refuse_a_run_that_diverged_before_its_first_checkpoint(tmp_path):
    def first_job(host, ckpt):
        ckpt.resume(weights(0))
        ckpt.save(5, weights(5))
        ckpt.close()

    def second_job(host, ckpt):
        with pytest.raises(ConflictError, match="has diverged"):
            ckpt.resume(weights(0))
        return "refused"

    assert simulated_job(2, tmp_path)[1](first_job) == [None] * 2
    assert simulated_job(2, tmp_path)[1](second_job) == ["refused"] * 2


def test_weights_that_are_infinite_throughout_are_refused(tmp_path):
    def state_at(step):
        value = step if step < 3 else np.inf
        return {"w": np.full(9, value, "float32"), "b": np.full(3, -value, "float32")}

    train(tmp_path, state_at)
    assert "Step 2 is the last healthy one" in refusal(tmp_path, state_at(0))


@pytest.mark.parametrize("is_whole", [False, True], ids=["frozen weights", "trained weights"])
def test_a_mask_that_was_finite_at_first_stops_nothing(tmp_path, is_whole):
    def state_at(step):
        mask = np.zeros(8 * BLOCK, "float32")
        if step > 2:
            mask[:: 1 if is_whole else 2] = -np.inf
        return {"w": np.full(3, step if is_whole else 1, "float32"), "mask": mask}

    assert resumed_step(train(tmp_path, state_at), state_at(0)) == 5


def start_over(run, state_at, steps):
    with Checkpointer(run, every_steps=10) as ckpt:
        for step in (0, *steps):
            ckpt.maybe_save(step + 1, state_at(step))


def test_another_models_steps_do_not_make_a_placeholder_count(tmp_path):
    train(tmp_path, lambda step: {"buffer": np.zeros(3)})
    start_over(tmp_path, lambda step: {"buffer": np.full(3, np.nan)}, [9, 19])
    assert resumed_step(tmp_path, {"buffer": np.zeros(3)}) == 20


def test_a_refusal_never_offers_another_models_step(tmp_path):
    train(tmp_path, lambda step: weights(1))
    start_over(tmp_path, lambda step: weights(step, diverges_at=15), [9, 19])
    shutil.rmtree(step_folder(tmp_path, 10))
    assert "No healthy step is left" in refusal(tmp_path, weights(0))


def test_a_placeholder_counts_once_it_has_been_finite(tmp_path):
    train(tmp_path, lambda step: {"w": np.full(3, 1.0 if step == 2 else np.nan)})
    assert "Step 2 is the last healthy one" in refusal(tmp_path, {"w": np.zeros(3)})


STRAYS = {
    "a history": lambda step: with_one_nan(np.full(50, step), step >= 3),
    "a replay buffer": lambda step: with_one_nan(np.arange(40 * BLOCK) < step, step >= 3),
    "a Python float": lambda step: np.nan if step >= 3 else 1.0,
}


@pytest.mark.parametrize("stray", STRAYS.values(), ids=STRAYS)
def test_a_stray_nan_stops_nothing_and_costs_no_later_step(tmp_path, stray):
    def state_at(step):
        return weights(step, diverges_at=8) | {"stray": stray(step)}

    run = train(tmp_path / "run", state_at, range(1, 8))
    assert resumed_step(run, state_at(0)) == 7
    cli("convert", run, tmp_path / "model.safetensors")

    train(run, state_at, range(8, 12))
    train(run, state_at, [12])
    assert jaxckpt.steps(run) == [2, 7, 11, 12]
    to_last_healthy, to_before_spread = commands_in(refusal(run, state_at(0)))
    assert to_last_healthy[2] == "2"
    cli(*to_before_spread)
    assert resumed_step(run, state_at(0)) == 7


def test_a_nan_metric_beside_finite_weights_stops_nothing(tmp_path):
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, weights(1), metrics={"fid": 9.0})
        ckpt.save(2, weights(2), metrics={"fid": np.nan})
    assert resumed_step(tmp_path, weights(0)) == 2


def test_a_damaged_healthy_step_does_not_hide_the_divergence(tmp_path):
    train(tmp_path, weights)
    flip_bit(arrays_file(tmp_path, 2))
    refusal(tmp_path, weights(0))
    shutil.rmtree(step_folder(tmp_path, 2))
    assert "No healthy step is left" in refusal(tmp_path, weights(0))


def test_all_hosts_refuse_together_and_a_stray_nan_on_each_stops_none(tmp_path):
    def state_at(step, host):
        buffer = with_one_nan(np.full(6 * BLOCK, step + host / 8), step >= 2)
        model = {f"w{n}": np.full(3, np.nan if step >= 3 else step * 1.0) for n in range(5)}
        return model | {"buffer": buffer * (np.nan if step >= 3 else 1)}

    def job(steps):
        def work(host, ckpt):
            try:
                start = ckpt.resume(state_at(0, host))[1]
            except ConflictError as error:
                return str(error)
            for step in steps:
                ckpt.save(step, state_at(step, host))
            ckpt.close()
            return start

        return simulated_job(6, tmp_path)[1](work)

    assert job([1, 2]) == [0] * 6
    assert job([3]) == [2] * 6
    assert all("Step 1 is the last healthy one" in each for each in job([]))


def test_a_run_of_format_2_that_had_diverged_is_refused(tmp_path):
    train(tmp_path, weights)
    for step in (2, 4, 5):
        with forged(step_folder(tmp_path, step)) as manifest:
            del manifest["nonfinite"]
            manifest.update(version=2, nan_in=None if step == 2 else "w")
    assert "Step 2 is the last healthy one" in refusal(tmp_path, weights(0))


def test_a_run_of_format_2_that_diverges_now_is_refused(tmp_path):
    sample = Path(__file__).parents[1] / "format/version_2/by-position"
    run = Path(shutil.copytree(sample, tmp_path / "run"))
    (last,) = jaxckpt.steps(run)
    state = jaxckpt.load(run)
    for array in leaves_in(state).values():
        if getattr(array, "dtype", None) == "float32":
            array[...] = np.nan
    train(run, lambda step: state, [last + 1])
    assert f"Step {last} is the last healthy one" in refusal(run, state)
