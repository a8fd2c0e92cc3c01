"""Coefficients that are kept only where they are not zero, and the local maps that move them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse
import tensorflow as tf

from thermometer_tf.graph.rounding import relative_error


class Sums(NamedTuple):
    """Weighted sums of the flat values of a batch.

    A `table` has a number for each of those values, or one row that holds for every image.

    Attributes:
        images: [sums] the image that each is about, ascending.
        places: the ascending positions of the values that have any weight.
        weights: [places, sums] float32.
    """

    images: np.ndarray
    places: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, images: np.ndarray, rows: np.ndarray) -> "Sums":
        """Takes [sums, values] weights."""
        return cls(images, np.arange(rows.shape[1]), np.ascontiguousarray(rows.T))

    def at(self, places: np.ndarray) -> np.ndarray:
        """Returns the weights on some ascending positions."""
        if np.array_equal(places, self.places):
            return self.weights
        _, theirs, ours = np.intersect1d(places, self.places, True, True)
        weights = np.zeros((len(places), len(self.images)), np.float32)
        weights[theirs] = self.weights[ours]
        return weights

    def plus(self, other: "Sums") -> "Sums":
        places = np.union1d(self.places, other.places)
        return Sums(self.images, places, self.at(places) + other.at(places))

    def times(self, table: np.ndarray, rising: np.ndarray | None = None) -> "Sums":
        """Scales each weight by its value's number, or by that in `rising` if it is positive."""
        if rising is None:
            return self._replace(weights=self.weights * self._numbers(table))
        above, below = np.maximum(self.weights, 0), np.minimum(self.weights, 0)
        return self._replace(weights=above * self._numbers(rising) + below * self._numbers(table))

    def totals(self, table: np.ndarray) -> np.ndarray:
        """Returns the sums of a table's numbers, in its own precision."""
        if len(table) == 1:
            return table[0, self.places] @ self.weights
        return np.einsum("ps,ps->s", self._numbers(table), self.weights)

    def charge(self, table: np.ndarray) -> np.ndarray:
        """Bounds the error of each sum, given a table of errors."""
        sizes = self._replace(weights=abs(self.weights))
        return sizes.totals(table) * (1 + relative_error(len(self.places) + 8))

    def _numbers(self, table: np.ndarray) -> np.ndarray:
        first, last = self.images[[0, -1]]
        return table[first : last + 1, self.places].T.repeat(np.bincount(self.images - first), 1)


class Stencil(NamedTuple):
    """A linear map whose flat outputs come in runs, each of which reads the same few inputs.

    Attributes:
        taps: [runs, fan] the inputs that each run reads. -1 is padding.
        kernels: [groups, fan, run]. The runs take them in turn.
    """

    taps: np.ndarray
    kernels: np.ndarray

    def pull(self, outer: Sums) -> Sums:
        """Maps weights on the outputs to those on the inputs."""
        groups, _, length = self.kernels.shape
        runs = np.unique(outer.places // length)
        kernels = self.kernels if groups == 1 else self.kernels[runs % groups]
        weights = outer.at((runs[:, None] * length + np.arange(length)).ravel())
        weights = weights.reshape(len(runs), length, len(outer.images))
        return scattered(
            outer, self.taps[runs], kernels * weights if length == 1 else kernels @ weights
        )


def scattered(like: Sums, taps: np.ndarray, weights: np.ndarray) -> Sums:
    """Adds up the rows of weights by the position that each one's tap names."""
    taps, weights = taps.ravel(), weights.reshape(-1, len(like.images))
    if len(kept := np.flatnonzero(taps >= 0)) == 0 or (np.diff(taps[kept]) > 0).all():
        return Sums(like.images, taps[kept], weights if len(kept) == len(taps) else weights[kept])
    places, targets = np.unique(taps[kept], return_inverse=True)
    starts = np.concatenate([[0], np.cumsum(taps >= 0)])
    ones = np.ones(len(kept), np.float32), targets, starts
    return Sums(
        like.images, places, scipy.sparse.csc_array(ones, (len(places), len(taps))) @ weights
    )


def positions(shape: Sequence[int]) -> tf.Tensor:
    """Returns a batch of one whose values count from 1, so that padding can be told apart."""
    return tf.reshape(tf.range(math.prod(shape)) + 1, [1, *shape])
