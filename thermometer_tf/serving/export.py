"""`tt.export_model`: picks the format and the folder."""

import keras
from etils import epath

from thermometer_tf.errors import UserError
from thermometer_tf.serving import converted, saved_model
from thermometer_tf.settings.export import Export


def export_model(
    model: keras.Model,
    export_dir: epath.PathLike,
    *,
    format: str = "saved_model",
    version: int | None = None,
    epsilon: float | None = None,
    overwrite: bool = False,
) -> epath.Path:
    """Writes the model with its encoding inside, and returns the path to load.

    Args:
        format: "saved_model", or "tflite" or "onnx" for `model.tflite` or `model.onnx`.
        version: writes into the numbered folder that TensorFlow Serving looks for.
        epsilon: adds signatures that also say whether each prediction is proved at this radius.
        overwrite: replaces a model that is already there. Nothing else is ever replaced.
    """
    Export(format=format, export_version=version, certify=epsilon is not None)
    folder = epath.Path(export_dir).expanduser()
    folder = folder if version is None else folder / str(version)
    if folder.exists() and not folder.is_dir():
        raise UserError(
            f"{folder} is a file, and not a SavedModel's folder: choose another --export_dir."
        )
    if format != "saved_model":
        return converted.write(model, folder, format, overwrite)
    saved_model.write(model, folder, epsilon, overwrite)
    return folder
