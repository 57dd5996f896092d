"""Retention keeps what a person would want kept: a healthy step, pins, and what was for good."""

import shlex

import jax.numpy as jnp
import numpy as np
import pytest

import jaxckpt
from jaxckpt import Checkpointer, Keep, NotFoundError
from jaxckpt.cli import main
from tests.cli.commands import cli, cli_json
from tests.guarantees import disk
from tests.guarantees.runs import save_steps, state_of, step_folder, versions, warnings_heard

NAN = float("nan")


def weights(size=8, dtype="float32", value=NAN, where=slice(None)):
    return {"small": [np.ones(2)] * 300, "w": jnp.ones(size, dtype).at[where].set(value)}


def save(folder, step, state, loss=1.0, **options):
    with Checkpointer(folder, **options) as ckpt:
        ckpt.save(step, state, metrics={"loss": loss})


@pytest.mark.parametrize(
    ("state", "loss", "cause"),
    [
        (weights(value=1), NAN, "'loss' is nan"),
        (weights(value=1), -np.inf, "'loss' is -inf"),
        (weights(where=5), 1, "'w' holds NaN"),
        (weights(dtype="bfloat16"), 1, "'w' holds NaN"),
        (weights(dtype="float8_e4m3fn"), 1, "'w' holds NaN"),
        (weights(dtype="complex64"), 1, "'w' holds NaN"),
        (weights(1 << 22, where=slice(3 << 20, None)), 1, "'w' holds NaN"),
    ],
)
def test_the_last_healthy_step_is_never_deleted(tmp_path, state, loss, cause):
    run = tmp_path / "my run"
    for step in (1, 2):
        save(run, step, weights(state["w"].size, value=step))
    with warnings_heard() as heard:
        for step in (3, 4, 5):  # Each by a new job.
            save(run, step, state, loss)
    assert jaxckpt.steps(run) == [2, 4, 5]
    assert len(heard) == 3 and cause in heard[-1] and "Step 2 is the last healthy" in heard[-1]
    assert [bool(each["unhealthy"]) for each in cli_json("ls", run)["steps"]] == [False, True, True]
    assert cli("ls", run).count("unhealthy") == 2
    cli("prune", run, "--keep_last=1", "--yes")
    assert jaxckpt.steps(run) == [2, 5]
    assert main([*shlex.split(heard[-1].partition("run: jaxckpt")[2]), "--yes"]) == 0
    assert jaxckpt.steps(run) == [2]


def test_a_run_that_recovers_lets_the_old_step_go(tmp_path):
    for step, loss in enumerate([1, NAN, NAN, NAN, 1]):
        save(tmp_path, step, 0, loss)
    assert jaxckpt.steps(tmp_path) == [3, 4]


def test_infinity_in_an_array_and_nan_from_the_first_step_get_no_warning(tmp_path):
    with warnings_heard() as heard:
        for step in range(4):
            save(tmp_path / "mask", step, weights(value=-np.inf))
            save(tmp_path / "sentinel", step, weights())
    assert not heard
    assert jaxckpt.steps(tmp_path / "mask") == jaxckpt.steps(tmp_path / "sentinel") == [2, 3]


def test_a_metric_that_was_always_infinite_does_not_cost_the_last_good_step(tmp_path):
    with Checkpointer(tmp_path) as ckpt, warnings_heard() as heard:
        for step, value in enumerate([2, 1, NAN, NAN, NAN], 1):
            ckpt.save(step, weights(value=value), metrics={"best_so_far": np.inf})
        assert ckpt.steps() == [2, 4, 5]
    assert len(heard) == 3 and "'w' holds NaN. Step 2 is the last" in heard[-1]


@pytest.mark.parametrize("by_command", [False, True])
def test_a_pinned_step_stays_until_it_is_unpinned(tmp_path, by_command):
    with Checkpointer(tmp_path, keep=Keep(last=1)) as ckpt:
        ckpt.save(1, state_of(1))
        if by_command:
            ckpt.wait()
        cli("pin", tmp_path, 1) if by_command else ckpt.pin(1)
        for step in (2, 3):
            ckpt.save(step, state_of(step))
        assert ckpt.steps() == [1, 3]
        cli("prune", tmp_path, "--keep_last=1", "--yes")
        assert versions(tmp_path) == {1: 1, 3: 3}
        assert "pinned" in cli("ls", tmp_path)
        cli("unpin", tmp_path, 1) if by_command else ckpt.unpin(1)
        ckpt.save(4, state_of(4))
        assert ckpt.steps() == [4]
        for change in (ckpt.pin, ckpt.unpin):
            with pytest.raises(NotFoundError, match=r"step 1 .* \[4\]"):
                change(1)
    assert [each.name for each in tmp_path.iterdir()] == ["step_00000004"]


def test_a_pin_works_in_a_bucket(bucket):
    run = save_steps(f"{bucket}/run", [1])
    cli("pin", run, 1)
    assert versions(save_steps(run, [2, 3], Keep(last=1))) == {1: 1, 3: 3}


def test_a_pinned_step_that_is_rewound_keeps_its_files_and_frees_its_number(tmp_path):
    with Checkpointer(save_steps(tmp_path, [1, 2]), keep=Keep(last=1)) as ckpt:
        ckpt.pin(2)
        [old] = step_folder(tmp_path, 2).glob("arrays-*")
        ckpt.rewind(1)
        assert "unpin`: step 2" in cli("prune", tmp_path, "--yes")
        for step in (2, 3):
            ckpt.save(step, state_of(step))
        assert ckpt.steps() == [3] and old.exists()


@pytest.mark.slow
@pytest.mark.parametrize("first", ["job", "prune", "pin"])
def test_a_pin_beside_a_running_job_holds_or_is_refused(tmp_path, first):
    def pin():
        statuses.append(main(["pin", str(run), "1"]))

    def delete():
        if first == "prune":
            return main(["prune", str(run), "--keep_last=1", "--yes"])
        return save_steps(run, [3], Keep(last=1))

    outcomes = set()
    for number in range(1000):
        run, statuses = save_steps(tmp_path / str(number), [1, 2]), []
        outer, inner = (pin, delete) if first == "pin" else (delete, pin)
        with disk.cutting_in(number, inner) as has_cut_in, warnings_heard():
            outer()
        if not has_cut_in:
            break
        outcomes.add(statuses[0])
        assert (versions(run).get(1) == 1) == (statuses == [0])
    assert outcomes == {0, 2}


def test_what_was_kept_for_good_stays_when_a_later_job_leaves_the_rule_unset(tmp_path):
    first = Keep(last=1, every_steps=10, best=1, metric="loss")
    for step, loss in {5: 3, 10: 3, 15: 1, 20: 3, 25: 3}.items():
        save(tmp_path, step, 0, loss, keep=first)
    for step in (30, 35, 40, 45):
        save(tmp_path, step, 0, 2, keep=Keep())
    assert jaxckpt.steps(tmp_path) == [10, 15, 20, 40, 45]
    save(tmp_path, 50, 0, 2, keep=Keep(every_steps=20))
    assert jaxckpt.steps(tmp_path) == [15, 20, 40, 45, 50]
    save(tmp_path, 55, 0, 9, keep=Keep(last=1, best=1, metric="loss", mode="max"))
    assert jaxckpt.steps(tmp_path) == [20, 40, 55]
    cli("prune", tmp_path, "--keep_last=1", "--yes")
    assert jaxckpt.steps(tmp_path) == [55]


def test_the_same_holds_for_what_was_kept_by_the_clock(tmp_path):
    save_steps(tmp_path, [1, 2, 3], Keep(last=1, every_secs=10**9))
    assert jaxckpt.steps(save_steps(tmp_path, [4, 5], Keep(last=1))) == [1, 5]


def test_a_metric_that_a_save_lacks_gets_one_warning(tmp_path):
    keep = Keep(best=1, metric="accuracy")
    with warnings_heard() as heard, Checkpointer(tmp_path, keep=keep) as ckpt:
        ckpt.save(1, 0, metrics={"accuracy": 1})
        assert not heard
        for step in (2, 3):
            ckpt.save(step, 0, metrics={"loss": 1, "eval": {"top1": 2}})
    [warning] = heard
    assert all(name in warning for name in ("accuracy", "loss", "eval/top1"))
