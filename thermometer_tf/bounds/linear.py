"""A backward linear bound (CROWN; Zhang et al. 2018) over given bounds, with tuned slopes.

Any lower slope in [0, 1] for each undecided ReLU gives a sound bound, so the slopes are climbed
for each image and class (Xu et al. 2021). At the input the bound is minimised exactly, over each
pixel's reachable buckets.

Each step's rounding error, in the model and here, is charged at the coefficients on its output.
"""

import math
from typing import Any

import tensorflow as tf

from thermometer_tf.bounds.intervals import Codes, Region
from thermometer_tf.graph.ops import RELU
from thermometer_tf.graph.program import Program
from thermometer_tf.graph.rounding import relative_error, total

Slopes = dict[int, tf.Tensor]


def tightened(
    program: Program, regions: list[Region], objective: tf.Tensor, steps: tf.Tensor
) -> tf.Tensor:
    """Returns [B] lower bounds on objective . logits: the best of `steps` choices of slopes."""
    backward = _Backward(program, regions)
    relus = {i: regions[step.inputs[0]].box() for i, step in enumerate(program) if step.op is RELU}
    start = {i: tf.cast(box.upper > -box.lower, tf.float32) for i, box in relus.items()}

    def climb(step: tf.Tensor, slopes: Slopes, momenta: Slopes, best: tf.Tensor) -> tuple[Any, ...]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(slopes)
            bound = backward(objective, slopes)
        gradients = tape.gradient(bound, slopes, unconnected_gradients="zero") if slopes else {}
        size = 0.5 * (1 - tf.cast(step / steps, tf.float32)) ** 2
        momenta = {i: 0.6 * momenta[i] + gradients[i] for i in slopes}
        slopes = {i: tf.clip_by_value(slopes[i] + size * tf.sign(momenta[i]), 0, 1) for i in slopes}
        return step + 1, slopes, momenta, tf.where(bound > best, bound, best)

    zeros = {i: tf.zeros_like(slope) for i, slope in start.items()}
    state = (
        tf.constant(0),
        start,
        zeros,
        tf.fill(tf.shape(objective)[:1], tf.constant(-math.inf, tf.float64)),
    )
    shapes = tf.nest.map_structure(lambda value: value.shape, state)

    def body(*state: Any) -> Any:
        return tf.nest.map_structure(tf.ensure_shape, climb(*state), shapes)

    return tf.while_loop(lambda step, *_: step < steps, body, state, parallel_iterations=1)[-1]


class _Backward:
    """Rewrites objective . output as coefficients on ever earlier values, plus a constant."""

    def __init__(self, program: Program, regions: list[Region]) -> None:
        self._program, self._start = program, regions[0]
        self._boxes = boxes = [region.box() for region in regions]
        inputs = [(step.op, [boxes[i] for i in step.inputs]) for step in program]
        self._pull_backs = [op.relax(*taken) for op, taken in inputs]
        self._noises = [op.noise(*taken) for op, taken in inputs]

    def __call__(self, objective: tf.Tensor, slopes: Slopes) -> tf.Tensor:
        """Returns float64 [B] lower bounds."""
        pending, terms = {len(self._program): objective}, []
        for index, step in reversed(list(enumerate(self._program))):
            outer = pending.pop(index + 1)
            inner, offsets = self._pull_backs[index](outer, slopes.get(index))
            terms.append(offsets - tf.stop_gradient(abs(outer) * self._noises[index]))
            for value, coefficients in zip(step.inputs, inner, strict=True):
                if value in pending:
                    coefficients += pending[value]
                    terms.append(self._rounding(coefficients, value, 2))
                pending[value] = coefficients
        first, start = pending[0], self._start
        if isinstance(start, Codes):
            terms += [
                start.reach.minima(first),
                self._rounding(first, 0, start.reach.encoder.depth),
            ]
        else:
            terms += [first * tf.where(first > 0, *start), self._rounding(first, 0, 1)]
        return sum(total(term, tf.float64) for term in terms)

    def _rounding(self, coefficients: tf.Tensor, value: int, count: int) -> tf.Tensor:
        size = abs(coefficients) * self._boxes[value].magnitude()
        return tf.stop_gradient(-relative_error(count + 2) * size)
