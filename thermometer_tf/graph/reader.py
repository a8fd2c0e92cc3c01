"""Reads a Keras network's current weights into a program."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from thermometer_tf.graph import outputs, program
from thermometer_tf.graph.program import Program
from thermometer_tf.graph.rules import RULES
from thermometer_tf.graph.value import (
    NoRuleError,
    Statistics,
    Tape,
    UnprovableError,
    UnsupportedLayerError,
    Value,
)
from thermometer_tf.graph.walk import declared_inputs, is_graph, takes_float32, walk


def lower(
    network: keras.Model, shape: Sequence[int], statistics: Statistics | None = None
) -> Program:
    """Returns the float32 program whose last value is the output, for inputs of that shape.

    Raises UnsupportedLayerError for anything that has no rule.
    """
    tape = Tape(_read, statistics or {})
    output = _read(network, Value(tape, 0, tf.zeros([1, *shape])))
    return program.simplify(tape.steps, output.index)


def freeze(
    network: keras.Model, shape: Sequence[int], dtype: Any, *, lowered: bool = True
) -> Callable[..., tf.Tensor]:
    """Returns the network at inference, from codes to float32 [B, K] logits, ready for a loop.

    Weights are folded and cast here, once. A network with no rule runs as Keras runs it.
    """

    def through_keras(code: tf.Tensor, softness: tf.Tensor | None = None) -> tf.Tensor:
        return outputs.read(network(tf.cast(code, tf.float32), training=False)).logits

    if not lowered:
        return through_keras
    try:
        steps = program.frozen(outputs.to_logits(lower(network, shape)), dtype)
    except UnprovableError:
        return through_keras
    return lambda code, softness=None: program.call(steps, tf.cast(code, dtype), softness)


def training_pass(network: keras.Model, code: tf.Tensor) -> tuple[tf.Tensor, Statistics]:
    """Returns the outputs in training mode, and the statistics that each batch norm used."""
    statistics = {}

    def visit(layer: Any, *arguments: Any, training: bool = True) -> tf.Tensor:
        if training and is_graph(layer):
            return walk(layer, keras.tree.flatten(arguments)[0], visit)
        if training and isinstance(layer, keras.layers.BatchNormalization) and layer.trainable:
            axes = list(range(arguments[0].shape.rank - 1))
            statistics[layer] = keras.ops.moments(tf.cast(arguments[0], tf.float32), axes)
        mode = {"training": training} if isinstance(layer, keras.Layer) else {}
        return layer(*arguments, **mode)

    return visit(network, code), statistics


def _read(layer: Any, *arguments: Any, training: bool = False) -> Value:
    try:
        _check_form(layer)
        if type(layer) not in RULES and is_graph(layer):
            return walk(layer, _as_declared(layer, keras.tree.flatten(arguments)[0]), _read)
        # A list of inputs is spread out, and a list of numbers is one constant.
        inputs = [x for part in arguments for x in (part if _holds_values(part) else [part])]
        if type(layer) not in RULES or "call" in vars(layer):
            raise NoRuleError
        try:
            inspect.signature(RULES[type(layer)]).bind(layer, *inputs)
        except TypeError:
            raise NoRuleError(f"with {len(inputs)} inputs") from None
        if not any(isinstance(x, Value) for x in inputs):
            raise NoRuleError("with no input")
        return RULES[type(layer)](layer, *inputs)
    except NoRuleError as refusal:
        raise UnsupportedLayerError(layer, str(refusal)) from None


def _holds_values(argument: Any) -> bool:
    return isinstance(argument, list | tuple) and any(isinstance(x, Value) for x in argument)


def _check_form(layer: Any) -> None:
    if getattr(layer, "data_format", "channels_last") != "channels_last":
        raise NoRuleError("with channels first")
    if getattr(layer, "quantization_mode", None):
        raise NoRuleError(f"quantized to {layer.quantization_mode}")
    if getattr(layer, "variable_dtype", "float32") != "float32":
        raise NoRuleError(f"in {layer.variable_dtype}")
    if not takes_float32(layer):
        raise NoRuleError(f"with an Input of {declared_inputs(layer)[0].dtype}")


def _as_declared(model: keras.Model, x: Value) -> Value:
    """Keras adds or drops a last axis of size one, to match a model's Input."""
    rank = next((len(tensor.shape) - 1 for tensor in declared_inputs(model)), len(x.shape))
    return x.reshaped((*x.shape, 1)[:rank])
