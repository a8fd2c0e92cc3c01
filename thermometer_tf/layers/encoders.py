"""The encoding layers. They alone know what a bucket is."""

from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from thermometer_tf.errors import UserError
from thermometer_tf.layers import buckets

MAX_LEVELS = 256
_ADAPT_BATCH = 1024
register = keras.saving.register_keras_serializable(package="thermometer_tf")


class Encoder(keras.layers.Layer):
    """Maps channels-last images to a network's input.

    Args:
        value_range: the darkest and brightest value of the input. uint8 always spans 0 to 255.
    """

    #: Whether an image reaches only finitely many codes.
    discrete = False
    #: The number of output channels for each input channel.
    depth = 1

    def __init__(self, *, value_range: tuple[float, float] = (0.0, 1.0), **kwargs: Any) -> None:
        # Autocast would round a pixel to half precision before its bucket is found.
        super().__init__(**{**kwargs, "autocast": False})
        if len(value_range) != 2 or not -np.inf < value_range[0] < value_range[1] < np.inf:
            raise UserError(f"value_range must be (low, high) with low < high, got {value_range}.")
        self.value_range = (float(value_range[0]), float(value_range[1]))

    def to_unit(self, images: Any) -> tf.Tensor:
        """Returns images as float32 shares of the full range."""
        images = tf.convert_to_tensor(images)
        if images.dtype == tf.uint8:
            return tf.cast(images, tf.float32) / 255
        low, high = self.value_range
        if (low, high) != (0, 1):
            return (tf.cast(images, tf.float32) - low) / (high - low)
        if not images.dtype.is_floating:
            raise UserError(
                f"{images.dtype.name} images have no known range: "
                "cast them to uint8, scale them to [0, 1], or set value_range."
            )
        return tf.cast(images, tf.float32)

    def from_unit(self, pixels: Any) -> Any:
        """Inverts `to_unit` for float images, as an array or as a tensor."""
        low, high = self.value_range
        if (low, high) == (0, 1):
            return pixels
        images = pixels * np.float32(high - low) + np.float32(low)
        return (tf.clip_by_value if tf.is_tensor(pixels) else np.clip)(images, low, high)

    @property
    def scaling_error(self) -> float:
        """Bounds what `to_unit` and `from_unit` round away, as a share of the range."""
        low, high = self.value_range
        return 0.0 if (low, high) == (0, 1) else 2.0**-21 * (1 + max(-low, high) / (high - low))

    def hard_code(self, pixels: tf.Tensor) -> tf.Tensor:
        """`encode` without a surrogate gradient, which makes a SavedModel warn when it loads."""
        return self.encode(pixels)

    def served_code(self, pixels: tf.Tensor) -> tf.Tensor:
        """`hard_code` of a [B, H, W, C] batch, in operations that every runtime has."""
        return self.hard_code(pixels)

    def encode(self, pixels: tf.Tensor) -> tf.Tensor:
        """Maps float32 [..., C] in [0, 1] to float32 [..., C * depth]."""
        return pixels

    def call(self, images: Any) -> tf.Tensor:
        return tf.cast(self.encode(self.to_unit(images)), self.compute_dtype)

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*input_shape[:-1], input_shape[-1] * self.depth)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "value_range": self.value_range}


@register
class Pixels(Encoder):
    """No encoding: the paper's "vanilla" baseline. Outputs pixels in [0, 1]."""


@register
class Unscaled(Encoder):
    """Hands floats to the network as they are, and maps uint8 onto `value_range`."""

    def encode(self, pixels: tf.Tensor) -> tf.Tensor:
        low, high = self.value_range
        return pixels * (high - low) + low

    def call(self, images: Any) -> tf.Tensor:
        if images.dtype == tf.uint8:
            return super().call(images)
        return tf.cast(images, self.compute_dtype)


class BucketEncoder(Encoder):
    """Replaces each value by its bucket's code. A subclass supplies `codebook`.

    Buckets are uniform until `adapt` fits percentiles. Values outside the range fall in the end
    buckets. The gradient is a surrogate (BPDA; Athalye et al. 2018): that of the straight line
    between the two nearest buckets' codes, which is non-zero at every grey level.

    Args:
        levels: the number of buckets, from 2 to 256.
    """

    discrete = True

    def __init__(self, levels: int = 16, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not isinstance(levels, int | np.integer) or not 2 <= levels <= MAX_LEVELS:
            raise UserError(f"levels must be a whole number from 2 to {MAX_LEVELS}, got {levels}.")
        self.levels = int(levels)

    @property
    def depth(self) -> int:  # type: ignore[override]
        return self.levels

    def codebook(self) -> tf.Tensor:
        """Returns each bucket's code: [C, levels, depth], or [1, levels, depth] if shared."""
        raise NotImplementedError

    def build(self, input_shape: tuple[Any, ...]) -> None:
        self.channels = input_shape[-1]
        self.input_spec = keras.layers.InputSpec(min_ndim=1, axes={-1: self.channels})
        edges = buckets.uniform_edges(self.levels, self.channels)
        self.edges = self.add_weight(
            name="edges",
            shape=edges.shape,
            initializer=lambda shape, dtype: tf.constant(edges, dtype),
            dtype="float32",
            trainable=False,
            autocast=False,
        )

    def adapt(self, data: Any) -> None:
        """Fits per-channel percentile buckets to an array, or to batches of training images."""
        batches: Iterable[Any] = data
        if hasattr(data, "shape"):
            batches = (data[i : i + _ADAPT_BATCH] for i in range(0, len(data), _ADAPT_BATCH))
        counts = None
        for batch in batches:
            pixels = self.to_unit(batch[0] if isinstance(batch, tuple) else batch).numpy()
            if not np.all((pixels >= 0) & (pixels <= 1)):
                raise UserError(f"adapt() found NaN or values outside {self.value_range}.")
            if not self.built:
                self.build(pixels.shape)
            if pixels.shape[-1] != self.channels:
                raise UserError(f"adapt() needs {self.channels} channels, got {pixels.shape[-1]}.")
            counts = buckets.histogram(pixels) + (0 if counts is None else counts)
        if counts is None:
            raise UserError("adapt() needs at least one image.")
        self.edges.assign(np.stack([buckets.percentile_edges(c, self.levels) for c in counts]))

    def bucket(self, pixels: tf.Tensor) -> tf.Tensor:
        """Returns the zero-based int32 bucket of each float32 [..., C] value in [0, 1]."""
        by_channel = tf.transpose(tf.reshape(pixels, [-1, self.channels]))
        found = tf.searchsorted(self.edges[:, :-1] + buckets.EDGE_TOLERANCE, by_channel)
        found = tf.minimum(found, self._last_bucket()[:, None])
        return tf.ensure_shape(tf.reshape(tf.transpose(found), tf.shape(pixels)), pixels.shape)

    def centres(self) -> tf.Tensor:
        """Returns the [C, levels] midpoints of the buckets."""
        return (self.edges + tf.pad(self.edges[:, :-1], [[0, 0], [1, 0]])) / 2

    def look_up(self, table: tf.Tensor, bucket: tf.Tensor) -> tf.Tensor:
        """Returns [..., C, *rest] entries of a [C or 1, rows, *rest] table at [..., C] rows."""
        tables, rows, *rest = table.shape
        if tables > 1:
            bucket += tf.range(tables) * rows
        return tf.gather(tf.reshape(table, [-1, *rest]), bucket)

    def code(self, bucket: tf.Tensor, dtype: Any = tf.float32) -> tf.Tensor:
        """Maps [..., C] buckets to [..., C * depth] codes, the level index innermost."""
        return merge_channels(self.look_up(tf.cast(self.codebook(), dtype), bucket))

    def hard_code(self, pixels: tf.Tensor) -> tf.Tensor:
        return self.code(self.bucket(pixels))

    def served_code(self, pixels: tf.Tensor) -> tf.Tensor:
        with tf.init_scope():
            edges, codebook = self.edges.numpy(), np.asarray(self.codebook())
        edges = np.where(edges < 1, edges + np.float32(buckets.EDGE_TOLERANCE), 2)
        # 1 up to each edge and 0 past it. LiteRT compares far more slowly than it multiplies.
        gaps = edges - tf.reshape(pixels, [-1, self.channels, 1])
        code = tf.clip_by_value(gaps * 2.0**64 + 1, 0, 1)
        if not np.array_equal(codebook, np.triu(np.ones((1, self.levels, self.levels)))):
            bucket = tf.cast(self.levels - tf.reduce_sum(code, axis=2), tf.int32)
            code = self.look_up(codebook, tf.clip_by_value(bucket, 0, self.levels - 1))  # For NaN.
        return tf.reshape(code, [-1, *self.compute_output_shape(pixels.shape[1:])])

    def encode(self, pixels: tf.Tensor) -> tf.Tensor:
        @tf.custom_gradient
        def with_surrogate(pixels: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
            bucket = self.bucket(pixels)

            def backward(upstream: tf.Tensor, variables: Any = None) -> Any:
                slope = self._slope(pixels, bucket)
                gradient = tf.reduce_sum(tf.reshape(upstream, tf.shape(slope)) * slope, axis=-1)
                return (gradient, [None] * len(variables)) if variables else gradient

            return self.code(bucket), backward

        return with_surrogate(pixels)

    def widest_reach(self, epsilon: float) -> int:
        """Returns the most buckets that one pixel can reach. Runs eagerly."""
        return buckets.widest_reach(self.edges.numpy().astype(np.float64), epsilon)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "levels": self.levels}

    def _last_bucket(self) -> tf.Tensor:
        """Returns each channel's highest bucket in use."""
        return tf.reduce_sum(tf.cast(self.edges[:, :-1] < 1, tf.int32), axis=1)

    def _slope(self, pixels: tf.Tensor, bucket: tf.Tensor) -> tf.Tensor:
        """Returns the surrogate's [..., C, depth] derivative."""
        centres, codebook = self.centres(), self.codebook()
        run = (centres[:, 1:] - centres[:, :-1])[..., None]
        slopes = tf.math.divide_no_nan(codebook[:, 1:] - codebook[:, :-1], run)
        segment = bucket - tf.cast(pixels < self.look_up(centres, bucket), tf.int32)
        return self.look_up(slopes, tf.maximum(tf.minimum(segment, self._last_bucket() - 1), 0))


@register
class Thermometer(BucketEncoder):
    """The paper's tau: bit l is 1 for every l at or above the bucket."""

    def codebook(self) -> tf.Tensor:
        return tf.constant(np.triu(np.ones((1, self.levels, self.levels), np.float32)))


@register
class OneHot(BucketEncoder):
    """The paper's chi: only the bucket's own bit is 1."""

    def codebook(self) -> tf.Tensor:
        return tf.constant(np.eye(self.levels, dtype=np.float32)[None])


@register
class Quantize(BucketEncoder):
    """Rounds to the bucket's midpoint in [0, 1]. Its surrogate gradient is straight-through."""

    depth = 1

    def codebook(self) -> tf.Tensor:
        return self.centres()[..., None]


def merge_channels(codes: tf.Tensor) -> tf.Tensor:
    """Reshapes [..., C, depth] to [..., C * depth]."""
    width = codes.shape[-2] * codes.shape[-1]
    merged = tf.reshape(codes, tf.concat([tf.shape(codes)[:-2], [width]], axis=0))
    return tf.ensure_shape(merged, [*codes.shape[:-2], width])
