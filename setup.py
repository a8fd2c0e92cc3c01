import os
import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
(VERSION,) = re.findall(r'__version__ = "(.+)"', (HERE / "thermometer_tf/__init__.py").read_text())
# The TPU build is a distribution of its own, and `tensorflow` would be installed over its files.
TENSORFLOW = "tensorflow-tpu" if os.environ.get("THERMOMETER_TF_TPU") == "1" else "tensorflow"
ONNX, RUNTIMES = ["tf2onnx>=1.17"], ["ai-edge-litert", "onnxruntime"]
BUNDLED = {f"thermometer_tf.{folder}": folder for folder in ("launch", "pretrained")}

setup(
    name="thermometer_tf",
    version=VERSION,
    description="Train, attack and prove image classifiers with discretized inputs.",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    packages=[*find_packages(include=["thermometer_tf", "thermometer_tf.*"]), *BUNDLED],
    package_dir=BUNDLED,
    package_data={
        "thermometer_tf": ["data/mnist_sample.*"],
        "thermometer_tf.launch": ["*/*.flags"],
        "thermometer_tf.pretrained": ["*/run.json", "*/checkpoints/*.npz"],
    },
    python_requires=">=3.11",
    install_requires=[
        "absl-py>=2.1",
        "etils[epath]>=1.9",
        "filelock>=3.13",
        "importlib_resources",  # TFDS imports it without declaring it.
        "keras>=3.16,<4",
        "matplotlib>=3.8",
        "numpy>=2.2",
        "pillow>=11.3",  # The first whose wheels read AVIF.
        "psutil>=5.9",
        "scipy>=1.13",
        "tensorboard",  # tf.summary needs it, and TensorFlow does not install it.
        f"{TENSORFLOW}>=2.20",
        "tensorflow-datasets>=4.9.10",
        "threadpoolctl>=3.5",
        "tqdm>=4.66",
    ],
    extras_require={
        "gpu": ["tensorflow[and-cuda]"],
        "onnx": ONNX,
        "dev": [
            *ONNX,
            *RUNTIMES,
            "adversarial-robustness-toolbox",
            "foolbox",
            "mypy",
            "pytest",
            "pytest-xdist",
            "ruff",
        ],
        "benchmarks": [*ONNX, *RUNTIMES, "adversarial-robustness-toolbox", "pyautoattack", "torch"],
    },
)
