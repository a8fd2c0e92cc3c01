"""The default ensemble against standard AutoAttack, on a `cnn` trained with `--encoding=none`.

python -m benchmarks.against_autoattack MODEL_DIR...
"""

import numpy as np
import torch
from pyautoattack import AutoAttack

import thermometer_tf as tt
from benchmarks.common import cases, header, row
from benchmarks.torch_port import Ported


def main() -> None:
    header("Model", "Images", "Ours", "AutoAttack")
    for name, model, pixels, labels, epsilon in cases(__doc__):
        ported = Ported(model.network).eval().requires_grad_(False)
        images = torch.tensor(pixels).permute(0, 3, 1, 2).contiguous()
        np.testing.assert_allclose(ported(images), model(pixels), atol=1e-3)
        off = {"diagnostics": False, "progress": False}
        report = tt.evaluate(model, pixels, labels, epsilon=epsilon, **off)
        attack = AutoAttack(ported, eps=epsilon, seed=0)
        found, _ = attack.run_standard_evaluation(images, torch.tensor(labels).long())
        accuracy = np.mean(ported(found).argmax(1).numpy() == labels)
        row(name, len(labels), f"{report.robust_accuracy:.1%}", f"{accuracy:.1%}")


if __name__ == "__main__":
    main()
