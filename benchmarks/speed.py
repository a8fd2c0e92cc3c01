"""One adversarial training step, ours and the peers', in turns. Each has a process of its own.

python -m benchmarks.speed [--precision=bfloat16] [--data_dir=DIR]
"""

import argparse
import concurrent.futures
import functools
import multiprocessing
import resource
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks import peer_trainers
from benchmarks.common import header, row, timed, warm_seconds
from thermometer_tf.graph.cost import cost
from thermometer_tf.runtime.devices import choose_placement
from thermometer_tf.settings.hardware import Hardware
from thermometer_tf.training.preparation import prepare
from thermometer_tf.training.trainer import Trainer

# The presets, with the steps to time in each turn. The Wide ResNet's batch is a quarter of its own.
_WORK = {"mnist": ({}, 4), "cifar10": ({"batch_size": 32}, 1)}
_PEERS: dict[str, Callable[..., peer_trainers.Step]] = {
    "PyTorch": peer_trainers.pytorch,
    "torch.compile": functools.partial(peer_trainers.pytorch, compiled=True),
    "Literal TF2 port": peer_trainers.literal,
    "ART": peer_trainers.art,
}
_TORCH = "PyTorch", "torch.compile"


@functools.cache
def _contender(
    name: str, precision: str, dataset: str, data_dir: str | None
) -> tuple[Callable[[], Any], int, int]:
    """Returns a step, its batch size and its multiply-adds."""
    run, data, *_ = prepare({"dataset": dataset, **_WORK[dataset][0]}, data_dir)
    config = run.config
    if name == "Ours":
        trainer = Trainer(run, data, choose_placement(Hardware(precision=precision)))
        model, step = trainer.model, functools.partial(trainer.advance, 1)
    else:
        model, batch = run.build(), data[: config.batch_size].arrays()
        options = {"bfloat16": True} if precision == "bfloat16" else {}
        step = functools.partial(_PEERS[name](model.network, config, len(data), **options), *batch)
    if name != "ART":
        step()
    work = (
        cost(model, run.image_shape).multiply_adds
        * config.batch_size
        * (3 + 2 * config.attack_steps)
    )
    return step, config.batch_size, work


def _turn(
    name: str, precision: str, dataset: str, data_dir: str | None
) -> tuple[float, float, float]:
    """Returns images a second, GFLOP/s and the peak gigabytes so far."""
    step, batch, work = _contender(name, precision, dataset, data_dir)
    seconds = np.mean([timed(step)[1] for _ in range(1 if name == "ART" else _WORK[dataset][1])])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return batch / seconds, 2 * work / seconds / 1e9, peak


def matmul_peak(dtype: tf.DType) -> float:
    square = tf.ones([3072, 3072], dtype)
    product = tf.function(tf.matmul)
    return 2 * 3072**3 / warm_seconds(lambda: product(square, square).numpy()) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--datasets", nargs="+", default=list(_WORK))
    parser.add_argument("--skip", nargs="+", default=[], choices=list(_PEERS))
    parser.add_argument("--precision", default="float32", choices=("float32", "bfloat16"))
    flags = parser.parse_args()
    peak = matmul_peak(tf.as_dtype(flags.precision))
    print(f"Matmul peak in {flags.precision}: {peak:.0f} GFLOP/s")
    header("Work", "Trainer", "Images/s", "Range", "Against the faster PyTorch", "Of peak", "GB")
    peers = _PEERS if flags.precision == "float32" else _TORCH
    spawn = multiprocessing.get_context("spawn")
    for dataset in flags.datasets:
        names = [name for name in ("Ours", *peers) if name not in flags.skip]
        pools = {name: concurrent.futures.ProcessPoolExecutor(1, spawn) for name in names}
        turns: dict[str, list[tuple[float, float, float]]] = {name: [] for name in names}
        for index in range(flags.rounds):
            for name, pool in pools.items():
                if name != "ART" or index == 0:  # Its one step takes minutes.
                    work = name, flags.precision, dataset, flags.data_dir
                    turns[name].append(pool.submit(_turn, *work).result())
        best = max(np.median(turns[name], axis=0)[0] for name in _TORCH if name in turns)
        for name, pool in pools.items():
            pool.shutdown()
            rates, flops, memory = np.array(turns[name]).T
            share = np.median(flops) / peak
            rate, spread = np.median(rates), f"{rates.min():.1f}-{rates.max():.1f}"
            row(
                dataset,
                name,
                f"{rate:.1f}",
                spread,
                f"{rate / best:.2f}x",
                f"{share:.0%}",
                f"{memory.max():.1f}",
            )


if __name__ == "__main__":
    main()
