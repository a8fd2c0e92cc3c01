"""The checks that every entry point makes on a user's images, labels and epsilon."""

import math
from typing import Any

import keras
import numpy as np

from thermometer_tf.errors import UserError
from thermometer_tf.models.classifier import Classifier


def check_epsilon(epsilon: float) -> float:
    if not 0 <= epsilon <= 1:
        raise UserError(
            f"epsilon is a share of the full range, from 0 to 1, but is {epsilon}: "
            "write 8 grey levels as 8/255."
        )
    return float(epsilon)


def check_images(model: Classifier, images: Any) -> np.ndarray:
    """Returns float32 [B, H, W, C] pixels in [0, 1], and builds the model for them."""
    images = np.asarray(images)
    expected = model.image_shape
    if images.ndim == 3 and (expected is None or expected[2:] == (1,)):
        images = images[..., None]
    if images.ndim != 4 or len(images) == 0:
        raise UserError(f"images must be a non-empty [B, H, W, C] batch, got {images.shape}.")
    if expected is not None and (
        len(expected) != 3
        or any(
            size not in (None, got) for size, got in zip(expected, images.shape[1:], strict=True)
        )
    ):
        raise UserError(f"The model takes images of shape {expected}, got {images.shape[1:]}.")
    if images.dtype != np.uint8:
        low, high = model.encoder.value_range
        if np.isnan(images).any():
            raise UserError("images contain NaN.")
        if images.min() < low or images.max() > high:
            raise UserError(
                f"images must be uint8 or lie in [{low:g}, {high:g}], but span "
                f"[{images.min():g}, {images.max():g}]: rescale them, and normalise in the network."
            )
    if not model.built:
        model.build((None, *images.shape[1:]))
    return np.clip(model.encoder.to_unit(images).numpy(), 0, 1)


def count_classes(model: Classifier, image_shape: tuple[int, ...]) -> int:
    shape = getattr(model.network, "output_shape", None)
    if shape is None:
        shape = model(keras.ops.zeros((1, *image_shape))).shape
    if len(shape) != 2 or not isinstance(shape[1], int) or shape[1] < 2:
        raise UserError(f"The model must return [B, classes] logits, at least two, got {shape}.")
    return shape[1]


def check_examples(model: Classifier, images: Any, labels: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns checked pixels and int32 [B] labels. Labels may come as a column or one-hot."""
    pixels = check_images(model, images)
    classes = count_classes(model, pixels.shape[1:])
    labels = np.asarray(labels)
    if labels.shape == (len(pixels), classes) and is_one_hot(labels):
        labels = labels.argmax(axis=1)
    if labels.shape[:1] != pixels.shape[:1] or math.prod(labels.shape[1:]) != 1:
        raise UserError(f"{len(pixels)} images need {len(pixels)} labels, got {labels.shape}.")
    valid = np.isin(labels, np.arange(classes))
    if not valid.all():
        raise UserError(
            f"labels must be whole numbers from 0 to {classes - 1}, found {labels[~valid][0]}."
        )
    return pixels, labels.reshape(-1).astype(np.int32)


def is_one_hot(labels: np.ndarray) -> bool:
    return bool(np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all())
