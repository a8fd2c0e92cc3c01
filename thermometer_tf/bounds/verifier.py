"""Proves or breaks what intervals leave open, with as much work as a budget allows."""

import concurrent.futures
import functools
import math
import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import threadpoolctl

from thermometer_tf.bounds import hidden, intervals, linear, prover
from thermometer_tf.bounds.branching import Search
from thermometer_tf.bounds.choices import Choices
from thermometer_tf.bounds.lines import Network
from thermometer_tf.bounds.reduction import Reduction, TooLargeError
from thermometer_tf.graph import outputs, program
from thermometer_tf.graph.maxima import as_relus
from thermometer_tf.graph.ops import Box, Pointwise
from thermometer_tf.graph.reader import lower
from thermometer_tf.models.classifier import Classifier
from thermometer_tf.runtime.placement import FEWEST

_MOST_THREADS = 8
_BATCH, _BATCH_ELEMENTS = 32, 2**21
_SLOPE_STEPS, _ROOT_STEPS = 8, 30
# The most that tighter lines gain for each layer of curves, in spreads of the clean scores.
_NEAR = 0.05


class Effort(NamedTuple):
    """The limits for one image.

    Attributes:
        units: the most undecided units whose bounds are tightened.
        coefficients: the most that those units may have in a network that is branched on.
        attempts: for each, the steps that tune a hidden bound, and the most open branches.
        hopeless: no branching from a bound this far below zero, in spreads of the clean scores.
    """

    units: int
    coefficients: int = 0
    attempts: tuple[tuple[int, int], ...] = ()
    hopeless: float = 0


EFFORTS = {
    "quick": Effort(2**12),
    "default": Effort(2**12, 2**23, ((0, 32),), 0.25),
    "thorough": Effort(2**14, 2**27, ((0, 32), (10, 1024)), 10),
}


class Verdicts(NamedTuple):
    """Attributes:
    proposals: an adversarial image where one turned up, and otherwise the image itself.
    """

    proved: np.ndarray
    proposals: np.ndarray


class Verifier:
    """Runs on the host's CPU. Use it under `full_precision`, once the reading has been checked."""

    def __init__(self, model: Classifier) -> None:
        self._model, self._compiled = model, functools.cache(functools.partial(_compiled, model))

    def __call__(
        self, pixels: np.ndarray, labels: np.ndarray, epsilon: float, budget: str
    ) -> Verdicts:
        with tf.device("/CPU:0"):
            parts = self._model, self._compiled(pixels.shape[1:])
            job = _Job(*parts, pixels, labels, float(epsilon), EFFORTS[budget])
        size = np.clip(_BATCH_ELEMENTS // sum(job.network.sizes), 1, _BATCH)
        rows = np.arange(len(labels))
        with (
            threadpoolctl.threadpool_limits(1, "blas"),  # Its threads would spin against ours.
            concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool,
        ):

            def each(function: Callable[..., Any], items: Iterable[Any]) -> list[Any]:
                return list(pool.map(functools.partial(_on_host, function), items))

            # Branching starts from large bounds, so it follows a few batches at a time.
            batches = np.array_split(rows, min(2 * math.ceil(len(rows) / (2 * size)), len(rows)))
            for start in range(0, len(batches), _MOST_THREADS):
                hopeful = each(job.bound, batches[start : start + _MOST_THREADS])
                each(lambda image: job.branch(*image), (image for b in hopeful for image in b))
        return job.verdicts


def _on_host(function: Callable[[Any], Any], item: Any) -> Any:
    with tf.device("/CPU:0"), np.errstate(all="ignore"):
        return function(item)


def _least(slack: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return np.where(np.arange(slack.shape[1]) == labels[:, None], np.inf, slack).min(axis=1)


def _read(model: Classifier, image: tuple[int, ...]) -> tuple[program.Program, Network, float]:
    shape = model.encoder.compute_output_shape(image)
    steps, tie = outputs.to_prove(lower(model.network, shape))
    return steps, Network(as_relus(steps, shape), shape), tie


def _compiled(model: Classifier, image: tuple[int, ...]) -> Callable[..., tf.Tensor]:
    """Returns the linear bound on the outputs of some `rows` of a batch, given its boxes."""

    def bound(pixels: Any, epsilon: Any, boxes: Any, rows: Any, objective: Any, steps: Any) -> Any:
        region = intervals.input_region(model.encoder, tf.gather(pixels, rows), epsilon)
        taken = [Box(*(tf.gather(end, rows) for end in box)) for box in boxes]
        return linear.tightened(_read(model, image)[1].program, [region, *taken], objective, steps)

    boxes = [Box(*[tf.TensorSpec([None, *s.shape])] * 2) for s in _read(model, image)[1].program]
    images, whole = tf.TensorSpec([None, *image]), functools.partial(tf.TensorSpec, dtype=tf.int32)
    signature = images, tf.TensorSpec([]), boxes, whole([None]), boxes[-1].lower, whole([])
    return tf.function(bound, autograph=False).get_concrete_function(*signature)


class _Job:
    """One call's images, on the weights as they are now. Its methods fill in `verdicts`."""

    def __init__(
        self,
        model: Classifier,
        tuned: Callable[..., tf.Tensor],
        pixels: np.ndarray,
        labels: np.ndarray,
        epsilon: float,
        effort: Effort,
    ) -> None:
        self._encoder, self._tuned, self._effort = model.encoder, tuned, effort
        self._pixels, self._labels, self._epsilon = pixels, labels, epsilon
        self._steps, self.network, self._tie = _read(model, pixels.shape[1:])
        self.verdicts = Verdicts(np.zeros(len(labels), bool), pixels.copy())

    def bound(self, rows: np.ndarray) -> list[tuple[Any, ...]]:
        """Tries a batch with no branching. Returns the arguments of `branch` for the hopeful."""
        pixels, labels = tf.constant(self._pixels[rows]), self._labels[rows]
        clean = self._scores(pixels)
        region = intervals.input_region(self._encoder, pixels, self._epsilon)
        eye, spread = np.eye(clean.shape[1], dtype=np.float32), np.ptp(clean, axis=1)
        objectives = eye[labels][:, None] - eye
        reach = -_NEAR * spread * sum(isinstance(s.op, Pointwise) for s in self.network.program)
        most = np.full(len(rows), self._effort.units)
        regions, slack = hidden.tightened(self.network, [region], objectives, most)
        within, least = slack.max(axis=1) > -np.inf, _least(slack, labels)
        if (near := (least <= self._tie) & (least > reach)).any():
            regions, again = hidden.tightened(
                self.network, regions, objectives, np.where(near, most, -1)
            )
            slack = np.fmax(slack, again)
        by_intervals = prover.slack(self.network.program, regions, labels).numpy()
        finite = by_intervals.min(axis=1) > -np.inf
        slack = np.fmax(slack, by_intervals) - self._tie

        def tune(images: np.ndarray, rivals: np.ndarray) -> None:
            boxes = [region.box() for region in regions[1:]]
            for start in range(0, len(images), size := 4 * len(rows)):
                part = np.arange(start, max(min(start + size, len(images)), start + FEWEST)) % len(
                    images
                )
                at = images[part], rivals[part]
                rest = map(tf.constant, (np.int32(at[0]), objectives[at], _SLOPE_STEPS))
                found = self._tuned(pixels, tf.constant(self._epsilon), boxes, *rest)
                slack[at] = np.fmax(slack[at], found.numpy() - self._tie)

        # Each image's worst class first: if that cannot be proved, the others need not be.
        worst, least = slack.argmin(axis=1), slack.min(axis=1)
        # The first bound took codes for a box, which says little about an exact look-up.
        near = within & self._encoder.discrete | (least > reach)
        tried = finite & near & (least <= 0)
        tune(np.flatnonzero(tried), worst[tried])
        least = slack[np.arange(len(rows)), worst]
        tune(*np.nonzero((finite & (least > 0))[:, None] & (slack <= 0)))
        proved = self.verdicts.proved[rows] = finite & (slack > 0).all(axis=1)
        hopeful = finite & within & ~proved & (least > -2 * self._effort.hopeless * spread)
        return [
            (
                rows[i],
                [Box(*(end[i : i + 1] for end in r.box())) for r in regions],
                objectives[i][slack[i] <= 0],
                spread[i],
            )
            for i in np.flatnonzero(hopeful & bool(self._effort.attempts))
        ]

    def branch(self, row: int, known: list[Box], objectives: np.ndarray, spread: float) -> None:
        choices, found = Choices(self._encoder, self._pixels[row], self._epsilon), []

        def is_broken(variables: np.ndarray) -> bool:
            images = choices.pixels(variables)
            found.extend(images[self._scores(images).argmax(axis=1) != self._labels[row]])
            return bool(found)

        for tuning, width in self._effort.attempts:
            try:
                reduced = Reduction(self.network, choices, known, tuning, self._effort.coefficients)
            except TooLargeError:
                return
            known, goals = [r.box() for r in reduced.regions], reduced.outputs(objectives)
            search = Search(reduced.solver, goals, self._tie, choices.discrete, is_broken)
            hopeful = search.start(_ROOT_STEPS) > -self._effort.hopeless * spread
            self.verdicts.proved[row] = search.proves(width if hopeful else 0)
            if found:
                self.verdicts.proposals[row] = found[0]
            if self.verdicts.proved[row] or found or not hopeful:
                return

    def _scores(self, images: Any) -> np.ndarray:
        return program.call(self._steps, self._encoder.hard_code(tf.constant(images))).numpy()
