import argparse
import collections
import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.core import FrozenDict
from ml_collections import ConfigDict
from PIL import Image

from jaxckpt.trackers import ConsoleTracker
from jaxckpt.trackers.images import to_pictures
from jaxckpt.trackers.values import as_step, flatten, to_json


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (np.float32(0.5), 0.5),
        (np.float64(0.1), 0.1),
        (np.longdouble(0.5), 0.5),
        (np.int64(2**62 + 1), 2**62 + 1),
        (np.bool_(True), True),
        (np.array([7]), 7),
        (np.array([1.0, 2.0], jnp.bfloat16), 1.5),
        (np.array(1.5, jnp.float8_e4m3fn), 1.5),
        ("text", "text"),
        (None, None),
    ],
)
def test_scalars_become_pythons_own(given, expected):
    value = flatten({"x": given})["x"]
    assert (value, type(value)) == (expected, type(expected))


def test_jax_values_are_fetched_and_a_device_axis_is_averaged():
    per_device = jax.pmap(lambda x: x)(np.arange(4.0))
    flat = flatten({"a": jnp.bfloat16(2), "b": per_device, "c": jnp.float32("nan")})
    assert (flat["a"], flat["b"], math.isnan(flat["c"])) == (2.0, 1.5, True)


def test_nested_names_are_joined_and_never_merged():
    pair = collections.namedtuple("Pair", "g d")(1, 2)
    flat = flatten({"a": FrozenDict({"b": {3: 4}}), "loss": pair, "top": [0.5, 0.75]})
    assert flat == {"a/b/3": 4, "loss/g": 1, "loss/d": 2, "top/0": 0.5, "top/1": 0.75}
    with pytest.raises(ValueError, match="'a/b'"):
        flatten({"a/b": 1, "a": {"b": 2}})


def test_a_step_may_be_an_array_but_not_a_fraction():
    assert [as_step(s) for s in (3, np.int32(3), jnp.array(3), np.full(4, 3), 3.0)] == [3] * 5
    with pytest.raises(TypeError, match="whole number"):
        as_step(1.5)


def test_any_settings_become_strict_json():
    settings = {"a": ConfigDict({"b": (1, math.inf)}), "c": argparse.Namespace(d=np.arange(2))}
    assert json.loads(to_json(settings)) == {"a": {"b": [1, "Infinity"]}, "c": {"d": [0, 1]}}


PIXELS = np.random.default_rng(0).integers(0, 256, (2, 5, 6, 3), np.uint8)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x,
        list,
        lambda x: x / 255,
        lambda x: jnp.asarray(x / 127.5 - 1),
        lambda x: x.astype(np.float16),
        lambda x: x.astype(np.int64),
        lambda x: x.transpose(0, 3, 1, 2),
        lambda x: (Image.fromarray(image) for image in x),
    ],
)
def test_every_form_of_a_batch_gives_the_same_pixels(form):
    pictures = to_pictures(form(PIXELS), ["first"])
    np.testing.assert_array_equal([picture.pixels for picture in pictures], PIXELS)
    assert [picture.caption for picture in pictures] == ["first", None]


def test_one_image_and_grey_batches_are_told_apart():
    assert [p.pixels.shape for p in to_pictures(PIXELS[0], "only")] == [(5, 6, 3)]
    assert [p.pixels.shape for p in to_pictures(PIXELS[..., 0], ())] == [(5, 6, 1)] * 2


def test_overshoot_is_clipped_and_nan_is_black():
    (picture,) = to_pictures([np.array([[-0.1, 0.2, 1.2, np.nan, np.inf]])], None)
    assert picture.pixels.ravel().tolist() == [0, 51, 255, 0, 255]


def test_bad_images_are_refused_with_the_reason():
    with pytest.raises(ValueError, match="3 captions for 2 images"):
        to_pictures(PIXELS, ["a", "b", "c"])
    with pytest.raises(ValueError, match=r"shape \(5, 6, 7\)"):
        to_pictures([np.zeros((5, 6, 7))], ())


def test_the_console_prints_one_harmless_line_for_each_call(tmp_path, capsys):
    tracker = ConsoleTracker(tmp_path)
    tracker.resume(2)
    tracker.init(lr=0.1)
    tracker.log({"loss": {"g": jnp.float32(0.1), "d": math.nan}, "note": "\x1b[2J\né"}, step=3)
    tracker.log_images(PIXELS, ["cat"], "samples")
    assert capsys.readouterr().out.splitlines() == [
        "resuming from step 2",
        'config={"lr": 0.1}',
        r"step 3: loss/g=0.1 loss/d=nan note=\x1b[2J\né",
        "samples=2 images (cat)",
    ]
