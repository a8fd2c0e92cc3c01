"""Published attacks on thermometer networks, set up for any of our encodings with buckets.

Both peers light the bits at and below the bucket. A fixed linear map turns those into our code.
"""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf
from art.attacks.evasion import ProjectedGradientDescent
from art.defences.preprocessor import ThermometerEncoding
from art.estimators.classification import TensorFlowV2Classifier

from thermometer_tf.attacks.losses import margin
from thermometer_tf.layers.encoders import merge_channels
from thermometer_tf.models.classifier import Classifier

Attack = Callable[[np.ndarray, np.ndarray], np.ndarray]
STEPS = 100


def on_their_bits(model: Classifier) -> Callable[..., tf.Tensor]:
    levels = model.encoder.levels
    to_one_hot = np.eye(levels, dtype=np.float32) - np.eye(levels, k=-1, dtype=np.float32)
    to_code = to_one_hot @ model.encoder.codebook()[0].numpy()

    @tf.function(reduce_retracing=True)
    def logits(bits: tf.Tensor, training: bool = False) -> tf.Tensor:
        code = tf.reshape(bits, [-1, levels]) @ to_code
        return model.network(tf.reshape(code, [-1, *model.network.input_shape[1:]]))

    return logits


def athalye(model: Classifier, epsilon: float) -> Attack:
    """Athalye et al. 2018, in batches: from the clean image, Adam on the sign of the margin's
    gradient at epsilon / 8, with hard bits forward and linear ramps backward."""
    network, levels = on_their_bits(model), model.encoder.levels

    @tf.function(reduce_retracing=True)
    def attack(clean: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        lower, upper = tf.maximum(clean - epsilon, 0.0), tf.minimum(clean + epsilon, 1.0)
        pixels, first, second = clean, tf.zeros_like(clean), tf.zeros_like(clean)
        for step in tf.range(1.0, STEPS + 1):
            with tf.GradientTape() as tape:
                tape.watch(pixels)
                height = pixels[..., None] * levels - tf.range(levels, dtype=tf.float32)
                ramps = tf.clip_by_value(height + 1, 0.0, 1.0)
                hard = tf.cast((height > 0) | (tf.range(levels) == 0), tf.float32)
                bits = merge_channels(ramps + tf.stop_gradient(hard - ramps))
                loss = margin(network(bits), labels)
            sign = tf.sign(tape.gradient(loss, pixels))
            first, second = 0.9 * first + 0.1 * sign, 0.999 * second + 0.001 * sign**2
            move = first / (1 - 0.9**step) / (tf.sqrt(second / (1 - 0.999**step)) + 1e-8)
            pixels = tf.clip_by_value(pixels + epsilon / 8 * move, lower, upper)
        return pixels

    return lambda pixels, labels: np.concatenate(
        [attack(pixels[i : i + 128], labels[i : i + 128]) for i in range(0, len(pixels), 128)]
    )


class QuickThermometerEncoding(ThermometerEncoding):
    """ART's own output and gradient, without the Python loop over pixels that takes its time."""

    def __call__(self, x: np.ndarray, y: np.ndarray | None = None) -> tuple[np.ndarray, ...]:
        floors = np.arange(self.num_space, dtype=np.float32) / self.num_space
        floors[0] = -1
        return (x[..., None] > floors).reshape(*x.shape[:-1], -1).astype(np.float32), y


def art_pgd(model: Classifier, epsilon: float) -> Attack:
    """ART's PGD from a random start, at epsilon / 8, through ThermometerEncoding's gradient."""
    options = {"clip_values": (0, 1), "num_space": model.encoder.levels}
    encoding, sample = QuickThermometerEncoding(**options), np.random.rand(1, *model.image_shape)
    np.testing.assert_array_equal(encoding(sample)[0], ThermometerEncoding(**options)(sample)[0])
    estimator = TensorFlowV2Classifier(
        on_their_bits(model),
        nb_classes=len(model.class_names),
        input_shape=model.image_shape,
        loss_object=keras.losses.CategoricalCrossentropy(from_logits=True),
        clip_values=(0, 1),
        preprocessing_defences=encoding,
        preprocessing=None,
    )
    steps = {"eps": epsilon, "eps_step": epsilon / 8, "max_iter": STEPS, "num_random_init": 1}
    return ProjectedGradientDescent(estimator, **steps, batch_size=128, verbose=False).generate
