"""Which attacks run, in what order and for how long."""

import dataclasses
from collections.abc import Iterator

from thermometer_tf.layers.encoders import Encoder


@dataclasses.dataclass(frozen=True)
class Pass:
    """One attack over the images that are left.

    Attributes:
        row: the report's row, which several passes may share.
        rank: aims at each image's likeliest wrong class (0), its second (1), and so on.
        exact: searches in float32, whatever the precision.
    """

    row: str
    attack: str
    steps: int
    rank: int | None = None
    exact: bool = False

    @property
    def cost(self) -> int:
        """Passes through the network for each image."""
        return self.steps * {"square": 1, "noise": 1, "lspga": 3}.get(self.attack, 2)


@dataclasses.dataclass(frozen=True)
class _Budget:
    length: float  # Multiplies each gradient attack's steps.
    rounds: int  # Repeats them from new starts.
    restarts: int
    targets: int
    queries: int


_BUDGETS = {
    "quick": _Budget(length=0.5, rounds=1, restarts=1, targets=2, queries=100),
    "default": _Budget(length=1, rounds=1, restarts=2, targets=9, queries=1000),
    "thorough": _Budget(length=2.5, rounds=4, restarts=2, targets=9, queries=10000),
}


def plan(encoder: Encoder, classes: int, budget: str) -> list[Pass]:
    """Returns the passes for an encoder, cheapest first."""
    effort = _BUDGETS[budget]

    def passes(attack: str, steps: int, count: int = 1) -> Iterator[Pass]:
        for _ in range(count * effort.rounds):
            yield Pass(attack, attack, round(steps * effort.length))

    def main(attack: str) -> Iterator[Pass]:
        *first, last = passes(attack, 100, effort.restarts)
        yield from first
        yield dataclasses.replace(last, exact=True)

    def targeted(attack: str, steps: int) -> Iterator[Pass]:
        for rank in range(min(effort.targets, classes - 1)):
            for one in passes(attack, steps):
                yield dataclasses.replace(one, row=f"{attack}_targeted", rank=rank)

    stages: list[Pass] = []
    if encoder.discrete:
        stages += [*passes("lspga", 20), *passes("dga", 10), *passes("bpda", 30)]
        stages += [*main("bucket"), *targeted("bucket", 50)]
    # Where a pixel stays one number, the network is an ordinary one, and gets AutoAttack's attacks.
    if encoder.depth == 1:
        stages += [*main("apgd"), *targeted("apgd", 100)]
    return [*stages, Pass("square", "square", effort.queries, exact=True)]
