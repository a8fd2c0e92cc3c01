"""Scores a training model on held-out images."""

import numpy as np

from thermometer_tf.attacks import catalog
from thermometer_tf.attacks.attacker import Attacker
from thermometer_tf.bounds.prover import Prover
from thermometer_tf.data.split import Split
from thermometer_tf.evaluation.judge import Judge
from thermometer_tf.graph.precision import full_precision
from thermometer_tf.models.classifier import Classifier
from thermometer_tf.objectives.fitting import VALIDATION_STEPS
from thermometer_tf.reports.report import collapse_warning
from thermometer_tf.runtime.placement import Placement

_BATCH = 1024
_COLLAPSE_IMAGES = 500


class Validator:
    """Its attack is one that works, whatever the run trains against.

    Args:
        balance: weighs the classes as training draws them, so a constant answer gains nothing.
    """

    def __init__(
        self,
        model: Classifier,
        placement: Placement,
        epsilon: float,
        *,
        prove: bool,
        balance: float = 0,
    ) -> None:
        self._model, self._epsilon, self._balance = model, epsilon, float(balance)
        self._judge, self._attacker = Judge(model, placement), Attacker(model, placement)
        self._prover = Prover(model, placement) if prove else None

    def __call__(self, data: Split) -> dict[str, float]:
        with full_precision(self._model):
            batches = [
                self._score(*data[i : i + _BATCH].pixels()) for i in range(0, len(data), _BATCH)
            ]
        weights = np.bincount(data.classes)[data.classes] ** -self._balance
        return {
            name: float(np.average(np.concatenate([b[name] for b in batches]), weights=weights))
            for name in batches[0]
        }

    def collapse(self, data: Split, names: tuple[str, ...]) -> str | None:
        """Returns a warning if the model has not learned some class even on these images."""
        correct, examples = np.zeros((2, len(names)), int)
        with full_precision(self._model):
            for part in data.shuffled().by_class():
                pixels, labels = part[: max(20, _COLLAPSE_IMAGES // len(names))].pixels()
                correct[labels[0]] = self._judge.correct(pixels, labels).sum()
                examples[labels[0]] = len(labels)
        return collapse_warning(names, correct, examples)

    def _score(self, pixels: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
        encoder, epsilon = self._model.encoder, self._epsilon
        correct = self._judge.correct(pixels, labels)
        verdicts = {"clean_accuracy": correct, "attacked_accuracy": correct.copy()}
        proved = np.zeros_like(correct)
        if self._prover:
            proved = verdicts["certified_accuracy"] = self._prover(pixels, labels, epsilon)
        if len(rows := np.flatnonzero(correct & ~proved)):
            examples = pixels[rows], labels[rows]
            attack = catalog.strongest(encoder)
            found = self._attacker(
                attack, *examples, epsilon=epsilon, steps=VALIDATION_STEPS, seed=0
            )
            verdicts["attacked_accuracy"][rows] = ~self._judge.fooled(*examples, found, epsilon)
        return verdicts
