"""A folder with a subfolder for each class, with or without train/ and test/ above them."""

import concurrent.futures
import unicodedata
from collections.abc import Iterator

import numpy as np
from etils import epath

from thermometer_tf.data import pictures
from thermometer_tf.data.dataset import Dataset, Split, carve_test, check_size, spool
from thermometer_tf.errors import UserError

_CHUNK = 64
_SPLIT_NAMES = {"train", "training", "test", "testing", "val", "valid", "validation"}


def open_folder(root: epath.Path, size: tuple[int, ...] | None) -> Dataset:
    """Lists the files now, and decodes each split when it is first used."""
    parts = {path.name.lower(): path for path in _entries(root) if path.is_dir()}
    if "train" not in parts and parts and set(parts) <= _SPLIT_NAMES:
        raise UserError(
            f"{root} has {', '.join(parts)} but no train/: name the splits train and test."
        )
    has_splits = "train" in parts and (set(parts) <= _SPLIT_NAMES or "test" in parts)
    classes = _classes(parts["train"] if has_splits else root)
    names = tuple(classes)
    files = {"train": [(file, names.index(name)) for name in names for file in classes[name]]}
    if has_splits and "test" in parts:
        tests = _classes(parts["test"])
        if unknown := [name for name in tests if name not in classes]:
            raise UserError(
                f"{parts['test']}: the class {unknown[0]!r} is not in the training set."
            )
        files["test"] = [(file, names.index(name)) for name in tests for file in tests[name]]
    else:
        everything = files["train"]
        is_test = carve_test(np.array([label for _, label in everything]))
        files["train"] = [everything[i] for i in np.flatnonzero(~is_test)]
        files["test"] = [everything[i] for i in np.flatnonzero(is_test)]

    def load(split: str) -> Split:
        paths = [path for path, _ in files[split]]
        images = spool(_decode_all(paths, size), f"The {split} split of {root}")
        grey = all((image == image[..., :1]).all() for image in images)
        labels = np.array([label for _, label in files[split]])
        return Split.of(images[..., :1] if grey else images, labels).shuffled()

    return Dataset(names, load)


def image_files(folder: epath.Path) -> list[epath.Path]:
    """Returns the images in and below a folder, in one fixed order."""
    found = []
    for path in _entries(folder):
        if path.suffix.lower() in pictures.SUFFIXES:
            found.append(path)
        elif path.is_dir():
            found.extend(image_files(path))
    return found


def _classes(folder: epath.Path) -> dict[str, list[epath.Path]]:
    classes = {}
    for path in _entries(folder):
        if path.is_dir():
            classes[_name(path)] = image_files(path)
            if not classes[_name(path)]:
                raise UserError(f"The class folder {path} holds no images: fill or remove it.")
        elif path.suffix.lower() in pictures.SUFFIXES:
            raise UserError(f"{path} has no class: move it into its class's subfolder.")
    if not classes:
        raise UserError(f"{folder} has no class folders: give each class a subfolder of images.")
    return classes


def _entries(folder: epath.Path) -> list[epath.Path]:
    visible = (p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX")))
    return sorted(visible, key=_name)


def _name(path: epath.Path) -> str:
    # macOS stores accents decomposed, and other systems composed.
    return unicodedata.normalize("NFC", path.name)


def _decode_all(paths: list[epath.Path], size: tuple[int, ...] | None) -> Iterator[np.ndarray]:
    def read(path: epath.Path) -> np.ndarray:
        image = pictures.resize(pictures.decode(path), size)
        check_size(image.shape, str(path))
        return image

    shape = read(paths[0]).shape if paths else ()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        for start in range(0, len(paths), _CHUNK):
            chunk = paths[start : start + _CHUNK]
            images = list(pool.map(read, chunk))
            for path, image in zip(chunk, images, strict=True):
                if image.shape != shape:
                    raise UserError(
                        f"{path} is {image.shape[0]}x{image.shape[1]} but {paths[0]} is "
                        f"{shape[0]}x{shape[1]}: set --image_size to resize them all."
                    )
            yield np.stack(images)
