"""Which attacks run, in what order and for how long."""

import dataclasses
from typing import Any

from thermometer_tf.attacks import catalog
from thermometer_tf.layers.encoders import Encoder
from thermometer_tf.settings.evaluation import Evaluation


@dataclasses.dataclass(frozen=True)
class Pass:
    """One attack over the images that are left.

    Attributes:
        row: the report's row, which several passes may share.
        rank: aims at each image's likeliest wrong class (0), its second (1), and so on.
        exact: searches in float32, whatever the precision.
        follow_up: runs only if the pass before it broke an image that all earlier ones missed.
    """

    row: str
    attack: str
    steps: int
    rank: int | None = None
    exact: bool = False
    follow_up: bool = False

    @property
    def cost(self) -> int:
        """Passes through the network that each surviving image is sure to take."""
        each = {"square": 1, "noise": 1, "lspga": 3}.get(self.attack, 2)
        return 0 if self.follow_up else self.steps * each


@dataclasses.dataclass(frozen=True)
class _Budget:
    length: float  # Multiplies each gradient attack's steps.
    rounds: int  # Repeats them from new starts.
    targets: int
    smooth_targets: int
    queries: int
    follow_ups: bool = True


_MOST_FOLLOW_UPS = 4
_BUDGETS = {
    "quick": _Budget(
        length=0.5, rounds=1, targets=2, smooth_targets=0, queries=100, follow_ups=False
    ),
    "default": _Budget(length=1, rounds=1, targets=9, smooth_targets=4, queries=500),
    "thorough": _Budget(length=2.5, rounds=4, targets=9, smooth_targets=9, queries=5000),
}


def plan(encoder: Encoder, classes: int, budget: str) -> list[Pass]:
    """Returns the passes for an encoder, cheapest first."""
    effort = _BUDGETS[budget]

    def passes(attack: str, steps: int, **options: Any) -> list[Pass]:
        one = Pass(attack, attack, round(steps * effort.length))
        return [dataclasses.replace(one, **options)] * effort.rounds

    def main(attack: str, targeted_steps: int) -> list[Pass]:
        """Restarts for as long as that pays, then aims at each likely wrong class."""
        stages = [*passes(attack, 100), *passes(attack, 50, exact=True)]
        stages += passes(attack, 100, follow_up=True) * _MOST_FOLLOW_UPS
        for rank in range(min(effort.targets, classes - 1)):
            stages += passes(attack, targeted_steps, row=f"{attack}_targeted", rank=rank)
        return stages

    stages: list[Pass] = []
    if encoder.discrete:
        stages += passes("bucket", 6, row="bucket_short")
        # Where the loss is nearly linear, the right aim matters more than many steps.
        stages += passes("bucket", 4, row="bucket_short", rank=0)
        stages += [*passes("dga", 10), *passes("lspga", 20), *passes("bpda", 30)]
        stages += main("bucket", 30)
    # Where a pixel stays one number, the network is an ordinary one, and gets AutoAttack's attacks.
    if encoder.depth == 1:
        stages += main("apgd", 100) + passes("smooth", 100)
        stages += passes("smooth", 100, follow_up=True) * _MOST_FOLLOW_UPS
        for rank in range(min(effort.smooth_targets, classes - 1)):
            stages += passes("smooth", 30, rank=rank)
    # If random search breaks what gradients could not, they are masked, and it gets far longer.
    square = Pass("square", "square", effort.queries, exact=True)
    stages += [square, dataclasses.replace(square, steps=10 * square.steps, follow_up=True)]
    return [one for one in stages if effort.follow_ups or not one.follow_up]


def named(encoder: Encoder, settings: Evaluation, paper_steps: int | None) -> list[Pass]:
    """Returns the passes of the attacks that were asked for by name."""
    passes = []
    for name in dict.fromkeys(settings.attacks):
        usual = catalog.find(name, encoder).steps
        steps = settings.attack_steps or (paper_steps if name == "lspga_paper" else None)
        passes.append(Pass(name, name, 1 if usual == 1 else steps or usual, exact=name == "square"))
    return passes
