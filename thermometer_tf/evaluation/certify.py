"""`tt.certify` and `tt.certified_radius`: each stage of proof in turn, cheapest first."""

from typing import Any

import keras
import numpy as np

from thermometer_tf.attacks import catalog
from thermometer_tf.attacks.attacker import Attacker
from thermometer_tf.bounds.prover import Prover
from thermometer_tf.bounds.verifier import Verifier
from thermometer_tf.evaluation.judge import Judge
from thermometer_tf.graph.precision import full_precision
from thermometer_tf.graph.split import as_classifier
from thermometer_tf.graph.state import cached_by_state
from thermometer_tf.models.classifier import Classifier
from thermometer_tf.runtime.placement import Placement
from thermometer_tf.settings.evaluation import Evaluation
from thermometer_tf.threat.checks import check_epsilon, check_examples

_RADII = 1000
_ATTACK_STEPS = {"quick": 5, "default": 20, "thorough": 100}


class Certifier:
    """Proves checked pixels. Use it under `full_precision`."""

    def __init__(self, model: Classifier, placement: Placement) -> None:
        self.model, self.prover = model, Prover(model, placement)
        self.verifier = Verifier(model)
        self.judge, self.attacker = Judge(model, placement), Attacker(model, placement)

    def __call__(
        self, pixels: np.ndarray, labels: np.ndarray, epsilon: float, budget: str
    ) -> np.ndarray:
        proved = self.prover(pixels, labels, epsilon)
        if proved.all():
            return proved
        # A short attack costs far less than an attempt on an image that can be broken.
        rows, attack = np.flatnonzero(~proved), catalog.strongest(self.model.encoder)
        options: dict[str, Any] = {"epsilon": epsilon, "steps": _ATTACK_STEPS[budget], "seed": 0}
        found = self.attacker(attack, pixels[rows], labels[rows], **options)
        if len(rows := rows[self.judge.correct(found, labels[rows])]):
            proved[rows] = self.verifier(pixels[rows], labels[rows], epsilon, budget).proved
        return proved

    def radii(self, pixels: np.ndarray, labels: np.ndarray, budget: str) -> np.ndarray:
        """Bisects. Each radius above 0 is one at which its image was proved."""
        self.prover.check(pixels)
        proved = np.zeros(len(labels), int)
        failed = np.where(self.judge.correct(pixels, labels), _RADII + 1, 1)
        while (is_open := failed - proved > 1).any():
            middles = (proved + failed) // 2
            for middle in np.unique(middles[is_open]):
                rows = np.flatnonzero(is_open & (middles == middle))
                holds = self(pixels[rows], labels[rows], int(middle) / _RADII, budget)
                proved[rows[holds]] = failed[rows[~holds]] = middle
        return proved / _RADII


def certify(
    model: keras.Model,
    images: Any,
    labels: Any,
    *,
    epsilon: float,
    budget: str = "default",
    tighten: bool = True,
) -> np.ndarray:
    """Returns one bool an image: whether every image within epsilon of it provably gets its label.

    False means not proved, which is not the same as breakable.

    Args:
        budget: "quick", "default" or "thorough". It counts work, and not time.
        tighten: False uses intervals alone.
    """
    certifier, epsilon = _certifier(model), check_epsilon(epsilon)
    Evaluation(budget=budget)
    pixels, labels = check_examples(certifier.model, images, labels)
    with full_precision(certifier.model):
        if tighten:
            return certifier(pixels, labels, epsilon, budget)
        return certifier.prover(pixels, labels, epsilon)


def certified_radius(
    model: keras.Model, images: Any, labels: Any, *, budget: str = "default"
) -> np.ndarray:
    """Returns each image's largest proved epsilon, to 0.001, or 0 where none is proved."""
    certifier = _certifier(model)
    Evaluation(budget=budget)
    with full_precision(certifier.model):
        return certifier.radii(*check_examples(certifier.model, images, labels), budget)


@cached_by_state
def _certifier(model: keras.Model) -> Certifier:
    return Certifier(as_classifier(model), Placement())
