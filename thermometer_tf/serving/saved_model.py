"""A SavedModel that holds the encoding, and needs nothing but TensorFlow."""

import uuid
from collections.abc import Callable

import keras
import tensorflow as tf
from etils import epath

from thermometer_tf.bounds.certify import interval_slack
from thermometer_tf.errors import UserError
from thermometer_tf.models.classifier import Classifier, as_classifier, full_precision
from thermometer_tf.models.inputs import check_epsilon, count_classes

Outputs = dict[str, tf.Tensor]


def export_model(
    model: keras.Model,
    export_dir: epath.PathLike,
    *,
    epsilon: float | None = None,
    overwrite: bool = False,
) -> None:
    """Writes the signatures `serving_default` (float32), `serving_uint8` and `class_names`.

    Args:
        epsilon: adds `certify`, which also says whether each prediction is proved at this radius.
        overwrite: replaces a SavedModel that is already there. Nothing else is ever replaced.
    """
    target, classifier = epath.Path(export_dir).expanduser(), as_classifier(model)
    if "://" not in str(target):
        target = target.resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        if not (target / "saved_model.pb").exists():
            raise UserError(
                f"{export_dir} holds something that is not a SavedModel: "
                "choose another --export_dir."
            )
        if not overwrite:
            raise UserError(
                f"{export_dir} already holds a model: choose another --export_dir, "
                "or add --overwrite."
            )
    module = tf.Module()
    module.weights = [variable.value for variable in classifier.variables]
    staged, old = (target.with_name(f".{target.name}.{uuid.uuid4().hex}") for _ in range(2))
    try:
        with full_precision(classifier):
            options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
            tf.saved_model.save(module, str(staged), _signatures(classifier, epsilon), options)
        if target.exists():
            target.rename(old)
        staged.rename(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        for leftover in (staged, old):
            leftover.rmtree(missing_ok=True)


def _signatures(model: Classifier, epsilon: float | None) -> dict[str, Callable[..., Outputs]]:
    shape, (low, high) = model.image_shape, model.encoder.value_range
    if shape is None or None in shape:
        raise UserError("The network must have a fixed input shape: start it with keras.Input.")
    names = model.class_names or [str(index) for index in range(count_classes(model, shape))]

    def to_pixels(images: tf.Tensor) -> tf.Tensor:
        # A signature does not enforce its own shape, and a network may accept the wrong one.
        images = tf.ensure_shape(images, [None, *shape])
        if images.dtype == tf.uint8:
            return model.encoder.to_unit(images)
        in_range = tf.reduce_all((images >= low) & (images <= high))
        message = (
            f"images must be in [{low:g}, {high:g}] and not NaN: scale them, or use serving_uint8."
        )
        with tf.control_dependencies([tf.debugging.Assert(in_range, [message])]):
            return model.encoder.to_unit(tf.identity(images))

    def predict(images: tf.Tensor) -> Outputs:
        logits = model.network(model.encoder.hard_code(to_pixels(images)), training=False)
        classes = tf.argmax(logits, axis=1, output_type=tf.int32)
        return {
            "logits": logits,
            "probabilities": tf.nn.softmax(logits),
            "classes": classes,
            "class_names": tf.gather(names, classes),
        }

    def certify(images: tf.Tensor) -> Outputs:
        outputs = predict(images)
        slack = interval_slack(model, to_pixels(images), outputs["classes"], radius)
        return {
            **outputs,
            "proved": tf.reduce_all(slack > 0, axis=1),
            "epsilon": tf.constant(radius),
        }

    def trace(function: Callable[..., Outputs], *dtypes: tf.DType) -> Callable[..., Outputs]:
        specs = [tf.TensorSpec([None, *shape], dtype, name="images") for dtype in dtypes]
        return tf.function(function, autograph=False).get_concrete_function(*specs)

    signatures = {
        "serving_default": trace(predict, tf.float32),
        "serving_uint8": trace(predict, tf.uint8),
        "class_names": trace(lambda: {"class_names": tf.constant(names)}),
    }
    if epsilon is not None:
        radius = check_epsilon(epsilon)
        signatures["certify"] = trace(certify, tf.float32)
    return signatures
