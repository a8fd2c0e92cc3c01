"""One batch to attack, and the two spaces in which an attack can search."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from thermometer_tf.attacks import losses
from thermometer_tf.errors import UserError
from thermometer_tf.graph.reader import freeze
from thermometer_tf.models.classifier import Classifier
from thermometer_tf.threat import ball
from thermometer_tf.threat.reach import Reach


@dataclasses.dataclass(frozen=True)
class AttackBatch:
    """What an attack is given, inside a `tf.function`.

    Attributes:
        pixels: float32 [B, H, W, C] in [0, 1].
        width: the most buckets that a pixel reaches, from `reach_width`; None is every level.
        dtype: the type in which the network runs.
        loss: overrides the attack's own loss.
        observer: called at each step with the candidate, its logits and the gradient.
        lowered: False runs the network through Keras, even if its layers have rules.
        lanes: the number of parts of the batch that training attacks at once.
    """

    model: Classifier
    pixels: tf.Tensor
    labels: tf.Tensor
    epsilon: tf.Tensor | float
    width: int | None = None
    dtype: Any = tf.float32
    loss: losses.Loss | None = None
    lowered: bool = True
    lanes: int = 1
    observer: Callable[..., Any] | None = None


def reach_width(model: Classifier, epsilon: float) -> int | None:
    with tf.init_scope():
        return model.encoder.widest_reach(epsilon) if model.encoder.discrete else None


class Space:
    """Candidates are images. Gradients come through the encoder's surrogate."""

    def __init__(self, batch: AttackBatch, loss: losses.Loss) -> None:
        self.batch = batch
        self.lower, self.upper = ball.inner(batch.pixels, batch.epsilon)
        self._loss = batch.loss or loss
        model = batch.model
        shape = model.encoder.compute_output_shape(batch.pixels.shape[1:])
        self._network = freeze(model.network, shape, batch.dtype, lowered=batch.lowered)

    def loss(self, logits: tf.Tensor) -> tf.Tensor:
        values = tf.cast(self._loss(logits, self.batch.labels), tf.float32)
        if values.shape.rank != 1:
            raise UserError(
                f"A loss must give one value an image, but its shape is {values.shape}."
            )
        return values

    def point(self, candidate: tf.Tensor) -> tf.Tensor:
        """Returns the tensor by which the loss is differentiated."""
        return candidate

    def logits(self, point: tf.Tensor, softness: tf.Tensor | None = None) -> tf.Tensor:
        return self._network(self.batch.model.encoder.encode(point), softness)

    def at(self, position: tf.Tensor) -> tf.Tensor:
        """Returns the candidate at positions from 0, a pixel's lowest, to 1, its highest."""
        return self.project(self.lower + position * (self.upper - self.lower))

    def random(self, seed: tf.Tensor) -> tf.Tensor:
        return self.at(tf.random.stateless_uniform(tf.shape(self.lower), seed))

    def project(self, pixels: tf.Tensor) -> tf.Tensor:
        return tf.clip_by_value(pixels, self.lower, self.upper)

    def images(self, candidate: tf.Tensor) -> tf.Tensor:
        return candidate


class CodeSpace(Space):
    """Candidates are buckets. Gradients are by the code."""

    def __init__(self, batch: AttackBatch, loss: losses.Loss) -> None:
        super().__init__(batch, loss)
        self._encoder = batch.model.encoder
        self.reach = Reach(self._encoder, (self.lower, self.upper), batch.width)
        self.clean = self._encoder.bucket(batch.pixels)

    def point(self, candidate: tf.Tensor) -> tf.Tensor:
        return self._encoder.code(candidate, self.batch.dtype)

    def logits(self, point: tf.Tensor, softness: tf.Tensor | None = None) -> tf.Tensor:
        return self._network(point, softness)

    def at(self, position: tf.Tensor) -> tf.Tensor:
        return self.reach.at(position)

    def images(self, candidate: tf.Tensor) -> tf.Tensor:
        """Pixels that keep their bucket keep their value."""
        return tf.where(candidate == self.clean, self.batch.pixels, self.reach.pixels(candidate))


def natural_space(batch: AttackBatch, loss: losses.Loss) -> Space:
    """Returns the space of buckets if the encoder has them, and that of pixels otherwise."""
    return (CodeSpace if batch.model.encoder.discrete else Space)(batch, loss)


def per_image(values: tf.Tensor) -> tf.Tensor:
    """Reshapes [B] to broadcast against images."""
    return values[:, None, None, None]
