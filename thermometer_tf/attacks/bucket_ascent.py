"""Ascent in bucket space: the hard code forward, and every reachable bucket's gain backward."""

import tensorflow as tf

from thermometer_tf.attacks import losses
from thermometer_tf.attacks.batch import AttackBatch, CodeSpace
from thermometer_tf.attacks.loop import SOFTNESS, Feedback, ascend
from thermometer_tf.attacks.public import attack


@attack(steps=100, needs_buckets=True)
def bucket(
    batch: AttackBatch,
    steps: tf.Tensor | int,
    seed: tf.Tensor,
    *,
    keep_best: bool = True,
    softness: float = SOFTNESS,
) -> tf.Tensor:
    """Each pixel takes the bucket with the highest running average of first-order gains.

    Args:
        softness: as in `smooth`. 0 takes the true gradient.
    """
    space = CodeSpace(batch, losses.log_odds)
    reach = space.reach

    def update(scores: tf.Tensor, feedback: Feedback) -> tf.Tensor:
        rate = 0.5 * (1 - feedback.progress) ** 2
        return scores + rate * (reach.gains(feedback.gradient) - scores)

    start = 1e-12 * tf.random.stateless_uniform(tf.shape(reach.mask), seed)
    return ascend(
        space, steps, start, update, keep_best=keep_best, candidate=reach.best, softness=softness
    )
