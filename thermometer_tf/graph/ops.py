"""The kinds of operation that have no weights, each with its forward form and all its bounds."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from thermometer_tf.graph.rounding import TINY, relative_error
from thermometer_tf.graph.stencil import Sums, positions, scattered


class Box(NamedTuple):
    """Elementwise bounds on a batch of values."""

    lower: tf.Tensor
    upper: tf.Tensor

    def box(self) -> "Box":
        return self

    def magnitude(self) -> tf.Tensor:
        return tf.maximum(self.upper, -self.lower) + TINY

    def widened(self, by: tf.Tensor | float) -> "Box":
        return Box(self.lower - by, self.upper + by)


#: Maps coefficients c on an output, and tuned slopes or None, to coefficients on each input and to
#: offsets, such that c . output >= coefficients . inputs + sum(offsets) inside the inputs' boxes.
PullBack = Callable[[tf.Tensor, Any], tuple[list[tf.Tensor], tf.Tensor | float]]


class Op:
    """A function of each image of a batch on its own."""

    #: Whether float32 computes it with no error.
    exact = False

    def __call__(self, *inputs: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError

    def interval(self, *boxes: Box) -> Box:
        """Bounds the output in exact arithmetic. By default, it rises with each input."""
        return Box(*(self(*ends) for ends in zip(*boxes, strict=True)))

    def noise(self, *boxes: Box) -> tf.Tensor | float:
        """Bounds each output's rounding error in the model, plus that of one bound of ours."""
        raise NotImplementedError

    def bound(self, *boxes: Box) -> Box:
        """Bounds what the float32 model can compute."""
        box = self.interval(*boxes)
        return box if self.exact else box.widened(self.noise(*boxes))

    def relax(self, *boxes: Box) -> PullBack:
        raise NotImplementedError

    def transposes(self, *shapes: tuple[int, ...]) -> list[Callable[[Sums], Sums]]:
        """For a linear operation, maps coefficients on its output to those on each input."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, eq=False)
class Linear(Op):
    """Moves, adds or averages its inputs: linear, with no offset and no negative weight.

    Attributes:
        fan_in: the most inputs in one output. With 1, values are only copied.
        fan_out: the most outputs that one input goes into.
    """

    function: Callable[..., tf.Tensor]
    fan_in: int = 1
    fan_out: int = 1

    @property
    def exact(self) -> bool:  # type: ignore[override]
        return self.fan_in == 1

    def __call__(self, *inputs: tf.Tensor) -> tf.Tensor:
        return self.function(*inputs)

    def noise(self, *boxes: Box) -> tf.Tensor | float:
        if self.fan_in == self.fan_out == 1:
            return 0.0
        return relative_error(self.fan_in + max(self.fan_in, self.fan_out) + 4) * self._size(*boxes)

    def relax(self, *boxes: Box) -> PullBack:
        return lambda outer, _: (transpose(self, [box.lower for box in boxes], outer), 0.0)

    def transposes(self, *shapes: tuple[int, ...]) -> list[Callable[[Sums], Sums]]:
        if self.fan_in > len(shapes):
            return [functools.partial(self._pull_densely, tf.zeros([1, *shapes[0]]))]

        def pull(taps: np.ndarray, outer: Sums) -> Sums:
            return scattered(outer, taps[outer.places], outer.weights)

        # An output copies at most one value of each input.
        alone = np.eye(len(shapes), dtype=np.int32)
        copied = (self(*map(tf.multiply, map(positions, shapes), row)) for row in alone)
        return [functools.partial(pull, np.ravel(taps) - 1) for taps in copied]

    def _pull_densely(self, like: tf.Tensor, outer: Sums) -> Sums:
        shape = self(like).shape[1:]
        rows = outer.at(np.arange(math.prod(shape))).T.reshape(-1, *shape)
        inner = np.reshape(transpose(self, [like], tf.constant(rows))[0], (len(rows), -1))
        places = np.flatnonzero(inner.any(axis=0))
        return Sums(outer.images, places, inner.T[places])

    def _size(self, *boxes: Box) -> tf.Tensor:
        return self(*(box.magnitude() for box in boxes))


class Interpolation(Linear):
    """Resizes images. It computes a + t (b - a), whose error does not shrink with a's weight."""

    def _size(self, *boxes: Box) -> tf.Tensor:
        return tf.reduce_max(boxes[0].magnitude(), axis=[1, 2], keepdims=True)


@dataclasses.dataclass(frozen=True, eq=False)
class Maximum(Op):
    """Each output is the greatest of `size` inputs, which `entrants` copies into [B, size, ...].

    Linear bounds take it as ReLUs: see `maxima`.
    """

    function: Callable[..., tf.Tensor]
    size: int
    entrants: Callable[..., tf.Tensor]
    exact = True

    def __call__(self, *inputs: tf.Tensor) -> tf.Tensor:
        return self.function(*inputs)


class Pointwise(Op):
    """A function of the values at one position, which is not linear."""

    def linearize(self, *boxes: Box) -> tuple[list[tf.Tensor], Box]:
        """Returns a slope for each input, and bounds on the output less slopes . inputs."""
        raise NotImplementedError

    def relax(self, *boxes: Box) -> PullBack:
        slopes, rest = self.linearize(*boxes)
        return lambda outer, _: ([outer * s for s in slopes], outer * tf.where(outer > 0, *rest))


class Relu(Pointwise):
    exact = True

    def __call__(self, *inputs: tf.Tensor) -> tf.Tensor:
        return tf.nn.relu(*inputs)

    def softened(self, x: tf.Tensor, softness: tf.Tensor) -> tf.Tensor:
        """Has the gradient of (x + hypot(x, w)) / 2, with w that share of an image's RMS input."""

        def gradient(outer: tf.Tensor) -> tf.Tensor:
            squares = x * x
            mean = tf.reduce_mean(squares, list(range(1, x.shape.rank)), keepdims=True)
            width = tf.cast(softness**2, x.dtype) * mean + 1e-20
            return outer * (x * tf.math.rsqrt(squares + width) + 1) / 2

        return tf.custom_gradient(lambda x: (self(x), gradient))(x)

    def noise(self, *boxes: Box) -> tf.Tensor:
        (box,) = boxes
        return tf.where(box.upper > 0, relative_error(16) * box.magnitude(), 0.0)

    def linearize(self, *boxes: Box) -> tuple[list[tf.Tensor], Box]:
        """The chord across its box, and the parallel through zero."""
        (box,) = boxes
        above, below = tf.nn.relu(box.upper), tf.nn.relu(-box.lower)
        chord = tf.math.divide_no_nan(above, above + below)
        return [chord], Box(tf.zeros_like(chord), chord * below)

    def relax(self, *boxes: Box) -> PullBack:
        """It lies above slope * x for any slope in [0, 1], and below the chord across its box."""
        (box,), ((chord,), rest) = boxes, self.linearize(*boxes)
        undecided = (box.upper > 0) & (box.lower < 0)

        def pull_back(outer: tf.Tensor, slope: tf.Tensor) -> tuple[list[tf.Tensor], tf.Tensor]:
            rising, falling = tf.nn.relu(outer), tf.minimum(outer, 0.0)
            inner = rising * tf.where(undecided, slope, chord) + falling * chord
            return [inner], falling * rest.upper

        return pull_back


@dataclasses.dataclass(frozen=True, eq=False)
class Curve(Pointwise):
    """A continuous function of each value on its own.

    Attributes:
        knots: every point where it turns, or has a corner.
        curvature: bounds the size of its second derivative between the knots.
        error: its float32 value at x is within error * (1 + |x|) of the true one.
    """

    function: Callable[[tf.Tensor], tf.Tensor]
    _: dataclasses.KW_ONLY
    knots: tuple[float, ...]
    curvature: float
    error: Any = 2.0**-18

    def __call__(self, *inputs: tf.Tensor) -> tf.Tensor:
        return self.function(*inputs)

    def interval(self, *boxes: Box) -> Box:
        return _hull([self(point) for point in self._points(boxes[0])])

    def noise(self, *boxes: Box) -> tf.Tensor:
        own = relative_error(8) * self.interval(*boxes).magnitude()
        return 2 * self.error * (1 + boxes[0].magnitude()) + own

    def linearize(self, *boxes: Box) -> tuple[list[tf.Tensor], Box]:
        """Two lines parallel to the chord, or two level ones where those lie closer together.

        Between samples h apart, a curve is within curvature * h^2 / 8 of the line that joins them.
        """
        (box,) = boxes
        level, width = self.interval(box), box.upper - box.lower
        slope = tf.math.divide_no_nan(self(box.upper) - self(box.lower), width)
        points = self._points(box) + [box.lower + width * share for share in (0.25, 0.5, 0.75)]
        margin = self.curvature * width**2 / 100 + relative_error(8) * abs(slope) * box.magnitude()
        sloped = _hull([self(point) - slope * point for point in points]).widened(margin)
        closer = sloped.upper - sloped.lower < level.upper - level.lower
        rest = Box(*(tf.where(closer, *ends) for ends in zip(sloped, level, strict=True)))
        return [tf.where(closer, slope, 0.0)], rest

    def _points(self, box: Box) -> list[tf.Tensor]:
        return [*box, *(tf.minimum(tf.maximum(box.lower, knot), box.upper) for knot in self.knots)]


class Product(Pointwise):
    """Multiplies two values of one shape."""

    def __call__(self, *inputs: tf.Tensor) -> tf.Tensor:
        return tf.multiply(*inputs)

    def interval(self, *boxes: Box) -> Box:
        return _hull([x * y for x in boxes[0] for y in boxes[1]])

    def noise(self, *boxes: Box) -> tf.Tensor:
        return relative_error(16) * boxes[0].magnitude() * boxes[1].magnitude() + TINY

    def linearize(self, *boxes: Box) -> tuple[list[tf.Tensor], Box]:
        """x y = b x + a y - a b + (x - a)(y - b), about the boxes' centres a and b."""
        a, b = ((box.lower + box.upper) / 2 for box in boxes)
        x, y = boxes
        rest = tf.maximum(x.upper - a, a - x.lower) * tf.maximum(y.upper - b, b - y.lower)
        return [b, a], Box(-a * b, -a * b).widened(rest)


@dataclasses.dataclass(frozen=True, eq=False)
class Softmax(Op):
    """Keeps the order of the classes. It has no bounds, so it can only end a network."""

    function: Callable[[tf.Tensor], tf.Tensor]

    def __call__(self, *inputs: tf.Tensor) -> tf.Tensor:
        return self.function(*inputs)


RELU, PRODUCT = Relu(), Product()
FLATTEN = Linear(lambda x: tf.reshape(x, [-1, x.shape[1:].num_elements()]))


def transpose(
    function: Callable[..., tf.Tensor], like: list[tf.Tensor], outer: tf.Tensor
) -> list[tf.Tensor]:
    """Applies a linear function's transpose, whose own gradient is the function."""

    @tf.custom_gradient
    def pull(outer: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., tf.Tensor]]:
        rows = outer.shape[0] or tf.shape(outer)[0]
        return _pull(function, [tf.zeros([rows, *x.shape[1:]]) for x in like], outer), function

    return pull(outer)


def _pull(
    function: Callable[..., tf.Tensor], at: list[tf.Tensor], outer: tf.Tensor
) -> list[tf.Tensor]:
    """Applies the transpose of a function's Jacobian."""
    at = [tf.identity(value) for value in at]  # An addition may take one value twice.
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(at)
        output = function(*at)
    inner = tape.gradient(output, at, output_gradients=outer)
    return [tf.ensure_shape(part, value.shape) for part, value in zip(inner, at, strict=True)]


def _hull(values: list[tf.Tensor]) -> Box:
    return Box(functools.reduce(tf.minimum, values), functools.reduce(tf.maximum, values))
