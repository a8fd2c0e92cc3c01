"""TFLite and ONNX files, in their own runtimes."""

import json
import os

import helpers
import keras
import numpy as np
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter
from helpers import L

import thermometer_tf as tt
from thermometer_tf.errors import UserError
from thermometer_tf.layers import ENCODERS

FORMATS = ("tflite", "onnx")


def run(path, images):
    if str(path).endswith("tflite"):
        return Interpreter(str(path)).get_signature_runner()(images=images)
    names = ["logits", "probabilities"]
    found = onnxruntime.InferenceSession(str(path)).run(names, {"images": images})
    return dict(zip(names, found, strict=True))


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    ("encoding", "levels", "top", "adapted"),
    [("thermometer", 15, 255, False), ("one_hot", 5, 1, False), ("quantized", 8, 1, True)],
)
def test_every_grey_level_gets_the_same_code(kind, encoding, levels, top, adapted):
    encoder = ENCODERS[encoding](levels, value_range=(0, top))
    grey = np.uint8(np.arange(256)[:, None] + [0, 7, 90]).reshape(256, 1, 1, 3)
    if adapted:
        encoder.adapt(grey // np.uint8([1, 100, 3]))
    flatten = keras.Sequential([keras.Input(encoder.compute_output_shape((1, 1, 3))), L.Flatten()])
    model = tt.Classifier(encoder, flatten)
    path = tt.export_model(model, "out", format=kind)
    for images in (grey / np.float32(255 / top), grey * np.float32(top / 255)):
        np.testing.assert_array_equal(run(path, images)["logits"], model(grey))


def test_both_formats_serve_a_run_from_one_folder(binary, run_dir, tmp_path):
    model, images = tt.load_model(run_dir), helpers.bars(9)[0] / np.float32(255)
    flags = f"--model_dir={run_dir}", "--export_dir=out"
    for kind in FORMATS:
        assert (
            "needs --format=saved_model"
            in binary("export", *flags, f"--format={kind}", "--certify")[0]
        )
        assert binary("export", *flags, f"--format={kind}")[0] == 0
        assert "--overwrite" in binary("export", *flags, f"--format={kind}")[0]
        for count in (1, 9):
            found, logits = run(f"out/model.{kind}", images[:count]), model(images[:count])
            np.testing.assert_allclose(found["logits"], logits, atol=1e-4)
            np.testing.assert_allclose(found["probabilities"], keras.ops.softmax(logits), atol=1e-4)
        bad = images[:4].copy()
        bad[1:, 0, 0, 0] = 255, -0.01, np.nan
        for values in run(f"out/model.{kind}", bad).values():
            assert np.isnan(values).all(axis=1).tolist() == [False, True, True, True]
    assert sorted(os.listdir("out")) == ["class_names.json", "model.onnx", "model.tflite"]
    assert json.loads((tmp_path / "out/class_names.json").read_text()) == list(model.class_names)
    model.class_names = tuple(f"new {name}" for name in model.class_names)
    with pytest.raises(UserError, match="not this model's"):
        tt.export_model(model, "out", format="onnx", overwrite=True)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_users_own_model_keeps_its_constants_and_its_softmax(kind):
    layers = [L.Normalization(mean=[0.4], variance=[0.1]), L.RandomFlip(), L.Conv2D(2, 3)]
    layers += [L.BatchNormalization(), L.Flatten(), L.Dense(3, "softmax")]
    model, images = (
        keras.Sequential([keras.Input((5, 5, 1)), *layers]),
        helpers.images(3, (5, 5, 1)),
    )
    found = run(tt.export_model(model, "out", format=kind), images)
    for probabilities in (found["probabilities"], keras.ops.softmax(found["logits"])):
        np.testing.assert_allclose(probabilities, model(images, training=False), atol=1e-5)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_layer_that_the_runtime_lacks_is_refused(kind):
    def layers():
        odd = L.Lambda(lambda x: helpers.tf.math.bessel_i1e(x))
        return [L.Flatten(), odd, L.Dense(2)]

    with pytest.raises(UserError, match="BesselI1e"):
        tt.export_model(helpers.model("none", layers=layers), "out", format=kind)
    assert not os.path.exists("out")
