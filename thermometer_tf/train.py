"""Trains a classifier. The same command resumes it.

python -m thermometer_tf.train --dataset=cifar10 --levels=16
"""

from thermometer_tf import cli
from thermometer_tf.runs.config import PRESET_FIELDS, Config
from thermometer_tf.runs.options import Hardware, Storage


def main(arguments: cli.Arguments) -> None:
    from thermometer_tf.runs.hardware import make_runner
    from thermometer_tf.training.job import train

    runner = make_runner(arguments.make(Hardware))
    train(arguments.of(Config), arguments.make(Storage), runner)


if __name__ == "__main__":
    cli.run(main, __doc__, Config, Storage, Hardware, preset=PRESET_FIELDS)
