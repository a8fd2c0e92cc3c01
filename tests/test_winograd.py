"""The attacks' fast convolution against the plain one."""

import helpers
import numpy as np
import pytest
import tensorflow as tf
from helpers import L

import thermometer_tf as tt
from thermometer_tf.graph import reader, winograd


@pytest.mark.parametrize(("size", "image"), [(3, (8, 8)), (3, (5, 10)), (5, (14, 7)), (5, (1, 2))])
def test_outputs_and_gradients_equal_the_plain_form(size, image, monkeypatch):
    def layers():
        return [L.Conv2D(4, size, padding="same", activation="tanh"), L.Flatten(), L.Dense(3)]

    network = helpers.model("none", (*image, 3), layers=layers).network
    pixels, results = tf.constant(helpers.images(3, (*image, 3))), []
    for fast in (False, True):
        monkeypatch.setattr(winograd, "pays", lambda *_, fast=fast: fast)
        with tf.GradientTape() as tape:
            tape.watch(pixels)
            logits = reader.freeze(network, pixels.shape[1:], tf.float32)(pixels)
        results.append((logits, tape.gradient(logits, pixels)))
    for plain, fast in zip(*results, strict=True):
        np.testing.assert_allclose(fast, plain, atol=2e-5)
    assert not np.array_equal(results[0][1], results[1][1])


def test_only_wide_float32_layers_take_it():
    wide, narrow = tf.zeros([3, 3, 256, 256]), tf.zeros([3, 3, 16, 16])
    assert winograd.pays(wide, (8, 8)) != bool(tf.config.get_visible_devices("GPU"))
    assert not winograd.pays(narrow, (32, 32))
    assert not winograd.pays(tf.cast(wide, tf.bfloat16), (8, 8))


def test_no_verdict_rests_on_it(monkeypatch):
    def layers():
        return [L.Conv2D(2, 3, padding="same"), L.Flatten(), L.Dense(3)]

    monkeypatch.setattr(winograd, "pays", lambda *_: True)
    monkeypatch.setattr(winograd, "_convolve", lambda x, *_: x[..., :1] * [np.nan, np.nan])
    model, pixels = helpers.model("none", (4, 4, 2), layers=layers), helpers.images(4, (4, 4, 2))
    assert tt.certify(model, pixels, helpers.predicted(model, pixels), epsilon=1e-4).all()
