"""Puts a SavedModel into a folder, and touches nothing else that is there."""

import contextlib
import os
import uuid

import keras
from etils import epath

from thermometer_tf.errors import UserError
from thermometer_tf.serving import signatures

# A loader starts from the graph, so a folder without it holds no model rather than a mixed one.
_GRAPH = "saved_model.pb"
_BESIDE = ("fingerprint.pb", "keras_metadata.pb")


def write(
    model: keras.Model, export_dir: epath.Path, epsilon: float | None, overwrite: bool
) -> None:
    target = export_dir
    if local := "://" not in str(target):
        target = epath.Path(os.path.realpath(target))
    if target.exists() and any(target.iterdir()):
        if not any((target / name).exists() for name in (_GRAPH, *_BESIDE, "variables")):
            raise UserError(
                f"{export_dir} holds something that is not a SavedModel: "
                "choose another --export_dir."
            )
        if not overwrite:
            raise UserError(
                f"{export_dir} already holds a model: choose another --export_dir, "
                "or add --overwrite."
            )
    staged, old = (target.with_name(f".{target.name}.{uuid.uuid4().hex}") for _ in range(2))
    try:
        signatures.save(model, str(staged), epsilon)
        if local and not target.exists():
            staged.rename(target)
        else:  # A bucket renames a folder one file at a time, in an order of its own.
            leaving = [(target / name, old / name) for name in _own_files(target)]
            _move(leaving + [(staged / name, target / name) for name in _own_files(staged)[::-1]])
    finally:
        staged.rmtree(missing_ok=True)
        if (target / _GRAPH).exists():
            old.rmtree(missing_ok=True)


def _own_files(folder: epath.Path) -> list[str]:
    """Returns the SavedModel's files in a folder, with the graph first."""
    variables = list((folder / "variables").iterdir()) if (folder / "variables").is_dir() else []
    shards = [path.name for path in variables if path.name.startswith("variables.data-")]
    names = [_GRAPH, *_BESIDE, *(f"variables/{name}" for name in ("variables.index", *shards))]
    names.append(signatures.EXTRA_NAMES)
    return [name for name in names if (folder / name).exists()]


def _move(pairs: list[tuple[epath.Path, epath.Path]]) -> None:
    """Moves each file in turn. After a failure it moves them all back."""

    def move_back(source: epath.Path, destination: epath.Path) -> None:
        if destination.exists():
            destination.replace(source)

    with contextlib.ExitStack() as undo:
        for source, destination in pairs:
            destination.parent.mkdir(parents=True, exist_ok=True)
            undo.callback(move_back, source, destination)
            source.replace(destination)
        undo.pop_all()
