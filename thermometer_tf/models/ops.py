"""What a Keras layer computes at inference, as a few kinds of operation."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from thermometer_tf.errors import UserError
from thermometer_tf.models.networks import ReplicaDropout

#: A mean and a variance for each batch norm layer, to use in place of its moving ones.
Statistics = Mapping[layers.Layer, tuple[tf.Tensor, tf.Tensor]]


class UnsupportedLayerError(UserError):
    """A layer for which there is no rule."""

    def __init__(self, name: str, kind: str) -> None:
        super().__init__(f"No rule for the layer {name!r} ({kind}), so nothing can be proved.")


@dataclasses.dataclass(frozen=True)
class Affine:
    """product(x, kernel) + bias, with the output channel last in the kernel."""

    product: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
    kernel: tf.Tensor
    bias: tf.Tensor | None

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        y = self.product(tf.cast(x, self.kernel.dtype), self.kernel)
        return y if self.bias is None else tf.nn.bias_add(y, self.bias)

    def frozen(self, dtype: Any) -> "Affine":
        """Returns the operation in that type, to be differentiated by its input alone."""
        kernel, product = tf.cast(self.kernel, dtype), self.product
        if product is dense and kernel.dtype == tf.float32:
            product = functools.partial(_dense_with_transpose, tf.transpose(kernel))
        return Affine(product, kernel, None if self.bias is None else tf.cast(self.bias, dtype))


@dataclasses.dataclass(frozen=True)
class Monotone:
    """A function that rises with each input. `kind` says what more a bound may assume.

    "linear" has no offset and only averages, adds or moves its inputs.
    """

    function: Callable[..., tf.Tensor]
    kind: str

    def __call__(self, *inputs: tf.Tensor) -> tf.Tensor:
        return self.function(*inputs)


Op = Affine | Monotone
RELU = Monotone(tf.nn.relu, "relu")
FLATTEN = Monotone(lambda x: tf.reshape(x, [-1, x.shape[1:].num_elements()]), "linear")
_ADD = Monotone(lambda *terms: sum(terms[1:], terms[0]), "linear")
_IDENTITIES = (
    layers.Identity,
    layers.Dropout,
    ReplicaDropout,
    layers.SpatialDropout2D,
    layers.GaussianNoise,
    layers.GaussianDropout,
)
_LINEAR = (
    layers.AveragePooling2D,
    layers.GlobalAveragePooling2D,
    layers.Reshape,
    layers.ZeroPadding2D,
)


def dense(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    return tf.matmul(x, kernel) if x.shape.rank == 2 else tf.tensordot(x, kernel, axes=1)


def _dense_with_transpose(transposed: tf.Tensor, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """oneDNN's float32 product is four times slower when it has to transpose a large kernel."""
    return tf.custom_gradient(lambda x: (dense(x, kernel), lambda dy: dense(dy, transposed)))(x)


def scale(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    return x * kernel


def lower(layer: Any, shape: tuple[Any, ...], statistics: Statistics) -> list[Op]:
    """Returns the chain of operations that a layer applies to an input of that shape.

    Types must match exactly: a subclass may compute anything.
    """
    kind = type(layer)
    unsupported = UnsupportedLayerError(layer.name, kind.__name__)
    if (
        getattr(layer, "data_format", "channels_last") != "channels_last"
        or getattr(layer, "quantization_mode", None) is not None
        or getattr(layer, "variable_dtype", "float32") != "float32"
    ):
        raise unsupported
    if kind in _IDENTITIES:
        return []
    if kind in (layers.Dense, layers.Activation) or (kind is layers.Conv2D and layer.groups == 1):
        if layer.activation not in (keras.activations.linear, keras.activations.relu):
            name = getattr(layer.activation, "__name__", "custom")
            raise UnsupportedLayerError(layer.name, f"{kind.__name__} with {name} activation")
        chain: list[Op] = [] if kind is layers.Activation else [_weighted(layer)]
        return [*chain, RELU] if layer.activation is keras.activations.relu else chain
    if kind is layers.ReLU and (layer.max_value, layer.negative_slope, layer.threshold) == (
        None,
        0,
        0,
    ):
        return [RELU]
    if kind is layers.BatchNormalization and layer.axis in (-1, len(shape) - 1):
        mean, variance = statistics.get(layer, (layer.moving_mean, layer.moving_variance))
        factor = tf.math.rsqrt(variance + layer.epsilon) * (layer.gamma if layer.scale else 1.0)
        return [Affine(scale, factor, (layer.beta if layer.center else 0.0) - mean * factor)]
    if kind is layers.Rescaling and max(np.ndim(layer.scale), np.ndim(layer.offset)) <= 1:
        ones = tf.ones(shape[-1:])
        return [Affine(scale, ones * layer.scale, ones * layer.offset)]
    if (
        kind is layers.Normalization
        and not layer.invert
        and layer.axis in ((), (-1,), (len(shape) - 1,))
    ):
        deviation = tf.maximum(tf.sqrt(tf.reshape(layer.variance, [-1])), keras.config.epsilon())
        factor = tf.ones(shape[-1:]) / deviation
        return [Affine(scale, factor, -tf.reshape(layer.mean, [-1]) * factor)]
    if kind is layers.Flatten:
        return [FLATTEN]
    if kind is layers.Add:
        return [_ADD]
    if kind is layers.MaxPooling2D:
        # oneDNN takes over the gradient of this form, not of Keras's: a third off an attack.
        window = {
            "ksize": layer.pool_size,
            "strides": layer.strides,
            "padding": layer.padding.upper(),
        }
        return [Monotone(functools.partial(tf.nn.max_pool2d, **window), "max")]
    if kind in (*_LINEAR, layers.GlobalMaxPooling2D):
        # `call` and not the layer itself, which would cast to the layer's own dtype.
        return [Monotone(layer.call, "linear" if kind in _LINEAR else "max")]
    raise unsupported


def _weighted(layer: layers.Dense | layers.Conv2D) -> Affine:
    def convolve(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        padding = layer.padding.upper()
        return tf.nn.conv2d(x, kernel, layer.strides, padding, dilations=layer.dilation_rate)

    bias = tf.convert_to_tensor(layer.bias) if layer.use_bias else None
    product = dense if isinstance(layer, layers.Dense) else convolve
    return Affine(product, tf.convert_to_tensor(layer.kernel), bias)
