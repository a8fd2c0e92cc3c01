"""The default ensemble against published attacks: their figure, and our time to reach it.

python -m benchmarks.attack_strength MODEL_DIR...

Every attack gets only the correctly classified images, and is timed after it has been traced.
"""

import numpy as np

from benchmarks import peer_attacks
from benchmarks.common import Case, cases, header, row, timed
from thermometer_tf.attacks.attacker import Attacker
from thermometer_tf.evaluation import ensemble
from thermometer_tf.evaluation.journal import Journal
from thermometer_tf.evaluation.judge import Judge
from thermometer_tf.evaluation.trial import Bench, Trial
from thermometer_tf.models.runner import Runner
from thermometer_tf.runs.hardware import pick_dtype


def our_curve(case: Case, bench: Bench) -> list[tuple[int, float]]:
    """Returns the images left and the seconds spent, after each pass of the ensemble."""
    passes = ensemble.plan(case.model.encoder, len(case.model.class_names), "default", case.epsilon)
    for one in dict.fromkeys(passes[:5]):
        for count in (2, 3):  # The second size leaves a trace that takes any.
            examples = case.pixels[:count], case.labels[:count]
            targets = None if one.rank is None else examples[1]
            bench.attacker(
                one.attack, *examples, epsilon=case.epsilon, seed=0, steps=1, targets=targets
            )
    trial, curve = Trial(bench, 0, case.pixels, case.labels), [(len(case.labels), 0.0)]
    trial.epsilon = case.epsilon
    running = trial.survive(passes, np.zeros_like(trial.robust))
    for _ in passes:
        _, seconds = timed(next, running)
        curve.append((trial.robust.sum(), curve[-1][1] + seconds))
    return curve


def main() -> None:
    header("Model", "Ours", "Peer", "Its accuracy", "Its time", "Ours to reach it", "Share")
    runner = Runner(dtype=pick_dtype("auto"))
    for case in cases(__doc__):
        judge, count = Judge(case.model, runner), len(case.labels)
        bench = Bench(judge, Attacker(case.model, runner), Journal(None, runner), 0, False)
        curve = our_curve(case, bench)
        correct = judge.correct(case.pixels, case.labels)
        pixels, labels = case.pixels[correct], case.labels[correct]
        for make in (peer_attacks.athalye, peer_attacks.art_pgd):
            attack = make(case.model, case.epsilon)
            for size in (2, 3):
                attack(pixels[:size], labels[:size])
            found, seconds = timed(attack, pixels, labels)
            left = (~judge.fooled(pixels, labels, found, case.epsilon)).sum()
            ours = next((spent for standing, spent in curve if standing <= left), np.inf)
            theirs = make.__name__, f"{left / count:.1%}", f"{seconds:.1f} s"
            row(
                case.name,
                f"{curve[-1][0] / count:.1%}",
                *theirs,
                f"{ours:.2f} s",
                f"{ours / seconds:.3f}",
            )


if __name__ == "__main__":
    main()
