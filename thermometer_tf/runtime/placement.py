"""Runs a per-batch function over arrays of any length, on every replica."""

import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from thermometer_tf.runtime.seeds import derive_seed, replica_seed

# Batches shrink for large codes, so that memory does not depend on the image size.
_BATCH_ELEMENTS = 2**24
_BATCH = 128
#: On AVX2, oneDNN can take 50 to 400 times as long to convolve one image as two.
FEWEST = 2


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where and how functions run.

    Attributes:
        strategy: spreads each batch over its replicas. Every worker gets the whole result.
        dtype: the type in which attacks search and training runs. Verdicts are always float32.
        jit: whether to compile with XLA. Around a convolution's loop on a CPU it is 20x slower.
        batch_size: the global batch for evaluation; None picks one from the size of the code.
        lanes: a training attack runs on this many parts of its batch at once. On a CPU, one part's
            convolutions then fill the cores that another's small operations leave idle.
        device: pins each replica's work to this device of its own host.
    """

    strategy: tf.distribute.Strategy = dataclasses.field(default_factory=tf.distribute.get_strategy)
    dtype: tf.DType = tf.float32
    jit: bool = False
    batch_size: int | None = None
    lanes: int = 1
    device: str = ""

    @property
    def is_chief(self) -> bool:
        return bool(self.strategy.extended.should_checkpoint)

    def on_host(self) -> "Placement":
        """Returns a placement that computes on the CPU. A TPU's replicas cannot, so it has one."""
        strategy = tf.distribute.get_strategy() if is_tpu(self.strategy) else self.strategy
        return dataclasses.replace(self, strategy=strategy, jit=False, device="/CPU:0")

    def spread(self, array: np.ndarray, axis: int = 0) -> Any:
        """Gives each replica an equal slice of an array that every worker holds whole."""
        parts = np.split(array, self.strategy.num_replicas_in_sync, axis=axis)
        return self.strategy.experimental_distribute_values_from_function(
            lambda context: tf.constant(parts[context.replica_id_in_sync_group])
        )

    def agrees(self, value: int) -> bool:
        """Returns whether every worker passed the same number."""
        return bool(np.all(self.poll(value) == value))

    def poll(self, value: int) -> np.ndarray:
        """Returns the number that each replica's worker passed, the chief's first."""
        mine = self.spread(np.full(self.strategy.num_replicas_in_sync, value, np.int32))
        return self.strategy.gather(mine, axis=0).numpy()

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Returns `function` under XLA if that is on. For use inside a replica."""
        return tf.function(function, jit_compile=True, autograph=False) if self.jit else function

    def batched(self, function: Callable[..., Any], depth: int = 1) -> Callable[..., Any]:
        """Returns `call(*arrays, **scalars)`, which joins `function(*batches, **scalars)`.

        The first array holds images, which grow `depth`-fold when encoded. A scalar named `seed`
        is made distinct for each batch and replica.
        """
        strategy, compiled = self.strategy, self.compile(function)
        replicas = strategy.num_replicas_in_sync

        def on_replica(batch: Sequence[tf.Tensor], scalars: dict[str, tf.Tensor]) -> Any:
            if "seed" in scalars:
                scalars = {**scalars, "seed": replica_seed(scalars["seed"])}
            with tf.device(self.device):
                return compiled(*batch, **scalars)

        def on_all(batch: Sequence[Any], scalars: dict[str, tf.Tensor]) -> Any:
            results = strategy.run(on_replica, (batch, scalars))
            return tf.nest.map_structure(lambda part: strategy.gather(part, axis=0), results)

        @functools.cache
        def step(image_shape: tuple[int, ...]) -> Callable[..., Any]:
            """One function a shape, or TensorFlow would trace a second shape as an unknown one."""
            # TensorFlow counts traces by code object, and would warn of every caller's as one's.
            return tf.function(functools.partial(on_all), autograph=False, reduce_retracing=True)

        def call(*arrays: np.ndarray, **scalars: Any) -> Any:
            fitting = max(1, min(_BATCH, _BATCH_ELEMENTS // (arrays[0][0].size * depth)))
            size = self.batch_size or fitting * replicas
            results = []
            for index, start in enumerate(range(0, len(arrays[0]), size)):
                count = min(size, len(arrays[0]) - start)
                # XLA compiles once for each shape, so a short batch is padded to the full size.
                padded = max(-(-(size if self.jit else count) // replicas), FEWEST) * replicas
                rows = start + np.arange(padded) % count
                seed = {"seed": derive_seed(scalars["seed"], index)} if "seed" in scalars else {}
                tensors = {name: tf.constant(value) for name, value in {**scalars, **seed}.items()}
                batch = [self.spread(array[rows]) for array in arrays]
                result = step(arrays[0].shape[1:])(batch, tensors)
                results.append(tf.nest.map_structure(lambda t, n=count: t.numpy()[:n], result))
            return tf.nest.map_structure(lambda *parts: np.concatenate(parts), *results)

        return call


def is_tpu(strategy: tf.distribute.Strategy) -> bool:
    return type(strategy).__name__.startswith("TPUStrategy")


def pick_lanes(jit: bool) -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return 1 if jit or tf.config.get_visible_devices("GPU") or cores == 1 else 2
