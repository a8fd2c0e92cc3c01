"""A model as one TFLite or ONNX file, made by Keras's exporters."""

import importlib.util
import re
import tempfile
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from etils import epath
from tensorflow.lite.python.convert_phase import ConverterError
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from thermometer_tf.errors import UserError
from thermometer_tf.graph.precision import full_precision
from thermometer_tf.graph.split import as_classifier
from thermometer_tf.models.classifier import Classifier
from thermometer_tf.runs import files
from thermometer_tf.serving.signatures import NAMES, image_shape, respond
from thermometer_tf.settings.export import FILE_FORMATS
from thermometer_tf.text import json_text, listing
from thermometer_tf.threat.checks import class_names

_EXPORTERS: dict[str, dict[str, Any]] = {
    "tflite": {
        "format": "litert",
        "target_spec": {"supported_ops": [tf.lite.OpsSet.TFLITE_BUILTINS]},
    },
    "onnx": {"format": "onnx"},
}


def write(model: keras.Model, folder: epath.Path, kind: str, overwrite: bool) -> epath.Path:
    """Writes `model.KIND` and the class names, which the formats in one folder share."""
    if kind == "onnx" and not importlib.util.find_spec("tf2onnx"):
        raise UserError("--format=onnx needs an extra: pip install 'thermometer_tf[onnx]'.")
    classifier, target, beside = as_classifier(model), folder / f"model.{kind}", folder / NAMES
    shape = image_shape(classifier)
    names = json_text(class_names(classifier, shape))
    if target.exists() and not overwrite:
        raise UserError(
            f"{target} already exists: choose another --export_dir, or add --overwrite."
        )
    models = [other for other in FILE_FORMATS if (folder / f"model.{other}").exists()]
    is_other = beside.exists() and beside.read_bytes() != names.encode(errors="backslashreplace")
    if is_other and models != [kind]:
        raise UserError(f"{beside} is not this model's: choose another --export_dir.")
    content = _convert(classifier, shape, kind)
    with files.atomic(target) as file:
        file.write(content)
        files.write_text(beside, names)
    return target


def _serve(model: Classifier, images: tf.Tensor) -> list[tf.Tensor]:
    """These runtimes cannot raise an error, so an image outside the range gets NaN."""
    answer = respond(model, images)
    values = tf.reshape(images, [-1, images.shape[1:].num_elements()])
    excess = abs(values - tf.clip_by_value(values, *model.value_range))
    fault = tf.where(tf.reduce_sum(excess, axis=1, keepdims=True) <= 0, 0.0, np.nan)
    return [answer.logits + fault, answer.probabilities + fault]


class _Frozen(keras.Model):
    """tf2onnx would make an input of each tensor that a layer holds, such as Normalization's."""

    def __init__(self, model: Classifier, images: tf.TensorSpec) -> None:
        super().__init__(dtype="float32", name="served")
        traced = tf.function(lambda x: _serve(model, x), autograph=False).get_concrete_function(
            images
        )
        self._function, self.built = convert_variables_to_constants_v2(traced), True

    def call(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        return dict(zip(("logits", "probabilities"), self._function(images), strict=True))


def _convert(model: Classifier, shape: tuple[int, ...], kind: str) -> bytes:
    signature = [tf.TensorSpec([None, *shape], name="images")]
    with full_precision(model), tempfile.TemporaryDirectory() as folder:
        path = epath.Path(folder) / f"model.{kind}"
        options = {"verbose": False, "input_signature": signature, **_EXPORTERS[kind]}
        try:
            _Frozen(model, *signature).export(str(path), **options)
        except ConverterError as error:
            lacking = sorted(set(re.findall(r"'tf\.(\w+)' op", str(error)))) or [str(error)]
        else:
            lacking = _lacking_in_onnx(path) if kind == "onnx" else []
        if lacking:
            raise UserError(f"{kind} cannot hold {listing(lacking)}: use --format=saved_model.")
        return path.read_bytes()


def _lacking_in_onnx(path: epath.Path) -> list[str]:
    """tf2onnx only logs what it cannot convert, and writes a file that no runtime opens."""
    import onnx

    used = {node.op_type for node in onnx.load(str(path)).graph.node}
    return sorted(name for name in used if not onnx.defs.has(name))
