"""Says so at the start if an evaluation could take very long."""

import logging
import time

import numpy as np

from thermometer_tf.bounds.prover import Prover
from thermometer_tf.evaluation.judge import Judge
from thermometer_tf.progress import HOUR, duration

_LOG = logging.getLogger(__name__)
_SAMPLE = 64


def warn_if_long(
    judge: Judge,
    prover: Prover | None,
    pixels: np.ndarray,
    labels: np.ndarray,
    epsilon: float,
    passes: int,
) -> None:
    """`passes` counts the forward passes over all images, if every one of them resists."""
    sample = pixels[:_SAMPLE], labels[:_SAMPLE]
    judge.correct(*sample)  # The first call traces.
    started = time.monotonic()
    standing = judge.correct(*sample)
    if_all_stand = (time.monotonic() - started) / len(standing) * passes
    # Proofs can only shorten the forecast, so a short one need not wait for them.
    if prover and if_all_stand * standing.mean() > HOUR:
        standing &= ~prover(*sample, epsilon)
    if (seconds := if_all_stand * standing.mean()) > HOUR:
        _LOG.warning(
            "This evaluation can take up to %s here, if most images resist. For a cheaper "
            "one, add --budget=quick --num_examples=500.",
            duration(seconds),
        )
