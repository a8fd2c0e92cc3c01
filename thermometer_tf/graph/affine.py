"""The operations that have weights, with their bounds."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from thermometer_tf.graph import winograd
from thermometer_tf.graph.ops import Box, Op, PullBack, transpose
from thermometer_tf.graph.rounding import TINY, relative_error
from thermometer_tf.graph.stencil import Stencil, Sums, positions
from thermometer_tf.runtime.placement import FEWEST


def dense(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    return tf.matmul(x, kernel) if x.shape.rank == 2 else tf.tensordot(x, kernel, axes=1)


def _dense_with_transpose(transposed: tf.Tensor, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """oneDNN's float32 product is four times slower when it has to transpose a large kernel."""
    return tf.custom_gradient(lambda x: (dense(x, kernel), lambda dy: dense(dy, transposed)))(x)


@dataclasses.dataclass(frozen=True)
class Convolution:
    """Takes a [H, W, inputs / groups, outputs] kernel.

    Only oneDNN has gradients for groups and dilation on a CPU, so plain convolutions make both.
    """

    strides: tuple[int, ...] = (1, 1)
    padding: str = "VALID"
    dilation: tuple[int, ...] = (1, 1)
    groups: int = 1

    def __call__(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        if x.shape[0] == 1:
            return self(tf.concat([x] * FEWEST, 0), kernel)[:1]
        if max(self.dilation) > 1:
            plain = Convolution(groups=self.groups)
            padded = tf.pad(x, [(0, 0), *self.margins(x.shape[1:3], kernel.shape[:2]), (0, 0)])
            y = tf.nn.with_space_to_batch(
                padded, self.dilation, "VALID", lambda part, *_: plain(part, kernel)
            )
            return y[:, :: self.strides[0], :: self.strides[1]]
        if self.groups == 1:
            return tf.nn.conv2d(x, kernel, self.strides, self.padding)
        if kernel.shape[2] == 1 and self.strides[0] == self.strides[1]:
            by_input = tf.reshape(kernel, [*kernel.shape[:2], self.groups, -1])
            return tf.nn.depthwise_conv2d(x, by_input, [1, *self.strides, 1], self.padding)
        parts = zip(tf.split(x, self.groups, 3), tf.split(kernel, self.groups, 3), strict=True)
        return tf.concat([tf.nn.conv2d(*part, self.strides, self.padding) for part in parts], 3)

    def overlap(self, taps: Any) -> int:
        """Returns the most windows that hold one pixel."""
        strides = self.strides if max(self.dilation) == 1 else (1, 1)
        return math.prod(-(-count // stride) for count, stride in zip(taps, strides, strict=True))

    def margins(self, image: Any, taps: Any) -> list[tuple[int, int]]:
        """Returns the zeros before and after the rows, and the columns, of an image."""
        totals = [
            max((count - 1) * gap - (side - 1) % stride, 0) if self.padding == "SAME" else 0
            for side, count, stride, gap in zip(
                image, taps, self.strides, self.dilation, strict=True
            )
        ]
        return [(zeros // 2, zeros - zeros // 2) for zeros in totals]


@dataclasses.dataclass(frozen=True, eq=False)
class Affine(Op):
    """product(x, kernel) + bias, with the output channel last in the kernel."""

    product: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
    kernel: tf.Tensor
    bias: Any = None

    def __call__(self, *inputs: tf.Tensor) -> tf.Tensor:
        y = self.product(tf.cast(inputs[0], self.kernel.dtype), self.kernel)
        if self.bias is None:
            return y
        return tf.nn.bias_add(y, self.bias) if self.bias.shape.rank == 1 else y + self.bias

    @property
    def roundings(self) -> int:
        """The most that one term of an output goes through, in the model or in an interval."""
        return math.prod(self.kernel.shape[:-1]) + 4

    def sizes(self) -> "Affine":
        """Returns the map from the input's magnitudes to the sum of those of an output's terms."""
        bias = tf.zeros(self.kernel.shape[-1:]) if self.bias is None else abs(self.bias)
        return Affine(self.product, abs(self.kernel) + TINY, bias + TINY)

    def interval(self, *boxes: Box) -> Box:
        (box,) = boxes
        return self._around_centre(box, self.product(box.upper - box.lower, abs(self.kernel / 2)))

    def noise(self, *boxes: Box) -> tf.Tensor:
        """The model sums the inputs that are not zero, and a linear bound an input's outputs."""
        (box,), sizes, product = boxes, self.sizes(), self.product
        if product is tf.multiply:
            return relative_error(2 * self.roundings) * sizes(box.magnitude())
        (*taps, inputs, outputs), is_live = self.kernel.shape, (box.lower != 0) | (box.upper != 0)
        fan_in, live = math.prod(taps) * inputs, tf.cast(is_live, tf.float32)
        live = tf.reduce_sum(live, -1, keepdims=True)
        if isinstance(product, Convolution):
            live = dataclasses.replace(product, groups=1)(live, tf.ones([*taps, 1, 1]))
            outputs = outputs // product.groups * product.overlap(taps)
        rest, most = 2 * (self.roundings - fan_in) + outputs, 2 * self.roundings + outputs
        share = (tf.minimum(live, fan_in) + rest) / most
        return relative_error(most) * (share * product(box.magnitude(), sizes.kernel) + sizes.bias)

    def bound(self, *boxes: Box) -> Box:
        """`interval` widened by its own rounding and the model's, with one product for both."""
        (box,), error, sizes = boxes, relative_error(2 * self.roundings), self.sizes()
        spread = Affine(self.product, sizes.kernel / 2, error * sizes.bias)
        return self._around_centre(box, spread(box.upper - box.lower + 2 * error * box.magnitude()))

    def relax(self, *boxes: Box) -> PullBack:
        product, kernel, like = self.product, self.kernel, boxes[0].lower

        def pull(outer: tf.Tensor) -> list[tf.Tensor]:
            return transpose(Affine(product, kernel), [like], outer)

        return lambda outer, _: (pull(outer), 0.0 if self.bias is None else outer * self.bias)

    def transposes(self, *shapes: tuple[int, ...]) -> list[Callable[[Sums], Sums]]:
        (shape,), product = shapes, self.product
        if product is tf.multiply:
            scales = np.broadcast_to(self.kernel, shape).reshape(-1, 1)
            return [lambda outer: outer._replace(weights=outer.weights * scales[outer.places])]
        (*window, inputs, outputs), groups = self.kernel.shape, getattr(product, "groups", 1)
        taps, fan = positions(shape), math.prod(window) * inputs
        if isinstance(product, Convolution):
            sides = ([1, *pair, 1] for pair in (window, product.strides, product.dilation))
            taps = tf.image.extract_patches(taps, *sides, product.padding)
            taps = np.reshape(taps, (-1, math.prod(window), groups, inputs)).swapaxes(1, 2)
        kernels = np.reshape(self.kernel, (fan, groups, outputs // groups)).swapaxes(0, 1)
        return [Stencil(np.reshape(taps, (-1, fan)) - 1, kernels.copy()).pull]

    def frozen(self, dtype: Any, shape: tuple[int, ...]) -> "Affine":
        """Returns the operation in that type, to be differentiated by its input alone.

        Args:
            shape: that of one image's output.
        """
        kernel, product = tf.cast(self.kernel, dtype), self.product
        if product is dense and kernel.dtype == tf.float32:
            product = functools.partial(_dense_with_transpose, tf.transpose(kernel))
        if product == Convolution(padding="SAME") and winograd.pays(kernel, shape[:2]):
            product = winograd.prepared(kernel)
        return Affine(product, kernel, None if self.bias is None else tf.cast(self.bias, dtype))

    def _around_centre(self, box: Box, radius: tf.Tensor) -> Box:
        # The half goes on the kernel, which is usually smaller than the batch.
        centre = Affine(self.product, self.kernel / 2, self.bias)(box.upper + box.lower)
        return Box(centre - radius, centre + radius)


@dataclasses.dataclass(frozen=True, eq=False)
class Scale(Affine):
    """x * kernel + bias, value by value.

    Attributes:
        cancelled: a term that went into the bias, where it may have lost its size.
    """

    cancelled: tf.Tensor | float = 0.0

    @property
    def roundings(self) -> int:
        return 16  # The kernel may itself be a reciprocal, or an approximate square root.

    def sizes(self) -> Affine:
        plain = super().sizes()
        return Affine(self.product, plain.kernel, plain.bias + 2 * abs(self.cancelled))


@dataclasses.dataclass(frozen=True, eq=False)
class Folded(Affine):
    """An operation with the scale that follows it. It rounds no worse than the two in turn."""

    parts: tuple[Affine, ...] = ()

    @classmethod
    def of(cls, first: Affine, scale: Affine) -> "Folded":
        bias = scale.bias if first.bias is None else scale.bias + first.bias * scale.kernel
        return cls(first.product, first.kernel * scale.kernel, bias, (first, scale))

    @property
    def roundings(self) -> int:
        return sum(part.roundings for part in self.parts)

    def sizes(self) -> Affine:
        first, scale = self.parts
        plain = Affine(scale.product, scale.kernel, scale.bias).sizes()
        both = Folded.of(first.sizes(), plain)
        # What cancelled in the scale's bias takes no part in the long sum.
        cancelled = (scale.sizes().bias - plain.bias) * (scale.roundings / self.roundings)
        return Affine(both.product, both.kernel + TINY, both.bias + cancelled)
