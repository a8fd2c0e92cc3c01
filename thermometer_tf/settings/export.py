"""The flags of `export`."""

import dataclasses

from thermometer_tf.errors import UserError
from thermometer_tf.settings.config import EPSILON_HINT
from thermometer_tf.settings.fields import Options, at_least, fraction, option

FILE_FORMATS = ("tflite", "onnx")


@dataclasses.dataclass(frozen=True)
class Export(Options):
    export_dir: str = option("", "The folder to write the model into.")
    format: str = option(
        "saved_model", "The runtime to write for.", choices=("saved_model", *FILE_FORMATS)
    )
    export_version: int | None = option(
        None,
        "Writes into this numbered folder of --export_dir, as TensorFlow Serving needs.",
        parse=int,
        within=at_least(0),
    )
    certify: bool = option(False, "Adds signatures that say whether each prediction is proved.")
    epsilon: float | None = option(
        None,
        "With --certify: the radius to prove. Default: the run's own.",
        parse=fraction,
        within=(0, 1),
        hint=EPSILON_HINT,
    )
    overwrite: bool = option(False, "Replaces a model that is already there.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.export_version, bool | float):
            raise UserError(f"--export_version must be a whole number, got {self.export_version}.")
        if self.epsilon is not None and not self.certify:
            raise UserError("--epsilon needs --certify.")
        if self.certify and self.format in FILE_FORMATS:
            raise UserError(
                f"--certify needs --format=saved_model: no proof covers the arithmetic of a "
                f"{self.format} runtime."
            )
