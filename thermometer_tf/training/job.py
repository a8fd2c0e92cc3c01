"""One launch of a run: finds its data and its folder, and starts or resumes it."""

import contextlib
import dataclasses
import logging
import shlex
from typing import Any

from etils import epath

from thermometer_tf.data.dataset import Split, check_size
from thermometer_tf.data.sources import locate, open_dataset
from thermometer_tf.errors import UserError
from thermometer_tf.models.runner import Runner
from thermometer_tf.runs.checkpoints import Checkpoints
from thermometer_tf.runs.config import Config
from thermometer_tf.runs.directory import Run, sole_writer
from thermometer_tf.runs.options import Storage
from thermometer_tf.training.loop import Loop
from thermometer_tf.training.trainer import Trainer

_LOG = logging.getLogger(__name__)


def prepare(settings: dict[str, Any], data_dir: str | None) -> tuple[Run, Split, Split]:
    """Returns the run that some `Config` fields describe, and its training and validation data."""
    asked = Config(**settings)
    name = locate(asked.dataset)
    dataset = open_dataset(name, data_dir, asked.image_size)
    if len(dataset.class_names) < 2:
        raise UserError(f"{name} has one class, {dataset.class_names[0]!r}: it needs at least two.")
    shape = dataset.train.image_shape
    config = Config.resolve({**settings, "dataset": name}, shape)
    check_size(shape, name, 1 if config.encoding == "none" else config.levels)
    # A fault in a user's test files should show now, and not after days of training.
    if epath.Path(name).is_absolute() and dataset.test.image_shape[:2] != shape[:2]:
        raise UserError(f"{name}: training and test images differ in size: set --image_size.")
    data, validation = dataset.train.hold_out(config.validation_examples)
    fingerprint, total = dataset.train.fingerprint(), config.total_steps(len(data))
    run = Run(config, shape, dataset.class_names, fingerprint, total, data_dir and locate(data_dir))
    return run, data, validation


def train(settings: dict[str, Any], storage: Storage, runner: Runner) -> epath.Path:
    """Trains until the run is finished, and returns its folder."""
    run, data, validation = prepare(settings, storage.data_dir)
    config, total = run.config, run.total_steps
    model_dir = epath.Path(storage.model_dir or f"runs/{config.folder_name()}").expanduser()
    _LOG.info("Run directory: %s", model_dir)
    unlocked = contextlib.nullcontext(lambda: None)
    with sole_writer(model_dir) if runner.is_chief else unlocked as before_write:
        run.check_continues(model_dir)
        start = Checkpoints(model_dir).resume()
        if not runner.agrees(start.step if start else 0):
            raise UserError(
                "The workers see different checkpoints: "
                f"{model_dir} must be on storage that they share."
            )
        if start and start.step >= total:
            _LOG.info(
                "This run is finished, at step %d. Raise --epochs to continue it.", start.step
            )
            return model_dir
        trainer = Trainer(run, data, runner, start)
        if runner.is_chief:
            run.write(model_dir)
        _LOG.info(
            "Settings: %s", " ".join(f"{k}={v}" for k, v in dataclasses.asdict(config).items() if v)
        )
        _LOG.info(
            "%d images of shape %s in %d classes; %d steps in %s on %d replica(s).",
            *(len(data), run.image_shape, len(run.class_names), total, trainer.runner.dtype.name),
            runner.strategy.num_replicas_in_sync,
        )
        if start:
            fresh = "" if start.state else ", from weights alone with a fresh optimiser"
            _LOG.info("Resuming at step %d%s.", start.step, fresh)
        Loop(
            trainer, validation, model_dir, storage, start.history if start else [], before_write
        ).run()
    _LOG.info(
        "Finished. Next: python -m thermometer_tf.eval --model_dir=%s", shlex.quote(str(model_dir))
    )
    return model_dir
