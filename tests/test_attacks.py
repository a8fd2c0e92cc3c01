import functools
import pydoc

import helpers
import numpy as np
import pytest
import tensorflow as tf
from helpers import L

import thermometer_tf as tt
from thermometer_tf.attacks import catalog, losses
from thermometer_tf.attacks.batch import AttackBatch
from thermometer_tf.attacks.logit_ascent import lspga
from thermometer_tf.attacks.trace import trace
from thermometer_tf.errors import UserError
from thermometer_tf.layers import ENCODERS
from thermometer_tf.settings import names

SHAPE, EPSILON = (3, 4, 2), 0.2
CASES = [
    (name, encoding)
    for encoding in (*ENCODERS, "percentile")
    for name in names.ATTACKS
    if encoding != "none" or not catalog.function(name).attack.needs_buckets
]


@functools.cache
def victim(encoding):
    def layers():
        return [
            L.Conv2D(6, 2),
            L.BatchNormalization(),
            L.ReLU(),
            L.Dropout(0.5),
            L.Flatten(),
            L.Dense(3),
        ]

    percentile = encoding == "percentile"
    return helpers.model("thermometer" if percentile else encoding, SHAPE, 16, layers, percentile)


def linear(encoding, **options):
    return helpers.model(encoding, (2, 2, 1), layers=lambda: [L.Flatten(), L.Dense(2)], **options)


def margin(model, pixels, labels):
    return losses.margin(model(pixels), tf.cast(labels, tf.int32)).numpy()


@pytest.mark.parametrize(("name", "encoding"), CASES)
def test_contract(name, encoding):
    model, pixels = victim(encoding), helpers.images(24, SHAPE)
    labels, before = helpers.predicted(model, pixels), [v.numpy() for v in model.variables]
    attack = functools.partial(
        tt.attacks.run, name, model, pixels, labels, epsilon=EPSILON, steps=12
    )
    found = attack(seed=3)
    assert (found.dtype, found.shape) == (np.float32, pixels.shape)
    assert np.abs(found.astype(np.float64) - pixels).max() <= EPSILON
    assert found.min() >= 0 and found.max() <= 1
    np.testing.assert_array_equal(attack(seed=3), found)
    assert name == "fgsm" or (attack(seed=4) != found).any()
    for variable, value in zip(model.variables, before, strict=True):
        np.testing.assert_array_equal(variable.numpy(), value)
    if name != "lspga_paper":
        assert margin(model, found, labels).mean() > margin(model, pixels, labels).mean()


@pytest.mark.parametrize("encoding", ["quantized", "one_hot", "thermometer"])
@pytest.mark.parametrize("name", ["fgsm", "dga", "lspga", "bucket", "square"])
def test_the_returned_image_encodes_to_a_linear_models_worst_code(name, encoding):
    model, pixels = linear(encoding, percentile=True), helpers.images(8, (2, 2, 1))
    labels = np.arange(8) % 2  # True labels, which the model often gets wrong.
    found = tt.attacks.run(name, model, pixels, labels, epsilon=0.25)
    sets = [helpers.reachable_images(model, image, 0.25) for image in pixels]
    worst = [margin(model, s, np.full(len(s), y)).max() for s, y in zip(sets, labels, strict=True)]
    np.testing.assert_allclose(margin(model, found, labels), worst, atol=1e-5)


@pytest.mark.parametrize("name", ["fgsm", "pgd", "bpda", "apgd"])
def test_pixel_attacks_solve_a_linear_model(name):
    model, pixels = linear("none"), helpers.images(8, (2, 2, 1))
    kernel = model.network.layers[-1].kernel.numpy()
    worst = np.clip(pixels + 0.1 * np.sign(kernel[:, 1] - kernel[:, 0]).reshape(2, 2, 1), 0, 1)
    found = tt.attacks.run(name, model, pixels, np.zeros(8), epsilon=0.1)
    np.testing.assert_allclose(found, worst, atol=1e-6)


@pytest.mark.parametrize("use_sign", [True, False])
def test_lspga_matches_a_literal_algorithm_3(use_sign):
    """Dense logits, `tf.cumsum` and autodiff, with delta multiplying 1 / T."""
    model, pixels, seed = helpers.model(levels=4), helpers.images(16), tf.constant([1, 2])
    labels = tf.constant(np.arange(16) % 3, tf.int32)
    low, high = (model.encoder.bucket(tf.constant(pixels + e)) for e in (-0.3, 0.3))
    mask = tf.where((low <= tf.range(4)) & (tf.range(4) <= high), 0.0, -1e30)
    logits = tf.reshape(
        tf.transpose(tf.random.stateless_normal([4, pixels.size], seed)), mask.shape
    )
    size = 0.3 if use_sign else 5.0
    for step in range(4):
        with tf.GradientTape() as tape:
            tape.watch(logits)
            code = tf.cumsum(tf.nn.softmax(logits * 1.2**step + mask), axis=-1)
            loss = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model.network(code))
        gradient = tape.gradient(loss, logits)
        logits += size * (tf.sign(gradient) if use_sign else gradient)
    batch = AttackBatch(model, tf.constant(pixels), labels, 0.3)
    found = lspga.attack.run(
        batch, 4, seed, keep_best=False, step_size=size, anneal=1.2, use_sign=use_sign
    )
    assert np.mean(model.encoder.bucket(found)[..., 0] == np.argmax(logits + mask, axis=-1)) > 0.99


def test_the_printed_step_stays_put_and_the_default_keeps_moving():
    model, pixels = victim("thermometer"), helpers.images(16, SHAPE)
    labels = helpers.predicted(model, pixels).astype(np.int32)
    printed, working = (
        trace(n, model, pixels, labels, epsilon=EPSILON, steps=40) for n in ("lspga_paper", "lspga")
    )
    assert printed["moved"][1:].max() < 0.02
    assert working["loss"][-1] > 2 * printed["loss"][-1]
    assert working["moved"][30:].sum() > 0


def test_restarts_keep_each_images_worst():
    model, pixels = victim("one_hot"), helpers.images(32, SHAPE)
    labels = helpers.predicted(model, pixels)
    once, often = (
        margin(
            model,
            tt.attacks.lspga(model, pixels, labels, epsilon=0.05, steps=1, restarts=n),
            labels,
        )
        > 0
        for n in (1, 8)
    )
    assert (often >= once).all() and often.sum() > once.sum()


def test_a_confident_model_still_has_a_gradient():
    model, pixels = linear("none"), helpers.images(8, (2, 2, 1))
    model.network.layers[-1].kernel.assign(model.network.layers[-1].kernel * 1e5)
    found = tt.attacks.fgsm(model, pixels, helpers.predicted(model, pixels), epsilon=0.1)
    assert (found != pixels).any(axis=(1, 2, 3)).all()


def test_uint8_images_and_zero_epsilon():
    model, grey = victim("thermometer"), np.rint(helpers.images(4, SHAPE) * 255).astype(np.uint8)
    found = tt.attacks.lspga(model, grey, [0, 1, 2, 0], epsilon=0, steps=2)
    np.testing.assert_allclose(found, grey / 255, atol=1e-7)


@pytest.mark.parametrize("entry", [tt.attacks.lspga, tt.certify, tt.evaluate])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": np.full((2, *SHAPE), 255.0)}, r"lie in \[0, 1\]"),
        ({"images": np.full((2, *SHAPE), np.nan)}, "NaN"),
        ({"images": np.zeros((2, 5, 5, 2))}, "takes images of shape"),
        ({"labels": [0, 3]}, "from 0 to 2"),
        ({"labels": [0]}, "need 2 labels"),
        ({"epsilon": 8}, "8/255"),
    ],
)
def test_bad_input(entry, change, message):
    arguments = {"images": np.zeros((2, *SHAPE)), "labels": [0, 1], "epsilon": 0.1, **change}
    with pytest.raises(UserError, match=message):
        entry(victim("thermometer"), **arguments)


def test_code_attacks_need_buckets():
    with pytest.raises(UserError, match="needs an encoding with buckets"):
        tt.attacks.dga(victim("none"), np.zeros((1, *SHAPE)), [0], epsilon=0.1)


def test_help_lists_the_options():
    text = pydoc.plain(pydoc.render_doc(tt.attacks.lspga))
    assert "lspga(model" in text and "steps: int | None = 40" in text
    assert all(f"{option}: " in text.partition("Args:")[2] for option in ("anneal", "restarts"))
    with pytest.raises(TypeError, match="step_sise"):
        tt.attacks.lspga(None, None, None, epsilon=0.1, step_sise=1)


@pytest.mark.parametrize("name", names.ATTACKS)
def test_in_a_users_graph(name):
    model, grey = victim("thermometer"), np.uint8(255 * helpers.images(24, SHAPE))
    labels = helpers.predicted(model, grey)
    specs = [(None, *SHAPE), "uint8"], [(None, 3), "float32"], [(), "float32"], [(), "int64"]

    @tf.function(input_signature=[tf.TensorSpec(*spec) for spec in specs])
    def attack(images, labels, epsilon, seed):
        return tt.attacks.run(name, model, images, labels, epsilon=epsilon, seed=seed, steps=12)

    first, again, other = (attack(grey, np.eye(3)[labels], 0.2, seed).numpy() for seed in (1, 1, 2))
    assert (first == again).all() and (name == "fgsm" or (first != other).any())
    assert 0.15 < np.abs(first - grey / 255).max() <= 0.2
    if name != "lspga_paper":
        assert margin(model, first, labels).mean() > margin(model, grey, labels).mean()
    with pytest.raises(tf.errors.InvalidArgumentError, match="8/255"):
        attack(grey, np.eye(3)[labels], 8.0, 1)


@pytest.mark.parametrize("wrap", [lambda function: function, tf.function])
def test_a_users_loss(wrap):
    model, pixels = linear("none"), helpers.images(8, (2, 2, 1))
    kernel = model.network.layers[-1].kernel.numpy()
    attack = functools.partial(tt.attacks.fgsm, model, epsilon=0.1)
    found = wrap(lambda x: attack(x, np.zeros(8), loss=lambda logits, _: logits[:, 0]))(pixels)
    expected = np.clip(pixels + 0.1 * np.sign(kernel[:, 0]).reshape(2, 2, 1), 0, 1)
    np.testing.assert_allclose(found, expected, atol=1e-6)
    with pytest.raises(UserError, match="one value an image"):
        attack(pixels, np.zeros(8), loss=lambda logits, _: tf.reduce_sum(logits))


@pytest.mark.parametrize(("name", "encoding"), [("smooth", "none"), ("bucket", "quantized")])
def test_a_rounded_corner_finds_a_relu_that_is_off(name, encoding):
    """The wrong class needs nearly all 16 pixels at their brightest, and has no gradient before."""
    layers = [helpers.L.Flatten(), helpers.L.Dense(1, "relu"), helpers.L.Dense(2)]
    model = helpers.model(encoding, (4, 4, 1), 16, lambda: layers)
    model.network.set_weights(
        [np.ones((16, 1)), np.array([-10.4]), np.array([[0, 9]]), np.array([1, 0])]
    )
    pixels, labels = np.full((3, 4, 4, 1), 0.5, np.float32), np.zeros(3, int)
    for softness, answer in ((0, 0), (0.4, 1)):
        found = getattr(tt.attacks, name)(model, pixels, labels, epsilon=0.2, softness=softness)
        assert (helpers.predicted(model, found) == answer).all()
