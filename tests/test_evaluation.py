import json

import helpers
import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import L

import thermometer_tf as tt
from thermometer_tf.attacks.attacker import Attacker
from thermometer_tf.data import chunks
from thermometer_tf.errors import UserError
from thermometer_tf.evaluation import ensemble
from thermometer_tf.evaluation.judge import Judge
from thermometer_tf.graph import outputs
from thermometer_tf.layers import ENCODERS
from thermometer_tf.reports.report import wilson
from thermometer_tf.runtime.placement import Placement

QUICK = {"budget": "quick", "diagnostics": False, "certify": False}


@pytest.fixture(scope="module")
def case():
    model, pixels = helpers.model(shape=(2, 3, 1)), helpers.images(70, (2, 3, 1))
    labels = helpers.predicted(model, pixels)
    labels[:7] = (labels[:7] + 1) % 3
    return model, pixels, labels


@pytest.fixture
def one_attack(monkeypatch):
    """Shrinks the ensemble, for tests of what surrounds it."""
    monkeypatch.setattr(ensemble, "plan", lambda *_: [ensemble.Pass("bpda", "bpda", 10)])


@pytest.mark.parametrize("encoding", ["quantized", "one_hot", "thermometer"])
def test_the_ensemble_finds_exactly_what_can_be_broken(encoding):
    model, pixels = helpers.model(encoding, (2, 3, 1), seed=1), helpers.images(70, (2, 3, 1))
    labels = helpers.predicted(model, pixels)
    truth = helpers.truly_robust(model, pixels, labels, 0.1)
    assert 0 < truth.sum() < len(truth)
    tt.evaluate(
        model,
        pixels,
        labels,
        epsilon=0.1,
        certify=False,
        diagnostics=False,
        save_adversarial="a.npz",
    )
    saved = np.load("a.npz")
    np.testing.assert_array_equal(~saved["fooled"], truth)
    np.testing.assert_array_equal(helpers.predicted(model, saved["images"]) == labels, truth)
    assert not (tt.certify(model, pixels, labels, epsilon=0.1) & saved["fooled"]).any()


def test_the_report(case, monkeypatch):
    attacked, call = [], Attacker.__call__
    monkeypatch.setattr(
        Attacker, "__call__", lambda *a, **k: attacked.append(len(a[2])) or call(*a, **k)
    )
    options = {
        "attacks": ["fgsm", "lspga_paper"],
        "source": helpers.model("none", (2, 3, 1)),
        "batch_size": 16,
    }
    small, large = tt.evaluate(
        *case, epsilon=[0.05, 0.2], budget="quick", diagnostics=False, **options
    )
    assert (small.examples, small.epsilon, small.clean_accuracy) == (70, 0.05, 0.9)
    assert 0 < small.certified_accuracy <= small.robust_accuracy
    assert attacked[0] == 63 - tt.certify(*case, epsilon=0.05, tighten=False).sum()
    assert attacked[1] <= 63 - round(70 * small.certified_accuracy) < attacked[0]
    assert large.robust_accuracy < small.robust_accuracy
    rows = [row["accuracy"] for row in small.attacks.values() if row["cumulative"]]
    assert rows == sorted(rows, reverse=True)
    assert [n for n, row in small.attacks.items() if not row["cumulative"]] == [
        "fgsm",
        "lspga_paper",
        "transfer",
    ]
    assert all(small.robust_accuracy <= row["accuracy"] for row in small.attacks.values())
    assert sum(row["examples"] for row in small.per_class) == 70
    assert tt.Report.from_dict(json.loads(json.dumps(small.to_dict()))) == small
    assert "(cumulative)" in str(small) and "<= true robust accuracy <=" in str(small)


def test_an_aimed_attack_comes_early():
    assert ensemble.plan(ENCODERS["one_hot"](16), 10, "default")[1].rank == 0


@pytest.mark.usefixtures("one_attack")
def test_a_users_attack_runs_under_the_judge(case):
    model, pixels, labels = case
    scaled = keras.Sequential(
        [keras.Input((2, 3, 1)), tt.layers.Thermometer(8, value_range=(0, 255)), model.network]
    )

    def brighter(given, images, labels, *, epsilon, seed):
        assert given is scaled and isinstance(seed, int)
        images += 255 * epsilon
        return tf.minimum(images, 255)

    attacks = [brighter, brighter, "fgsm", tt.attacks.fgsm]
    report = tt.evaluate(scaled, pixels * 255, labels, epsilon=0.1, attacks=attacks, **QUICK)
    rows = {name: row["accuracy"] for name, row in report.attacks.items()}
    right = [helpers.predicted(model, x) == labels for x in (pixels, (pixels + 0.1).clip(0, 1))]
    assert rows["brighter"] == rows["brighter'"] == np.mean(right[0] & right[1]) < 0.9
    assert report.robust_accuracy <= rows["fgsm"] == rows["fgsm'"]
    with pytest.raises(UserError, match="from the attack '<lambda>' is outside the ball"):
        tt.evaluate(*case, epsilon=0.1, attacks=[lambda m, x, y, **_: 1 - x], **QUICK)


def test_each_encoding_gets_its_attacks():
    codes = {"bucket_short", "lspga", "dga", "bpda", "bucket", "bucket_targeted", "square"}
    pixels = {"apgd", "apgd_targeted", "smooth", "square"}
    expected = {"none": pixels, "quantized": codes | pixels, "one_hot": codes, "thermometer": codes}
    for name, make in ENCODERS.items():
        assert {one.row for one in ensemble.plan(make(16), 10, "default")} == expected[name]
        usual, thorough = (
            sum(p.cost for p in ensemble.plan(make(16), 10, b)) for b in ("default", "thorough")
        )
        assert thorough >= 10 * usual


@pytest.mark.usefixtures("one_attack")
def test_arrays_and_datasets_give_one_report(case, monkeypatch):
    monkeypatch.setattr(chunks, "_CHUNK_IMAGES", 32)
    model, pixels, labels = case
    expected = tt.evaluate(*case, epsilon=0.1, **QUICK)
    dataset = tf.data.Dataset.from_tensor_slices((pixels, labels))
    one_hot = dataset.map(lambda x, y: (x, tf.one_hot(y, 3)))
    for data in (dataset, dataset.batch(9), one_hot):
        assert tt.evaluate(model, data, epsilon=0.1, **QUICK) == expected


def test_chunks_are_read_lazily(case):
    def endless():
        while True:
            yield case[1:]

    assert len(next(chunks.chunks(case[0], endless()))[1]) == 1024


@pytest.mark.usefixtures("one_attack")
def test_an_interrupted_evaluation_resumes(case, monkeypatch, tmp_path):
    monkeypatch.setattr(chunks, "_CHUNK_IMAGES", 32)
    expected = tt.evaluate(*case, epsilon=0.1, **QUICK)
    calls, call = [], Attacker.__call__

    def interrupted(*arguments, **options):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return call(*arguments, **options)

    monkeypatch.setattr(Attacker, "__call__", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tt.evaluate(*case, epsilon=0.1, work_dir="work", **QUICK)
    assert tt.evaluate(*case, epsilon=0.1, work_dir="work", **QUICK) == expected
    assert len(calls) == 4
    assert not list((tmp_path / "work").iterdir())


@pytest.mark.usefixtures("one_attack")
def test_rescoring(case):
    model, pixels, labels = case
    theirs = np.clip(pixels + np.float32(0.1), 0, 1)
    survived = (helpers.predicted(model, theirs) == labels) & (
        helpers.predicted(model, pixels) == labels
    )
    report = tt.evaluate(*case, epsilon=0.1, rescore=theirs, **QUICK)
    assert report.attacks["rescored"]["accuracy"] == survived.mean() >= report.robust_accuracy
    with pytest.raises(UserError, match="Image 0 to rescore is outside the ball"):
        tt.evaluate(*case, epsilon=0.0999, rescore=theirs, **QUICK)
    with pytest.raises(UserError, match="only 5 images"):
        tt.evaluate(*case, epsilon=0.1, rescore=theirs[:5], **QUICK)


def test_a_subclassed_mixed_precision_network_of_any_size():
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = L.Dense(
                7, dtype="mixed_bfloat16", kernel_initializer=keras.initializers.HeNormal(0)
            )

        def call(self, images):
            return self.dense(tf.reshape(tf.tanh(images - 0.5), [-1, 5 * 9 * 2]))

    model, pixels = Own(), helpers.images(9, (5, 9, 2))
    report = tt.evaluate(
        model,
        pixels,
        helpers.predicted(model, pixels),
        epsilon=0.5,
        budget="quick",
        diagnostics=False,
    )
    assert (report.robust_accuracy, report.certified_accuracy, len(report.per_class)) == (
        0,
        None,
        7,
    )
    assert "not computed" in str(report) and "Own" in report.notes[0]


@pytest.mark.usefixtures("one_attack")
def test_an_encoders_value_range_is_honoured(case):
    model, pixels, labels = case
    scaled = keras.Sequential(
        [keras.Input((2, 3, 1)), tt.layers.Thermometer(8, value_range=(0, 255)), model.network]
    )
    assert tt.evaluate(scaled, pixels * 255, labels, epsilon=0.1, **QUICK) == tt.evaluate(
        *case, epsilon=0.1, **QUICK
    )


def test_the_judge(case):
    logits = np.float32([[1, 0], [np.nan, 0], [np.inf, 0], [1, -np.inf]])
    assert outputs.read(tf.constant(logits)).classes.numpy().tolist() == [0, -1, -1, -1]
    model, pixels, labels = case
    with pytest.raises(RuntimeError, match="left the ball"):
        Judge(model, Placement()).fooled(pixels, labels, 1 - pixels, 0.1)


def test_wilson_interval():
    np.testing.assert_allclose(wilson(50, 100), [0.4038, 0.5962], atol=1e-4)
    np.testing.assert_allclose(wilson(0, 100), [0, 0.0370], atol=1e-4)
