"""Nothing is lost to an output, and the machine's limits are met with a message."""

import itertools
import os
import runpy
import shutil
import sys
from pathlib import Path
from unittest import mock

import helpers
import numpy as np
import pytest
from etils import epath
from PIL import Image

import thermometer_tf as tt
from thermometer_tf.errors import UserError
from thermometer_tf.runs.checkpoints import Checkpoint, Checkpoints
from thermometer_tf.runs.directory import Run
from thermometer_tf.runtime import devices
from thermometer_tf.serving import signatures
from thermometer_tf.settings.config import Config
from thermometer_tf.settings.networks import footprint


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("eval --output=run/run.json", "is not a report"),
        ("eval --save_adversarial=data.npz", "is not a file of adversarial images"),
        ("eval --save_adversarial=link.npz --dataset=data.npz", "is an input"),
        ("eval --save_adversarial=found.npz --rescore=found.npz", "is an input"),
        ("eval --save_adversarial=run/checkpoints/00000099.weights.npz", "is an input"),
        ("eval --save_adversarial=a.png", "must end in .npz"),
        ("plot --figure=convergence --output=set/moth/0.png", "is not a figure"),
        ("train --dataset=set --model_dir=set/run", "is an input"),
    ],
)
def test_no_output_replaces_an_input_or_a_foreign_file(binary, run_dir, tmp_path, flags, message):
    shutil.copytree(run_dir, "run")
    os.symlink(helpers.write_bars("data.npz"), "link.npz")
    helpers.write_pictures(tmp_path / "set")
    np.savez("found.npz", images=[0], originals=[0], fooled=[0])
    before, (name, *flags) = contents(tmp_path), flags.split()
    run = "--model_dirs=run" if name == "plot" else "--model_dir=run"
    assert message in binary(name, run, *flags)[0]
    assert contents(tmp_path) == before


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf"])
def test_a_figure_replaces_a_figure(binary, run_dir, suffix):
    flags = ["--figure=convergence", f"--model_dirs={run_dir}", f"--output=f.{suffix}"]
    assert [binary("plot", *flags)[0] for _ in range(2)] == [0, 0]


def test_a_failed_start_blocks_nothing(bars_file):
    config = helpers.settings(bars_file, training="clean", optimizer="momentum")
    with pytest.raises(UserError, match="Nothing was saved"):
        helpers.fit({**config, "learning_rate": 1e30}, "run")
    helpers.fit({**config, "epochs": 1}, "run")
    assert Checkpoints("run").steps() == [5]


def test_an_export_keeps_the_files_beside_it(tmp_path):
    tt.export_model(helpers.model("none"), "out")
    for name in ("notes.txt", "variables/notes.txt"):
        (tmp_path / "out" / name).write_text("mine")
    before = contents("out")
    tt.export_model(helpers.model(), "out", overwrite=True)
    after = contents("out")
    assert after.keys() == before.keys() and os.listdir() == ["out"]
    assert {name for name in after if after[name] == before[name]} == {
        "assets.extra/class_names.json",
        "notes.txt",
        "variables/notes.txt",
    }


def test_an_export_to_a_bucket_is_never_half_a_model(bucket, tmp_path, monkeypatch):
    names = ("saved_model.pb", "variables/variables.index", "variables/variables.data-0-of-1")
    old, new = (dict.fromkeys(names, model) for model in (b"old", b"new"))

    def save(model, folder, epsilon):
        (epath.Path(folder) / "variables").mkdir(parents=True)
        for name in names:
            (epath.Path(folder) / name).write_bytes(model)

    def look_and_fail_once():
        now = contents("bucket/model")
        assert "saved_model.pb" not in now or now in (old, new)
        if next(changes) == failing:
            raise OSError("lost the connection")

    monkeypatch.setattr(signatures, "save", save)
    tt.export_model(b"old", "gs://bucket/model")
    bucket.before_change = look_and_fail_once
    for failing in range(4 * len(names)):  # noqa: B007
        changes = itertools.count()
        with pytest.raises(OSError, match="lost"):
            tt.export_model(b"new", "gs://bucket/model", overwrite=True)
        assert contents("bucket/model") == old
    tt.export_model(b"new", "gs://bucket/model", overwrite=True)
    assert contents("bucket/model") == new and os.listdir("bucket") == ["model"]


def test_a_checkpoint_in_a_bucket_is_whole_at_every_moment(bucket):
    store, seen = Checkpoints("gs://bucket/run"), []
    store.save(Checkpoint(1, {"w": np.array(1)}, [], {"w": np.array(1)}), keep=2)
    bucket.before_change = lambda: seen.append(store.resume())
    store.save(Checkpoint(2, {"w": np.array(2)}, [], {"w": np.array(2)}), keep=2)
    assert [(c.step, c.weights["w"], c.state["w"]) for c in seen] == [(1, 1, 1)] * 3 + [(2, 2, 2)]


def test_predict_finishes_and_keeps_stdout_for_results(binary, run_dir, tmp_path):
    store = Checkpoints(shutil.copytree(run_dir, "run"))
    (store.folder / "00000099.weights.npz").write_text("A warning comes of this.")
    (tmp_path / "in").mkdir()
    image = helpers.bars(1)[0][0, ..., 0]
    Image.fromarray(image).save(os.fsdecode(b"in/b\xe9.png"))
    Image.fromarray(~image).save("in/paper.png")
    for name in ("a.png", "c.heic", "notes.txt"):
        (tmp_path / "in" / name).write_text("?")
    error, output = binary("predict", "--model_dir=run", "in")
    assert [line.split("\t")[0] for line in output.splitlines()] == [
        "in/b\\udce9.png",
        "in/paper.png",
    ]
    assert "2 of 4 files" in error and binary.stderr.count("mean brightness") == 1
    for words in ("a.png is not", "HEIC", "paper.png has a mean brightness", "1 .txt", "damaged"):
        assert words in binary.stderr


@pytest.mark.parametrize("model", ["cnn", "ibp-8", "wrn-10-1", "wrn-22-3"])
def test_the_memory_estimate_knows_each_networks_size(model):
    run = Run(Config(model=model), (30, 20, 3), tuple("abcde"), "", 1)
    weights, _ = footprint(model, (30, 20, 48), 5)
    assert weights == pytest.approx(run.build().network.count_params(), rel=0.1)


def test_a_card_that_cannot_be_used_is_named(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(devices.tf.config, "get_visible_devices", lambda kind: [])
    monkeypatch.setattr(devices, "_CARDS", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    helpers.placement()
    assert "[gpu]" not in caplog.text
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    helpers.placement()
    assert "[gpu]" in caplog.text


def test_binaries_share_a_cards_memory(binary, monkeypatch):
    monkeypatch.delenv("TF_FORCE_GPU_ALLOW_GROWTH", raising=False)
    binary("eval", "--help")
    assert os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"


@pytest.mark.parametrize(("tpu", "build"), [("", "tensorflow"), ("1", "tensorflow-tpu")])
def test_what_an_install_asks_for(tpu, build, monkeypatch):
    setuptools = mock.MagicMock()
    monkeypatch.setitem(sys.modules, "setuptools", setuptools)
    monkeypatch.setenv("THERMOMETER_TF_TPU", tpu)
    runpy.run_path(str(helpers.ROOT / "setup.py"))
    asked = setuptools.setup.call_args.kwargs
    floors = dict(need.partition(">=")[::2] for need in asked["install_requires"])
    assert floors.keys() & {"tensorflow", "tensorflow-tpu"} == {build}
    assert (floors[build], floors["pillow"]) == ("2.20", "11.3") and "scipy" in floors
    assert asked["extras_require"]["gpu"] == ["tensorflow[and-cuda]"]
