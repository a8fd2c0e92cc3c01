"""The default ensemble against standard AutoAttack, on a `cnn` trained with `--encoding=none`.

python -m benchmarks.against_autoattack MODEL_DIR...
"""

import numpy as np
import torch
from pyautoattack import AutoAttack

import thermometer_tf as tt
from benchmarks.common import cases, header, row, timed
from benchmarks.torch_port import Ported


def main() -> None:
    header("Model", "Images", "Ours", "Seconds, with tracing", "AutoAttack", "Seconds")
    for name, model, pixels, labels, epsilon in cases(__doc__):
        ported = Ported(model.network).eval().requires_grad_(False)
        images = torch.tensor(pixels).permute(0, 3, 1, 2).contiguous()
        np.testing.assert_allclose(ported(images), model(pixels), atol=1e-3)
        options = {"epsilon": epsilon, "precision": "float32", "progress": False}
        report, ours = timed(tt.evaluate, model, pixels, labels, **options)
        attack = AutoAttack(ported, eps=epsilon, seed=0)
        (found, _), theirs = timed(
            attack.run_standard_evaluation, images, torch.tensor(labels).long()
        )
        accuracy = np.mean(ported(found).argmax(1).numpy() == labels)
        row(
            name,
            len(labels),
            f"{report.robust_accuracy:.1%}",
            f"{ours:.0f}",
            f"{accuracy:.1%}",
            f"{theirs:.0f}",
        )


if __name__ == "__main__":
    main()
