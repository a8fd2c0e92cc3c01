"""Other ways to take the paper's training step. Each returns a function of (images, labels)."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from thermometer_tf.attacks.logit_ascent import FINAL_SHARPNESS
from thermometer_tf.settings.config import Config
from thermometer_tf.training import schedules
from thermometer_tf.training.recipes import objective_of

Step = Callable[[np.ndarray, np.ndarray], Any]


def _lspga_settings(config: Config) -> tuple[float, float]:
    """The step size and the annealing rate that work, as in our own LS-PGA."""
    return max(7 / config.attack_steps, 0.5), FINAL_SHARPNESS ** (1 / config.attack_steps)


def _keras_update(network: keras.Model, config: Config, examples: int) -> tuple[Any, Step]:
    if config.optimizer == "adam":
        optimizer = keras.optimizers.Adam(epsilon=1e-8)
    else:
        optimizer = keras.optimizers.SGD(momentum=0.9)
    optimizer.build(network.trainable_weights)

    def update(code: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        optimizer.learning_rate = schedules.learning_rate(
            config, optimizer.iterations, config.total_steps(examples), examples
        )
        with tf.GradientTape() as tape:
            logits = network(code, training=True)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
            if config.weight_decay:
                kernels = [w for w in network.trainable_weights if w.name == "kernel"]
                loss += config.weight_decay * tf.add_n([tf.nn.l2_loss(w) for w in kernels])
        optimizer.apply(tape.gradient(loss, network.trainable_weights))
        return loss

    return optimizer, update


def literal(network: keras.Model, config: Config, examples: int) -> Step:
    """Algorithm 3 as written, in float32: a softmax over every level, and `tf.cumsum`."""
    optimizer, update = _keras_update(network, config, examples)
    (size, rate), levels = _lspga_settings(config), config.levels

    def thermometer(weights: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.cumsum(weights, axis=-1), [-1, *network.input_shape[1:]])

    @tf.function
    def step(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        pixels = tf.cast(images, tf.float32)[..., None] / 255
        progress = tf.cast(optimizer.iterations + 1, tf.float32) / config.total_steps(examples)
        epsilon = config.epsilon * objective_of(config).ramp(progress)
        floors = tf.range(levels, dtype=tf.float32) / levels
        reachable = (floors < pixels + epsilon) & (floors + 1 / levels >= pixels - epsilon)
        logits = tf.where(reachable, tf.random.normal(tf.shape(reachable)), -1e9)
        for index in tf.range(config.attack_steps, dtype=tf.float32):
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(logits)
                outputs = network(thermometer(tf.nn.softmax(logits * rate**index)), training=False)
                loss = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, outputs)
            logits += size * tf.sign(tape.gradient(loss, logits))
        return update(thermometer(tf.one_hot(tf.argmax(logits, axis=-1), levels)), labels)

    return lambda images, labels: float(step(images, labels))


def art(network: keras.Model, config: Config, examples: int) -> Step:
    """ART's Madry trainer through its ThermometerEncoding."""
    from art.defences.preprocessor import ThermometerEncoding
    from art.defences.trainer import AdversarialTrainerMadryPGD
    from art.estimators.classification import TensorFlowV2Classifier

    update = tf.function(_keras_update(network, config, examples)[1])
    height, width, depth = network.input_shape[1:]
    estimator = TensorFlowV2Classifier(
        network,
        nb_classes=network.output_shape[1],
        input_shape=(height, width, depth // config.levels),
        loss_object=keras.losses.CategoricalCrossentropy(from_logits=True),
        train_step=lambda _, code, labels: update(code, tf.argmax(labels, axis=1)),
        clip_values=(0, 1),
        preprocessing_defences=ThermometerEncoding((0, 1), config.levels),
        preprocessing=None,
    )
    steps = {
        "eps_step": 2.5 * config.epsilon / config.attack_steps,
        "max_iter": config.attack_steps,
    }
    trainer = AdversarialTrainerMadryPGD(estimator, 1, config.batch_size, config.epsilon, **steps)
    trainer.attack.set_params(batch_size=config.batch_size, verbose=False)
    one_hot = np.eye(network.output_shape[1], dtype=np.float32)
    return lambda images, labels: trainer.fit(images.astype(np.float32) / 255, one_hot[labels])


def pytorch(
    network: keras.Model,
    config: Config,
    examples: int,
    bfloat16: bool = False,
    compiled: bool = False,
) -> Step:
    """The literal step in PyTorch, channels last, with or without autocast and torch.compile."""
    import torch
    from torch.nn.functional import cross_entropy, one_hot

    from benchmarks.torch_port import Ported

    module, (size, rate), levels = Ported(network), _lspga_settings(config), config.levels
    options = {"lr": config.learning_rate, "weight_decay": config.weight_decay, "fused": True}
    if config.optimizer == "adam":
        optimizer = torch.optim.Adam(module.parameters(), **options)
    else:
        optimizer = torch.optim.SGD(module.parameters(), momentum=0.9, **options)

    def loss(weights: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return cross_entropy(module(weights.cumsum(-1).flatten(3).permute(0, 3, 1, 2)), labels)

    def relaxed(
        logits: torch.Tensor, sharpness: torch.Tensor, labels: torch.Tensor
    ) -> torch.Tensor:
        return loss((logits * sharpness).softmax(-1), labels)

    # Frozen weights keep the compiled backward pass from computing their gradients.
    attack_loss, train_loss = (torch.compile(f) if compiled else f for f in (relaxed, loss))

    def step(images: np.ndarray, labels: np.ndarray) -> float:
        pixels, targets = torch.tensor(images)[..., None] / 255, torch.tensor(labels).long()
        floors, epsilon = torch.arange(levels) / levels, config.epsilon
        reachable = (floors < pixels + epsilon) & (floors + 1 / levels >= pixels - epsilon)
        logits = torch.where(reachable, torch.randn(reachable.shape), -1e9)
        # One context for the whole attack lets autocast keep the weights that it has cast.
        with torch.autocast("cpu", enabled=bfloat16):
            module.eval().requires_grad_(False)
            for index in range(config.attack_steps):
                logits.requires_grad_()
                harm = attack_loss(logits, torch.tensor(rate**index), targets)
                (gradient,) = torch.autograd.grad(harm, logits)
                logits = logits.detach() + size * gradient.sign()
            module.train().requires_grad_()
            total = train_loss(one_hot(logits.argmax(-1), levels).float(), targets)
        optimizer.zero_grad()
        total.backward()
        optimizer.step()
        return total.item()

    return step
