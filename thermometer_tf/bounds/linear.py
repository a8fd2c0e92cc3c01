"""A backward linear bound (CROWN; Zhang et al. 2018) over interval bounds, with tuned slopes.

Any lower slope in [0, 1] for each undecided ReLU gives a sound bound, so the slopes are climbed
for each image and class (Xu et al. 2021). At the input the bound is minimised exactly, over each
pixel's reachable buckets.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from thermometer_tf.bounds.intervals import Box, Region, total
from thermometer_tf.models import ops
from thermometer_tf.models.program import Program

Slopes = dict[int, tf.Tensor]


def tightened(
    program: Program, regions: list[Region], objective: tf.Tensor, steps: tf.Tensor
) -> tf.Tensor:
    """Returns [B] lower bounds on objective . logits: the best of `steps` choices of slopes."""
    boxes = [region.box() for region in regions]
    relus = {i: boxes[step.inputs[0]] for i, step in enumerate(program) if step.op is ops.RELU}
    start = {i: tf.cast(box.upper > -box.lower, tf.float32) for i, box in relus.items()}

    def climb(step: tf.Tensor, slopes: Slopes, momenta: Slopes, best: tf.Tensor) -> tuple[Any, ...]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(slopes)
            bound = _backward(program, regions[0], boxes, objective, slopes)
        gradients = tape.gradient(bound, slopes, unconnected_gradients="zero") if slopes else {}
        size = 0.5 * (1 - tf.cast(step / steps, tf.float32)) ** 2
        momenta = {i: 0.6 * momenta[i] + gradients[i] for i in slopes}
        slopes = {i: tf.clip_by_value(slopes[i] + size * tf.sign(momenta[i]), 0, 1) for i in slopes}
        return step + 1, slopes, momenta, tf.where(bound > best, bound, best)

    zeros = {i: tf.zeros_like(slope) for i, slope in start.items()}
    state = tf.constant(0), start, zeros, tf.fill(tf.shape(objective)[:1], float("-inf"))
    shapes = tf.nest.map_structure(lambda value: value.shape, state)

    def body(*state: Any) -> Any:
        return tf.nest.map_structure(tf.ensure_shape, climb(*state), shapes)

    return tf.while_loop(lambda step, *_: step < steps, body, state, parallel_iterations=1)[-1]


def _backward(
    program: Program, start: Region, boxes: list[Box], objective: tf.Tensor, slopes: Slopes
) -> tf.Tensor:
    """Rewrites objective . output as coefficients on ever earlier values, plus a constant."""
    pending = {len(program): objective}
    constant = tf.zeros_like(objective[:, 0])
    for index, step in reversed(list(enumerate(program))):
        op, outer, inputs = step.op, pending.pop(index + 1), [boxes[i] for i in step.inputs]
        lower, upper = inputs[0].lower, inputs[0].upper
        if isinstance(op, ops.Affine):
            inner = _transpose(ops.Affine(op.product, op.kernel, None), [lower], outer)
            if op.bias is not None:
                constant += total(outer * op.bias)
        elif op.kind == "relu":
            # relu(x) lies above slope * x, and below the chord from lower to upper.
            chord = tf.math.divide_no_nan(tf.nn.relu(upper), tf.nn.relu(upper) + tf.nn.relu(-lower))
            floor = tf.where((lower < 0) & (upper > 0), slopes[index], chord)
            falling = tf.minimum(outer, 0.0) * chord
            inner = [tf.nn.relu(outer) * floor + falling]
            constant += total(falling * tf.nn.relu(-lower))
        elif op.kind == "max":
            # A maximum lies above the input with the best lower bound, and below its own upper one.
            inner = _transpose(op, [lower], tf.nn.relu(outer))
            constant += total(tf.minimum(outer, 0.0) * boxes[index + 1].upper)
        else:
            inner = _transpose(op, [box.lower for box in inputs], outer)
        for value, coefficients in zip(step.inputs, inner, strict=True):
            pending[value] = pending[value] + coefficients if value in pending else coefficients
    return constant + start.minimum(pending[0])


def _transpose(
    op: Callable[..., tf.Tensor], at: list[tf.Tensor], outer: tf.Tensor
) -> list[tf.Tensor]:
    """Applies the transpose of an operation's Jacobian."""
    at = [tf.identity(value) for value in at]  # An addition may take one value twice.
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(at)
        output = op(*at)
    inner = tape.gradient(output, at, output_gradients=outer)
    return [tf.ensure_shape(part, value.shape) for part, value in zip(inner, at, strict=True)]
