"""Datasets: where they come from, the paper's presets for them, and augmentation."""
