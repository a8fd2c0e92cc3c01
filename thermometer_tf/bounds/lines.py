"""A network as a linear function inside each image's ball, up to an error.

The error holds the rounding, and each curve's distance from its line. Neighbouring units of all
images are taken together, so the cost follows their receptive field and not the image.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from thermometer_tf.bounds import intervals
from thermometer_tf.graph.affine import Scale
from thermometer_tf.graph.ops import RELU, Box, Linear, Pointwise
from thermometer_tf.graph.program import Program
from thermometer_tf.graph.rounding import relative_error
from thermometer_tf.graph.stencil import Sums

# A unit counts as linear if it is so to within this share of its layer's largest output.
_LINEAR = 1e-5
_UNDERFLOW = 2.0**-40
_SUMS, _BATCH_ELEMENTS = 512, 2**23


class Network:
    """A program with no Maximum, and the transposes of its linear steps, made at first use.

    Attributes:
        start: the last value that is only the input, moved and scaled, and behind all later ones.
    """

    def __init__(self, program: Program, shape: Sequence[int]) -> None:
        self.program, shapes = program, [tuple(shape), *(step.shape for step in program)]
        self.sizes = [int(np.prod(shape)) for shape in shapes]
        self.start = 0
        for value, step in enumerate(program, 1):
            is_plain = isinstance(step.op, Scale) or (isinstance(step.op, Linear) and step.op.exact)
            if not is_plain or any(min(later.inputs) < value for later in program[value:]):
                break
            self.start = value
        self.transposes = functools.cache(
            lambda index: program[index].op.transposes(*(shapes[i] for i in program[index].inputs))
        )


class Pulled(NamedTuple):
    """Values of the float32 model, each within `error` of a linear form.

    Attributes:
        on_units: [sums, units] coefficients on the outputs that were cut out, by step.
    """

    on_input: Sums
    on_units: dict[int, np.ndarray]
    constant: np.ndarray
    error: np.ndarray


class _Line(NamedTuple):
    """Arrays are [B, values], or None for zeros. A linear step has no slopes of its own.

    Attributes:
        floor: a ReLU's other slope, for a lower bound alone, with the same offset and error.
    """

    slopes: list[np.ndarray]
    floor: np.ndarray | None
    offset: np.ndarray | None
    error: np.ndarray | None
    cut: np.ndarray | None


class Lines:
    """Goes through a network eagerly, for a batch. `narrow` a step's inputs, then `advance`.

    Args:
        known: bounds on the input, and any that already hold on the values after it.
    """

    def __init__(self, network: Network, known: Sequence[intervals.Region]) -> None:
        self.network, self.regions, self._known = network, [known[0]], known
        self._lines: list[_Line] = []
        self._sizes: dict[int, np.ndarray] = {}

    def loose(self) -> np.ndarray:
        """Returns the [B, values] mask of the next step's outputs that are not yet linear."""
        op, boxes = self._next()
        rest, largest = op.linearize(*boxes)[1], flat(op.interval(*boxes).magnitude()).max(axis=1)
        return flat(rest.upper - rest.lower) > _LINEAR * largest[:, None]

    def narrow(self, value: int, lower: np.ndarray, upper: np.ndarray) -> None:
        """Takes further [B, values] bounds on a value. A NaN is none."""
        if value:  # The input keeps its codes.
            box = self.regions[value].box()
            ends = np.fmax(flat(box.lower), lower), np.fmin(flat(box.upper), upper)
            self.regions[value] = Box(*(tf.constant(end.reshape(box.lower.shape)) for end in ends))

    def advance(self, cut: np.ndarray | None = None) -> None:
        """`cut` masks the next step's flat outputs that become variables of their own."""
        step, (op, boxes) = self.network.program[len(self._lines)], self._next()
        self.regions.append(intervals.apply(op, *(self.regions[i] for i in step.inputs)))
        if (value := len(self._lines) + 1) < len(self._known):
            self.narrow(value, *map(flat, self._known[value].box()))
        slopes: list[tf.Tensor] = []
        offset, error = getattr(op, "bias", None), op.noise(*boxes)
        if isinstance(op, Pointwise):
            kept = np.float32(1) if cut is None else np.float32(~cut).reshape(step.shape)
            slopes, rest = op.linearize(*boxes)
            offset, radius = middle(rest)
            slopes, offset, error = [s * kept for s in slopes], offset * kept, error + radius * kept
        if op is RELU:  # Its offsets are no larger than its error, so float32 can sum them.
            error += relative_error(self.network.sizes[value] + 2) * abs(offset)
        offset, error = (
            flat(part + np.zeros((1, *step.shape), np.float32)) if tf.is_tensor(part) else None
            for part in (offset, error)
        )
        offset = offset if offset is None or op is RELU else offset.astype(float)
        floor = flat(boxes[0].upper > -boxes[0].lower).astype("f") if op is RELU else None
        self._lines.append(_Line(list(map(flat, slopes)), floor, offset, error, cut))

    def picks(self, value: int, mask: np.ndarray) -> Iterator[tuple[np.ndarray, Sums]]:
        """Yields the positions in a [B, values] mask, part by part, and sums that pick them."""
        images, places = np.nonzero(mask)
        pixels = places // self.regions[value].box().lower.shape[-1]
        order = np.argsort(pixels, kind="stable")
        most = np.clip(_BATCH_ELEMENTS // max(self.network.sizes), 1, _SUMS)
        starts = np.unique(pixels[order], return_index=True)[1]
        starts = starts[np.unique(starts // most, return_index=True)[1]]
        for near in np.split(order, starts[1:]) if len(order) else ():
            for part in np.array_split(np.sort(near), max(round(len(near) / most), 1)):
                used = np.unique(places[part])
                yield (
                    places[part],
                    Sums(images[part], used, np.equal.outer(used, places[part]).astype("f")),
                )

    def pull(self, value: int, outer: Sums, *, below: bool = False, start: int = 0) -> Pulled:
        """Returns the forms of weighted sums of a value.

        Args:
            below: gives forms that are tighter from below, and no bound from above.
            start: the value that counts as the input.
        """
        pending, on_units = {value: outer}, {}
        constant, error = np.zeros(len(outer.images)), np.full(len(outer.images), _UNDERFLOW)
        while (index := max(pending) - 1) >= start:
            outer, line = pending.pop(index + 1), self._lines[index]
            if line.cut is not None:
                on_units[index] = outer.at(np.flatnonzero(line.cut)).T
            if line.offset is not None:
                constant += outer.totals(line.offset)
            if line.error is not None:
                error += outer.charge(line.error)
            parts = [outer.times(slope, line.floor if below else None) for slope in line.slopes]
            parts = parts or [pull(outer) for pull in self.network.transposes(index)]
            for source, part in zip(self.network.program[index].inputs, parts, strict=True):
                if source in pending:
                    part = part.plus(pending[source])
                    error += relative_error(4) * part.charge(self._magnitude(source))
                pending[source] = part
        return Pulled(pending[start], on_units, constant, error)

    def _magnitude(self, value: int) -> np.ndarray:
        if value not in self._sizes:
            self._sizes[value] = flat(self.regions[value].box().magnitude())
        return self._sizes[value]

    def _next(self) -> tuple[Pointwise, list[Box]]:
        step = self.network.program[len(self._lines)]
        return step.op, [self.regions[value].box() for value in step.inputs]  # type: ignore[return-value]


def flat(values: tf.Tensor) -> np.ndarray:
    return np.asarray(values).reshape(values.shape[0], -1)


def middle(box: Box) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns a box's centre and radius."""
    centre = (box.lower + box.upper) / 2
    return centre, tf.maximum(box.upper - centre, centre - box.lower)
