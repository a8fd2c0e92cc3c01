"""Interval bounds (Gowal et al. 2018), with an exact first layer on codes."""

import dataclasses
import functools

import tensorflow as tf

from thermometer_tf.graph.affine import Affine, dense
from thermometer_tf.graph.ops import FLATTEN, Box, Op
from thermometer_tf.graph.program import Program, run
from thermometer_tf.graph.rounding import TINY, WIDEST, relative_error, total
from thermometer_tf.layers.encoders import Encoder, merge_channels
from thermometer_tf.threat import ball
from thermometer_tf.threat.reach import Reach


@dataclasses.dataclass(frozen=True)
class Codes:
    """Exactly the codes that a batch can reach, as an image or flattened."""

    reach: Reach
    flat: bool = False

    def box(self) -> Box:
        """Bounds each bit on its own, for a first layer that is not a convolution or dense."""
        encoder = self.reach.encoder
        ends = [
            merge_channels(encoder.look_up(table, self.reach.range_id))
            for table in self.reach.extremes(self._codebook)
        ]
        return Box(*(map(FLATTEN, ends) if self.flat else ends))

    def is_table(self, op: Affine) -> bool:
        """Returns whether `first_layer` applies. With one value a bucket, the box is exact."""
        whole = op.product is not tf.multiply and getattr(op.product, "groups", 1) == 1
        return whole and self._codebook.shape[2] > 1

    def first_layer(self, op: Affine, rounded: bool) -> Box:
        """An output is a sum of one table entry a tap, so its extremes are sums of theirs.

        Each sum is the layer itself, run on a one-hot of each pixel's range of buckets.
        """
        channels, _, depth = self._codebook.shape
        *taps, inputs, outputs = op.kernel.shape
        kernel = tf.reshape(op.kernel, [-1, channels, depth, outputs])
        table = tf.einsum("ckd,tcdo->ckto", self._codebook, kernel)
        extremes = self.reach.extremes(tf.reshape(table, [*table.shape[:2], -1]))
        ranges = extremes[0].shape[1]
        one_hot = merge_channels(tf.gather(tf.eye(ranges), self.reach.range_id))
        biases = [op.bias] * 2
        if rounded:
            sizes, largest = op.sizes(), tf.reduce_max(abs(self._codebook)) + TINY
            size = largest * tf.reduce_sum(tf.reshape(sizes.kernel, [-1, outputs]), 0) + sizes.bias
            bias = 0.0 if op.bias is None else op.bias
            biases = list(Box(bias, bias).widened(relative_error(2 * op.roundings) * size))

        def end(extreme: tf.Tensor, bias: tf.Tensor | None) -> tf.Tensor:
            by_tap = tf.transpose(tf.reshape(extreme, [channels * ranges, -1, outputs]), [1, 0, 2])
            kernel = tf.reshape(by_tap, [*taps, inputs // depth * ranges, outputs])
            return Affine(op.product, kernel, bias)(FLATTEN(one_hot) if self.flat else one_hot)

        return Box(*map(end, extremes, biases))

    @functools.cached_property
    def _codebook(self) -> tf.Tensor:
        encoder = self.reach.encoder
        shape = encoder.channels, encoder.levels, encoder.depth
        return tf.broadcast_to(encoder.codebook(), shape)


Region = Box | Codes


def input_region(encoder: Encoder, pixels: tf.Tensor, epsilon: tf.Tensor | float) -> Region:
    """Returns a region that holds the code of every image in the closed ball."""
    interval = Box(*ball.outer(pixels, epsilon))
    if encoder.scaling_error:
        interval = interval.widened(encoder.scaling_error)
    if encoder.discrete:
        return Codes(Reach(encoder, interval))
    return Box(*map(encoder.encode, interval))


def propagate(program: Program, region: Region, *, rounded: bool = True) -> list[Region]:
    """Bounds every value of a program.

    Args:
        rounded: covers all that float32 can make of it. Only training goes without.
    """
    return run(program, region, functools.partial(apply, rounded=rounded))


def apply(op: Op, first: Region, *others: Region, rounded: bool = True) -> Region:
    if isinstance(first, Codes) and op is FLATTEN:
        return dataclasses.replace(first, flat=True)
    if isinstance(first, Codes) and isinstance(op, Affine) and first.is_table(op):
        return first.first_layer(op, rounded)
    return (op.bound if rounded else op.interval)(*(x.box() for x in (first, *others)))


def margins(
    program: Program, regions: list[Region], labels: tf.Tensor, *, rounded: bool = True
) -> tf.Tensor:
    """Returns [B, K] lower bounds on the true logit minus each logit. The true class has 0."""
    last, logits = program[-1].op, regions[-1].box()
    wrong = tf.one_hot(labels, logits.lower.shape[1], 0.0, 1.0)
    if not (isinstance(last, Affine) and last.product is dense):
        return (true_class(logits.lower, labels) - logits.upper) * wrong
    # Bounding the differences of the last layer's rows is tighter than subtracting its bounds.
    lower, upper = features = regions[program[-1].inputs[0]].box()
    centre = last((upper + lower) / 2)
    rows = tf.gather(tf.transpose(last.kernel), labels)[:, :, None] - last.kernel
    radius = tf.einsum("bf,bfk->bk", (upper - lower) / 2, tf.abs(rows))
    if rounded:
        noise = relative_error(2 * last.roundings) * last.sizes()(features.magnitude())
        radius += (noise + true_class(noise, labels)) * wrong
    return true_class(centre, labels) - centre - radius


def is_finite(program: Program, regions: list[Region]) -> tf.Tensor:
    """Returns one bool an image: whether nothing can overflow or be NaN.

    A ReLU or a maximum can swallow a NaN, so every value that rounds is checked.
    """
    boxes = [r.box() for step, r in zip(program, regions[1:], strict=True) if not step.op.exact]
    return sum(total(box.upper - box.lower) for box in [regions[-1].box(), *boxes]) < WIDEST


def true_class(values: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Returns the [B, 1] entries of [B, K] values at the labels."""
    return tf.reduce_sum(values * tf.one_hot(labels, values.shape[1]), axis=1, keepdims=True)
