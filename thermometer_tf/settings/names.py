"""Each attack, encoding and objective by name, as "module:attribute". A new one is one line here.

Flags, help, `tt.attacks`, `tt.objectives` and sweeps all read these.
"""

import importlib
from typing import Any

ATTACKS = {
    "noise": "attacks.single_step:noise",
    "fgsm": "attacks.single_step:fgsm",
    "pgd": "attacks.pixel_ascent:pgd",
    "bpda": "attacks.pixel_ascent:bpda",
    "apgd": "attacks.auto_pgd:apgd",
    "smooth": "attacks.pixel_ascent:smooth",
    "square": "attacks.square_search:square",
    "dga": "attacks.discrete_ascent:dga",
    "lspga": "attacks.logit_ascent:lspga",
    "lspga_paper": "attacks.logit_ascent:lspga_paper",
    "bucket": "attacks.bucket_ascent:bucket",
}
ENCODINGS = {
    "none": "layers.encoders:Pixels",
    "quantized": "layers.encoders:Quantize",
    "one_hot": "layers.encoders:OneHot",
    "thermometer": "layers.encoders:Thermometer",
}
OBJECTIVES = {
    "clean": "objectives.base:Clean",
    "adversarial": "objectives.adversarial:Adversarial",
    "mixed": "objectives.adversarial:Mixed",
    "certified": "objectives.certified:Certified",
}


def load(entry: str) -> Any:
    module, name = entry.split(":")
    return getattr(importlib.import_module(f"thermometer_tf.{module}"), name)
