"""A network as a flat list of operations, which attacks run and bounds walk."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

from thermometer_tf.graph.affine import Affine, Folded, Scale
from thermometer_tf.graph.ops import RELU, Op

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Step:
    """An operation on earlier values. Value 0 is the network's input; step i makes value i + 1.

    Attributes:
        shape: that of one image's output.
    """

    op: Op
    inputs: tuple[int, ...]
    shape: tuple[int, ...]


Program = list[Step]


def run(program: Program, start: T, apply: Callable[..., T] = lambda op, *x: op(*x)) -> list[T]:
    """Returns every value of a program, each computed as `apply(op, *inputs)`."""
    values = [start]
    for step in program:
        values.append(apply(step.op, *(values[i] for i in step.inputs)))
    return values


def call(program: Program, code: tf.Tensor, softness: tf.Tensor | None = None) -> tf.Tensor:
    """`softness` gives each ReLU the gradient of `Relu.softened`."""

    def apply(op: Op, *inputs: tf.Tensor) -> tf.Tensor:
        return (
            RELU.softened(inputs[0], softness)
            if op is RELU and softness is not None
            else op(*inputs)
        )

    return tf.cast(run(program, code, apply)[-1], tf.float32)


def simplify(program: Program, output: int) -> Program:
    """Keeps what the output needs, and merges a channel's scale into the weights that feed it."""
    uses = collections.Counter([output])
    for value in range(output, 0, -1):
        uses.update(program[value - 1].inputs if uses[value] else ())
    kept: Program = []
    renamed = {0: 0}
    for value, step in enumerate(program, 1):
        if not uses[value]:
            continue
        op, inputs = step.op, tuple(renamed[i] for i in step.inputs)
        source = kept[inputs[0] - 1] if inputs[0] and uses[step.inputs[0]] == 1 else None
        if (
            isinstance(op, Scale)
            and op.kernel.shape.rank == 1
            and source is not None
            and isinstance(source.op, Affine)
            and not isinstance(source.op, Folded)
        ):
            kept[inputs[0] - 1] = dataclasses.replace(source, op=Folded.of(source.op, op))
            renamed[value] = inputs[0]
        else:
            kept.append(Step(op, inputs, step.shape))
            renamed[value] = len(kept)
    return kept


def frozen(program: Program, dtype: Any) -> Program:
    """Casts the weights. The last step stays in float32: margins are differences of its outputs."""
    body = [
        dataclasses.replace(step, op=step.op.frozen(dtype, step.shape))
        if isinstance(step.op, Affine)
        else step
        for step in program[:-1]
    ]
    return body + program[-1:]
