"""Keras layers that discretize an image."""

from thermometer_tf.layers.encoders import (
    ENCODERS,
    BucketEncoder,
    Encoder,
    OneHot,
    Pixels,
    Quantize,
    Thermometer,
)

__all__ = ["ENCODERS", "BucketEncoder", "Encoder", "OneHot", "Pixels", "Quantize", "Thermometer"]
