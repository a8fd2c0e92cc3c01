"""Interval bounds (Gowal et al. 2018), with an exact first layer on codes."""

import dataclasses
import functools

import tensorflow as tf

from thermometer_tf.layers import ball
from thermometer_tf.layers.encoders import Encoder, merge_channels
from thermometer_tf.layers.reach import Reach
from thermometer_tf.models import ops
from thermometer_tf.models.program import Program, run


@dataclasses.dataclass(frozen=True)
class Box:
    """Elementwise bounds on a batch of values."""

    lower: tf.Tensor
    upper: tf.Tensor

    def box(self) -> "Box":
        return self

    def apply(self, op: ops.Op, *others: "Region") -> "Region":
        if isinstance(op, ops.Monotone):
            boxes = [self, *(other.box() for other in others)]
            return Box(op(*(box.lower for box in boxes)), op(*(box.upper for box in boxes)))
        # The halves go on the kernel, which is usually smaller than the batch.
        half = op.kernel / 2
        centre = ops.Affine(op.product, half, op.bias)(self.upper + self.lower)
        radius = op.product(self.upper - self.lower, tf.abs(half))
        return Box(centre - radius, centre + radius)

    def minimum(self, coefficients: tf.Tensor) -> tf.Tensor:
        """Returns each example's minimum of coefficients . value."""
        return total(coefficients * tf.where(coefficients > 0, self.lower, self.upper))


@dataclasses.dataclass(frozen=True)
class Codes:
    """Exactly the codes that a batch can reach, as an image or flattened."""

    reach: Reach
    flat: bool = False

    def box(self) -> Box:
        """Bounds each bit on its own, for a first layer that is not a convolution or dense."""
        encoder = self.reach.encoder
        codebook = tf.broadcast_to(encoder.codebook(), self._table_shape)
        ends = [
            merge_channels(encoder.look_up(table, self.reach.range_id))
            for table in self.reach.extremes(codebook)
        ]
        return Box(*(map(ops.FLATTEN, ends) if self.flat else ends))

    def apply(self, op: ops.Op, *others: "Region") -> "Region":
        if op is ops.FLATTEN:
            return dataclasses.replace(self, flat=True)
        # With one value a bucket, the box is already exact.
        if isinstance(op, ops.Affine) and op.product is not ops.scale and self._table_shape[2] > 1:
            return self._first_layer(op)
        return self.box().apply(op, *others)

    def minimum(self, coefficients: tf.Tensor) -> tf.Tensor:
        return self.reach.minimum(coefficients)

    def _first_layer(self, op: ops.Affine) -> Box:
        """An output is a sum of one table entry a tap, so its extremes are sums of theirs.

        Each sum is the layer itself, run on a one-hot of each pixel's range of buckets.
        """
        channels, _, depth = self._table_shape
        *taps, inputs, outputs = op.kernel.shape
        kernel = tf.reshape(op.kernel, [-1, channels, depth, outputs])
        codebook = tf.broadcast_to(self.reach.encoder.codebook(), self._table_shape)
        table = tf.einsum("ckd,tcdo->ckto", codebook, kernel)
        extremes = self.reach.extremes(tf.reshape(table, [*table.shape[:2], -1]))
        ranges = extremes[0].shape[1]
        one_hot = merge_channels(tf.gather(tf.eye(ranges), self.reach.range_id))

        def end(extreme: tf.Tensor) -> tf.Tensor:
            by_tap = tf.transpose(tf.reshape(extreme, [channels * ranges, -1, outputs]), [1, 0, 2])
            kernel = tf.reshape(by_tap, [*taps, inputs // depth * ranges, outputs])
            layer = ops.Affine(op.product, kernel, op.bias)
            return layer(ops.FLATTEN(one_hot) if self.flat else one_hot)

        return Box(*map(end, extremes))

    @functools.cached_property
    def _table_shape(self) -> tuple[int, int, int]:
        encoder = self.reach.encoder
        return encoder.channels, encoder.levels, encoder.depth


Region = Box | Codes


def input_region(encoder: Encoder, pixels: tf.Tensor, epsilon: tf.Tensor | float) -> Region:
    """Returns a region that holds the code of every image in the closed ball."""
    interval = ball.outer(pixels, epsilon)
    return Codes(Reach(encoder, interval)) if encoder.discrete else Box(*interval)


def propagate(program: Program, region: Region) -> list[Region]:
    """Bounds every value of a program."""
    return run(program, region, lambda op, first, *others: first.apply(op, *others))


def margins(program: Program, regions: list[Region], labels: tf.Tensor) -> tf.Tensor:
    """Returns [B, K] lower bounds on the true logit minus each logit. The true class has 0."""
    last = program[-1].op if program else None
    features = regions[program[-1].inputs[0]].box() if program else None
    if isinstance(last, ops.Affine) and last.product is ops.dense and features is not None:
        # Bounding the differences of the last layer's rows is tighter than subtracting its bounds.
        lower, upper = features.lower, features.upper
        centre = last((upper + lower) / 2)
        rows = tf.gather(tf.transpose(last.kernel), labels)[:, :, None] - last.kernel
        radius = tf.einsum("bf,bfk->bk", (upper - lower) / 2, tf.abs(rows))
        return true_class(centre, labels) - centre - radius
    logits = regions[-1].box()
    wrong = tf.one_hot(labels, logits.lower.shape[1], 0.0, 1.0)
    return (true_class(logits.lower, labels) - logits.upper) * wrong


def true_class(values: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Returns the [B, 1] entries of [B, K] values at the labels."""
    return tf.reduce_sum(values * tf.one_hot(labels, values.shape[1]), axis=1, keepdims=True)


def total(values: tf.Tensor) -> tf.Tensor:
    """Sums over everything but the batch."""
    return tf.reduce_sum(values, axis=list(range(1, values.shape.rank)))
