"""The one place that decides whether an image is classified correctly, and whether it is broken."""

import numpy as np
import tensorflow as tf

from thermometer_tf.layers import ball
from thermometer_tf.models.classifier import Classifier
from thermometer_tf.models.runner import Runner


class Judge:
    """Scores images on the real Keras model. Use it under `full_precision`."""

    def __init__(self, model: Classifier, runner: Runner) -> None:
        def logits(pixels: tf.Tensor) -> tf.Tensor:
            return tf.cast(model.network(model.encoder.encode(pixels), training=False), tf.float32)

        #: Maps checked [B, H, W, C] pixels to [B, K] outputs.
        self.logits = runner.batched(logits, model.encoder.depth)

    def correct(self, pixels: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return is_correct(self.logits(pixels), labels)

    def fooled(
        self, pixels: np.ndarray, labels: np.ndarray, proposals: np.ndarray, epsilon: float
    ) -> np.ndarray:
        """Returns one bool an image: whether its proposal is misclassified."""
        if not ball.contains(pixels, proposals, epsilon).all():
            raise RuntimeError("An attack left the ball, so its result cannot be trusted.")
        return ~self.correct(proposals, labels)


def is_correct(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return np.isfinite(logits).all(axis=1) & (logits.argmax(axis=1) == labels)
