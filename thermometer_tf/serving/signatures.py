"""What a SavedModel computes."""

import functools
import logging
from collections.abc import Callable

import keras
import tensorflow as tf
from etils import epath

from thermometer_tf.bounds.prover import interval_slack
from thermometer_tf.errors import UserError
from thermometer_tf.graph import outputs, parity
from thermometer_tf.graph.precision import full_precision
from thermometer_tf.graph.split import as_classifier
from thermometer_tf.graph.value import UnprovableError
from thermometer_tf.models.classifier import Classifier
from thermometer_tf.runs import files
from thermometer_tf.runtime.placement import FEWEST
from thermometer_tf.threat.checks import check_epsilon, class_names
from thermometer_tf.threat.tensor_checks import within

_LOG = logging.getLogger(__name__)
Outputs = dict[str, tf.Tensor]
NAMES = "class_names.json"
# A REST request cannot call a signature that has no input.
EXTRA_NAMES = f"assets.extra/{NAMES}"


def save(model: keras.Model, folder: str, epsilon: float | None) -> None:
    """Writes a SavedModel into a new folder."""
    classifier, module = as_classifier(model), tf.Module()
    names = class_names(classifier, image_shape(classifier))
    with full_precision(classifier):
        signatures = _signatures(classifier, names, epsilon)
        module.weights = [variable.value for variable in classifier.variables]
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(module, folder, signatures, options)
    files.write_json(epath.Path(folder) / EXTRA_NAMES, names)


def respond(model: Classifier, images: tf.Tensor) -> outputs.Answer:
    encoder = model.encoder
    code = encoder.served_code(encoder.to_unit(images)) if encoder.discrete else encoder(images)
    return outputs.read(model.network(code, training=False))


def _signatures(
    model: Classifier, names: tuple[str, ...], epsilon: float | None
) -> dict[str, Callable[..., Outputs]]:
    shape, (low, high) = image_shape(model), model.value_range

    def checked(images: tf.Tensor) -> tf.Tensor:
        # A signature does not enforce its own shape, and a network may accept the wrong one.
        images = tf.ensure_shape(images, [None, *shape])
        if images.dtype == tf.uint8:
            return images
        fix = "use serving_uint8" if model.scale_is_stated else "export with a value_range"
        message = f"images must be in [{low:g}, {high:g}] and not NaN: scale them, or {fix}."
        return within(images, low, high, message)

    def predict(images: tf.Tensor) -> Outputs:
        answer = respond(model, checked(images))
        return {**answer._asdict(), "class_names": tf.gather(["", *names], answer.classes + 1)}

    def certify(images: tf.Tensor) -> Outputs:
        # A SavedModel cannot store that TF32 is off.
        with tf.device("/CPU:0"):
            answer, pixels = predict(images), model.encoder.to_unit(checked(images))
            slack = interval_slack(model, pixels, answer["classes"], radius)
            proved = tf.reduce_all(slack > 0, axis=1) & (answer["classes"] >= 0)
            return {**answer, "proved": proved, "epsilon": tf.fill(tf.shape(proved), radius)}

    def trace(function: Callable[..., Outputs], *dtypes: tf.DType) -> Callable[..., Outputs]:
        specs = [tf.TensorSpec([None, *shape], dtype, name="images") for dtype in dtypes]
        return tf.function(function, autograph=False).get_concrete_function(*specs)

    signatures = {
        "serving_default": trace(_padded(predict), tf.float32),
        "class_names": trace(lambda: {"class_names": tf.constant(names)}),
    }
    if model.scale_is_stated:
        signatures["serving_uint8"] = trace(_padded(predict), tf.uint8)
    if epsilon is not None:
        radius = check_epsilon(epsilon)
        if _is_provable(model, shape):
            signatures["certify"] = trace(_padded(certify), tf.float32)
            if model.scale_is_stated:
                signatures["certify_uint8"] = trace(_padded(certify), tf.uint8)
    return signatures


def _padded(function: Callable[[tf.Tensor], Outputs]) -> Callable[[tf.Tensor], Outputs]:
    @functools.wraps(function)
    def call(images: tf.Tensor) -> Outputs:
        count = tf.shape(images)[0]
        outputs = function(tf.concat([images, images[: tf.maximum(FEWEST - count, 0)]], 0))
        return {name: rows[:count] for name, rows in outputs.items()}

    return call


def image_shape(model: Classifier) -> tuple[int, ...]:
    """A subclassed network has no Input, but remembers the shape that it was first called on."""
    shape = model.image_shape
    if shape is None and (built := (model.network.get_build_config() or {}).get("input_shape")):
        shape = (*built[1:-1], built[-1] // model.encoder.depth)
    if shape is None or None in shape:
        raise UserError("The network must have a fixed input shape: start it with keras.Input.")
    return shape


def _is_provable(model: Classifier, shape: tuple[int, ...]) -> bool:
    try:
        parity.check(model, parity.probes(shape))
    except parity.MisreadError:
        raise
    except UnprovableError as error:
        _LOG.warning("%s The export has no certify signature.", error)
        return False
    return True
