"""Certificates by intervals, the first stage of every proof."""

import functools

import numpy as np
import tensorflow as tf

from thermometer_tf.bounds import intervals
from thermometer_tf.graph import outputs, parity
from thermometer_tf.graph.program import Program
from thermometer_tf.graph.reader import lower
from thermometer_tf.models.classifier import Classifier
from thermometer_tf.runtime.placement import Placement


def interval_slack(
    model: Classifier, pixels: tf.Tensor, labels: tf.Tensor, epsilon: tf.Tensor | float
) -> tf.Tensor:
    """Returns [B, K] proved margins over each class. The true class has infinity."""
    shape = model.encoder.compute_output_shape(pixels.shape[1:])
    steps, tie = outputs.to_prove(lower(model.network, shape))
    regions = intervals.propagate(steps, intervals.input_region(model.encoder, pixels, epsilon))
    return slack(steps, regions, labels) - tie


def slack(steps: Program, regions: list[intervals.Region], labels: tf.Tensor) -> tf.Tensor:
    """An overflow or a NaN proves nothing."""
    margins = intervals.margins(steps, regions, labels)
    finite = tf.math.is_finite(margins) & intervals.is_finite(steps, regions)[:, None]
    is_true = tf.one_hot(labels, margins.shape[1], True, False)
    return tf.where(is_true, np.inf, tf.where(finite, margins, -np.inf))


class Prover:
    """Proves checked pixels, on the host's CPU. Use it under `full_precision`.

    An accelerator may pick a convolution that is no direct sum, and whose error we do not bound.
    Each call raises UnprovableError if the model cannot be read, or was misread.
    """

    def __init__(self, model: Classifier, placement: Placement) -> None:
        self.model = model
        # The one-hot of a pixel's range is twice as deep as its code.
        batched = functools.partial(placement.on_host().batched, depth=2 * model.encoder.depth)
        self._intervals = batched(functools.partial(interval_slack, model))
        self._lowered = batched(functools.partial(parity.lowered, model))

    def check(self, pixels: np.ndarray) -> None:
        parity.check(self.model, pixels, self._lowered)

    def __call__(self, pixels: np.ndarray, labels: np.ndarray, epsilon: float) -> np.ndarray:
        """Returns one bool an image."""
        self.check(pixels)
        return (self._intervals(pixels, labels, epsilon=np.float32(epsilon)) > 0).all(axis=1)
