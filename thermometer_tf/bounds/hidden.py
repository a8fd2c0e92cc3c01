"""Linear bounds on the hidden units that intervals leave undecided.

Each ReLU lies between two parallel lines (Weng et al. 2018), so one pass gives both ends.
"""

import numpy as np

from thermometer_tf.bounds import intervals
from thermometer_tf.bounds.lines import Lines, Network, Pulled, charge, flat, middle
from thermometer_tf.graph.ops import Pointwise
from thermometer_tf.graph.rounding import relative_error


def tightened(
    network: Network, region: intervals.Region, objectives: np.ndarray, most: int
) -> tuple[list[intervals.Region], np.ndarray]:
    """Returns bounds on every value, and [B, R] lower ones on [B, R, K] sums of the outputs.

    An image with more than `most` undecided units goes on by intervals, and its sums get -inf.
    """
    lines, box = Lines(network, region), region.box()
    centre, radius = middle(box)
    centre, radius = flat(centre).astype(float), flat(radius + relative_error(1) * box.magnitude())

    def ends(image: int, forms: Pulled) -> np.ndarray:
        value = forms.constant + forms.on_input @ centre[image]
        error = forms.error + charge(forms.on_input, radius[image])
        outward = np.array([[-np.inf], [np.inf]], np.float32)
        return np.nextafter(np.array([value - error, value + error], np.float32), outward)

    left = np.full(len(objectives), most)
    for step in network.program:
        if isinstance(step.op, Pointwise):
            loose = lines.loose()
            counts = loose.sum(axis=1)
            left[counts > left] = -1
            for value in step.inputs:
                found = np.full((2, *loose.shape), np.nan, np.float32)
                for i in np.flatnonzero((left >= 0) & (counts > 0)).tolist():
                    parts = [ends(i, forms) for forms in lines.of_units(i, value, loose[i])]
                    found[:, i, loose[i]] = np.concatenate(parts, axis=1)
                lines.narrow(value, *found)
            left -= lines.loose().sum(axis=1)
        lines.advance()
    bounds = np.full(objectives.shape[:2], -np.inf)
    for i in np.flatnonzero(left >= 0).tolist():
        bounds[i] = ends(i, lines.pull(i, len(network.program), objectives[i]))[0]
    return lines.regions, bounds
