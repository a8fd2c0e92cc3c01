"""Convolution with fewer products (Lavin and Gray 2016), for an attack's search alone.

It is no direct sum, so our rounding bounds do not cover it: no verdict or proof may use it.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

_TILE = 4
_POINTS = 0, 1, -1, 2, -0.5, -2, 0.5
# Its products are small ones, so it pays only if it saves at least this factor.
_SAVING = 1.8


def pays(kernel: tf.Tensor, image: Sequence[int]) -> bool:
    """Whether it beats a direct convolution of stride 1 that keeps an image's (H, W)."""
    (size, other, inputs, outputs), (height, width) = kernel.shape, image
    # An accelerator picks its own method, and 16 bits are too few for this one.
    on_cpu = kernel.dtype == tf.float32 and not tf.config.get_visible_devices("GPU")
    if not on_cpu or size != other or size not in (3, 5):
        return False
    rows, columns = (len(_transforms(size, side)[0]) for side in image)
    ours = rows * (width * (height + columns) * (inputs + outputs) + columns * inputs * outputs)
    return size**2 * height * width * inputs * outputs >= _SAVING * ours


def prepared(kernel: tf.Tensor) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
    """Transforms a kernel once, for a product that is differentiated by its input alone."""
    size = kernel.shape[0]
    spread = _powers(size, size)
    both = np.kron(spread, spread).astype(np.float32)

    def transformed(kernel: tf.Tensor) -> tf.Tensor:
        flat = tf.matmul(both, tf.reshape(kernel, [size**2, -1]))
        return tf.reshape(flat, [len(spread), 1, len(spread), *kernel.shape[2:]])

    forward = transformed(kernel)
    backward = transformed(tf.transpose(tf.reverse(kernel, [0, 1]), [0, 1, 3, 2]))

    @tf.custom_gradient
    def product(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        def gradient(outer: tf.Tensor) -> tf.Tensor:
            return _convolve(outer, backward, x.shape[1:3])

        return _convolve(x, forward, x.shape[1:3]), gradient

    return lambda x, _: product(x)


def _convolve(x: tf.Tensor, kernel: tf.Tensor, image: Sequence[int]) -> tf.Tensor:
    """With the batch next to the channels, each stage is a matrix product that needs no copy."""
    (height, width), (points, _, _, inputs, outputs) = image, kernel.shape
    size = points - _TILE + 1
    (down, up), (across, back) = _transforms(size, height), _transforms(size, width)
    x = tf.matmul(down, tf.reshape(tf.transpose(x, [1, 2, 0, 3]), [height, -1]))
    x = tf.matmul(across[None], tf.reshape(x, [len(down), width, -1]))
    x = tf.matmul(tf.reshape(x, [points, len(down) // points, points, -1, inputs]), kernel)
    x = tf.matmul(back[None], tf.reshape(x, [len(down), len(across), -1]))
    x = tf.matmul(up, tf.reshape(x, [len(down), -1]))
    return tf.transpose(tf.reshape(x, [height, width, -1, outputs]), [2, 0, 1, 3])


@functools.cache
def _transforms(size: int, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the matrices from one axis to its tiles' values, point by point, and back."""
    points, tiles = _TILE + size - 1, -(-side // _TILE)
    into = np.zeros((points, tiles, tiles * _TILE + size - 1), np.float32)
    back = np.zeros((tiles * _TILE, points, tiles), np.float32)
    for tile, start in enumerate(range(0, side, _TILE)):
        into[:, tile, start : start + points] = np.linalg.inv(_powers(size, points)).T
        back[start : start + _TILE, :, tile] = _powers(size, _TILE).T
    return into[..., size // 2 :][..., :side].reshape(-1, side), back[:side].reshape(side, -1)


def _powers(size: int, terms: int) -> np.ndarray:
    """Evaluates a polynomial at each point for that kernel size, and at infinity."""
    finite = np.vander(_POINTS[: _TILE + size - 2], terms, increasing=True)
    return np.vstack([finite, np.eye(terms)[-1]])
