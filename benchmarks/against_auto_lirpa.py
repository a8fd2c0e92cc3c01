"""`tt.certify` beside auto_LiRPA's CROWN, on one network, the same images and the same cores.

python -m benchmarks.against_auto_lirpa MODEL.keras IMAGES.npz EPSILON [BUDGET...]

The file holds uint8 `x_test` and `y_test`. auto_LiRPA must be importable from a checkout of its
repository, since its packaged release is stale.
"""

import argparse
import fractions
import functools

import keras
import numpy as np
import torch
from auto_LiRPA import BoundedModule, BoundedTensor, PerturbationLpNorm

import thermometer_tf as tt
from benchmarks.common import header, row, timed
from benchmarks.torch_port import Ported

_BATCHES, _SAMPLE, _TURNS = (1, 2, 4, 16), 32, 3


class Crown:
    """As its users set it up: normalisation outside the network, and convolutions as patches."""

    def __init__(self, model: keras.Model) -> None:
        self._normalise = keras.layers.Identity()
        if isinstance(model.layers[1], keras.layers.Normalization):
            self._normalise = model.layers[1]
            model = keras.Model(self._normalise.output, model.output)
        self.module = Ported(model, channels_last=False).eval()
        self._bounded = BoundedModule(
            self.module, self.input(np.zeros((1, *model.input_shape[1:])))
        )

    def input(self, images: np.ndarray) -> torch.Tensor:
        scaled = self._normalise(np.float32(images).clip(0, 1)).numpy()
        return torch.tensor(scaled).permute(0, 3, 1, 2).contiguous()

    @torch.no_grad()
    def __call__(
        self, images: np.ndarray, labels: np.ndarray, epsilon: float, batch: int
    ) -> np.ndarray:
        centre, lower, upper = (self.input(images + move) for move in (0, -epsilon, epsilon))
        logits, truth = self.module(centre), torch.tensor(labels).long()
        eye, proved = torch.eye(logits.shape[1]), np.zeros(len(labels), bool)
        for rows in torch.nonzero(logits.argmax(1) == truth)[:, 0].split(batch):
            ball = PerturbationLpNorm(x_L=lower[rows], x_U=upper[rows])
            rivals = (truth[rows, None] + torch.arange(1, len(eye))) % len(eye)
            bounds, _ = self._bounded.compute_bounds(
                (BoundedTensor(centre[rows], ball),),
                C=eye[truth[rows], None] - eye[rivals],
                method="CROWN",
                bound_upper=False,
            )
            proved[rows.numpy()] = (bounds > 0).all(1).numpy()
        return proved


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("images")
    parser.add_argument("epsilon", type=fractions.Fraction)
    parser.add_argument("budgets", nargs="*", help="further budgets to run once, after quick")
    flags = parser.parse_args()
    model, data = keras.models.load_model(flags.model), np.load(flags.images)
    images, labels, epsilon = data["x_test"] / np.float32(255), data["y_test"], float(flags.epsilon)

    header("Verifier", "Proved", "Seconds", "Tracing")
    crown, tracing = timed(Crown, model)
    np.testing.assert_allclose(crown.module(crown.input(images)).detach(), model(images), atol=1e-3)
    sample = images[:_SAMPLE], labels[:_SAMPLE], epsilon
    crown(*sample, _BATCHES[0])
    batch = min(_BATCHES, key=lambda size: timed(crown, *sample, size)[1])
    ours = functools.partial(tt.certify, model, images, labels, epsilon=epsilon)
    first = timed(ours, budget="quick")[1]
    turns = [
        (timed(crown, images, labels, epsilon, batch), timed(ours, budget="quick"))
        for _ in range(_TURNS)
    ]
    shares, warm = np.median([[(p.mean(), s) for p, s in turn] for turn in turns], axis=0).T
    row(
        f"auto_LiRPA's CROWN, batch {batch}", f"{shares[0]:.1%}", f"{warm[0]:.2f}", f"{tracing:.1f}"
    )
    row("quick", f"{shares[1]:.1%}", f"{warm[1]:.2f}", f"{first - warm[1]:.1f}")
    for budget in flags.budgets:
        proved, seconds = timed(ours, budget=budget)
        row(budget, f"{proved.mean():.1%}", f"{seconds:.0f}", "")


if __name__ == "__main__":
    main()
