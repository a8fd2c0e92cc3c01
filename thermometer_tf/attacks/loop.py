"""The one loop of every gradient attack."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from thermometer_tf.attacks import losses
from thermometer_tf.attacks.batch import Space, per_image

SOFTNESS = 0.4


class Best(NamedTuple):
    """Each image's best candidate so far. A misclassified one beats any loss."""

    candidate: tf.Tensor
    loss: tf.Tensor
    wrong: tf.Tensor

    @classmethod
    def start(cls, space: Space, candidate: tf.Tensor) -> "Best":
        zeros = tf.zeros_like(space.batch.labels, tf.float32)
        return cls(candidate, zeros - np.inf, zeros > 0)

    def offer(self, space: Space, candidate: tf.Tensor, logits: tf.Tensor | None = None) -> "Best":
        if logits is None:
            logits = space.logits(space.point(candidate))
        loss = space.loss(logits)
        wrong = tf.logical_not(losses.margin(logits, space.batch.labels) <= 0)  # NaN is wrong.
        # Equal losses move on, so that a search can cross a plateau.
        better = tf.where(wrong == self.wrong, loss >= self.loss, wrong)
        return Best(
            tf.where(per_image(better), candidate, self.candidate),
            tf.where(better, loss, self.loss),
            wrong | self.wrong,
        )


class Feedback(NamedTuple):
    """What a step learned at the current state."""

    step: tf.Tensor
    progress: tf.Tensor  # From 0 at the first step to below 1 at the last.
    loss: tf.Tensor
    gradient: tf.Tensor


def repeat(steps: tf.Tensor | int, body: Callable[[tf.Tensor, Any], Any], state: Any) -> Any:
    """Runs `state = body(step, state)` as a `tf.while_loop`, keeping the state's static shapes."""

    def iterate(step: tf.Tensor, state: Any) -> tuple[tf.Tensor, Any]:
        new = body(step, state)
        return step + 1, tf.nest.map_structure(lambda n, o: tf.ensure_shape(n, o.shape), new, state)

    state = tf.nest.map_structure(tf.convert_to_tensor, state)
    return tf.while_loop(lambda step, _: step < steps, iterate, (0, state), parallel_iterations=1)[
        1
    ]


def ascend(
    space: Space,
    steps: tf.Tensor | int,
    start: Any,
    update: Callable[[Any, Feedback], Any],
    *,
    keep_best: bool,
    candidate: Callable[[Any], tf.Tensor] = lambda state: state,
    relax: Callable[[Any, tf.Tensor], tf.Tensor] | None = None,
    softness: float = 0,
) -> tf.Tensor:
    """Climbs the loss, and returns images.

    Args:
        start: the first state, any nest of tensors.
        update: makes the next state.
        keep_best: returns each image's best candidate, and not its last.
        candidate: reads the hard candidate off a state.
        relax: gives the point at which the gradient is taken, if that is not the candidate's own.
        softness: rounds each ReLU's corner for the gradient, by a width that falls to zero.
    """

    # Inlined in a loop, oneDNN's rewrite meets these operations in no fixed order, and at random
    # leaves max pooling's gradient to a kernel that is 15 times slower.
    @tf.function(autograph=False, experimental_attributes={"_noinline": True})
    def differentiate(
        point: tf.Tensor, progress: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(point)
            logits = space.logits(point, softness * (1 - progress) ** 2 if softness else None)
            loss = space.loss(logits)
        return logits, loss, tape.gradient(loss, point, unconnected_gradients="zero")

    def body(step: tf.Tensor, carried: tuple[Any, Any]) -> tuple[Any, Any]:
        state, best = carried
        hard, progress = candidate(state), tf.cast(step, tf.float32) / tf.cast(steps, tf.float32)
        point = relax(state, step) if relax else space.point(hard)
        logits, loss, gradient = differentiate(point, progress)
        if keep_best:
            best = best.offer(space, hard, None if relax else logits)
        if space.batch.observer:
            space.batch.observer(hard, space.logits(space.point(hard)), gradient)
        return update(state, Feedback(step, progress, loss, gradient)), best

    best = Best.start(space, candidate(start)) if keep_best else ()
    state, found = repeat(steps, body, (start, best))
    last = candidate(state)
    return space.images(found.offer(space, last).candidate if keep_best else last)


def sign(gradient: tf.Tensor) -> tf.Tensor:
    """`tf.sign`, but zero for NaN, which would otherwise reach the image."""
    return tf.cast(gradient > 0, tf.float32) - tf.cast(gradient < 0, tf.float32)
