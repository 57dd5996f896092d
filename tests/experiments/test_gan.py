import re
import signal

import numpy as np
import pytest
from PIL import Image

import jaxckpt
from jaxckpt.trackers.jsonl import read_points
from tests.runner import jobs

pytestmark = pytest.mark.slow
GAN = "experiments.gan"


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    return jobs.quick_compiles(tmp_path_factory.mktemp("compiled"))


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    data = tmp_path_factory.mktemp("data") / "images.npz"
    np.savez(data, images=np.random.default_rng(0).integers(0, 256, (50, 8, 8, 3), np.uint8))
    return [*jobs.SMALL_GAN, f"--data={data}", "--config.image_size=8"]


@pytest.mark.ci
def test_a_killed_and_preempted_gan_ends_with_the_bits_of_an_uninterrupted_one(
    tmp_path, env, flags
):
    stopped, straight = tmp_path / "stopped", tmp_path / "straight"
    jobs.interrupt(GAN, stopped, flags, signal.SIGKILL, env)
    output = jobs.interrupt(GAN, stopped, [*flags, "--log_interval=1"], signal.SIGTERM, env)
    assert jobs.newest_step(stopped) == int(re.findall(r"step (\d+)/", output)[-1])

    last = jobs.newest_step(stopped) + 20
    # As a URL this time, which must find the same run.
    as_url = [*flags, f"--checkpoint_dir={stopped.as_uri()}", f"--max_steps={last}"]
    assert "resumed from step" in jobs.run(GAN, as_url, env)
    jobs.run(GAN, [*flags, f"--checkpoint_dir={straight}", f"--max_steps={last}"], env)
    jobs.assert_same_state(stopped, straight)

    state = jaxckpt.load(stopped)
    assert state.generator.step == last and state.epoch == last * 12 // 50 and state.pl_mean > 0
    assert jaxckpt.info(stopped, step="best").metrics["eval/pixel_pca_frechet"] > 0
    assert read_points(stopped)[-1]["step"] == last
    grids = [Image.open(run / f"images/samples_{last:08d}.png") for run in (stopped, straight)]
    assert grids[0].mode == "RGB" and grids[0].tobytes() == grids[1].tobytes()


@pytest.mark.ci
def test_the_pod_demo_preempts_one_process_and_ends_with_the_same_bits(tmp_path, env, flags):
    options = ["--pod", "--max_steps=160", f"--output_dir={tmp_path}", "--", *flags]
    options += ["--eval_interval=0", "--save_checkpoint_interval=inf", "--save_every_steps=10"]
    output = jobs.run("experiments.demo", options, env)
    assert "Sent SIGTERM to process 1" in output and "have the same bits" in output
    assert re.search(r"resumed from step \d+ .* on 4 cpu devices of 2 hosts", output)
    (folder,) = tmp_path.glob("demo-*")
    jobs.assert_same_state(folder / "straight", folder / "interrupted")
