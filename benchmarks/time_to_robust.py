"""Time to a robust MNIST model: our recipe, against fast adversarial training on pixels in PyTorch.

python -m benchmarks.time_to_robust [--data_dir=DIR] [--split=validation] [--peers ...]

Both run in float32, and our time includes tracing. The peer gets multiples of that time, with its
schedules stretched over it. Accuracy is the default ensemble's, on the split's first images.
"""

import argparse
import math
import time
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy

import thermometer_tf as tt
from benchmarks.common import header, row
from benchmarks.torch_port import Ported
from thermometer_tf import cli
from thermometer_tf.data.split import Split
from thermometer_tf.models.networks import build_network
from thermometer_tf.runs.held_out import examples_for
from thermometer_tf.runtime.devices import choose_placement
from thermometer_tf.settings.config import Config
from thermometer_tf.settings.hardware import Hardware
from thermometer_tf.training.preparation import prepare
from thermometer_tf.training.trainer import Trainer

_IMAGES, _BATCH, _RAMP = 1000, 50, 0.3
# Network, attack steps, peak rate and multiple of our time. One step is Wong et al. 2020.
_PEERS = ["cnn-8,5,0.005,2", "cnn-16,5,0.005,2", "cnn-16,5,0.005,4"]


def pytorch(
    name: str, steps: int, rate: float, data: Split, epsilon: float, seconds: float
) -> tuple[tt.Classifier, int]:
    """PGD from a random start, with a ramp of epsilon, and Adam on a cosine."""
    network = build_network(name, tt.layers.Pixels(), data.image_shape, 10)
    module, (pixels, labels) = Ported(network), data.pixels()
    pixels, labels = torch.tensor(pixels).permute(0, 3, 1, 2), torch.tensor(labels).long()
    optimizer = torch.optim.Adam(module.parameters(), fused=True)
    torch.manual_seed(0)
    started, count = time.perf_counter(), 0
    while (progress := (time.perf_counter() - started) / seconds) < 1:
        rows, radius = torch.randint(len(labels), [_BATCH]), epsilon * min(progress / _RAMP, 1)
        lower, upper = ((pixels[rows] + move).clamp(0, 1) for move in (-radius, radius))
        x = (pixels[rows] + radius * (2 * torch.rand_like(lower) - 1)).clamp(0, 1)
        for _ in range(steps):
            loss = cross_entropy(module(x.requires_grad_()), labels[rows])
            move = min(2.5 / steps, 1.25) * radius * torch.autograd.grad(loss, x)[0].sign()
            x = (x.detach() + move).clamp(lower, upper)
        optimizer.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * progress)) / 2
        optimizer.zero_grad()
        cross_entropy(module(x), labels[rows]).backward()
        optimizer.step()
        count += 1
    axes = {4: (2, 3, 1, 0), 2: (1, 0), 1: (0,)}
    network.set_weights([w.detach().permute(axes[w.ndim]).numpy() for w in module.parameters()])
    ported = module(pixels[:_BATCH]).detach()
    np.testing.assert_allclose(network(data[:_BATCH].pixels()[0]), ported, atol=1e-3)
    return tt.Classifier(None, network), count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir")
    parser.add_argument("--split", default="test", choices=("test", "validation"))
    parser.add_argument("--peers", nargs="*", default=_PEERS)
    flags = parser.parse_args()
    recipe = cli.parse(["--flagfile=launch/cpu/mnist_fastest.flags"], Config).of(Config)
    run, data, validation, *_ = prepare(recipe, flags.data_dir)
    examples = validation if flags.split == "validation" else examples_for(run)
    options: dict[str, Any] = {
        "epsilon": run.config.epsilon,
        "diagnostics": False,
        "progress": False,
    }

    def score(name: str, model: tt.Classifier, steps: int, seconds: float) -> None:
        report = tt.evaluate(model, *examples[:_IMAGES].arrays(), certify=False, **options)
        figures = f"{report.clean_accuracy:.1%}", f"{report.robust_accuracy:.1%}"
        row(name, steps, f"{seconds:.0f} s", *figures)

    header("Recipe", "Steps", "Time", "Clean", "Worst case")
    trainer = Trainer(run, data, choose_placement(Hardware(precision="float32")))
    while trainer.step < run.total_steps:
        trainer.advance(min(trainer.call_steps, run.total_steps - trainer.step))
    score("mnist_fastest.flags", trainer.model, trainer.step, trainer.seconds)
    for peer in flags.peers:
        name, steps, rate, multiple = peer.split(",")
        seconds = float(multiple) * trainer.seconds
        trained = pytorch(
            name,
            int(steps),
            float(rate),
            data,
            run.config.epsilon * run.config.epsilon_scale,
            seconds,
        )
        score(f"PyTorch, {name}, {steps}-step PGD, rate {rate}", *trained, seconds)


if __name__ == "__main__":
    main()
