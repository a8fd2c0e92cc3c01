"""Every attack by name, and which encoders it applies to."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from thermometer_tf.attacks.auto_pgd import apgd
from thermometer_tf.attacks.bucket_ascent import bucket
from thermometer_tf.attacks.discrete_ascent import dga
from thermometer_tf.attacks.logit_ascent import lspga
from thermometer_tf.attacks.pixel_ascent import bpda, pgd
from thermometer_tf.attacks.single_step import fgsm, noise
from thermometer_tf.attacks.square_search import square
from thermometer_tf.errors import UserError
from thermometer_tf.layers.encoders import Encoder


@dataclasses.dataclass(frozen=True)
class Attack:
    """`run(problem, steps, seed, **options)` returns images. `steps` is its usual length."""

    run: Callable[..., tf.Tensor]
    steps: int
    needs_buckets: bool = False


def _lspga_paper(*arguments: Any, **options: Any) -> tf.Tensor:
    """LS-PGA as Appendix A prints it. It barely leaves its random start."""
    printed = {"step_size": 0.01, "anneal": 1.2, "use_sign": False}
    return lspga(*arguments, **{**printed, **options, "keep_best": False})


ATTACKS = {
    "noise": Attack(noise, 20),
    "fgsm": Attack(fgsm, 1),
    "pgd": Attack(pgd, 40),
    "bpda": Attack(bpda, 40),
    "apgd": Attack(apgd, 100),
    "square": Attack(square, 1000),
    "dga": Attack(dga, 40, needs_buckets=True),
    "lspga": Attack(lspga, 40, needs_buckets=True),
    "lspga_paper": Attack(_lspga_paper, 40, needs_buckets=True),
    "bucket": Attack(bucket, 100, needs_buckets=True),
}


def find(name: str, encoder: Encoder) -> Attack:
    """Returns the named attack, or says which ones this encoder can take."""
    usable = [
        key for key, attack in ATTACKS.items() if encoder.discrete or not attack.needs_buckets
    ]
    if name not in usable:
        cause = "needs an encoding with buckets" if name in ATTACKS else "is unknown"
        raise UserError(f"The attack {name!r} {cause}: use one of {', '.join(usable)}.")
    return ATTACKS[name]


def strongest(encoder: Encoder) -> str:
    """Names the best single gradient attack on this encoder."""
    return "bucket" if encoder.discrete else "apgd"
