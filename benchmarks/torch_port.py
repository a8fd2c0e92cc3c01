"""One of our Keras networks, with its weights, as a PyTorch module on [B, C, H, W] input."""

import keras
import torch
from keras import layers
from torch import nn

from thermometer_tf.graph.walk import walk


class Ported(nn.Module):
    """Pads "same" evenly, as PyTorch networks do, which matches Keras only at stride 1.

    Args:
        channels_last: faster to train. Without it, the module has no step that moves values.
    """

    def __init__(self, network: keras.Model, *, channels_last: bool = True) -> None:
        super().__init__()
        self.channels_last = channels_last
        self.parts, self.sources = nn.ModuleList(), []

        def visit(layer: keras.Layer, inputs: int | list[int]) -> int:
            self.parts.append(_port(layer, channels_last))
            self.sources.append(keras.tree.flatten(inputs))
            return len(self.parts)

        walk(network, 0, visit)
        if channels_last:
            self.to(memory_format=torch.channels_last)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        values = {0: x.contiguous(memory_format=torch.channels_last) if self.channels_last else x}
        for index, (part, (first, *others)) in enumerate(
            zip(self.parts, self.sources, strict=True)
        ):
            values[index + 1] = part(sum((values[i] for i in others), values[first]))
            needed = {index + 1, *(i for later in self.sources[index + 1 :] for i in later)}
            values = {i: value for i, value in values.items() if i in needed}
        return values[len(self.parts)]


class _FlattenChannelsLast(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


def _port(layer: keras.Layer, channels_last: bool) -> nn.Module:
    first = keras.tree.flatten(layer.input)[0]
    shape, before = first.shape, first._keras_history.operation
    weights = [torch.tensor(weight) for weight in layer.get_weights()]
    if isinstance(layer, layers.Conv2D):
        size = layer.kernel_size[0]
        zeros = size // 2 if layer.padding == "same" else 0
        zeros += before.padding[0][0] if isinstance(before, layers.ZeroPadding2D) else 0
        part = nn.Conv2d(shape[-1], layer.filters, size, layer.strides, zeros, bias=layer.use_bias)
        weights[0] = weights[0].permute(3, 2, 0, 1)
    elif isinstance(layer, layers.Dense):
        if isinstance(before, layers.Flatten) and not channels_last:
            by_pixel = weights[0].reshape(-1, before.input.shape[-1], layer.units)
            weights[0] = by_pixel.transpose(0, 1).flatten(0, 1)
        part, weights[0] = nn.Linear(shape[-1], layer.units), weights[0].T
    elif isinstance(layer, layers.BatchNormalization):
        part = nn.BatchNorm2d(shape[-1])
    elif isinstance(layer, layers.Dropout):
        return nn.Dropout(layer.rate)
    else:
        return {
            layers.ReLU: nn.ReLU(),
            layers.MaxPooling2D: nn.MaxPool2d(2),
            layers.Flatten: _FlattenChannelsLast() if channels_last else nn.Flatten(),
            layers.ZeroPadding2D: nn.Identity(),  # The convolution after it pads.
            layers.GlobalAveragePooling2D: nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
            layers.Add: nn.Identity(),
        }[type(layer)]
    for ours, theirs in zip(weights, part.state_dict().values(), strict=False):
        theirs.copy_(ours)
    relu = getattr(layer, "activation", None) is keras.activations.relu
    return nn.Sequential(part, nn.ReLU()) if relu else part
