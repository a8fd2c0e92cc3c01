"""The images on which a trained run is scored."""

import dataclasses

import numpy as np

from thermometer_tf.data.dataset import Split
from thermometer_tf.data.sources import open_dataset
from thermometer_tf.errors import UserError
from thermometer_tf.runs.directory import Run


def examples_for(
    run: Run, split: str = "test", dataset: str | None = None, data_dir: str | None = None
) -> Split:
    """Returns the test or validation split of the run's set, or of another, in the run's labels."""
    name = dataset or run.config.dataset
    source = open_dataset(name, data_dir or run.data_dir, run.config.image_size)
    data = (
        source.test if split == "test" else source.train.hold_out(run.config.validation_examples)[1]
    )
    if not (unknown := [label for label in source.class_names if label not in run.class_names]):
        renumber = np.array(
            [run.class_names.index(label) for label in source.class_names], np.int32
        )
        data = dataclasses.replace(data, labels=renumber[data.labels])
    # Classes that have only numbers are matched by their order.
    elif source.class_names != tuple(str(index) for index in range(len(run.class_names))):
        raise UserError(f"{name} has the class {unknown[0]!r}, which the run was not trained on.")
    if data.image_shape == (*run.image_shape[:2], 1):  # A colour set's split may be all grey.
        data = dataclasses.replace(
            data, images=np.broadcast_to(data.images, (len(data.images), *run.image_shape))
        )
    if data.image_shape != run.image_shape:
        raise UserError(
            f"{name} has images of shape {data.image_shape}, but the run takes {run.image_shape}."
        )
    return data
