import helpers
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import thermometer_tf as tt
from thermometer_tf import text
from thermometer_tf.data.sources import open_dataset
from thermometer_tf.errors import UserError

PRETRAINED = helpers.ROOT / "pretrained" / "mnist"
LOAD = """
import json, sys, numpy as np, tensorflow as tf
known = np.load("known.npz")
loaded = tf.saved_model.load("out/7")
serve, grey = loaded.signatures, known["images"]
pixels = np.float32(grey / 255)
for count in (1, 30):
    for name, images in (("serving_default", pixels), ("serving_uint8", grey)):
        outputs = serve[name](images=tf.constant(images[:count]))
        np.testing.assert_allclose(outputs["logits"], known["logits"][:count], atol=1e-5)
assert outputs["class_names"].numpy().tolist() == [b"%d" % c for c in known["logits"].argmax(1)]
assert serve["class_names"]()["class_names"].numpy().tolist() == [b"%d" % c for c in range(10)]
for name, images in (("certify", pixels), ("certify_uint8", grey)):
    outputs = serve[name](images=tf.constant(images))
    np.testing.assert_array_equal(outputs["proved"], known["proved"])
    assert all(len(output) == 30 for output in outputs.values()), "REST's rows need that"
assert json.load(open("out/7/assets.extra/class_names.json")) == list("0123456789")
for name in ("serving_default", "certify"):
    for bad in (pixels * 255, pixels - 1, pixels * np.nan):
        try:
            serve[name](images=tf.constant(bad))
            sys.exit("predicted on bad input")
        except tf.errors.InvalidArgumentError as error:
            assert "must be in [0, 1]" in error.message
assert "thermometer_tf" not in sys.modules
"""


def digits(count):
    return open_dataset("mnist_sample").test[:count].arrays()


def test_the_export_stands_alone(binary):
    flags = f"--model_dir={PRETRAINED}", "--export_dir=out", "--export_version=7", "--certify"
    assert binary("export", *flags)[0] == 0
    model, images = tt.load_model(PRETRAINED), digits(30)[0]
    images[15:] //= 2
    proved = tt.certify(model, images, helpers.predicted(model, images), epsilon=0.3, tighten=False)
    assert 0 < proved.sum() < 30
    np.savez("known.npz", images=images, logits=model(images), proved=proved)
    status, output = helpers.finish(helpers.start("-c", LOAD, env={"PYTHONPATH": ""}))
    assert status == 0, output
    assert "custom gradients" not in output


def test_export_never_replaces_silently_or_leaves_half(tmp_path, monkeypatch):
    model, target = helpers.model(), tmp_path / "models" / "1"
    tt.export_model(model, target)
    with pytest.raises(UserError, match="--overwrite"):
        tt.export_model(model, target)
    with pytest.raises(UserError, match="not a SavedModel"):
        tt.export_model(model, target.parent, overwrite=True)
    tt.export_model(model, target, overwrite=True)
    before, save = (target / "saved_model.pb").read_bytes(), tf.saved_model.save

    def fail(*arguments):
        save(*arguments)
        raise OSError("disk full")

    monkeypatch.setattr(tf.saved_model, "save", fail)
    with pytest.raises(OSError, match="disk full"):
        tt.export_model(helpers.model("none"), target, overwrite=True)
    assert list(target.parent.iterdir()) == [target]
    assert (target / "saved_model.pb").read_bytes() == before


def test_predict(run_dir, binary, tmp_path):
    images, _ = helpers.bars(3)
    (tmp_path / "more").mkdir()
    Image.fromarray(images[0, ..., 0]).save("a.png")
    Image.fromarray(images[1, ..., 0]).convert("RGB").resize((16, 16), 0).save("more/b\tc.PNG")
    status, output = binary("predict", f"--model_dir={run_dir}", "--epsilon=0", "a.png", "more")
    assert (status, output) == (0, "a.png\t0\tproved at 0\nmore/b\\tc.PNG\t1\tproved at 0\n")
    assert (
        "not proved at 1" in binary("predict", f"--model_dir={run_dir}", "--epsilon=1", "a.png")[1]
    )
    assert (
        "gone.png is not a readable image"
        in binary("predict", f"--model_dir={run_dir}", "gone.png")[0]
    )


def test_a_users_text_stays_text():
    assert text.markdown_cell("<b>a|b</b> _c_ one_hot\n") == r"\<b\>a\|b\</b\> \_c\_ one_hot\\n"
    assert text.csv_cell("=1+1") == "'=1+1"
    assert text.printable("é\x1b[2J") == "é\\x1b[2J"


def test_the_pretrained_model_loads_and_proves_digits():
    proved = tt.certify(tt.load_model(PRETRAINED), *digits(200), epsilon=0.3, tighten=False)
    assert proved.mean() > 0.9
