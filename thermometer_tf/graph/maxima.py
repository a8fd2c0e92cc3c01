"""Maxima as ReLUs, which bounds relax tightly and can branch on: max(a, b) = a + relu(b - a)."""

from collections.abc import Sequence

import tensorflow as tf

from thermometer_tf.graph.ops import RELU, Box, Linear, Maximum, Op
from thermometer_tf.graph.program import Program, run
from thermometer_tf.graph.value import Tape, Value


def as_relus(program: Program, shape: Sequence[int]) -> Program:
    """Returns a program of the same function, for inputs of that shape, with no Maximum."""

    def apply(op: Op, first: Value, *others: Value) -> Value:
        if not isinstance(op, Maximum):
            return first.then(op, *others)
        x = first.then(Linear(op.entrants, fan_out=op.size**2), *others)
        while x.shape[0] > 1:
            x = _winners(x)
        return x.reshaped(op(first.sample, *(other.sample for other in others)).shape[1:])

    tape = Tape(apply, {})
    run(program, Value(tape, 0, tf.zeros([1, *shape])), apply)
    return tape.steps


class _Winner(Linear):
    """Takes b too, for an interval that is as tight as that of the maximum."""

    def bound(self, *boxes: Box) -> Box:
        return Box(*map(tf.maximum, boxes[0], boxes[2]))


def _winners(x: Value) -> Value:
    """Of an odd number of entrants, the middle one is in both halves."""
    half = (x.shape[0] + 1) // 2
    a, b = x.then(Linear(lambda v: v[:, :half])), x.then(Linear(lambda v: v[:, -half:]))
    return a.then(_Winner(lambda a, excess, b: a + excess + 0 * b, fan_in=3), (b - a).then(RELU), b)
