"""Adam and momentum through TensorFlow's fused kernels.

Keras's optimisers clip each replica's gradient before summing them, and take a dozen passes over
the weights where these take one.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

_MOMENTUM = 0.9
_ADAM = {"beta1": _MOMENTUM, "beta2": 0.999, "epsilon": 1e-8}


class Optimizer:
    """Make it in the strategy's scope, and apply the same gradients on every replica."""

    def __init__(self, name: str, weights: Mapping[str, Any]) -> None:
        self._weights, self._adam = weights, name == "adam"
        #: The slots, by name.
        self.variables = {
            f"{slot}/{key}": tf.Variable(tf.zeros(weight.shape), trainable=False)
            for key, weight in weights.items()
            for slot in (("first", "second") if self._adam else ("first",))
        }

    def apply(self, gradients: Sequence[tf.Tensor], rate: tf.Tensor, step: tf.Tensor) -> None:
        count = tf.cast(step + 1, tf.float32)
        for (key, weight), gradient in zip(self._weights.items(), gradients, strict=True):
            shared = {"var": weight.value.handle, "grad": gradient, "lr": rate}
            first = self.variables[f"first/{key}"].handle
            if self._adam:
                tf.raw_ops.ResourceApplyAdam(
                    m=first,
                    v=self.variables[f"second/{key}"].handle,
                    beta1_power=_ADAM["beta1"] ** count,
                    beta2_power=_ADAM["beta2"] ** count,
                    **_ADAM,
                    **shared,
                )
            else:
                tf.raw_ops.ResourceApplyMomentum(accum=first, momentum=_MOMENTUM, **shared)
