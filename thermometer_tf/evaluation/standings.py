"""One chunk of images under attack: who is still standing, and what broke the others."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from thermometer_tf.attacks.attacker import Attacker
from thermometer_tf.bounds.prover import Prover
from thermometer_tf.bounds.verifier import Verdicts, Verifier
from thermometer_tf.evaluation.certify import Certifier
from thermometer_tf.evaluation.ensemble import Pass
from thermometer_tf.evaluation.journal import Journal, digest
from thermometer_tf.evaluation.judge import Judge
from thermometer_tf.evaluation.proposers import Proposer
from thermometer_tf.runs.files import Arrays
from thermometer_tf.runtime.seeds import derive_seed

BRANCHING = "branching"
_VERIFIED_TOGETHER = 64


@dataclasses.dataclass(frozen=True)
class Bench:
    """What every chunk of one evaluation shares."""

    judge: Judge
    attacker: Attacker
    journal: Journal
    seed: int
    keep_images: bool


class Standings:
    """Raise `epsilon` as you go: an image that broke at a smaller one stays broken.

    Attributes:
        correct: one bool an image, on the clean input.
        robust: correct, and not yet broken by anything.
        adversarial: the image that broke each broken one. Past the first chunk, only if the bench
            keeps them.
        broken_by: the name of the attack that first broke each image, or "".
    """

    def __init__(self, bench: Bench, index: int, pixels: np.ndarray, labels: np.ndarray) -> None:
        self.bench, self.index, self.pixels, self.labels = bench, index, pixels, labels
        self.logits, _, self.classes = bench.judge.answer(pixels)
        self.correct = self.classes == labels
        self.broken_by = np.full(len(labels), "", object)
        self._keep_images = bench.keep_images or index == 0
        self.robust, self.adversarial = self.correct.copy(), pixels.copy()
        self.epsilon = 0.0
        self._key = digest(index, pixels, labels, self.logits)

    def prove(self, prover: Prover) -> np.ndarray:
        """Returns the mask of the standing images that are proved."""
        proved, rows = np.zeros_like(self.robust), np.flatnonzero(self.robust)

        def compute() -> Arrays:
            return {"proved": prover(self.pixels[rows], self.labels[rows], self.epsilon)}

        if len(rows):
            proved[rows] = self._remember("proof", compute)["proved"]
        return proved

    def verify(self, verifier: Verifier, verdicts: Verdicts, budget: str) -> None:
        """Adds to `verdicts` what the verifier makes of the standing images that it leaves open."""
        unchanged = (verdicts.proposals == self.pixels).all(axis=(1, 2, 3))
        rows = np.flatnonzero(self.robust & ~verdicts.proved & unchanged)

        def compute(part: np.ndarray) -> Arrays:
            return verifier(self.pixels[part], self.labels[part], self.epsilon, budget)._asdict()

        for start in range(0, len(rows), _VERIFIED_TOGETHER):
            part = rows[start : start + _VERIFIED_TOGETHER]
            found = self._remember((budget, digest(part)), functools.partial(compute, part))
            verdicts.proved[part], verdicts.proposals[part] = found["proved"], found["proposals"]

    def radii(self, certifier: Certifier, budget: str) -> np.ndarray:
        def compute() -> Arrays:
            return {"radii": certifier.radii(self.pixels, self.labels, budget)}

        return self._remember("radii", compute)["radii"]

    def attack(
        self, one: Pass, among: np.ndarray, *, attempt: int = 0, epsilon: float | None = None
    ) -> np.ndarray:
        """Runs a pass of our own attacks through `offer`."""

        def propose(pixels: np.ndarray, labels: np.ndarray, epsilon: float, seed: Any) -> Any:
            targets = None
            if one.rank is not None:
                is_true = np.arange(self.logits.shape[1]) == labels[:, None]
                wrong = np.where(is_true, -np.inf, self.logits[among & self.correct])
                targets = np.argsort(-wrong, axis=1, kind="stable")[:, one.rank]
            settings: dict[str, Any] = {"steps": one.steps, "targets": targets, "exact": one.exact}
            return self.bench.attacker(
                one.attack, pixels, labels, epsilon=epsilon, seed=seed, **settings
            )

        return self.offer(one.row, propose, among, key=one, attempt=attempt, epsilon=epsilon)

    def offer(
        self,
        row: str,
        propose: Proposer,
        among: np.ndarray,
        *,
        key: object = None,
        attempt: int = 0,
        epsilon: float | None = None,
    ) -> np.ndarray:
        """Judges proposals for the correct images of a mask, and returns the mask that survives.

        Args:
            key: names the proposer in the journal. Without one, its results are not kept.
            attempt: varies the seed.
            epsilon: a larger radius, for a diagnostic. What it breaks does not count.
        """
        survivors = among & self.correct
        rows, radius = np.flatnonzero(survivors), self.epsilon if epsilon is None else epsilon

        def compute() -> Arrays:
            examples = self.pixels[rows], self.labels[rows]
            found = propose(*examples, radius, derive_seed(self.bench.seed, self.index, attempt))
            fooled = self.bench.judge.fooled(*examples, found, radius)
            return {"rows": rows[fooled], "images": found[fooled & self._keep_images]}

        if len(rows):
            name = key, attempt, radius, digest(rows)
            verdict = self._remember(name, compute) if key else compute()
            survivors[verdict["rows"]] = False
            if radius <= self.epsilon:
                self._record(row, verdict)
        return survivors

    def survive(self, passes: list[Pass], proved: np.ndarray) -> Iterator[Pass]:
        """Runs each pass on the images that are neither broken nor proved, and then yields it."""
        paid = False
        for attempt, one in enumerate(passes, 1):
            if paid or not one.follow_up:
                standing = self.robust.sum()
                self.attack(one, self.robust & ~proved, attempt=attempt)
                paid = self.robust.sum() < standing
            yield one

    def _remember(self, key: object, compute: Callable[[], Arrays]) -> Arrays:
        return self.bench.journal.remember((self._key, self.epsilon, key), compute)

    def _record(self, row: str, verdict: Arrays) -> None:
        new = self.robust[verdict["rows"]]
        self.broken_by[verdict["rows"][new]] = row
        if self._keep_images:
            self.adversarial[verdict["rows"][new]] = verdict["images"][new]
        self.robust[verdict["rows"]] = False
