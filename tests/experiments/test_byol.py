import signal

import jax
import numpy as np
import pytest
from absl.app import UsageError

import jaxckpt
from experiments.byol import BYOL
from experiments.byol_parts import augment
from jaxckpt.trackers.jsonl import read_points, read_resumes
from tests.runner import jobs

MODULE = "experiments.byol"
# The schedules depend on the last step, so every start of a run has the same one.
LAST = 150
SMALL = [
    "--config.width=8",
    "--config.image_size=8",
    "--config.batch_size=32",
    f"--max_steps={LAST}",
    "--log_interval=1",
    "--eval_interval=0",
    "--save_checkpoint_interval=0.01",
]


def experiment(max_steps=LAST, **settings):
    config = BYOL.default_config()
    config.update(settings)
    return BYOL(config, seed=0, max_steps=max_steps)


def curve(directory):
    return [(point["step"], point["loss"]) for point in read_points(directory)]


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    return jobs.quick_compiles(tmp_path_factory.mktemp("compiled"))


@pytest.mark.ci
def test_a_killed_trainer_resumes_exactly_while_an_evaluator_follows_it(tmp_path, env):
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    flags = [*SMALL, f"--checkpoint_dir={killed}"]
    jobs.run(MODULE, [*SMALL, f"--checkpoint_dir={whole}"], env)
    with jobs.Job(MODULE, [*flags, "--mode=eval"], env) as evaluator:
        resumes = []
        for signum, status in ((signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 143)):
            before = jobs.newest_step(killed)
            with jobs.Job(MODULE, flags, env) as trainer:
                trainer.wait_until(lambda before=before: jobs.newest_step(killed) > before)
                trainer.process.send_signal(signum)
                trainer.finish(status)
            resumes.append(jobs.newest_step(killed))
        evaluator.wait_until(lambda: read_points(killed, "metrics-eval"))
        jobs.run(MODULE, flags, env)
        evaluator.finish()

    assert 0 < resumes[0] < resumes[1] < LAST
    assert read_resumes(killed) == resumes
    jobs.assert_same_state(killed, whole)
    assert [step for step, _ in curve(killed)] == list(range(1, LAST + 1))
    assert curve(killed) == curve(whole)

    points = read_points(killed, "metrics-eval")
    steps = [point["step"] for point in points]
    assert len(steps) > 1 and steps == sorted(set(steps)) and steps[-1] == LAST
    best = max(points, key=lambda point: point["eval/probe_accuracy"])
    assert jaxckpt.info(killed / "best", step="best").step == best["step"]
    assert jaxckpt.load(killed / "best", step="best").keys() == {"online", "target", "opt_state"}


@pytest.mark.ci
def test_the_probe_clearly_beats_the_untrained_encoder():
    byol = experiment(max_steps=300, width=16)
    state, decays = byol.init(), []
    for step in range(byol.max_steps):
        state, metrics = byol.step(state, step)
        decays.append(float(metrics["target_decay"][0]))
    scores = byol.evaluate(state)
    assert scores["probe_accuracy"] > scores["probe_accuracy_untrained"] + 0.08
    assert (decays[0], decays[-1]) == pytest.approx((0.97, 1), abs=1e-5)
    assert decays == sorted(decays)
    # A save keeps one replica, so the batch statistics too must be the same on all.
    assert all((leaf == leaf[0]).all() for leaf in jax.tree.leaves(jax.device_get(state)))


def test_held_out_images_are_never_trained_on_or_fitted(tmp_path):
    numbered = np.broadcast_to(np.arange(80, dtype=np.uint8)[:, None, None], (80, 8, 8))
    np.savez(tmp_path / "data.npz", images=numbered, labels=np.arange(80) % 2)
    byol = experiment(data=str(tmp_path / "data.npz"), image_size=8, batch_size=60)
    trained_on = set(np.unique(byol.batches.at(0)))
    assert set(byol.held_out) == set(range(80)) - trained_on
    assert np.bincount(byol.labels[byol.held_out]).tolist() == [10, 10]
    assert set(byol.labelled) < trained_on


def test_data_without_classes_is_refused_before_training(tmp_path):
    np.savez(tmp_path / "data.npz", images=np.zeros((8, 8, 8), np.uint8))
    with pytest.raises(UsageError, match="two classes"):
        experiment(data=str(tmp_path / "data.npz"))


@pytest.mark.slow
def test_views_differ_and_are_mirrored_only_on_request():
    left_half = np.zeros((16, 16, 3), np.float32)
    left_half[:, :8] = 1
    keys = jax.random.split(jax.random.key(0), 40)
    views = jax.jit(jax.vmap(augment, (0, None, None)), static_argnums=2)
    for flip, sides in ((False, {True}), (True, {True, False})):
        found = np.asarray(views(keys, left_half, flip))
        assert len(np.unique(found, axis=0)) == len(keys)
        assert {view[:, :8].mean() > view[:, 8:].mean() for view in found} == sides
