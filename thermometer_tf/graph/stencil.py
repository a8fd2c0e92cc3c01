"""A local linear map as a sparse matrix, whose rows are made only when they are needed."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import tensorflow as tf

#: [rows, values] float32 coefficients on one image's flat values: an array, or a CSR matrix.
Rows = Any


class Stencil(NamedTuple):
    """Each flat output is a row of `weights` times the flat inputs that a row of `taps` names.

    Attributes:
        taps: a row for each run of outputs that read the same inputs. -1 is padding.
        weights: its rows repeat along the outputs.
    """

    taps: np.ndarray
    weights: np.ndarray
    inputs: int

    @classmethod
    def diagonal(cls, weights: np.ndarray) -> "Stencil":
        taps = np.arange(weights.size, dtype=np.int32)[:, None]
        return cls(taps, weights.reshape(-1, 1), weights.size)

    def pull(self, outer: Rows) -> Rows:
        """Maps coefficients on the outputs to those on the inputs."""
        outputs, fan = outer.shape[1], self.taps.shape[1]
        is_dense = isinstance(outer, np.ndarray)
        used = outer.any(axis=0) if is_dense else np.bincount(outer.indices, minlength=outputs) > 0
        rows = np.flatnonzero(used)
        taps = self.taps[rows // (outputs // len(self.taps))]
        weights = self.weights[rows % len(self.weights)] * (taps >= 0)
        starts = np.concatenate([[0], np.cumsum(used) * fan], dtype=np.int32)
        entries = weights.ravel(), np.maximum(taps, 0).ravel(), starts
        return outer @ scipy.sparse.csr_array(entries, (outputs, self.inputs))


def positions(shape: Sequence[int]) -> tf.Tensor:
    """Returns a batch of one whose values count from 1, so that padding can be told apart."""
    return tf.reshape(tf.range(math.prod(shape)) + 1, [1, *shape])


def magnitudes(rows: Rows) -> Rows:
    """SciPy's own `abs` would sort each row first."""
    if isinstance(rows, np.ndarray):
        return abs(rows)
    return scipy.sparse.csr_array((abs(rows.data), rows.indices, rows.indptr), rows.shape)


def to_array(rows: Rows) -> np.ndarray:
    return rows if isinstance(rows, np.ndarray) else rows.toarray()
