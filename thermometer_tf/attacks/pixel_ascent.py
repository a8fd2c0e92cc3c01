"""Sign steps on the pixels: PGD (Madry et al. 2017), BPDA (Athalye et al. 2018) and `smooth`.

On a discretized model all take the gradient through the encoder's surrogate.
"""

import tensorflow as tf

from thermometer_tf.attacks import losses
from thermometer_tf.attacks.batch import AttackBatch, Space
from thermometer_tf.attacks.loop import SOFTNESS, Feedback, ascend, sign
from thermometer_tf.attacks.public import attack


@attack(steps=40)
def pgd(
    batch: AttackBatch,
    steps: tf.Tensor | int,
    seed: tf.Tensor,
    *,
    keep_best: bool = True,
    step_size: float | None = None,
) -> tf.Tensor:
    """Constant steps from a random start (Madry et al. 2017).

    Args:
        step_size: a share of the full range. The default is 2.5 * epsilon / steps.
    """
    space = Space(batch, losses.log_odds)
    size = step_size or 2.5 * batch.epsilon / tf.cast(steps, tf.float32)

    def update(pixels: tf.Tensor, feedback: Feedback) -> tf.Tensor:
        return space.project(pixels + size * sign(feedback.gradient))

    return ascend(space, steps, space.random(seed), update, keep_best=keep_best)


@attack(steps=40)
def bpda(
    batch: AttackBatch, steps: tf.Tensor | int, seed: tf.Tensor, *, keep_best: bool = True
) -> tf.Tensor:
    """Athalye et al. 2018, with steps that shrink from epsilon: pixels cross buckets, then rest."""
    space = Space(batch, losses.log_odds)

    def update(pixels: tf.Tensor, feedback: Feedback) -> tf.Tensor:
        size = batch.epsilon * (1 - feedback.progress) ** 2
        return space.project(pixels + size * sign(feedback.gradient))

    return ascend(space, steps, space.random(seed), update, keep_best=keep_best)


@attack(steps=100)
def smooth(
    batch: AttackBatch,
    steps: tf.Tensor | int,
    seed: tf.Tensor,
    *,
    keep_best: bool = True,
    softness: float = SOFTNESS,
) -> tf.Tensor:
    """Takes each ReLU's gradient from a rounded corner, which sharpens as the steps shrink.

    A robust network has many local maxima, where the units that could do harm are just off.

    Args:
        softness: the corner's first width, as a share of the root mean square of its layer.
    """
    space = Space(batch, losses.log_odds)

    def update(pixels: tf.Tensor, feedback: Feedback) -> tf.Tensor:
        size = batch.epsilon / 2 * (1 - feedback.progress)
        return space.project(pixels + size * sign(feedback.gradient))

    return ascend(space, steps, space.random(seed), update, keep_best=keep_best, softness=softness)
