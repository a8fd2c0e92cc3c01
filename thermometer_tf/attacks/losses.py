"""Per-example losses for attacks to maximise. Each maps [B, K] logits and [B] labels to [B]."""

from collections.abc import Callable

import tensorflow as tf

Loss = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


def cross_entropy(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    return tf.reduce_logsumexp(logits, axis=1) - _pick(logits, labels)


def log_odds(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """log((1 - p) / p) for the true class's probability p.

    It rises with cross-entropy and its gradient points the same way, but never rounds to zero on
    a confident model.
    """
    return tf.reduce_logsumexp(others(logits, labels), axis=1) - _pick(logits, labels)


def margin(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """The best wrong logit minus the true one (Carlini and Wagner 2017)."""
    return tf.reduce_max(others(logits, labels), axis=1) - _pick(logits, labels)


def towards(targets: tf.Tensor) -> Loss:
    """Returns the loss that is each example's target logit minus its true one."""
    return lambda logits, labels: _pick(logits, targets) - _pick(logits, labels)


def others(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Returns the logits with the true class's out of the running."""
    return tf.where(_is_class(logits, labels), logits.dtype.min, logits)


def _pick(logits: tf.Tensor, classes: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.where(_is_class(logits, classes), logits, 0.0), axis=1)


def _is_class(logits: tf.Tensor, classes: tf.Tensor) -> tf.Tensor:
    return tf.range(tf.shape(logits)[1]) == classes[:, None]
