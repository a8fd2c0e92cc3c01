"""Classifies image files, and proves what it can."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
from etils import epath

from thermometer_tf.bounds.certify import certify
from thermometer_tf.data import pictures
from thermometer_tf.data.folders import image_files
from thermometer_tf.errors import UserError
from thermometer_tf.models.classifier import Classifier
from thermometer_tf.runs.directory import Run

_BATCH = 64


@dataclasses.dataclass(frozen=True)
class Prediction:
    file: str
    class_name: str
    proved: bool


def predict_files(
    run: Run, model: Classifier, names: Sequence[str], epsilon: float
) -> Iterator[Prediction]:
    """Takes files, and folders of them. A proof is about the image as the model sees it."""
    given = [epath.Path(name) for name in names]
    paths = [file for path in given for file in (image_files(path) if path.is_dir() else [path])]
    if not paths:
        raise UserError("No images to classify: name image files, or folders of them.")
    for start in range(0, len(paths), _BATCH):
        batch = paths[start : start + _BATCH]
        images = np.stack([_read(run, path) for path in batch])
        logits = model(images).numpy()
        if not np.isfinite(logits).all():
            raise UserError("The model's logits are not finite: choose another --checkpoint.")
        classes = logits.argmax(axis=1)
        proved = certify(model, images, classes, epsilon=epsilon)
        for path, index, verdict in zip(batch, classes, proved, strict=True):
            yield Prediction(str(path), run.class_names[index], bool(verdict))


def _read(run: Run, path: epath.Path) -> np.ndarray:
    if run.image_shape[2] not in (1, 3):
        raise UserError(
            f"The run takes {run.image_shape[2]} channels, and image files give 1 or 3."
        )
    image = pictures.resize(pictures.decode(path), run.image_shape[:2])
    return pictures.to_grey(image) if run.image_shape[2] == 1 else image
