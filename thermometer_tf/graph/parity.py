"""The second lock: a reading of a model must give what the model itself gives."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from thermometer_tf.graph import outputs, program
from thermometer_tf.graph.reader import lower
from thermometer_tf.graph.value import UnprovableError
from thermometer_tf.models.classifier import Classifier
from thermometer_tf.runtime.placement import FEWEST

IMAGES = 16
# As a share of the largest output. Fifty layers in another order of summation differ by 3e-5.
_TOLERANCE = 1e-3
# On some images a deep network blows up every rounding. A nudge to its input shows by how much.
_NUDGE, _NUDGES_ALLOWED = 2.0**-20, 100


class MisreadError(UnprovableError):
    """The rules computed something else than the model."""


def lowered(
    model: Classifier, pixels: tf.Tensor, nudge: float = 0.0
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns what the rules make of a model's outputs, after and before a softmax or sigmoid."""
    code = model.encoder.hard_code(pixels)
    steps = lower(model.network, code.shape[1:])
    outputs.to_prove(steps)  # Refuses outputs that have no meaning.
    values = program.run(steps, code * (1 + nudge))
    return values[-1], values[-2 if outputs.is_squashed(steps) else -1]


def check(
    model: Classifier, pixels: np.ndarray, read: Callable[[np.ndarray], tuple] | None = None
) -> None:
    """Compares the two on images from all over a batch. Use it under `full_precision`.

    Args:
        read: a compiled `lowered`. The model itself runs eagerly, so it is never out of date.
    """
    sample = pixels[:: -(-len(pixels) // IMAGES)]
    sample = sample[np.arange(max(len(sample), FEWEST)) % len(sample)]
    ours = read(sample) if read else lowered(model, tf.constant(sample))
    theirs = model(model.encoder.from_unit(sample), training=False)
    truths = theirs, outputs.unsquashed(theirs)
    if all(map(_close, ours, truths)):
        return
    if not all(map(_close, ours, truths, lowered(model, tf.constant(sample), _NUDGE))):
        raise MisreadError(
            "The model's outputs differ from those of its layers' rules, so nothing can be "
            "proved: check any rule that you registered, and that the model is deterministic."
        )


def probes(shape: Sequence[int]) -> np.ndarray:
    """Returns seeded pixels to check on, where there are no images."""
    return np.random.default_rng(0).random((IMAGES, *shape), np.float32)


def holds(model: Classifier, pixels: np.ndarray) -> bool:
    """Returns whether the model can be read, and passes `check`."""
    try:
        with tf.init_scope():
            check(model, pixels)
    except UnprovableError:
        return False
    return True


def _close(found: Any, true: Any, nudged: Any = None) -> bool:
    """Values that are not finite pass: the bounds prove nothing about those images."""
    if true is None or found.shape != true.shape:
        return true is None
    found, true = np.asarray(found), np.asarray(true)
    allowed = _TOLERANCE * np.abs(true[np.isfinite(true)]).max(initial=0) + 1e-30
    with np.errstate(invalid="ignore"):
        if nudged is not None:
            allowed += _NUDGES_ALLOWED * np.abs(np.asarray(nudged) - found).max(1, keepdims=True)
        return not np.any((np.abs(found - true) > allowed) & np.isfinite(found - true))
