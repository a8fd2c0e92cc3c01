"""Hidden bounds, branching, radii, and the files that show them."""

import csv
import html.parser
import json

import helpers
import numpy as np
import pytest
import tensorflow as tf
from helpers import L

import thermometer_tf as tt
from thermometer_tf.bounds import intervals, verifier
from thermometer_tf.bounds.choices import Choices
from thermometer_tf.bounds.dual import Branches
from thermometer_tf.bounds.lines import Lines, Network
from thermometer_tf.bounds.reduction import Reduction
from thermometer_tf.errors import UserError
from thermometer_tf.evaluation import ensemble
from thermometer_tf.graph import program
from thermometer_tf.graph.reader import lower
from thermometer_tf.threat import ball

SHAPE = (3, 3, 1)


def layers(pool=False):
    first = [L.Conv2D(8, 2, activation="relu"), *([L.MaxPooling2D()] if pool else [])]
    return [*first, L.Flatten(), L.Dense(16, activation="relu"), L.Dense(4)]


def examples(encoding, count, levels=4, pool=False):
    model = helpers.model(encoding, SHAPE, levels, lambda: layers(pool), seed=4)
    pixels = helpers.images(count, SHAPE)
    logits = model(helpers.images(200, SHAPE)).numpy()
    # The first class leads by enough that some images are robust, and not all.
    model.network.layers[-1].bias.assign([3 * logits.std(0).mean(), 0, 0, 0] - logits.mean(0))
    return model, pixels, np.int32(helpers.predicted(model, pixels))


@pytest.mark.parametrize(
    ("encoding", "levels", "epsilon", "pool"),
    [("one_hot", 4, 0.13, False), ("thermometer", 16, 0.05, False), ("quantized", 4, 0.13, True)],
)
def test_a_discretized_model_is_decided_exactly(encoding, levels, epsilon, pool):
    model, pixels, labels = examples(encoding, 16, levels, pool)
    robust = helpers.truly_robust(model, pixels, labels, epsilon)
    proved, proposals = verifier.Verifier(model)(pixels, labels, epsilon, "thorough")
    assert (proved == robust).all() and 0 < robust.sum() < len(robust)
    assert ((helpers.predicted(model, proposals) == labels) == robust).all()
    assert ball.contains(pixels, proposals, epsilon).all()


def test_more_budget_proves_more_and_nothing_that_breaks():
    model, pixels, labels = examples("none", 24)
    quick, default = (
        tt.certify(model, pixels, labels, epsilon=0.12, budget=b) for b in ("quick", "default")
    )
    assert (quick <= default).all() and quick.sum() < default.sum() < len(labels)
    corners = np.where(np.arange(512)[:, None] >> np.arange(9) & 1, 0.12, -0.12)
    for image, label in zip(pixels[default], labels[default], strict=True):
        near = np.float32(image + corners.reshape(-1, *SHAPE)).clip(0, 1)
        assert (helpers.predicted(model, near) == label).all()
    with pytest.raises(UserError, match="thorough"):
        tt.certify(model, pixels, labels, epsilon=0.1, budget="huge")


def test_any_multipliers_bound_every_point_of_their_branch():
    model, (image,), _ = examples("none", 1)
    random, steps = np.random.default_rng(0), lower(model.network, SHAPE)
    choices = Choices(model.encoder, image, 0.2)
    known = intervals.propagate(steps, choices.region)
    reduced = Reduction(Network(steps, SHAPE), choices, known, 0, np.inf)
    units, goals = reduced.solver.units, reduced.outputs(np.float32([[1, -1, 0, 0]]))
    taken = random.integers(0, 2, (200, choices.count))
    values, inputs = taken, np.tile(units.inputs.constant, (200, 1))
    for block, width in zip(units.inputs.coefficients, units.widths[1:], strict=False):
        inputs[:, -len(block) :] += values @ block.T
        values = np.maximum(inputs[:, -len(block) :][:, :width], 0)
    branches, split = Branches.whole(units, 200), abs(inputs) > 1e-3
    branches.lower[split & (inputs > 0)] = branches.upper[split & (inputs < 0)] = 0
    branches.pull[:] = split * -np.sign(inputs) * random.uniform(0, 1, inputs.shape)
    branches.tuning[:] = random.uniform(0, 1, inputs.shape)
    logits = model(choices.pixels(taken)).numpy()
    rough, tuned = (reduced.solver(goals, np.zeros(200, int), branches, n, 0.5) for n in (0, 30))
    assert (np.maximum(rough.bound, tuned.bound) <= logits[:, 0] - logits[:, 1]).all()
    assert tuned.bound.mean() > rough.bound.mean()


def test_a_units_form_is_its_gradient_and_spans_only_its_receptive_field():
    def convolutions():
        first = L.Conv2D(4, 3, 2, "same", activation="relu")
        return [first, L.Conv2D(6, 3, dilation_rate=2, groups=2), L.Flatten(), L.Dense(2)]

    shape = (64, 64, 1)
    model, pixels = helpers.model("none", shape, layers=convolutions), helpers.images(2, shape)
    steps, pixels = lower(model.network, shape)[:3], tf.constant(pixels)
    lines = Lines(Network(steps, shape), [intervals.input_region(model.encoder, pixels, 0)])
    for _ in steps:
        lines.advance()
    mask = np.zeros((2, 28, 28, 6), bool)
    mask[0, 9, 9, 1] = mask[1, 9, 9, 5] = True
    ((_, picks),) = lines.picks(3, mask.reshape(2, -1))
    with tf.GradientTape() as tape:
        tape.watch(pixels)
        picked = program.call(steps, pixels) * mask
    form, gradient = (
        lines.pull(3, picks).on_input,
        np.reshape(tape.gradient(picked, pixels), (2, -1)),
    )
    assert len(form.places) == 9 * 9
    np.testing.assert_allclose(form.at(np.arange(64 * 64)).T, gradient, atol=1e-6)


def test_an_image_with_too_many_undecided_units_stays_open(monkeypatch):
    model, pixels, labels = examples("none", 4)
    assert verifier.Verifier(model)(pixels, labels, 0.05, "default").proved.any()
    monkeypatch.setitem(verifier.EFFORTS, "tiny", verifier.Effort(0, 1, ((0, 32),), 1))
    assert not verifier.Verifier(model)(pixels, labels, 0.05, "tiny").proved.any()


def test_a_radius_is_proved_and_the_next_is_not():
    model, pixels, labels = examples("thermometer", 3)
    labels[0] = (labels[0] + 1) % 4
    radii = tt.certified_radius(model, pixels, labels)
    assert radii[0] == 0 and (radii[1:] > 0).all()
    for i in (1, 2):
        one = model, pixels[i : i + 1], labels[i : i + 1]
        assert tt.certify(*one, epsilon=radii[i])
        assert helpers.truly_robust(*one, float(radii[i]))
        assert not tt.certify(*one, epsilon=radii[i] + 0.001)


def test_branching_closes_the_bracket_from_both_ends(monkeypatch):
    monkeypatch.setattr(ensemble, "plan", lambda *_: [ensemble.Pass("noise", "noise", 1)])
    model, pixels, labels = examples("one_hot", 16)
    report = tt.evaluate(model, pixels, labels, epsilon=0.13, budget="thorough", diagnostics=False)
    robust = helpers.truly_robust(model, pixels, labels, 0.13)
    assert [image.verdict for image in report.images] == list(np.where(robust, "proved", "broken"))
    assert "branching" in {image.attack for image in report.images}
    assert report.certified_accuracy == report.robust_accuracy


def test_the_table_and_the_page(binary, tmp_path, monkeypatch):
    monkeypatch.setattr(ensemble, "plan", lambda *_: [ensemble.Pass("pgd", "pgd", 5)])
    names = ("=1+1", "<img src=x>é")
    helpers.write_pictures(tmp_path / "set", 5, names=names)
    helpers.model("none", (8, 8, 1), layers=lambda: [L.Flatten(), L.Dense(2)]).save("m.keras")
    flags = ["--model_dir=m.keras", "--dataset=set", "--budget=quick", "--nodiagnostics"]
    flags += ["--epsilon=0.001,0.5"]
    assert "add --output=FILE.csv" in binary("eval", *flags, "--radius")[0]
    for radius in ("--noradius", "--radius"):  # The second replaces the first's files.
        assert binary("eval", *flags, radius, "--output=r.json,r.csv,r.html")[0] == 0

    with open("r.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert {row["label"] for row in rows} == {"'=1+1", names[1]} and len(rows) == 20
    assert all((tmp_path / "set" / row["image"].lstrip("'")).exists() for row in rows)
    for row in rows:
        proved = float(row["radius"]) >= float(row["epsilon"])
        right = "proved" if proved else "broken"
        assert row["verdict"] == (right if row["label"] == row["prediction"] else "wrong")
        assert row["attack"] == ("pgd" if row["verdict"] == "broken" else "")
    stored = json.loads((tmp_path / "r.json").read_text())
    assert stored["certified_accuracy"] == sum(row["verdict"] == "proved" for row in rows) / 10

    sources, words, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag = lambda _, fields: sources.extend(v for k, v in fields if k == "src")
    parser.handle_data = words.append
    parser.feed((tmp_path / "r.html").read_text(encoding="utf-8"))
    assert set(names) <= set(words) and all(src.startswith("data:image/") for src in sources)
    assert len(sources) == 1 + 3 * sum(row["verdict"] == "broken" for row in rows) > 1

    (tmp_path / "labels.csv").write_text("image,label\n")
    assert "is not a report" in binary("eval", *flags, "--output=r.json,labels.csv")[0]
