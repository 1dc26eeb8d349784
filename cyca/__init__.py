"""Make a vision model trained on one kind of image work on another.

Every command is also a function here. They are imported on first use, because PyTorch takes seconds to load.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from cyca.errors import CycaError, UsageError

if TYPE_CHECKING:
    from cyca.api.adapt import adapt
    from cyca.api.augment import augment
    from cyca.api.demo import demo
    from cyca.api.evaluate import evaluate
    from cyca.api.export import export
    from cyca.api.info import info
    from cyca.api.predict import predict
    from cyca.api.train_model import train_model
    from cyca.api.train_translator import train_translator
    from cyca.api.translate import translate

# ONNX Runtime reports to its makers from the moment that it is imported, so a later call would come too late.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# An operator that Apple's GPUs lack then runs on the CPU. PyTorch reads this as it is imported.
os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")

__version__ = "0.3.0"
__all__ = [
    "CycaError",
    "UsageError",
    "adapt",
    "augment",
    "demo",
    "evaluate",
    "export",
    "info",
    "predict",
    "train_model",
    "train_translator",
    "translate",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'cyca' has no attribute {name!r}")
    return getattr(importlib.import_module(f"cyca.api.{name}"), name)
