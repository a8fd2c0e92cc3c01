"""Every figure. Each takes `model_dirs` and an optional `data_dir`, and returns a Figure."""

from thermometer_tf.experiments.accuracy_figures import convergence, epsilon, levels
from thermometer_tf.experiments.attack_figures import attack_steps, examples
from thermometer_tf.experiments.geometry_figures import church_windows, extrapolation, first_layer

__all__ = [
    "attack_steps",
    "church_windows",
    "convergence",
    "epsilon",
    "examples",
    "extrapolation",
    "first_layer",
    "levels",
]
