"""Each export's milliseconds at batch 1 and 256, beside the same network on plain pixels.

python -m benchmarks.serving
"""

import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import thermometer_tf as tt
from benchmarks.common import header, row, timed
from thermometer_tf.layers import ENCODERS
from thermometer_tf.models.networks import build_network

_WORK = [("ibp-48", (28, 28, 1), 6), ("cnn", (28, 28, 1), 16), ("wrn-16-2", (32, 32, 3), 16)]
_THREADS = 2


def runner(model: tt.Classifier, folder: str, kind: str) -> Callable[[np.ndarray], Any]:
    path = str(tt.export_model(model, folder, format=kind))
    if kind == "onnx":
        session = onnxruntime.InferenceSession(path)
        return lambda images: session.run(None, {"images": images})
    if kind == "tflite":
        serve = Interpreter(path, num_threads=_THREADS).get_signature_runner()
        return lambda images: serve(images=images)
    loaded = tf.saved_model.load(path)
    return lambda images: loaded.signatures["serving_default"](images=tf.constant(images))


def milliseconds(name: str, shape: tuple[int, ...], encoder: Any, kind: str) -> np.ndarray:
    model = tt.Classifier(encoder, build_network(name, encoder, shape, 10))
    images = np.random.default_rng(0).random((256, *shape), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        serve = runner(model, folder, kind)
        calls = (
            [timed(serve, images[:n])[1] for _ in range(count)] for n, count in ((1, 200), (256, 7))
        )
        return 1e3 * np.array([np.median(seconds) for seconds in calls])


def main() -> None:
    header(
        "Network", "Levels", "Format", "Batch 1", "Against pixels", "Batch 256", "Against pixels"
    )
    for name, shape, levels in _WORK:
        for kind in ("saved_model", "tflite", "onnx"):
            ours, plain = (
                milliseconds(name, shape, ENCODERS[e](levels), kind)
                for e in ("thermometer", "none")
            )
            cells = [
                (f"{a:.{2 if a < 10 else 0}f}", f"{a / b:.2f}x")
                for a, b in zip(ours, plain, strict=True)
            ]
            row(f"`{name}`", levels, f"`{kind}`", *cells[0], *cells[1])


if __name__ == "__main__":
    main()
