"""The grammar of `--model`. It needs no TensorFlow, so a wrong name is refused at once."""

import re

from thermometer_tf.errors import UserError

_NUMBER = r"-[1-9]\d{0,2}"


def parse_model(name: str) -> tuple[str, list[int]]:
    """Returns the family and its sizes: "wrn-16-4" gives ("wrn", [16, 4])."""
    if not re.fullmatch(f"cnn({_NUMBER})?|ibp{_NUMBER}|wrn{_NUMBER}{_NUMBER}", name):
        raise UserError(
            f"Unknown model {name!r}: use cnn, cnn-WIDTH, ibp-WIDTH or wrn-DEPTH-WIDTH."
        )
    family, *sizes = name.split("-")
    if family == "wrn" and (int(sizes[0]) < 10 or int(sizes[0]) % 6 != 4):
        raise UserError(f"A Wide ResNet's depth is 6n + 4 (10, 16, 22, 28, 34...), got {name}.")
    return family, [int(size) for size in sizes]
