"""Draws one of the paper's kinds of figure from trained runs.

python -m thermometer_tf.plot --figure=epsilon --model_dirs=DIR,DIR --output=epsilon.png
"""

import inspect

from thermometer_tf import cli
from thermometer_tf.errors import UserError
from thermometer_tf.experiments.options import Measuring, Plot


def main(arguments: cli.Arguments) -> None:
    from thermometer_tf.experiments import canvas, figures

    options = arguments.given.copy()
    name, output = options.pop("figure"), options.pop("output")
    draw = getattr(figures, name)
    if unused := set(options) - {"model_dirs", "data_dir", *inspect.signature(draw).parameters}:
        raise UserError(f"--{min(unused)} does not apply to --figure={name}.")
    canvas.save(draw(**options), output)
    print(f"Wrote {output}")


if __name__ == "__main__":
    cli.run(main, __doc__, Plot, Measuring, required=["figure", "model_dirs", "output"])
