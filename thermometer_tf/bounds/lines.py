"""A network as a linear function inside each image's ball, up to an error.

The error holds the rounding, and each curve's distance from its line. Coefficients stay sparse for
as long as the layers are local, so their cost follows a unit's receptive field and not the image.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse
import tensorflow as tf

from thermometer_tf.bounds import intervals
from thermometer_tf.graph.ops import Box, Pointwise
from thermometer_tf.graph.program import Program
from thermometer_tf.graph.rounding import relative_error
from thermometer_tf.graph.stencil import Rows, Stencil, magnitudes

# A unit counts as linear if it is so to within this share of its layer's largest output.
_LINEAR = 1e-5
_UNDERFLOW = 2.0**-40
_BATCH_ELEMENTS = 2**23


class Network:
    """A program with no Maximum, and the transposes of its linear steps, made at first use."""

    def __init__(self, program: Program, shape: Sequence[int]) -> None:
        self.program, shapes = program, [tuple(shape), *(step.shape for step in program)]
        self.sizes = [int(np.prod(shape)) for shape in shapes]
        self.transposes = functools.cache(
            lambda index: program[index].op.transposes(*(shapes[i] for i in program[index].inputs))
        )


class Pulled(NamedTuple):
    """Values of the float32 model, each within `error` of a linear form.

    Attributes:
        on_units: coefficients on the outputs that were cut out, by the index of their step.
    """

    on_input: Rows
    on_units: dict[int, Rows]
    constant: np.ndarray
    error: np.ndarray


class _Line(NamedTuple):
    """Arrays are [B, values], or None for zeros. A linear step has no slopes of its own."""

    slopes: list[np.ndarray]
    offset: np.ndarray | None
    error: np.ndarray | None
    cut: np.ndarray | None


class Lines:
    """Goes through a network eagerly, for a batch. `narrow` a step's inputs, then `advance`."""

    def __init__(self, network: Network, region: intervals.Region) -> None:
        self.network, self.regions = network, [region]
        self._lines: list[_Line] = []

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
        slopes: list[tf.Tensor] = []
        offset, error = getattr(op, "bias", None), op.noise(*boxes)
        shape = boxes[0].lower.shape[0], *step.shape
        if isinstance(op, Pointwise):
            kept = np.float32(1) if cut is None else np.float32(~cut).reshape(step.shape)
            slopes, rest = op.linearize(*boxes)
            offset, radius = middle(rest)
            slopes, offset, error = [s * kept for s in slopes], offset * kept, error + radius * kept
        offset, error = (
            np.broadcast_to(part, shape).reshape(shape[0], -1) if tf.is_tensor(part) else None
            for part in (offset, error)
        )
        self._lines.append(_Line(list(map(flat, slopes)), offset, error, cut))

    def of_units(self, image: int, value: int, mask: np.ndarray) -> Iterator[Pulled]:
        """Yields the forms of some flat positions of one image's value, part by part."""
        rows, most = np.flatnonzero(mask), max(_BATCH_ELEMENTS // max(self.network.sizes), 1)
        for part in np.array_split(np.int32(rows), -(-len(rows) // most)):
            entries = np.ones(len(part), np.float32), part, np.arange(len(part) + 1, dtype=np.int32)
            yield self.pull(image, value, scipy.sparse.csr_array(entries, (len(part), len(mask))))

    def pull(self, image: int, value: int, outer: Rows) -> Pulled:
        """Returns the forms of weighted sums of one image's value."""
        pending, on_units = {value: outer}, {}
        constant, error = np.zeros(outer.shape[0]), np.full(outer.shape[0], _UNDERFLOW)
        while (index := max(pending) - 1) >= 0:
            outer, line = pending.pop(index + 1), self._lines[index]
            if line.cut is not None:
                on_units[index] = outer[:, np.flatnonzero(line.cut)]
            if line.offset is not None:
                constant += outer @ np.float64(line.offset[image])
            if line.error is not None:
                error += charge(outer, line.error[image])
            pulls = [Stencil.diagonal(slope[image]).pull for slope in line.slopes]
            sources = self.network.program[index].inputs
            for source, pull in zip(sources, pulls or self.network.transposes(index), strict=True):
                part = pull(outer)
                if source in pending:
                    part = part + pending[source]
                    size = np.maximum(
                        *(abs(flat(end)[image]) for end in self.regions[source].box())
                    )
                    error += relative_error(4) * charge(part, size)
                pending[source] = part
        return Pulled(pending[0], on_units, constant, error)

    def _next(self) -> tuple[Pointwise, list[Box]]:
        step = self.network.program[len(self._lines)]
        return step.op, [self.regions[value].box() for value in step.inputs]  # type: ignore[return-value]


def flat(values: tf.Tensor) -> np.ndarray:
    return np.asarray(values).reshape(values.shape[0], -1)


def middle(box: Box) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns a box's centre and radius."""
    centre = (box.lower + box.upper) / 2
    return centre, tf.maximum(box.upper - centre, centre - box.lower)


def charge(coefficients: Rows, errors: np.ndarray) -> np.ndarray:
    """Bounds each row's sum of its coefficients' magnitudes times their values' errors."""
    return magnitudes(coefficients) @ errors * (1 + relative_error(len(errors) + 8))
