"""Sign steps on the pixels: PGD (Madry et al. 2017) and BPDA (Athalye et al. 2018).

On a discretized model both take the gradient through the encoder's surrogate.
"""

import tensorflow as tf

from thermometer_tf.attacks import losses
from thermometer_tf.attacks.loop import Feedback, ascend, sign
from thermometer_tf.attacks.problem import Problem, Space


def pgd(
    problem: Problem,
    steps: tf.Tensor | int,
    seed: tf.Tensor,
    *,
    keep_best: bool = True,
    step_size: float | None = None,
) -> tf.Tensor:
    """Constant steps from a random start. The default step is 2.5 * epsilon / steps."""
    space = Space(problem, losses.log_odds)
    size = step_size or 2.5 * problem.epsilon / tf.cast(steps, tf.float32)

    def update(pixels: tf.Tensor, feedback: Feedback) -> tf.Tensor:
        return space.project(pixels + size * sign(feedback.gradient))

    return ascend(space, steps, space.random(seed), update, keep_best=keep_best)


def bpda(
    problem: Problem, steps: tf.Tensor | int, seed: tf.Tensor, *, keep_best: bool = True
) -> tf.Tensor:
    """Steps that shrink from epsilon to nothing, so that pixels cross buckets and then settle."""
    space = Space(problem, losses.log_odds)

    def update(pixels: tf.Tensor, feedback: Feedback) -> tf.Tensor:
        size = problem.epsilon * (1 - feedback.progress) ** 2
        return space.project(pixels + size * sign(feedback.gradient))

    return ascend(space, steps, space.random(seed), update, keep_best=keep_best)
