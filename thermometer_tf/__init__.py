"""Train, attack and prove image classifiers with discretized inputs."""

import importlib
import logging
import os
import platform
import sys
from typing import Any

__version__ = "0.1.0"

# TensorFlow leaves oneDNN off on processors with only AVX2, where it is the faster choice too.
if platform.machine() in ("x86_64", "AMD64") and "TF_ENABLE_ONEDNN_OPTS" not in os.environ:
    if "tensorflow" not in sys.modules:
        os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"
    elif not importlib.import_module("tensorflow.python.util._pywrap_util_port").IsMklEnabled():
        logging.getLogger(__name__).warning(
            "TensorFlow was loaded first with oneDNN off, which is slower on this CPU. "
            "Import thermometer_tf before tensorflow and keras, or set TF_ENABLE_ONEDNN_OPTS=1."
        )

# Resolved on first use, so that `--help` answers before TensorFlow loads.
_PUBLIC = {
    "Classifier": "models.classifier",
    "Curve": "graph.ops",
    "Report": "reports.report",
    "certified_radius": "evaluation.certify",
    "certify": "evaluation.certify",
    "discretize": "graph.discretize",
    "evaluate": "evaluation.evaluate",
    "export_model": "serving.export",
    "load_model": "runs.loading",
    "train_model": "training.train_model",
    "register_rule": "graph.rules",
}
_SUBPACKAGES = ("attacks", "layers", "objectives")
__all__ = [*_PUBLIC, *_SUBPACKAGES]


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _PUBLIC:
        return getattr(importlib.import_module(f"{__name__}.{_PUBLIC[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


# Keras must know our layers before it loads a `.keras` file that holds them. A binary starts with
# "-m" in argv[0] and imports what it needs after parsing its flags; any other import registers now.
if not (sys.argv[:1] == ["-m"] and any(a.split(".")[0] == __name__ for a in sys.orig_argv)):
    importlib.import_module(f"{__name__}.objectives")
