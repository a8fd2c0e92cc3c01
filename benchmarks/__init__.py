"""Measurements that docs/ quotes. Run each from the checkout, as `python -m benchmarks.NAME`."""
