"""Reads a set of images into memory: the built-in digits, a folder, or a NumPy file."""

import os
import zipfile
import zlib
from math import isqrt
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from absl.app import UsageError
from numpy.typing import NDArray
from PIL import Image, ImageOps

DATA_HELP = "A folder of images, or an .npz file. By default, scikit-learn's handwritten digits."

_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".avif"}
_SUFFIXES |= {".ppm", ".pgm"}
_IMAGE_KEYS = ("images", "image", "imgs", "x", "x_train", "train_x", "train_images", "data")
_LABEL_KEYS = ("labels", "label", "y", "y_train", "train_y", "train_labels", "target", "targets")
# An array that is not uint8 is taken to span the first of these that holds all of its values.
_RANGES = ((0, 1), (-1, 1), (0, 16), (0, 255))


class Images(NamedTuple):
    pixels: NDArray[np.uint8]  # (n, size, size, 1 or 3)
    labels: NDArray[np.int32] | None  # from 0 up, or None if the source has none


def load_images(source: str, size: int) -> Images:
    """Loads `source`, with each image cut to its central square and scaled to `size`.

    An empty `source` means the 1,797 handwritten digits that ship with scikit-learn: "Optical
    Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak, from the UCI Machine Learning
    Repository. In a folder, the subfolders are the classes.
    """
    if not source:
        from sklearn.datasets import load_digits

        digits = load_digits()
        return _from_arrays(digits.images, digits.target, size, "the digits")
    path = Path(source).expanduser()
    try:
        return _from_folder(path, size) if path.is_dir() else _from_numpy_file(path, size)
    except OSError as error:
        raise UsageError(f"cannot read {error.filename or path}: {error.strerror}") from error


def _from_folder(folder: Path, size: int) -> Images:
    files = sorted(_image_files(folder, above=()))
    if not files:
        raise UsageError(f"{folder} holds no images ({' '.join(sorted(_SUFFIXES))})")
    classes = [str(file.parent) for file in files]
    labels = _numbered(classes) if len(set(classes)) > 1 else None
    return Images(_stack([_read_image(file, size) for file in files]), labels)


def _image_files(folder: Path, above: tuple[Path, ...]) -> list[Path]:
    real = folder.resolve()
    if real in above:  # a link that leads back up
        return []
    found = []
    for entry in os.scandir(folder):
        # macOS and Jupyter leave look-alikes, such as ._cat.png and .ipynb_checkpoints/.
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            continue
        if entry.is_dir():
            found += _image_files(Path(entry), (*above, real))
        elif Path(entry).suffix.lower() in _SUFFIXES:
            found.append(Path(entry))
    return found


def _read_image(file: Path, size: int) -> NDArray[np.uint8]:
    try:
        with Image.open(file) as image:
            return _square(ImageOps.exif_transpose(image), size)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UsageError(f"{file} is not a readable image: {error}") from error


def _square(image: Image.Image, size: int) -> NDArray[np.uint8]:
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips at 255
        image = Image.fromarray(np.round(np.asarray(image) / 257).astype(np.uint8))
    elif image.mode in ("I", "F"):
        image = Image.fromarray(_to_uint8(np.asarray(image)))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return np.asarray(ImageOps.fit(image.convert("RGB"), (size, size), Image.Resampling.BICUBIC))


def _stack(images: list[NDArray[np.uint8]]) -> NDArray[np.uint8]:
    pixels = np.stack(images)
    grey = pixels[..., :1]
    return grey.copy() if (pixels == grey).all() else pixels


def _from_numpy_file(path: Path, size: int) -> Images:
    try:
        loaded = np.load(path)
        if isinstance(loaded, np.ndarray):
            return _from_arrays(loaded, None, size, str(path))
        with loaded:
            keys = {key.lower(): key for key in loaded}
            named = [keys[key] for key in _IMAGE_KEYS if key in keys]
            candidates = named[:1] or [key for key in loaded if loaded[key].ndim > 2]
            candidates = candidates or [key for key in loaded if loaded[key].ndim == 2]
            if len(candidates) != 1:
                raise UsageError(
                    f"cannot tell which array of {path} holds the images (it has "
                    f"{', '.join(loaded) or 'none'}); save them under the name 'images'"
                )
            label_keys = (*_LABEL_KEYS, "arr_1") if candidates == ["arr_0"] else _LABEL_KEYS
            labels = next((loaded[keys[key]] for key in label_keys if key in keys), None)
            return _from_arrays(loaded[candidates[0]], labels, size, str(path))
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(
            f"{path} is neither a folder of images nor a whole .npz file of plain number arrays"
        ) from error


def _from_arrays(array: NDArray[Any], labels: NDArray[Any] | None, size: int, name: str) -> Images:
    if array.dtype.kind not in "buif" or array.size == 0 or not np.isfinite(array).all():
        raise UsageError(f"the images of {name} must be finite numbers, and there must be some")
    array = _to_uint8(_channels_last(array, name))
    images = [Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image) for image in array]
    pixels = _stack([_square(image, size) for image in images])
    if labels is None:
        return Images(pixels, None)
    if labels.ndim == 2 and labels.shape[1] > 1:  # one-hot
        labels = labels.argmax(axis=1)
    if labels.size != len(pixels):
        raise UsageError(f"{name} has {len(pixels)} images but {labels.size} labels")
    return Images(pixels, _numbered(labels.ravel()))


def _channels_last(array: NDArray[Any], name: str) -> NDArray[Any]:
    if array.ndim == 2 and (side := isqrt(array.shape[1])) ** 2 == array.shape[1]:
        return array.reshape(-1, side, side, 1)
    if array.ndim == 3 and array.shape[2] > 4:  # or else it is a single colour image
        return array[..., None]
    if array.ndim == 4 and array.shape[3] in (1, 3, 4):
        return array
    if array.ndim == 4 and array.shape[1] in (1, 3, 4):
        return array.transpose(0, 2, 3, 1)
    raise UsageError(
        f"the images of {name} have shape {array.shape}; expected (n, height, width), with an "
        "axis of 1, 3 or 4 channels at the end or after n if they have one"
    )


def _to_uint8(array: NDArray[Any]) -> NDArray[np.uint8]:
    if array.dtype == np.uint8:
        return array
    least, most = float(array.min()), float(array.max())
    fitting = (span for span in _RANGES if span[0] <= least and most <= span[1])
    low, high = next(fitting, (least, max(most, least + 1)))
    return np.round((array.astype(np.float32) - low) * (255 / (high - low))).astype(np.uint8)


def _numbered(classes: Any) -> NDArray[np.int32]:
    return np.unique(classes, return_inverse=True)[1].astype(np.int32)
