"""Turns what programs log as images into pixels."""

import io
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxckpt.trackers.values import to_numpy

if TYPE_CHECKING:
    import PIL.Image

_CHANNELS = (1, 3, 4)


class Picture(NamedTuple):
    pixels: NDArray[np.uint8]  # (height, width, 1, 3 or 4)
    caption: str | None

    def image(self) -> "PIL.Image.Image":
        import PIL.Image

        grey = self.pixels.shape[-1] == 1
        return PIL.Image.fromarray(self.pixels[..., 0] if grey else self.pixels)

    def png(self) -> bytes:
        buffer = io.BytesIO()
        self.image().save(buffer, "PNG")
        return buffer.getvalue()


def to_pictures(images: Any, captions: Iterable[Any] | None) -> list[Picture]:
    """Takes a list of images, a batch, or one image. The last ones may have no caption."""
    if hasattr(images, "shape") or hasattr(images, "getbands"):
        images = _to_array(images)
        if images.ndim < 3 or (images.ndim == 3 and images.shape[-1] in _CHANNELS):
            images = [images]
    arrays = [_channels_last(_to_array(image)) for image in images]
    texts = [captions] if isinstance(captions, str) else [] if captions is None else list(captions)
    if len(texts) > len(arrays):
        raise ValueError(f"There are {len(texts)} captions for {len(arrays)} images.")
    texts += [None] * (len(arrays) - len(texts))
    low, high = _span([array for array in arrays if array.dtype != np.uint8])
    return [
        Picture(_to_uint8(array, low, high), None if text is None else str(text))
        for array, text in zip(arrays, texts, strict=True)
    ]


def _to_array(image: Any) -> NDArray[Any]:
    if hasattr(image, "getbands") and image.mode not in ("L", "RGB", "RGBA"):  # from Pillow
        image = image.convert("RGBA")
    array = to_numpy(image)
    return array if array.dtype == np.uint8 else array.astype(np.float32)


def _channels_last(array: NDArray[Any]) -> NDArray[Any]:
    if array.size and array.ndim == 2:
        return array[..., None]
    if array.size and array.ndim == 3 and array.shape[2] in _CHANNELS:
        return array
    if array.size and array.ndim == 3 and array.shape[0] in _CHANNELS:
        return array.transpose(1, 2, 0)
    raise ValueError(
        f"An image has shape {array.shape}; expected (height, width), with or without an axis of "
        "1, 3 or 4 channels."
    )


def _span(arrays: list[NDArray[Any]]) -> tuple[int, int]:
    """The values of black and white, the same for a whole call. Models overshoot a little."""
    least = min((a.min(where=np.isfinite(a), initial=0) for a in arrays), default=0)
    most = max((a.max(where=np.isfinite(a), initial=0) for a in arrays), default=0)
    if most > 8:
        return 0, 255
    return (-1, 1) if least < -0.5 else (0, 1)


def _to_uint8(array: NDArray[Any], low: int, high: int) -> NDArray[np.uint8]:
    if array.dtype == np.uint8:
        return array
    clipped = np.clip(np.nan_to_num(array, nan=low), low, high)
    return np.asarray(np.round((clipped - low) * (255 / (high - low))), np.uint8)
