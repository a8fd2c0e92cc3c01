"""A figure is about the function that the user calls, as it is now, on its stated scale."""

import functools

import helpers
import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import L
from tensorflow.core.protobuf import saved_model_pb2

import thermometer_tf as tt
from thermometer_tf.errors import UserError
from thermometer_tf.evaluation import certify, ensemble
from thermometer_tf.graph import reader, rules
from thermometer_tf.graph.precision import full_precision
from thermometer_tf.graph.split import as_classifier
from thermometer_tf.layers import Thermometer
from thermometer_tf.training.preparation import prepare
from thermometer_tf.training.trainer import Trainer

SHAPE = (4, 4, 1)
PIXELS = helpers.images(24)
GREY = np.uint8(np.rint(PIXELS * 255))


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    keras.utils.set_random_seed(0)
    monkeypatch.setattr(ensemble, "plan", lambda *_: [ensemble.Pass("bpda", "bpda", 10)])
    monkeypatch.setattr(rules, "RULES", table := dict(rules.RULES))
    monkeypatch.setattr(reader, "RULES", table)


def functional(body, shape=SHAPE, classes=3, dtype=None, **last):
    x = keras.Input(shape, dtype=dtype)
    return keras.Model(x, L.Dense(classes, **last)(L.Flatten()(body(x))))


def sequential(*first, shape=SHAPE):
    return keras.Sequential([keras.Input(shape), *first, L.Flatten(), L.Dense(3)])


def classes(model, images=PIXELS):
    return np.argmax(model(images, training=False), axis=1)


def evaluate(model, images=PIXELS, labels=None, epsilon=1e-4, **options):
    labels = classes(model, images) if labels is None else labels
    return tt.evaluate(model, images, labels, epsilon=epsilon, diagnostics=False, **options)


def served(model, **options):
    tt.export_model(model, "out", overwrite=True, **options)
    loaded = tf.saved_model.load("out")
    return {name: functools.partial(call_keeping, loaded, name) for name in loaded.signatures}


def call_keeping(loaded, name, **inputs):
    return {key: value.numpy() for key, value in loaded.signatures[name](**inputs).items()}


def negated(kind):
    def call(self, inputs, training=None):
        return -kind.call(self, inputs)

    return type(f"Own{kind.__name__}", (kind,), {"call": call})


class OwnFunctional(keras.Model):
    def __init__(self):
        inner = sequential()
        super().__init__(inner.inputs[0], inner.outputs[0])

    def call(self, inputs, training=None):
        return -super().call(inputs)


class OwnBuckets(Thermometer):
    def bucket(self, pixels):
        return super().bucket(1 - pixels)


class Block(L.Layer):
    def build(self, shape):
        self.inner = L.Dense(shape[-1])
        self.inner.build(shape)

    def call(self, x):
        return 2 * x - tf.square(self.inner(x))


def patched():
    model = sequential(layer := L.ReLU(name="odd"))
    layer.call = lambda x: -x
    return model


def codes():
    return sequential(shape=(4, 4, 4))


UNREADABLE = {
    "OwnClassifier": lambda: negated(tt.Classifier)(Thermometer(4), codes()),
    "OwnThermometer": lambda: sequential(negated(Thermometer)(4)),
    "OwnFunctional": OwnFunctional,
    "OwnSequential": lambda: negated(keras.Sequential)([Thermometer(4), codes()]),
    "OwnBuckets": lambda: sequential(OwnBuckets(4)),
    "'odd' .ReLU": patched,
    "Input of float16": lambda: functional(L.Identity(), dtype="float16"),
    "LayerNormalization": lambda: sequential(L.LayerNormalization([1, 2])),
    "mish activation": lambda: sequential(L.Dense(2, "mish")),
    "threshold": lambda: sequential(L.ReLU(threshold=0.5)),
    "bicubic": lambda: sequential(L.Resizing(5, 5, "bicubic")),
    "in float64": lambda: sequential(L.Dense(2, dtype="float64")),
    "after a softmax": lambda: sequential(L.Flatten(), L.Dense(5, "softmax")),
}


@pytest.mark.parametrize("cause", UNREADABLE)
def test_what_has_no_rule_is_named_and_still_attacked(cause):
    model = UNREADABLE[cause]()
    labels = classes(model)
    with pytest.raises(UserError, match=f"No rule for the layer.*{cause}"):
        tt.certify(model, PIXELS, labels, epsilon=1e-4)
    report = evaluate(model, epsilon=0.4)
    assert (report.clean_accuracy, report.certified_accuracy) == (1, None)
    assert report.robust_accuracy < 1


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (lambda x: L.Dropout(0.5)(x, training=True), "training=True"),
        (lambda x: L.RandomFlip()(x, training=None), "training=None"),
        (lambda x: x + L.GlobalAveragePooling2D()(x), "across the batch"),
        (lambda x: x * np.ones((24, 1, 1, 1), "float32"), "differs along the batch"),
        (lambda x: L.Concatenate(0)([x, x]), "along the batch"),
        (lambda x: x / (x + 1), "by a value"),
    ],
)
def test_forms_that_mix_images_or_are_random_are_refused(body, cause):
    with pytest.raises(UserError, match=cause):
        reader.lower(functional(body), SHAPE)


def test_subclasses_that_keep_their_call_are_proved():
    class Gray(tt.layers.BucketEncoder):
        depth = 2

        def codebook(self):
            return tf.constant([[[0.0, 0], [0, 1], [1, 1], [1, 0]]])

    model = type("Mine", (tt.Classifier,), {})(Gray(4), sequential(shape=(4, 4, 2)))
    assert as_classifier(model) is model and evaluate(model).certified_accuracy == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: functional(Thermometer(4)),
        lambda: functional(lambda x: Thermometer(4)(L.RandomFlip()(x))),
        lambda: sequential(L.RandomRotation(0.3), Thermometer(4)),
        lambda: keras.Sequential([Thermometer(4), L.Flatten(), L.Dense(3)]),
        lambda: tt.Classifier(None, sequential(Thermometer(4))),
        lambda: keras.Sequential([tt.Classifier(Thermometer(4), codes()), L.Softmax()]),
    ],
)
def test_a_leading_encoder_is_split_off(make):
    model = make()
    assert not tt.certify(model, PIXELS, np.full(24, 1), epsilon=0.5).any()
    assert as_classifier(model).encoder.discrete
    assert tt.certify(model, PIXELS, classes(model), epsilon=1e-4).all()


def test_an_encoder_that_is_bypassed_is_not_split_off():
    model = functional(lambda x: L.Concatenate()([Thermometer(4)(x), x]))
    assert not as_classifier(model).encoder.discrete
    assert "no attack on buckets" in evaluate(model).notes[1]


def test_a_network_on_images_with_no_channel_axis():
    model = sequential(shape=(4, 4))
    assert evaluate(model, PIXELS[..., 0]).certified_accuracy == 1


def test_a_users_rule_is_used_and_checked():
    square = tt.Curve(tf.square, knots=(0.0,), curvature=2.0)
    model = sequential(Block())
    assert "certify" not in served(model, epsilon=0.1)
    tt.register_rule(Block, lambda layer, x: 2 * x - x.then(layer.inner).then(square))
    right = evaluate(model, epsilon=0.05)
    assert 0 < right.certified_accuracy <= right.robust_accuracy < 1

    tt.register_rule(Block, lambda layer, x: -2 * x)
    with pytest.raises(UserError, match="differ from those of its layers' rules"):
        tt.certify(model, PIXELS, classes(model), epsilon=0)
    with pytest.raises(UserError, match="differ"):
        tt.export_model(model, "wrong", epsilon=0.1)
    wrong = evaluate(model, epsilon=0.05)
    assert wrong.certified_accuracy is None
    assert (
        wrong.robust_accuracy == list(right.attacks.values())[-2]["accuracy"]
    )  # Before branching.


def lora(model):
    model.layers[-1].enable_lora(2)
    model.layers[-1].lora_kernel_b.assign(np.float32([[9, 0, -9], [0, 9, 0]]))


def load_other_weights(model):
    other = sequential(L.Normalization(), L.Rescaling(1.0), L.Flatten(), L.Dense(3))
    other.layers[0].adapt(PIXELS + 3)
    other.save_weights("other.weights.h5")
    model.load_weights("other.weights.h5")


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.layers[0].adapt(PIXELS + 3),
        load_other_weights,
        lambda model: model.add(L.Rescaling(-1.0)),
        lambda model: model.pop(),
        lora,
        lambda model: setattr(model.layers[1], "scale", -1.0),
    ],
)
def test_the_model_is_scored_as_it_is_now(change):
    model = sequential(L.Normalization(), L.Rescaling(1.0), L.Flatten(), L.Dense(3))
    before = classes(model)
    assert tt.certify(model, PIXELS, before, epsilon=1e-5).all()
    tt.attacks.fgsm(model, PIXELS, before, epsilon=0.1)
    change(model)
    assert (classes(model) != before).any()
    proved = tt.certify(model, PIXELS, before, epsilon=1e-5)
    assert not proved[classes(model) != before].any()
    np.testing.assert_array_equal(
        tt.attacks.fgsm(model, PIXELS, before, epsilon=0.1),
        tt.attacks.fgsm(keras.Sequential([model]), PIXELS, before, epsilon=0.1),
    )


def test_a_model_that_was_quantized_since_is_refused():
    model = sequential()
    tt.certify(model, PIXELS, classes(model), epsilon=0)
    model.quantize("int8")
    with pytest.raises(UserError, match="quantized to int8"):
        tt.certify(model, PIXELS, classes(model), epsilon=0)


def test_an_unchanged_model_is_not_traced_again(monkeypatch):
    model, reads = sequential(L.RandomFlip(), Thermometer(4), L.Dense(2, dtype="mixed_float16")), []
    tt.certify(model, PIXELS, classes(model), epsilon=0.1)
    tt.attacks.fgsm(model, PIXELS, classes(model), epsilon=0.1)
    monkeypatch.setattr(reader, "_read", lambda *arguments: reads.append(arguments))
    model.layers[-1].bias.assign([0.1, 0, 0])
    first = certify._certifier(model)
    tt.certify(model, PIXELS, classes(model), epsilon=0.09, tighten=False)
    tt.attacks.fgsm(model, PIXELS, classes(model), epsilon=0.09)
    assert not reads and certify._certifier(model) is first


@pytest.mark.parametrize("value_range", [(0, 255), (-1, 1)])
def test_a_stated_range(value_range):
    (low, high), plain = value_range, sequential()
    network = keras.Sequential(
        [keras.Input(SHAPE), L.Rescaling(1 / (high - low), -low / (high - low)), plain]
    )
    model, floats = (
        tt.Classifier(None, network, value_range=value_range),
        low + PIXELS * (high - low),
    )
    expected = evaluate(plain, epsilon=0.03)
    assert 0 < expected.certified_accuracy < 1
    model.save("model.keras")
    for images in (GREY, floats):
        assert evaluate(keras.saving.load_model("model.keras"), images, epsilon=0.03) == expected
    found = tt.attacks.fgsm(model, GREY, classes(plain), epsilon=0.03)
    assert np.abs(found - floats).max() == pytest.approx(0.03 * (high - low), rel=1e-4)
    serve = served(model, epsilon=0.03)
    np.testing.assert_allclose(
        serve["serving_uint8"](images=GREY)["logits"], plain(PIXELS), atol=1e-5
    )
    assert serve["certify"](images=floats)["proved"].mean() == expected.certified_accuracy


def test_a_bare_model_has_no_scale():
    model = sequential(L.Rescaling(1 / 255))
    for images in (GREY, np.float32(GREY)):
        with pytest.raises(UserError, match=r"Classifier\(None, model, value_range=\(0, 255\)\)"):
            tt.certify(model, images, np.zeros(24), epsilon=0.1)
    assert set(served(model)) == {"serving_default", "class_names"}
    with pytest.raises(UserError, match="but the encoder takes"):
        tt.Classifier(Thermometer(4), codes(), value_range=(0, 255))


@pytest.mark.parametrize("ending", [None, "sigmoid"])
def test_a_single_output(ending):
    model = functional(L.Identity(), classes=1, activation=ending)
    kernel = model.layers[-1].kernel.numpy()
    logit = PIXELS.reshape(24, -1) @ kernel[:, 0]
    model.layers[-1].bias.assign([-np.median(logit)])
    logit -= np.median(logit)
    report = evaluate(model, labels=logit > 0, epsilon=0.02)
    assert report.clean_accuracy == 1 > report.robust_accuracy == report.certified_accuracy > 0
    answer = served(model, epsilon=0.02)["certify"](images=PIXELS)
    assert answer["proved"].mean() == report.certified_accuracy
    np.testing.assert_array_equal(answer["classes"], logit > 0)
    np.testing.assert_allclose(answer["probabilities"][:, 1], tf.sigmoid(logit), atol=1e-6)


@pytest.mark.parametrize("ending", ["softmax", "sigmoid"])
def test_final_probabilities(ending):
    model = functional(L.Identity(), activation=ending)
    answer = served(model, epsilon=1e-4)["certify"](images=PIXELS)
    np.testing.assert_allclose(answer["probabilities"], model(PIXELS), atol=1e-6)
    assert answer["proved"].all()
    # Class 1 has the greater logit, but the outputs tie, and then class 0 comes first.
    bias = {"softmax": [0, 1e-9, -1], "sigmoid": [30, 40, -1]}[ending]
    model.set_weights([np.zeros((16, 3)), np.float32(bias)])
    assert not classes(model).any()
    assert not tt.certify(model, PIXELS, np.ones(24), epsilon=0).any()
    assert evaluate(model, labels=np.ones(24)).clean_accuracy == 0


def test_augmentation_is_off_everywhere():
    plain = sequential()
    model = tt.Classifier(
        None, keras.Sequential([keras.Input(SHAPE), L.RandomRotation(0.5), plain])
    )
    np.testing.assert_array_equal(model(PIXELS), plain(PIXELS))
    assert evaluate(model).certified_accuracy == 1
    logits = served(model)["serving_default"](images=PIXELS)["logits"]
    np.testing.assert_allclose(logits, plain(PIXELS), atol=1e-6)


def test_a_subclassed_network_exports():
    class Own(keras.Model):
        def call(self, images):
            return (tf.nn.softmax(images[:, 0, :, 0]) + tf.nn.softmax(images[:, 1, :, 0])) / 2

    model = Own()
    expected = model(PIXELS)
    answer = served(model)["serving_default"](images=PIXELS)
    np.testing.assert_allclose(answer["probabilities"], expected, atol=1e-6)


def test_mixed_precision_is_scored_as_its_float32_copy():
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        mixed = keras.Sequential([L.Flatten(), L.Dense(8, "relu"), L.Dense(3)])
        mixed.build((None, *SHAPE))
    finally:
        keras.config.set_dtype_policy("float32")
    copy = sequential(L.Flatten(), L.Dense(8, "relu"))
    copy.set_weights(mixed.get_weights())
    with full_precision(mixed):
        np.testing.assert_array_equal(mixed(PIXELS), copy(PIXELS))
        assert not tf.config.experimental.tensor_float_32_execution_enabled()
    assert mixed(PIXELS).dtype == mixed.inputs[0].dtype == "bfloat16"
    report = evaluate(mixed, labels=classes(copy))
    assert report.certified_accuracy == 1 and "float32 copy" in report.notes[0]


def test_an_export_proves_on_the_cpu(tmp_path):
    tt.export_model(helpers.model(), "out", epsilon=0.1)
    stored = saved_model_pb2.SavedModel.FromString((tmp_path / "out/saved_model.pb").read_bytes())
    functions = stored.meta_graphs[0].graph_def.library.function
    proofs = [f for f in functions if f.signature.name.startswith("__inference_certify")]
    devices = {
        node.device for f in proofs for node in f.node_def if node.op in ("Conv2D", "MatMul")
    }
    assert devices == {"/device:CPU:0"}


def test_certified_training_turns_tf32_off(bars_file):
    run, data, *_ = prepare(helpers.settings(bars_file, training="certified", model="ibp-2"), None)
    trainer, seen = Trainer(run, data, helpers.placement()), []
    steps, enabled = trainer._steps, tf.config.experimental.tensor_float_32_execution_enabled
    trainer._steps = lambda *arguments: seen.append(enabled()) or steps(*arguments)
    trainer.advance(1)
    assert seen == [False] and enabled()


def test_other_forms_of_input():
    model = keras.Sequential([keras.Input((None, None, 1)), L.Conv2D(3, 2), L.GlobalMaxPooling2D()])
    for pixels in (PIXELS, PIXELS[:, :3, :2], PIXELS[:5]):
        labels = classes(model, pixels)
        assert tt.certify(model, pixels, labels, epsilon=1e-6).all()
        aim = functools.partial(tt.attacks.fgsm, model, pixels, labels, epsilon=0.1)
        targets = (labels + 1) % 3
        np.testing.assert_array_equal(aim(targets=targets.tolist()), aim(targets=targets))
    with pytest.raises(UserError, match="targets must be whole numbers from 0 to 2"):
        aim(targets=[3] * 5)
    with pytest.raises(UserError, match="epsilon must be one number"):
        aim(epsilon=np.full(5, 0.1))
    rows = tf.data.Dataset.from_tensor_slices({"id": labels, "image": pixels, "label": labels})
    assert tt.evaluate(model, rows, epsilon=1e-4, diagnostics=False) == evaluate(model, pixels)
    with pytest.raises(UserError, match="must be an array"):
        tt.certify(model, rows, labels, epsilon=0.1)
