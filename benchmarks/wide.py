"""Each feature's milliseconds on inputs that nothing was tuned to, one change at a time.

python -m benchmarks.wide

The base is cnn-16 on 2,000 random 28x28 images in 10 classes, at 16 levels and epsilon 0.1.
"""

import tempfile
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import thermometer_tf as tt
from benchmarks.common import header, row, timed, warm_seconds
from thermometer_tf.models.networks import build_network
from thermometer_tf.runtime.devices import choose_placement
from thermometer_tf.settings.hardware import Hardware
from thermometer_tf.training.preparation import prepare
from thermometer_tf.training.trainer import Trainer

_CHANGES: dict[str, dict[str, Any]] = {
    "Base": {},
    "2 levels": {"levels": 2},
    "64 levels": {"levels": 64},
    "256 levels": {"levels": 256},
    "One-hot": {"encoding": "one_hot"},
    "Percentile": {"buckets": "percentile"},
    "Batch 1": {"batch_size": 1},
    "Batch 512": {"batch_size": 512},
    "96x96": {"side": 96},
    "100 classes": {"classes": 100},
    "20,000 images": {"count": 20000},
}


def measure(
    folder: str, side: int = 28, classes: int = 10, count: int = 2000, **settings: Any
) -> list[float]:
    images = np.random.default_rng(0).integers(0, 256, (count, side, side, 1), np.uint8)
    labels, path = np.arange(count) % classes, f"{folder}/data.npz"
    np.savez(path, x_train=images, y_train=labels, x_test=images[:9], y_test=labels[:9])
    base = {"dataset": path, "model": "cnn-16", "epsilon": 0.1, "batch_size": 32}
    (run, data, *_), reading = timed(prepare, {**base, **settings}, None)
    trainer = Trainer(run, data, choose_placement(Hardware()))
    model, size = trainer.model, run.config.batch_size
    batch = model, images[:size], labels[:size]
    seconds = [
        reading,
        warm_seconds(trainer.advance, 1),
        warm_seconds(tt.attacks.bucket, *batch, epsilon=0.1, steps=5),
        warm_seconds(tt.attacks.square, *batch, epsilon=0.1, steps=5),
        warm_seconds(tt.certify, *batch, epsilon=0.1, tighten=False),
        timed(tt.export_model, model, f"{folder}/exported")[1],
    ]
    loaded = tf.saved_model.load(f"{folder}/exported")
    serve = loaded.signatures["serving_uint8"]
    return seconds + [warm_seconds(serve, images=tf.constant(images[:n])) for n in (1, 256)]


def through_python(network: keras.Model, count: int) -> list[float]:
    """Seconds for a user's own network, discretized, from a cold start each time."""
    shape = network.input_shape[1:]
    images = np.random.default_rng(0).integers(0, 256, (count, *shape), np.uint8)
    model, converting = timed(
        tt.discretize, tt.Classifier(None, network), tt.layers.Thermometer(16)
    )
    labels, size = np.argmax(model(images), axis=1), min(count, 32)
    examples, options = (model, images, labels), {"epsilon": 2 / 255}
    seconds = [
        converting,
        timed(tt.certify, *examples, **options)[1],
        timed(tt.certify, *examples, **options)[1],
    ]
    steps = {"train_steps": 2 * count // size, "batch_size": size, "progress": False}
    seconds.append(timed(tt.train_model, *examples, **options, **steps)[1])
    model.compile("adam", objective=tt.objectives.Adversarial(attack_steps=2, **options))
    return [*seconds, timed(model.fit, images, labels, size, 2, verbose=0)[1]]


def main() -> None:
    features = "Read", "Train step", "`bucket`", "`square`", "`certify`", "Export"
    header("Input", *features, "Serve 1", "Serve 256")
    for name, change in _CHANGES.items():
        with tempfile.TemporaryDirectory() as folder:
            row(name, *(f"{1e3 * s:.{int(s < 0.01)}f}" for s in measure(folder, **change)))
        keras.utils.clear_session()
    header("Network", "Images", "`discretize`", "`certify`", "Again", "`train_model`", "`fit`")
    for name, count in (("cnn-16", 256), ("wrn-16-2", 256)):
        network = build_network(name, tt.layers.Pixels(), (32, 32, 3), 10)
        row(f"`{name}`", count, *(f"{s:.1f}" for s in through_python(network, count)))
    network = keras.applications.MobileNetV2(weights=None, classes=10)
    row("MobileNetV2, 224x224", 16, *(f"{s:.1f}" for s in through_python(network, 16)))


if __name__ == "__main__":
    main()
