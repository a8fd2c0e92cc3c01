"""Random Keras graphs from every rule, held against Keras itself.

python tests/random_graphs.py FIRST_SEED COUNT
"""

import functools
import sys

import helpers
import keras
import numpy as np
import tensorflow as tf
from helpers import L
from keras import ops

import thermometer_tf as tt
from thermometer_tf.bounds import hidden, intervals, linear
from thermometer_tf.bounds.choices import Choices
from thermometer_tf.bounds.dual import Branches
from thermometer_tf.bounds.lines import Network
from thermometer_tf.bounds.reduction import Reduction
from thermometer_tf.graph import activations, outputs, program
from thermometer_tf.graph.maxima import _Winner, as_relus
from thermometer_tf.graph.ops import Box
from thermometer_tf.graph.reader import freeze, lower
from thermometer_tf.graph.rules import RULES, idle
from thermometer_tf.layers import ENCODERS

FUNCTIONS = list(activations.ELEMENTWISE)
NEEDS = {"Dropout": [0.5], "AlphaDropout": [0.5], "GaussianDropout": [0.5], "GaussianNoise": [1]}
NEEDS |= {"SpatialDropout2D": [0.5], "ReplicaDropout": [0.5], "RandomTranslation": [0.3, 0.3]}
NEEDS |= {f"Random{name}": [0.3] for name in ("Brightness", "ColorDegeneration", "Contrast")}
NEEDS |= {f"Random{name}": [0.3] for name in ("Hue", "Rotation", "Saturation", "Sharpness", "Zoom")}
NEEDS |= {"RandomPosterization": [4]}


class Builder:
    """Each method takes a [B, H, W, C] tensor and returns another."""

    def __init__(self, seed, start):
        self.random, self.pool = np.random.default_rng(seed), [start]

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def constant(self, x):
        shape = self.pick((), x.shape[-1:], x.shape[1:], (1, 1, *x.shape[2:]), (x.shape[2], 1))
        size = self.random.uniform(0.3, 2, shape) * self.random.choice([-1, 1], shape)
        return size.astype(np.float32) if shape else float(size)

    def window(self, x):
        size = tuple(self.random.integers(1, 4, 2).tolist())
        gap = self.pick(1, 1, 2)
        fits = all((k - 1) * gap < side for k, side in zip(size, x.shape[1:3], strict=True))
        return {
            "kernel_size": size,
            "padding": self.pick("same", "valid") if fits else "same",
            "dilation_rate": gap,
            "strides": 1 if gap > 1 else self.pick(1, 2),
            "use_bias": self.pick(True, False),
            "activation": self.pick(None, None, *FUNCTIONS),
        }

    def like(self, x):
        """Returns an earlier tensor, brought to this one's shape."""
        other = self.pick(*self.pool)
        if other.shape[1:3] != x.shape[1:3]:
            other = L.Resizing(*x.shape[1:3], self.pick("nearest", "bilinear"))(other)
        return other if other.shape == x.shape else L.Dense(x.shape[-1])(other)

    def broadcastable(self, x):
        other = self.like(x)
        return self.pick(
            lambda y: y,
            L.GlobalAveragePooling2D(keepdims=True),
            L.GlobalMaxPooling2D(keepdims=True),
            L.Conv2D(1, 1),
        )(other)

    def convolution(self, x):
        groups = self.pick(*(g for g in (1, 1, 2, 3) if x.shape[-1] % g == 0))
        return L.Conv2D(groups * self.pick(1, 2, 3), groups=groups, **self.window(x))(x)

    def depthwise(self, x):
        options = {"depth_multiplier": self.pick(1, 2), **self.window(x)}
        return self.pick(L.DepthwiseConv2D, functools.partial(L.SeparableConv2D, 3))(**options)(x)

    def dense(self, x):
        return L.Dense(self.pick(2, 3, 4), self.pick(None, L.LeakyReLU(0.1), *FUNCTIONS))(x)

    def normalise(self, x):
        mean, variance = (
            self.random.normal(size=x.shape[-1]),
            self.random.uniform(0.2, 2, x.shape[-1]),
        )
        return self.pick(
            L.BatchNormalization(center=self.pick(True, False), scale=self.pick(True, False)),
            L.Normalization(mean=mean, variance=variance, invert=self.pick(True, False)),
            L.Rescaling(self.constant(x), self.constant(x)),
        )(x)

    def activation(self, x):
        slope, cap = self.pick(0.0, 0.3, 1.5), self.pick(None, 0.5, 6.0)
        return self.pick(
            L.ReLU(),
            L.ReLU(cap, slope),
            L.LeakyReLU(slope),
            L.PReLU(shared_axes=self.pick(None, [1, 2])),
            L.ELU(self.pick(1.0, 0.5, 2.0, -1.0)),
            L.Activation(self.pick(*FUNCTIONS)),
        )(x * self.pick(1.0, 4.0))

    def function(self, x):
        return self.pick(
            *(ops.relu, ops.relu6, ops.sigmoid, ops.silu, ops.hard_sigmoid, ops.hard_silu),
            *(ops.leaky_relu, ops.elu, ops.gelu, ops.tanh, keras.activations.relu),
        )(x * self.pick(1.0, 4.0))

    def pooling(self, x):
        size = tuple(self.pick(*range(1, min(side, 3) + 1)) for side in x.shape[1:3])
        kind = self.pick(L.MaxPooling2D, L.AveragePooling2D)
        return kind(size, self.pick(1, 2), self.pick("same", "valid"))(x)

    def move(self, x):
        _, height, width, channels = x.shape
        return self.pick(
            L.Permute(self.random.permutation([1, 2, 3]).tolist()),
            L.Reshape((width, -1, channels)),
            L.Cropping2D(((0, min(height - 1, 1)), (min(width - 1, 1), 0))),
            L.ZeroPadding2D(((1, 0), (0, 2))),
        )(x)

    def resize(self, x):
        method, size = self.pick("nearest", "bilinear"), self.random.integers(2, 7, 2).tolist()
        fit = self.pick("antialias", "crop_to_aspect_ratio", "pad_to_aspect_ratio")
        return self.pick(
            L.UpSampling2D(self.pick(2, (1, 3)), interpolation=method),
            L.Resizing(*size, method, **{fit: True}),
            L.CenterCrop(*size),
        )(x)

    def merge(self, x):
        kind = self.pick(L.Add, L.Average, L.Subtract, L.Multiply, L.Maximum)
        terms = [x, self.pick(self.broadcastable(x), L.GlobalAveragePooling2D()(self.like(x)))]
        terms += [x] if kind is not L.Subtract and self.pick(True, False) else []
        return kind()(terms[:: self.pick(1, -1)])

    def merge_constant(self, x):
        constant = ops.convert_to_tensor(self.random.normal(size=(1, *x.shape[1:])), "float32")
        return self.pick(L.Add, L.Average, L.Subtract, L.Multiply)()([x, constant])

    def arithmetic(self, x):
        other = self.pick(self.constant, self.broadcastable)(x)
        terms = [x, other][:: self.pick(1, -1)]
        return self.pick(ops.add, ops.subtract, ops.multiply)(*terms)

    def divide(self, x):
        return self.pick(ops.divide, ops.true_divide)(-x, self.constant(x))

    def concatenate(self, x):
        axis, terms = self.pick(1, 2, 3, -1), [x, self.like(x)]
        return self.pick(L.Concatenate(axis), functools.partial(ops.concatenate, axis=axis))(terms)

    def shared(self, x):
        layer = L.Conv2D(x.shape[-1], 2, padding="same", activation="relu")
        return layer(layer(x)) - layer(self.like(x))

    def nested(self, x):
        inner = keras.Input(x.shape[1:])
        return self.pick(
            keras.Model(inner, inner + self.activation(inner)),
            keras.Sequential([L.Conv2D(2, 1), L.BatchNormalization(), L.ReLU()]),
            L.Pipeline([L.Rescaling(-1.0), L.RandomFlip()]),
        )(x)

    def idle(self, x):
        kind = self.pick(*(kind for kind, rule in RULES.items() if rule is idle))
        needs = (x.shape[1:3]) if kind is L.RandomCrop else NEEDS.get(kind.__name__, [])
        return kind(*needs)(L.Dense(3)(x))

    def head(self, x):
        x = self.pick(L.Flatten(), L.Flatten(), L.GlobalAveragePooling2D(), L.GlobalMaxPooling2D())(
            x
        )
        if self.pick(True, False, False):
            return L.Dense(1, self.pick(None, "sigmoid"))(x)
        ends = L.Softmax(), ops.softmax, L.Activation("log_softmax"), ops.sigmoid, ops.tanh
        return self.pick(*ends, *[L.Identity()] * 4)(L.Dense(3)(x))

    def graph(self):
        moves = [self.convolution, self.depthwise, self.dense, self.normalise, self.activation]
        moves += [self.activation, self.function, self.pooling, self.move, self.resize, self.merge]
        moves += [self.merge, self.merge_constant, self.arithmetic, self.divide, self.concatenate]
        moves += [self.shared, self.nested, self.idle]
        for _ in range(self.pick(1, 2, 3, 5)):
            self.pool.append(self.pick(*moves)(self.pool[-1]))
        return keras.Model(self.pool[0], self.head(self.pool[-1]))


def build(seed):
    keras.utils.set_random_seed(seed)
    random = np.random.default_rng([seed, 1])
    shape = tuple(random.integers([2, 2, 1], [5, 5, 3]).tolist())
    kind = random.choice([*ENCODERS, "none", "unscaled"])
    scale = [(0, 1), (0, 255), (-1, 1)][random.integers(3)]
    encoder = None if kind == "unscaled" else ENCODERS[kind](4, value_range=scale)
    code = shape if encoder is None else encoder.compute_output_shape(shape)
    network = Builder(seed, keras.Input(code)).graph()
    for weight in network.weights:
        if "kernel" not in weight.name:
            noise = random.normal(0, 0.5, weight.shape)
            weight.assign(np.exp(noise) if "variance" in weight.name else noise)
    return tt.Classifier(encoder, network, value_range=scale), shape


def assert_inside(values, regions):
    for value, region in zip(values, regions, strict=True):
        lowest, highest = map(np.asarray, region.box())
        value = np.reshape(value, (-1, *lowest.shape))
        assert (lowest <= value).all() and (value <= highest).all()


def as_keras_does(op, *inputs):
    """A maximum does not round, as a + relu(b - a) would."""
    return tf.maximum(inputs[0], inputs[2]) if isinstance(op, _Winner) else op(*inputs)


def check(seed):
    """No bound gets a tolerance: each must cover Keras's own rounding."""
    model, shape = build(seed)
    random = np.random.default_rng([seed, 2])
    epsilon = random.choice([0, 1e-4, 0.01, 0.15, 0.4])
    centres = helpers.images(2, shape, seed)
    moves = random.uniform(-1, 1, (128, *centres.shape))
    moves[:96] = np.sign(moves[:96])
    points = np.float32(centres + epsilon * moves).clip(0, 1).reshape(-1, *shape)
    images = model.encoder.from_unit(points)
    returned, code = model(images, training=False), model.encoder(images)
    whole = lower(model.network, code.shape[1:])
    tolerance = {
        "rtol": 1e-4,
        "atol": 1e-4 * (1 + max(np.abs(v).max() for v in program.run(whole, code))),
    }
    np.testing.assert_allclose(program.call(whole, code), returned, **tolerance)

    steps, _ = outputs.to_prove(whole)
    start = intervals.input_region(model.encoder, tf.constant(centres), epsilon)
    regions = intervals.propagate(steps, start)
    scores = np.asarray(returned if steps is whole else outputs.read(returned).logits)
    if getattr(whole[-1].op, "function", None) is keras.activations.log_softmax:
        scores = program.call(steps, code).numpy()
    assert_inside([*program.run(steps, code), scores], [*regions, regions[-1]])

    scores = scores.astype(np.float64).reshape(128, 2, -1)
    least = (scores[:, [0, 1], [0, 1], None] - scores).min(axis=0)
    assert (intervals.margins(steps, regions, tf.constant([0, 1])).numpy() <= least).all()
    network = Network(as_relus(steps, code.shape[1:]), code.shape[1:])
    values = program.run(network.program, code, as_keras_does)
    np.testing.assert_allclose(values[-1], program.call(steps, code), **tolerance)
    objective = np.float32(np.eye(2, scores.shape[2]) - np.eye(2, scores.shape[2])[::-1])
    regions = [start]
    for _ in range(2):
        regions, rough = hidden.tightened(network, regions, objective[:, None], np.full(2, 2**20))
        assert_inside(values, regions)
    tuned = linear.tightened(network.program, regions, tf.constant(objective), tf.constant(2))
    for bound in (rough[:, 0], tuned.numpy()):
        assert np.isfinite(bound).all() and (bound <= least[[0, 1], [1, 0]]).all()

    known = [Box(*(end[:1] for end in region.box())) for region in regions]
    reduced = Reduction(network, Choices(model.encoder, centres[0], epsilon), known, 2, np.inf)
    goals, whole = reduced.outputs(objective[:1]), Branches.whole(reduced.solver.units, 1)
    (bound,) = reduced.solver(goals, np.arange(1), whole, 3, 0.5).bound
    assert -np.inf < bound <= least[0, 1]
    assert_inside([value[::2] for value in values], reduced.regions)

    with tf.GradientTape() as tape:  # What an attack needs, in its fastest type.
        tape.watch(code)
        logits = freeze(model.network, code.shape[1:], tf.bfloat16)(code)
    assert tape.gradient(logits, code).shape == code.shape


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    failed = []
    for seed in range(first, first + count):
        try:
            check(seed)
        except Exception as error:
            failed.append(seed)
            print(seed, type(error).__name__, " ".join(str(error).split())[:300], flush=True)
    print(f"{count} graphs, {len(failed)} failed")
    sys.exit(bool(failed))
