import helpers
import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import L

import thermometer_tf as tt
from thermometer_tf.bounds import intervals, linear
from thermometer_tf.errors import UserError
from thermometer_tf.layers import ENCODERS
from thermometer_tf.models import program
from thermometer_tf.models.networks import build_network

TINY = (2, 2, 1)
BODIES = [
    lambda: [
        L.Conv2D(4, 2, padding="same"),
        L.BatchNormalization(),
        L.ReLU(),
        L.MaxPooling2D(),
        L.Flatten(),
    ],
    lambda: [
        L.Flatten(),
        L.Dense(8, activation="relu"),
        L.Dropout(0.5),
        L.Dense(8, activation="relu"),
    ],
    lambda: [
        L.Rescaling(-2.0, 1.0),
        L.ZeroPadding2D(),
        L.Conv2D(5, 3, 2),
        L.Activation("relu"),
        L.Flatten(),
    ],
    lambda: [
        L.Conv2D(6, 1, activation="relu"),
        L.AveragePooling2D(2, 1, "same"),
        L.GlobalMaxPooling2D(),
    ],
]


def bound(model, pixels, epsilon):
    steps = program.lower(model.network)
    region = intervals.input_region(model.encoder, tf.constant(pixels), epsilon)
    return steps, intervals.propagate(steps, region)


def both_bounds(model, pixels, labels, epsilon):
    """Returns the interval and the linear bound on the margin over the next class."""
    steps, regions = bound(model, pixels, epsilon)
    rivals = (labels + 1) % 3
    loose = intervals.margins(steps, regions, labels).numpy()[np.arange(len(labels)), rivals]
    objective = tf.one_hot(labels, 3) - tf.one_hot(rivals, 3)
    return loose, linear.tightened(steps, regions, objective, tf.constant(5)).numpy()


def least_margin(model, candidates, label):
    logits = model(candidates).numpy()
    return (logits[:, label] - logits[:, (label + 1) % 3]).min()


def test_intervals_by_hand():
    """x in [0.4, 0.6] x [0.1, 0.3]; h = relu(x0 - x1, 2 x1 - 0.4); out = (h0 + h1, h1 + 0.05)."""
    model = helpers.model(
        "none", (1, 2, 1), layers=lambda: [L.Flatten(), L.Dense(2, "relu"), L.Dense(2)]
    )
    model.network.set_weights(
        [np.float32(w) for w in ([[1, 0], [-1, 2]], [0, -0.4], [[1, 0], [1, 1]], [0, 0.05])]
    )
    pixels = np.float32([0.5, 0.2]).reshape(1, 1, 2, 1)
    steps, regions = bound(model, pixels, 0.1)
    np.testing.assert_allclose(
        [regions[3].lower, regions[3].upper], [[[0.1, 0]], [[0.5, 0.2]]], atol=1e-5
    )
    # h1 cancels in the difference. Subtracting the logits' own bounds would give -0.15.
    np.testing.assert_allclose(intervals.margins(steps, regions, [0]), [[0, 0.05]], atol=1e-5)


def test_first_layer_by_hand():
    """Weights (1, -1, 1, 0) give buckets 0 to 2 the values 1, 0, 1. Free bits would allow 2."""
    model = helpers.model(
        shape=(1, 1, 1), levels=4, layers=lambda: [L.Conv2D(1, 1, use_bias=False)]
    )
    model.network.set_weights([np.float32([1, -1, 1, 0]).reshape(1, 1, 4, 1)])
    box = bound(model, np.full((1, 1, 1, 1), 0.4, np.float32), 0.2)[1][-1]
    assert (box.lower.numpy().item(), box.upper.numpy().item()) == (0, 1)


@pytest.mark.parametrize("encoding", ["quantized", "one_hot", "thermometer"])
@pytest.mark.parametrize("percentile", [False, True])
@pytest.mark.parametrize(
    "first", [lambda: [L.Conv2D(3, 2, padding="same")], lambda: [L.Flatten(), L.Dense(3)]]
)
def test_first_layer_bounds_are_attained(encoding, percentile, first):
    model = helpers.model(encoding, (1, 2, 2), 7, first, percentile)
    pixels = helpers.images(6, (1, 2, 2))
    box = bound(model, pixels, 0.3)[1][-1]
    for image, lower, upper in zip(pixels, box.lower, box.upper, strict=True):
        outputs = model(helpers.reachable_images(model, image, 0.3)).numpy()
        np.testing.assert_allclose([lower, upper], [outputs.min(0), outputs.max(0)], atol=1e-5)


@pytest.mark.parametrize("encoding", ["quantized", "one_hot", "thermometer"])
def test_a_linear_network_is_decided_exactly(encoding):
    model = helpers.model(encoding, TINY, layers=lambda: [L.Flatten(), L.Dense(3)], seed=1)
    pixels = helpers.images(120, TINY)
    labels = helpers.predicted(model, pixels)
    truth = helpers.truly_robust(model, pixels, labels, 0.1)
    assert 0 < truth.sum() < len(truth)
    np.testing.assert_array_equal(tt.certify(model, pixels, labels, epsilon=0.1), truth)


@pytest.mark.parametrize("seed", range(12))
def test_bounds_hold_for_every_code_of_random_networks(seed):
    encoding = ["quantized", "one_hot", "thermometer"][seed % 3]
    model = helpers.model(
        encoding, TINY, 3 + seed, lambda: [*BODIES[seed % 4](), L.Dense(3)], seed % 2, seed
    )
    helpers.shake(model.network, seed)
    pixels, labels = helpers.images(10, TINY, seed), np.arange(10, dtype=np.int32) % 3
    sets = [helpers.reachable_images(model, image, 0.15) for image in pixels]
    truth = np.array([least_margin(model, *pair) for pair in zip(sets, labels, strict=True)])
    for lower in both_bounds(model, pixels, labels, 0.15):
        assert (lower <= truth + 1e-5).all()


@pytest.mark.parametrize("encoding", list(ENCODERS))
@pytest.mark.parametrize("name", ["cnn-2", "ibp-2", "wrn-10-1"])
def test_bounds_hold_on_the_networks_that_we_ship(encoding, name):
    keras.utils.set_random_seed(0)
    encoder = ENCODERS[encoding](4)
    model = tt.Classifier(encoder, build_network(name, encoder, (5, 4, 2), 3, dropout=0.1))
    helpers.shake(model.network)
    pixels, labels = helpers.images(3, (5, 4, 2)), np.arange(3, dtype=np.int32)
    noise = np.random.default_rng(0).choice(np.float32([-0.02, 0, 0.02]), (200, 5, 4, 2))
    seen = [
        least_margin(model, (x + noise).clip(0, 1), y) for x, y in zip(pixels, labels, strict=True)
    ]
    for lower in both_bounds(model, pixels, labels, 0.02):
        assert (lower <= np.array(seen) + 1e-4).all()


def test_the_second_pass_proves_more_and_only_what_is_true():
    model = helpers.model(shape=TINY, layers=lambda: [*BODIES[1](), L.Dense(3)], seed=2)
    pixels = helpers.images(200, TINY)
    labels = helpers.predicted(model, pixels)
    first, second = (
        tt.certify(model, pixels, labels, epsilon=0.08, tighten=t) for t in (False, True)
    )
    truth = helpers.truly_robust(model, pixels, labels, 0.08)
    assert (first <= second).all() and (second <= truth).all()
    assert 0 < first.sum() < second.sum()
    assert not tt.certify(model, pixels, (labels + 1) % 3, epsilon=0.08).any()


def test_zero_epsilon_proves_a_deep_network():
    encoder = tt.layers.Thermometer(4)
    model = tt.Classifier(encoder, build_network("wrn-10-1", encoder, (4, 4, 1), 3))
    pixels = helpers.images(4)
    assert tt.certify(model, pixels, helpers.predicted(model, pixels), epsilon=0).all()


def test_ties_rounding_and_nan_are_never_proved():
    model = helpers.model(shape=TINY, layers=lambda: [L.Flatten(), L.Dense(1, "relu"), L.Dense(2)])
    pixels, labels = helpers.images(2, TINY), [0, 0]

    def proved(hidden, kernel, bias):
        weights = np.zeros((32, 1)), [hidden], [kernel], bias
        model.network.set_weights([np.float32(weight) for weight in weights])
        return tt.certify(model, pixels, labels, epsilon=0.1).tolist()

    assert proved(1, [0, 0], [1, 0]) == [True, True]
    assert proved(1, [0, 0], [1, 1]) == [False, False]
    assert proved(1e8, [1, 1], [1, 0]) == [False, False]  # 1e8 + 1 rounds to 1e8.
    assert proved(np.nan, [0, 0], [1, 0]) == [False, False]
    assert proved(1, [0, 0], [np.inf, 0]) == [False, False]


@pytest.mark.parametrize(
    "layer",
    [
        lambda: L.LayerNormalization(name="odd"),
        lambda: L.Dense(4, "tanh", name="odd"),
        lambda: L.ReLU(6, name="odd"),
    ],
)
def test_a_layer_with_no_rule_is_named(layer):
    model = helpers.model(layers=lambda: [L.Flatten(), layer(), L.Dense(3)])
    with pytest.raises(UserError, match="No rule for the layer 'odd'"):
        tt.certify(model, helpers.images(1), [0], epsilon=0.1)
