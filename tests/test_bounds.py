import helpers
import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import L

import thermometer_tf as tt
from thermometer_tf.bounds import intervals, linear
from thermometer_tf.graph.maxima import as_relus
from thermometer_tf.graph.reader import lower
from thermometer_tf.layers import ENCODERS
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


def bound(model, pixels, epsilon, rounded=True):
    steps = lower(model.network, model.network.input_shape[1:])
    region = intervals.input_region(model.encoder, tf.constant(pixels), epsilon)
    return steps, intervals.propagate(steps, region, rounded=rounded)


def both_bounds(model, pixels, labels, epsilon):
    """Returns the interval and the linear bound on the margin over the next class."""
    steps, regions = bound(model, pixels, epsilon)
    rivals = (labels + 1) % 3
    loose = intervals.margins(steps, regions, labels).numpy()[np.arange(len(labels)), rivals]
    objective = tf.one_hot(labels, 3) - tf.one_hot(rivals, 3)
    steps = as_relus(steps, model.network.input_shape[1:])
    regions = intervals.propagate(steps, regions[0])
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
    box = bound(model, np.full((1, 1, 1, 1), 0.4, np.float32), 0.2, rounded=False)[1][-1]
    assert (box.lower.numpy().item(), box.upper.numpy().item()) == (0, 1)


@pytest.mark.parametrize("encoding", ["quantized", "one_hot", "thermometer"])
@pytest.mark.parametrize("percentile", [False, True])
@pytest.mark.parametrize(
    "first", [lambda: [L.Conv2D(3, 2, padding="same")], lambda: [L.Flatten(), L.Dense(3)]]
)
def test_first_layer_bounds_are_attained(encoding, percentile, first):
    model = helpers.model(encoding, (1, 2, 2), 7, first, percentile)
    pixels = helpers.images(6, (1, 2, 2))
    box = bound(model, pixels, 0.3, rounded=False)[1][-1]
    for image, low, high in zip(pixels, box.lower, box.upper, strict=True):
        outputs = model(helpers.reachable_images(model, image, 0.3)).numpy()
        np.testing.assert_allclose([low, high], [outputs.min(0), outputs.max(0)], atol=1e-5)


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
    for least in both_bounds(model, pixels, labels, 0.15):
        assert (least <= truth).all()


@pytest.mark.parametrize("name", ["cnn-2", "ibp-2", "wrn-10-1"])
@pytest.mark.parametrize("encoding", list(ENCODERS))
def test_bounds_hug_the_truth_on_the_networks_that_we_ship(encoding, name):
    """One value can change bucket, or all can move a hair, so the true minimum is known."""
    keras.utils.set_random_seed(0)
    encoder, shape = ENCODERS[encoding](4), (5, 4, 2)
    model = tt.Classifier(encoder, build_network(name, encoder, shape, 3, dropout=0.1))
    helpers.shake(model.network)
    for weight in model.weights:  # A narrow, sparse network could ignore its input.
        if weight.name == "kernel":
            weight.assign(keras.initializers.GlorotNormal()(weight.shape))
        elif weight.name == "beta":
            weight.assign_add(np.full(weight.shape, 0.5))
    labels, epsilon = np.arange(6, dtype=np.int32) % 3, 0.02
    pixels = np.random.default_rng(0).choice(np.float32([0.1, 0.4, 0.6, 0.9]), (6, *shape))
    pixels[:, 2, 2, 0] = 0.5
    if encoder.discrete:
        worst = [helpers.reachable_images(model, image, epsilon) for image in pixels]
    else:
        aimed = {"epsilon": epsilon, "targets": (labels + 1) % 3}
        worst = tt.attacks.fgsm(model, pixels, labels, **aimed)[:, None]
    truth = np.array([least_margin(model, *pair) for pair in zip(worst, labels, strict=True)])
    clean = np.array([least_margin(model, x[None], y) for x, y in zip(pixels, labels, strict=True)])
    loose, tight = both_bounds(model, pixels, labels, epsilon)
    assert (loose <= truth).all() and (tight <= truth).all()
    # A bound that lost the ball would be the clean margin. With no ball, only rounding is left.
    assert (truth < clean).any()
    pixels[:, 2, 2, 0] = 0.4
    clean = np.array([least_margin(model, x[None], y) for x, y in zip(pixels, labels, strict=True)])
    gap = clean - both_bounds(model, pixels, labels, 0)[1]
    assert gap.min() > 0 and gap.max() < 0.02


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
    keras.utils.set_random_seed(1)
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


@pytest.mark.parametrize("tighten", [False, True])
def test_rounding_errors_that_share_a_sign(tighten):
    """Equal terms round the same way. Summed in turn, they show a lead that is not there."""
    model = helpers.model("none", (64, 64, 1), layers=lambda: [L.Flatten(), L.Dense(2)])
    grey, leads = np.float32(230 / 255), []
    in_turn = np.cumsum(np.full(4096, grey * np.float32(0.1)), dtype=np.float32)[-1]
    drift = abs(in_turn / (4096 * float(grey) * 0.1) - 1)
    assert drift > 1e-5
    for lead in (drift, -drift, 100 * drift):
        kernel = np.zeros((4096, 2), np.float32)
        kernel[:, 0], kernel[:64, 1] = 0.1, 6.4 * (1 + lead)
        model.network.set_weights([kernel, np.zeros(2)])
        images = np.full((2, 64, 64, 1), grey)
        leads.append(tt.certify(model, images, [0, 1], epsilon=0, tighten=tighten).tolist())
    assert leads == [[False, False], [False, False], [False, True]]


def test_a_mean_that_cancels_in_batch_norm_still_counts():
    layers = [L.Flatten(), L.BatchNormalization(epsilon=0), L.Dense(2, use_bias=False)]
    model = helpers.model("none", (1, 1, 1), layers=lambda: layers)
    pixels = np.full((1, 1, 1, 1), 0.5, np.float32)
    for size, proved in ((1.0, True), (1e8, False)):
        model.network.set_weights([*np.float32([[1], [size], [size], [1]]), np.float32([[1, -1]])])
        assert tt.certify(model, pixels, [0], epsilon=0).item() == proved


def test_an_overflow_that_folding_hides_is_not_proved():
    layers = [L.Flatten(), L.Dense(1), L.BatchNormalization(), L.ReLU(), L.Dense(2)]
    model = helpers.model("none", TINY, layers=lambda: layers)
    weights = [[3e38]] * 4, [0], [0], [1], [0], [1], [[1, 0]], [1, 0]
    model.network.set_weights([np.float32(weight) for weight in weights])
    assert not tt.certify(model, np.ones((1, *TINY)), [0], epsilon=0).any()
