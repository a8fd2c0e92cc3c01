"""Measurements that docs/ quotes. Run each from the checkout, as `python -m benchmarks.NAME`."""

import thermometer_tf  # noqa: F401  Before TensorFlow, so that oneDNN is as users have it.
