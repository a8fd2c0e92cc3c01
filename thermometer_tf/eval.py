"""Brackets a run's robust accuracy: proved <= truth <= worst case over all attacks.

python -m thermometer_tf.eval --model_dir=DIR [--output=report.json]
"""

from thermometer_tf import cli
from thermometer_tf.evaluation.options import Evaluation, RunEvaluation
from thermometer_tf.runs.options import Hardware, Trained


def main(arguments: cli.Arguments) -> None:
    from thermometer_tf.evaluation.job import evaluate_run
    from thermometer_tf.runs.hardware import make_runner

    settings = arguments.make(Evaluation)
    runner = make_runner(arguments.make(Hardware), settings.batch_size)
    evaluate_run(arguments.make(Trained), settings, arguments.make(RunEvaluation), runner)


if __name__ == "__main__":
    cli.run(main, __doc__, Trained, Evaluation, RunEvaluation, Hardware, required=["model_dir"])
