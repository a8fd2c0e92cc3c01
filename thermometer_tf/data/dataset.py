"""A dataset as random-access splits, in memory or spooled to disk."""

import dataclasses
import functools
import hashlib
import io
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO

import numpy as np

from thermometer_tf.errors import UserError

MAX_SIDE = 1024
MAX_CODE_SIZE = 2**26  # Height x width x channels x levels.
IN_MEMORY_BYTES = 2**29
_MAX_VALIDATION_SHARE = 0.1
_TEST_SHARE = 0.2


@dataclasses.dataclass(frozen=True)
class Split:
    """The `rows` of [N, H, W, C] images, uint8 or float32 in [0, 1], and of their int32 labels."""

    images: np.ndarray
    labels: np.ndarray
    rows: np.ndarray

    @classmethod
    def of(cls, images: np.ndarray, labels: np.ndarray) -> "Split":
        return cls(images, np.asarray(labels, np.int32), np.arange(len(labels)))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: slice | np.ndarray) -> "Split":
        return Split(self.images, self.labels, self.rows[index])

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self.images.shape[1:]

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return np.asarray(self.images[self.rows]), self.labels[self.rows]

    def batches(self, size: int = 256) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return (self[start : start + size].arrays() for start in range(0, len(self), size))

    def shuffled(self) -> "Split":
        """Returns one fixed order, so that the first few of a set sorted by class are a sample."""
        return self[_fixed_order(len(self))]

    def hold_out(self, most: int) -> tuple["Split", "Split"]:
        """Returns the training and validation parts. They do not depend on a run's seed."""
        if len(self) < 2:
            raise UserError("Training needs at least two images: one is kept for validation.")
        count = max(1, min(most, int(len(self) * _MAX_VALIDATION_SHARE)))
        shuffled = self.shuffled()
        return shuffled[count:], shuffled[:count]

    def fingerprint(self) -> str:
        """Hashes every label and a sample of the images, to notice a set that has changed."""
        images, _ = self[:: max(1, len(self) // 256)].arrays()
        return hashlib.sha256(self.labels[self.rows].tobytes() + images.tobytes()).hexdigest()[:16]


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Class names, and `load("train")` or `load("test")`."""

    class_names: tuple[str, ...]
    load: Callable[[str], Split]

    @functools.cached_property
    def train(self) -> Split:
        return self.load("train")

    @functools.cached_property
    def test(self) -> Split:
        return self.load("test")


def carve_test(labels: np.ndarray) -> np.ndarray:
    """Marks a fixed fifth of each class as the test split, for a source that has none."""
    is_test = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        count = min(math.ceil(len(rows) * _TEST_SHARE), len(rows) - 1)
        is_test[rows[_fixed_order(len(rows))[:count]]] = True
    return is_test


def check_size(shape: tuple[int, ...], source: str, levels: int = 1) -> None:
    if max(shape[:2]) > MAX_SIDE:
        raise UserError(
            f"{source}: {shape[0]}x{shape[1]} images are past the limit of {MAX_SIDE} a side: "
            "shrink them with --image_size."
        )
    if math.prod(shape) * levels > MAX_CODE_SIZE:
        raise UserError(
            f"{source}: {math.prod(shape):,} values x {levels} levels is past the limit of "
            f"{MAX_CODE_SIZE:,}: lower --levels or --image_size."
        )


def spool(chunks: Iterable[np.ndarray], source: str) -> np.ndarray:
    """Joins chunks of images. Past IN_MEMORY_BYTES they go to a nameless temporary file."""
    store: IO[bytes] = io.BytesIO()
    count, first = 0, None
    for chunk in chunks:
        first = chunk[:0] if first is None else first
        check_size(chunk.shape[1:], source)
        if chunk.shape[1:] != first.shape[1:]:
            raise UserError(f"{source}: the images differ in size: set --image_size.")
        if isinstance(store, io.BytesIO) and store.tell() + chunk.nbytes > IN_MEMORY_BYTES:
            held, store = store, tempfile.TemporaryFile()  # noqa: SIM115 (the map keeps it open)
            store.write(held.getbuffer())
        store.write(chunk.tobytes())
        count += len(chunk)
    if first is None or not count:
        raise UserError(f"{source} holds no images.")
    shape = (count, *first.shape[1:])
    if isinstance(store, io.BytesIO):
        return np.frombuffer(store.getbuffer(), first.dtype).reshape(shape)
    store.flush()
    return np.memmap(store, first.dtype, "r", shape=shape)


def _fixed_order(count: int) -> np.ndarray:
    # RandomState's stream is frozen across NumPy releases, and splits must never change.
    return np.random.RandomState(0).permutation(count)
