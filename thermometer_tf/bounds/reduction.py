"""Cuts a network down, for one image's ball, to the ReLUs that may be on or off in it.

All else is linear there, up to an error that holds the rounding and any curve's distance from its
chord. So each value is a linear form in the attacker's choices and in the outputs of those ReLUs.
Layer by layer, the forms give tighter bounds than intervals do, and so leave fewer units undecided.
"""

import numpy as np

from thermometer_tf.bounds.choices import Choices
from thermometer_tf.bounds.dual import Branches, Forms, Solver, Units, joined
from thermometer_tf.bounds.lines import Lines, Network, Pulled
from thermometer_tf.graph.ops import RELU, Box, Pointwise
from thermometer_tf.graph.program import Step
from thermometer_tf.graph.rounding import relative_error
from thermometer_tf.graph.stencil import Sums

_RATE = 0.5


class TooLargeError(Exception):
    """The forms would have more coefficients than was allowed."""


class Reduction:
    """Args:
    known: bounds on each value that already hold, with a batch of one.
    steps: how long to tune the slopes behind each hidden bound.
    most: the most coefficients to hold.
    """

    def __init__(
        self, network: Network, choices: Choices, known: list[Box], steps: int, most: float
    ) -> None:
        self._lines, self._choices = Lines(network, [choices.region, *known[1:]]), choices
        #: Bounds on the outputs that were cut out, by the index of their step.
        self._uppers: dict[int, np.ndarray] = {}
        none = np.zeros(0, np.float32)
        inputs = Forms([np.zeros((0, choices.count), np.float32)], none, none, none)
        self.regions, self.solver = (
            self._lines.regions,
            Solver(Units(inputs, none, none, choices.slots)),
        )
        for index, step in enumerate(network.program):
            is_curved = isinstance(step.op, Pointwise)
            self._lines.advance(self._cut(index, step, steps, most) if is_curved else None)

    def outputs(self, objectives: np.ndarray) -> Forms:
        """Returns the forms of [rows, K] weighted sums of the network's outputs."""
        return self._forms(
            self._lines.pull(
                len(self.regions) - 1, Sums.of(np.zeros(len(objectives), int), objectives)
            )
        )

    def _cut(self, index: int, step: Step, steps: int, most: float) -> np.ndarray | None:
        """Tightens a step's inputs, and returns the mask of the new units, if there are any."""
        (rows,) = self._lines.loose()
        count = len(self.solver.units.lower) + rows.sum()
        if count * (self._choices.count + count) > most:
            raise TooLargeError
        if not rows.any():
            return None
        for value in step.inputs:
            picks = self._lines.picks(value, rows[None])
            forms = joined([self._forms(self._lines.pull(value, part)) for _, part in picks])
            self._tighten(value, rows, forms, steps if self._uppers else 0)
        units = self._lines.loose()[0] & rows
        if step.op is not RELU or not units.any():
            return None
        lower, upper = (np.ravel(end)[units] for end in self.regions[value].box())
        old, self._uppers[index] = self.solver.units, upper
        inputs = joined([old.inputs, forms.take(units[rows])])
        inputs.coefficients.append(np.zeros((0, len(lower)), np.float32))
        ends = np.concatenate([old.lower, lower]), np.concatenate([old.upper, upper])
        self.solver = Solver(Units(inputs, *ends, old.slots))
        return units

    def _tighten(self, value: int, rows: np.ndarray, forms: Forms, steps: int) -> None:
        start, every = Branches.whole(self.solver.units, rows.sum()), np.arange(rows.sum())
        ends = np.full((2, 1, len(rows)), np.nan, np.float32)
        for end, sign, goals in zip(ends, (1, -1), (forms, forms.negated()), strict=True):
            end[0, rows] = sign * self.solver(goals, every, start, steps, _RATE).bound
        self._lines.narrow(value, *ends)

    def _forms(self, pulled: Pulled) -> Forms:
        choices, count = self._choices, len(pulled.error)
        constant = pulled.constant + pulled.on_input.totals(choices.base[None])
        error = pulled.error + pulled.on_input.charge(choices.noise[None])
        blocks = [choices.coefficients(pulled.on_input)]
        size = abs(constant) + error + abs(blocks[0]).sum(axis=1)
        for index, upper in self._uppers.items():
            blocks.append(pulled.on_units.get(index, np.zeros((count, len(upper)), np.float32)))
            size += abs(blocks[-1]) @ upper
        size *= 1 + relative_error(sum(block.shape[1] for block in blocks) + 8)
        return Forms(blocks, *(part.astype(np.float32) for part in (constant, error, size)))
