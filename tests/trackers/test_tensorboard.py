import io
import math

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from jaxckpt.trackers import TensorBoardTracker, journal
from tests.trackers.readers import tensorboard_curve, tensorboard_run
from tests.trackers.stores import like_a_bucket


def log_steps(tracker, steps, attempt):
    for step in steps:
        tracker.log({"attempt": attempt}, step=step)
    tracker.flush()


def test_tensorboard_reads_numbers_text_and_images(tmp_path):
    with TensorBoardTracker(tmp_path) as tracker:
        tracker.init(lr=0.1)
        tracker.log({"loss": {"g": jnp.bfloat16(0.5), "d": np.nan}, "n": np.int8(3)}, step=4)
        tracker.log({"huge": 1e300})
        images = [np.full((5, 6, 1), 0.2), np.full((5, 6, 3), 9, np.uint8)]
        tracker.log_images(images, ["*grey*"], "samples", step=6)
    run = tensorboard_run(tmp_path)
    assert tensorboard_curve(run, "loss/g") == [(4, 0.5)]
    assert tensorboard_curve(run, "n") == [(4, 3)]
    assert tensorboard_curve(run, "huge") == [(5, math.inf)]
    assert math.isnan(run.Scalars("loss/d")[0].value)
    (grey,), (colour,) = run.Images("samples/0"), run.Images("samples/1")
    assert (grey.step, grey.height, grey.width) == (6, 5, 6)
    assert Image.open(io.BytesIO(grey.encoded_image_string)).getpixel((0, 0)) == 51
    assert Image.open(io.BytesIO(colour.encoded_image_string)).getpixel((0, 0)) == (9, 9, 9)
    texts = {tag: run.Tensors(tag)[0].tensor_proto.string_val[0] for tag in run.Tags()["tensors"]}
    assert texts == {"config": b'    {"lr": 0.1}', "samples/0/caption": b"    *grey*"}


@pytest.mark.parametrize("place", [str, like_a_bucket])
def test_a_resume_leaves_one_curve_also_in_a_tensorboard_that_is_running(
    tmp_path, place, monkeypatch
):
    monkeypatch.setattr(journal, "PART_BYTES", 150)
    first = TensorBoardTracker(place(tmp_path))
    first.resume(0)
    for step in range(1, 7):
        log_steps(first, [step], attempt=0)
    running = tensorboard_run(tmp_path)
    assert len(running.Scalars("attempt")) == 6

    second = TensorBoardTracker(place(tmp_path))
    second.resume(2)
    log_steps(second, [2, 3, 4], attempt=1)
    expected = [(1, 0), (2, 0), (3, 1), (4, 1)]
    assert tensorboard_curve(tensorboard_run(tmp_path), "attempt") == expected
    assert tensorboard_curve(running.Reload(), "attempt") == expected


@pytest.mark.parametrize("place", [str, like_a_bucket])
def test_our_points_follow_another_writers(tmp_path, place):
    writers = pytest.importorskip("tensorboardX")
    with writers.SummaryWriter(str(tmp_path)) as theirs:
        for step in (1, 2, 3, 4):
            theirs.add_scalar("attempt", 0, step)
    (file,) = tmp_path.iterdir()
    before, running = file.read_bytes(), tensorboard_run(tmp_path)
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    for attempt, resumed in [(1, 2), (2, 3)]:
        tracker = TensorBoardTracker(place(tmp_path))
        tracker.resume(resumed)
        log_steps(tracker, range(resumed + 1, 6), attempt)
        served = EventAccumulator(str(tmp_path), {"tensors": 0}).Reload().Tensors("attempt")
        assert [each.step for each in served] == [1, 2, 3, 4, 5]
    expected = [(1, 0), (2, 0), (3, 1), (4, 2), (5, 2)]
    assert tensorboard_curve(tensorboard_run(tmp_path), "attempt") == expected
    assert tensorboard_curve(running.Reload(), "attempt") == expected
    assert file.read_bytes() == before


@pytest.mark.parametrize("tail", [lambda data: data[:-5], lambda data: data[:-44] + bytes(60)])
def test_a_record_cut_by_a_crash_does_not_hide_later_ones(tmp_path, tail):
    log_steps(TensorBoardTracker(tmp_path), [1, 2, 3], attempt=0)
    (file,) = tmp_path.iterdir()
    file.write_bytes(tail(file.read_bytes()))
    tracker = TensorBoardTracker(tmp_path)
    tracker.resume(1)
    log_steps(tracker, [2], attempt=1)
    assert tensorboard_curve(tensorboard_run(tmp_path), "attempt") == [(1, 0), (2, 1)]


def test_a_record_whose_end_never_reached_the_disk_is_dropped(tmp_path):
    log_steps(TensorBoardTracker(tmp_path), [1, 2], attempt=0)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-20] + bytes(20))
    tracker = TensorBoardTracker(tmp_path)
    tracker.resume(1)
    log_steps(tracker, [2], attempt=1)
    assert tensorboard_curve(tensorboard_run(tmp_path), "attempt") == [(1, 0), (2, 1)]
