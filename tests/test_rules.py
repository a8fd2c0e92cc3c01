"""Each rule against Keras."""

import helpers
import numpy as np
import pytest
import random_graphs
import tensorflow as tf
from helpers import L

from thermometer_tf.graph import activations, affine, ops, stencil
from thermometer_tf.graph.rules import RULES, idle
from thermometer_tf.graph.walk import every_layer

SEEDS = [*range(102), 134, 151]  # The last two reach the rules that the others miss.
CURVES = [
    *(op for op in activations.ELEMENTWISE.values() if isinstance(op, ops.Curve)),
    *(activations.gelu(approximate=True), activations.elu(-2.0), activations.relu(1.5, 0.7)),
    activations.prelu(tf.constant(-3.0)),
]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph(seed):
    random_graphs.check(seed)


def test_the_graphs_draw_on_every_rule():
    models = [random_graphs.build(seed)[0] for seed in SEEDS]
    parts = [part for model in models for part in every_layer(model)]
    parts += [op for part in parts for op in getattr(part, "operations", [])]
    assert {kind for kind, rule in RULES.items() if rule is not idle} <= set(map(type, parts))


def test_idle_layers_do_nothing():
    pixels = helpers.images(3, (6, 6, 3))
    for kind in (kind for kind, rule in RULES.items() if rule is idle):
        needs = (4, 4) if kind is L.RandomCrop else random_graphs.NEEDS.get(kind.__name__, [])
        np.testing.assert_array_equal(kind(*needs)(pixels, training=False), pixels, kind.__name__)


@pytest.mark.parametrize(
    "sabotage",
    [
        lambda patch: patch.setitem(RULES, L.Subtract, RULES[L.Add]),
        lambda patch: patch.setattr(ops.Curve, "_points", lambda self, box: list(box)),
        lambda patch: patch.setattr(ops.Product, "interval", ops.Op.interval),
        lambda patch: patch.setattr(stencil.Sums, "charge", lambda *_: 0.0),
        lambda patch: patch.setattr(affine, "relative_error", lambda count: 0.0),
    ],
)
def test_a_broken_rule_is_found(sabotage, monkeypatch):
    sabotage(monkeypatch)
    with pytest.raises(AssertionError):
        for seed in SEEDS:
            random_graphs.check(seed)


@pytest.mark.parametrize("curve", CURVES)
def test_a_curve_is_as_it_is_stated(curve):
    x = np.float32(np.concatenate([np.linspace(-12, 12, 24001), [-1e4, -90, -30, 30, 90, 1e4]]))
    true = curve(tf.constant(x, tf.float64)).numpy()
    for compute in (curve, tf.function(curve), tf.function(curve, jit_compile=True)):
        error = np.abs(compute(tf.constant(x)).numpy() - true)
        assert np.all(error <= np.asarray(curve.error) * (1 + np.abs(x)) / 2)

    random = np.random.default_rng(0)
    lower = np.float32(random.uniform(-8, 6, 500))
    box = ops.Box(
        tf.constant(lower), tf.constant(lower + np.float32(10 ** random.uniform(-2, 1, 500)))
    )
    points = tf.linspace(*box, 200)
    values, (least, most), noise = curve(points), curve.bound(box), curve.noise(box)
    assert np.all((least <= values) & (values <= most))
    for sign in (1.0, -1.0):
        (slope,), offset = curve.relax(box)(tf.fill([500], sign), None)
        assert np.all(sign * values >= slope * points + offset - noise)


def test_grouped_and_dilated_convolutions_without_onednn():
    script = """
import helpers, numpy as np, thermometer_tf as tt
from helpers import L
body = lambda: [
    L.Conv2D(4, 2, groups=2, dilation_rate=2, padding="same"),
    L.DepthwiseConv2D(2, dilation_rate=2),
    L.SeparableConv2D(3, 2, activation="relu"), L.Flatten(), L.Dense(3),
]
model, pixels = helpers.model(shape=(5, 5, 1), layers=body), helpers.images(20, (5, 5, 1))
report = tt.evaluate(model, pixels, helpers.predicted(model, pixels), epsilon=0.02, budget="quick")
assert 0 < report.certified_accuracy <= report.robust_accuracy < 1, report
"""
    status, output = helpers.finish(helpers.start("-c", script, env={"TF_ENABLE_ONEDNN_OPTS": "0"}))
    assert status == 0, output
