import numpy as np
import pytest
from absl.app import UsageError
from PIL import Image

from experiments.images import load_images

GREY = np.random.default_rng(0).integers(0, 256, (6, 8, 8), np.uint8)
COLOUR = np.random.default_rng(1).integers(0, 256, (6, 8, 8, 3), np.uint8)
LABELS = np.array([0, 1, 2, 0, 1, 2])


def test_the_default_is_the_digits():
    images = load_images("", 8)
    assert images.pixels.shape == (1797, 8, 8, 1)
    assert images.pixels.max() == 255
    assert images.labels[:10].tolist() == list(range(10))


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": GREY, "labels": LABELS},
        {"x_test": GREY[:2], "y_test": LABELS[:2], "x_train": GREY, "y_train": LABELS},
        {"X": GREY.reshape(6, 64).astype(float), "y": LABELS.astype(str)},
        {"arr_0": GREY[:, None] / 255, "arr_1": LABELS + 1},
        {"faces": GREY[..., None] / 127.5 - 1, "labels": np.eye(3)[LABELS]},
        {"images": GREY.astype(np.int64), "labels": LABELS[:, None]},
        {"images": np.asfortranarray(np.stack([GREY] * 3, -1)), "labels": LABELS},
    ],
    ids=["plain", "keras", "flat", "unnamed", "signed", "int64", "grey-as-colour"],
)
def test_an_npz_gives_the_same_images_however_it_was_saved(tmp_path, arrays):
    np.savez_compressed(tmp_path / "data.npz", **arrays)
    images = load_images(str(tmp_path / "data.npz"), 8)
    np.testing.assert_array_equal(images.pixels, GREY[..., None])
    np.testing.assert_array_equal(images.labels, LABELS)


def test_a_bare_array_with_channels_first_is_read(tmp_path):
    np.save(tmp_path / "data.npy", COLOUR.transpose(0, 3, 1, 2))
    images = load_images(str(tmp_path / "data.npy"), 8)
    np.testing.assert_array_equal(images.pixels, COLOUR)
    assert images.labels is None


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": GREY, "b": GREY}, "which array.*a, b"),
        ({"images": GREY[:0]}, "there must be some"),
        ({"images": GREY * np.nan}, "finite"),
        ({"images": COLOUR[0]}, r"shape \(8, 8, 3\)"),
        ({"images": GREY, "labels": LABELS[:4]}, "6 images but 4 labels"),
        ({"images": np.array([{}], object)}, "plain number arrays"),
    ],
)
def test_an_unusable_npz_is_refused_with_the_reason(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(UsageError, match=message):
        load_images(str(tmp_path / "data.npz"), 8)


def test_a_folder_is_read_by_class_and_its_clutter_passed_over(tmp_path):
    for name, pixels in zip(["cat/1.PNG", "cat/2.bmp", "dög s/1.tif"], COLOUR, strict=False):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / name)
    (tmp_path / "__MACOSX").mkdir()
    for name in [".DS_Store", "cat/._1.PNG", "cat/Thumbs.db", "notes.txt", "__MACOSX/1.png"]:
        (tmp_path / name).write_text("clutter")
    (tmp_path / "cat/up").symlink_to(tmp_path)
    images = load_images(str(tmp_path), 8)
    np.testing.assert_array_equal(images.pixels, COLOUR[:3])
    assert images.labels.tolist() == [0, 0, 1]


def test_an_image_is_read_as_a_viewer_shows_it(tmp_path):
    grey = Image.fromarray(GREY[0])
    turned = Image.Exif()
    turned[0x0112] = 6
    grey.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "camera.png", exif=turned)
    grey.convert("P").save(tmp_path / "palette.gif")
    grey.convert("CMYK").save(tmp_path / "print.tiff")
    Image.fromarray(GREY[0].astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.fromarray(np.pad(GREY[0], ((0, 0), (3, 3)))).save(tmp_path / "wide.png")
    ink = np.stack([np.zeros_like(GREY[0]), 255 - GREY[0]], -1)
    Image.fromarray(ink).save(tmp_path / "transparent.png")
    images = load_images(str(tmp_path), 8)
    np.testing.assert_array_equal(images.pixels[..., 0], [GREY[0]] * 6)
    assert images.labels is None


def test_a_missing_empty_or_broken_source_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"cannot read .*nothing"):
        load_images(str(tmp_path / "nothing"), 8)
    with pytest.raises(UsageError, match="holds no images"):
        load_images(str(tmp_path), 8)
    (tmp_path / "half.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.raises(UsageError, match=r"half\.jpg is not a readable image"):
        load_images(str(tmp_path), 8)
    np.savez(tmp_path / "cut.npz", images=GREY)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "cut.npz").read_bytes()[:200])
    with pytest.raises(UsageError, match=r"cut\.npz is neither"):
        load_images(str(tmp_path / "cut.npz"), 8)
