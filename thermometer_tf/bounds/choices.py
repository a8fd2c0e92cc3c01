"""The attacker's freedom on one image, as variables from 0 to 1."""

import numpy as np
import scipy.sparse
import tensorflow as tf

from thermometer_tf.bounds.intervals import Codes, input_region
from thermometer_tf.graph.rounding import relative_error
from thermometer_tf.graph.stencil import Sums
from thermometer_tf.layers.encoders import Encoder
from thermometer_tf.threat import ball


class Choices:
    """The network's input is `base`, plus a move for each variable that is 1.

    With buckets, a value has a variable for each edge that it can cross, and crosses them in order.
    Without, it has one, which may lie anywhere between 0 and 1. Variables run slot by slot.

    Attributes:
        slots: the variables of each value that can move at all.
        noise: times a coefficient's size, bounds the rounding of what `coefficients` makes of it.
    """

    def __init__(self, encoder: Encoder, pixels: np.ndarray, epsilon: float) -> None:
        self.region = region = input_region(encoder, tf.constant(pixels[None]), epsilon)
        self._encoder, self._ball = encoder, ball.inner(pixels[None], epsilon)
        self.discrete = encoder.discrete
        if isinstance(region, Codes):
            low, high = region.reach.low, region.reach.high
            most = max(int(tf.reduce_max(high - low)), 1)
            stops = [encoder.code(tf.minimum(low + slot, high)) for slot in range(most + 1)]
        else:
            stops = list(region)
        self.base, self.slots = np.float64(stops[0]).ravel(), len(stops) - 1
        moves = np.diff(np.reshape(stops, [len(stops), pixels.size, -1]), axis=0)
        moving = np.asarray(moves.any(axis=(0, 2)))
        moving[0] = True  # So that no matrix is empty.
        self._moving, self.count = np.flatnonzero(moving), self.slots * moving.sum()
        slot, value, bit = where = np.nonzero(moves := moves[:, moving])
        entries = self._moving[value] * encoder.depth + bit, slot * len(self._moving) + value
        self._moves = scipy.sparse.csr_array((moves[where], entries), (len(self.base), self.count))
        roundings = 2 * self.slots * (encoder.depth + 4)
        self.noise = relative_error(roundings) * np.ravel(region.box().magnitude())

    def coefficients(self, on_input: Sums) -> np.ndarray:
        """Maps weights on the network's input to [sums, count] ones on the variables."""
        return np.ascontiguousarray(on_input.weights.T @ self._moves[on_input.places])

    def pixels(self, variables: np.ndarray) -> np.ndarray:
        """Returns the images inside the ball that are nearest to [B, count] zeros and ones."""
        lower, upper = self._ball
        taken = np.zeros((len(variables), np.size(lower)), np.int32)
        taken[:, self._moving] = variables.reshape(len(variables), self.slots, -1).sum(axis=1)
        taken = taken.reshape(-1, *lower.shape[1:])
        if not isinstance(self.region, Codes):
            return np.where(taken, upper, lower)
        return self.region.reach.pixels(self.region.reach.low + taken).numpy().clip(lower, upper)
