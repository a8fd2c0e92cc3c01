"""Decoding and resizing of single images."""

import numpy as np
import tensorflow as tf
from etils import epath
from PIL import Image, ImageOps

from thermometer_tf.errors import UserError

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff")


def decode(path: epath.Path) -> np.ndarray:
    """Returns a file's uint8 [H, W, 3] image, upright, with any transparency over white."""
    try:
        with path.open("rb") as file:
            image = ImageOps.exif_transpose(Image.open(file))
    except (
        OSError,
        SyntaxError,
        ValueError,
        tf.errors.OpError,
        Image.DecompressionBombError,
    ) as error:
        cause = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise UserError(f"{path} is not a readable image ({cause}): fix or remove it.") from error
    if image.mode in ("F", "I"):
        raise UserError(
            f"{path} has 32-bit pixels, whose range is unknown: save it in 8 or 16 bits."
        )
    if image.mode.startswith("I;16"):  # Pillow would clip these at 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    white = Image.new("RGBA", image.size, "white")
    return np.asarray(Image.alpha_composite(white, image.convert("RGBA")))[..., :3]


def to_grey(images: np.ndarray) -> np.ndarray:
    """Returns the luma of uint8 [..., 3] images as [..., 1]. Grey ones keep their values."""
    return np.rint(images @ np.array([[0.299], [0.587], [0.114]], np.float32)).astype(np.uint8)


def resize(images: np.ndarray, size: tuple[int, ...] | None) -> np.ndarray:
    """Stretches [..., H, W, C] images to (height, width), keeping their type."""
    if size is None or images.shape[-3:-1] == tuple(size):
        return images
    resized = tf.image.resize(images, size, antialias=True).numpy()
    return np.rint(resized).astype(np.uint8) if images.dtype == np.uint8 else resized.clip(0, 1)
