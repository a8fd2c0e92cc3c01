"""How far float32 rounding could move a logit, which a proved margin must exceed."""

import math

import tensorflow as tf

from thermometer_tf.bounds.intervals import Box, Region, total, true_class
from thermometer_tf.models import ops
from thermometer_tf.models.program import Program

_UNIT_ROUNDOFF = 2.0**-24
_DEVIATIONS = 32


def allowance(program: Program, regions: list[Region], labels: tf.Tensor) -> tf.Tensor:
    """Returns [B, K] margins that rounding, in the model or in its bounds, does not reach.

    Roundings are taken as independent (Higham and Mary 2019): a sum of n terms gains a variance of
    n u^2 times their squares, with each term as large as its bounds allow. The allowance is 32 of
    the resulting deviations. The program must not be folded, which would hide cancellation.
    """
    variances = [tf.zeros_like(regions[0].box().lower)]
    every_square = [_square(region.box()) for region in regions]
    for step in program:
        op, inputs = step.op, [variances[i] for i in step.inputs]
        squares = [every_square[i] for i in step.inputs]
        if isinstance(op, ops.Affine):
            terms = math.prod(op.kernel.shape[:-1]) + 1
            bias = None if op.bias is None else terms * (_UNIT_ROUNDOFF * op.bias) ** 2
            variance = ops.Affine(op.product, op.kernel**2, bias)(inputs[0] + terms * squares[0])
        elif op.kind == "linear":
            variance = op(*(v + square for v, square in zip(inputs, squares, strict=True)))
        else:
            variance = op(*inputs)
        variances.append(variance)
    variance = variances[-1] + every_square[-1]
    # A ReLU or a maximum can swallow a NaN, so every value is checked and not only the last.
    finite = tf.math.is_finite(tf.add_n([total(square) for square in every_square]))[:, None]
    return tf.where(
        finite, _DEVIATIONS * tf.sqrt(variance + true_class(variance, labels)), math.inf
    )


def _square(box: Box) -> tf.Tensor:
    return tf.square(_UNIT_ROUNDOFF * box.lower) + tf.square(_UNIT_ROUNDOFF * box.upper)
