"""Backward linear bounds on the hidden units that intervals leave undecided."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from thermometer_tf.bounds import intervals
from thermometer_tf.bounds.lines import Lines, Network, flat, middle
from thermometer_tf.graph.ops import Pointwise
from thermometer_tf.graph.rounding import relative_error
from thermometer_tf.graph.stencil import Sums


def tightened(
    network: Network, known: Sequence[intervals.Region], objectives: np.ndarray, most: np.ndarray
) -> tuple[list[intervals.Region], np.ndarray]:
    """Returns bounds on every value, and [B, R] lower ones on [B, R, K] sums of the outputs.

    Args:
        known: the input's region alone, or an earlier call's bounds. The first call puts each ReLU
            between parallel lines (Weng et al. 2018), so that one pass gives both ends of a unit.
            A later one takes a tighter pass for each end (CROWN; Zhang et al. 2018).
        most: an image with more undecided units goes on by intervals, and its sums get -inf.
    """
    lines, start, left = Lines(network, known), network.start, most.copy()
    for _ in range(start):
        lines.advance()
    box = lines.regions[start].box()
    centre, radius = middle(box)
    centre, radius = flat(centre).astype(float), flat(radius + relative_error(1) * box.magnitude())

    def ends(value: int, outer: Sums, below: bool) -> np.ndarray:
        """Returns [2, sums] lower bounds on the sums and, unless `below`, on their negatives."""
        forms = lines.pull(value, outer, below=below, start=start)
        middles = forms.constant + forms.on_input.totals(centre)
        error = forms.error + forms.on_input.charge(radius)
        return np.nextafter(np.array([middles - error, -middles - error], "f"), np.float32(-np.inf))

    def both(value: int, picks: Sums) -> Any:
        if len(known) == 1:
            return ends(value, picks, False)
        return [
            ends(value, picks._replace(weights=w), True)[0] for w in (picks.weights, -picks.weights)
        ]

    bounds, last = np.full(objectives.shape[:2], -np.inf), len(network.program)
    for step in network.program[start:]:
        if isinstance(step.op, Pointwise):
            loose = lines.loose()
            left[loose.sum(axis=1) > left] = -1
            if (left < 0).all():
                return _by_intervals(network, lines.regions), bounds
            # Intervals are exact one step from the start.
            for value in (value for value in step.inputs if value > start + 1):
                found = np.full((2, *loose.shape), np.nan, np.float32)
                for places, picks in lines.picks(value, loose & (left >= 0)[:, None]):
                    found[:, picks.images, places] = both(value, picks)
                lines.narrow(value, found[0], -found[1])
            left -= lines.loose().sum(axis=1)
        lines.advance()
    for places, picks in lines.picks(last, objectives.any(axis=2) & (left >= 0)[:, None]):
        sums = Sums.of(picks.images, objectives[picks.images, places])
        bounds[picks.images, places] = ends(last, sums, True)[0]
    return lines.regions, bounds


def _by_intervals(network: Network, regions: list[intervals.Region]) -> list[intervals.Region]:
    for step in network.program[len(regions) - 1 :]:
        regions.append(intervals.apply(step.op, *(regions[i] for i in step.inputs)))
    return regions
