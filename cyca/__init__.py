"""Make a vision model trained on one kind of image work on another.

Every command is also a function here. They are imported on first use, because PyTorch takes seconds to load.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from cyca.errors import CycaError, UsageError

if TYPE_CHECKING:
    from cyca.workflows.adapting import adapt
    from cyca.workflows.augmenting import augment
    from cyca.workflows.demo import demo
    from cyca.workflows.evaluating import evaluate
    from cyca.workflows.exporting import export
    from cyca.workflows.inspecting import info
    from cyca.workflows.predicting import predict
    from cyca.workflows.training import train_model
    from cyca.workflows.translating import translate
    from cyca.workflows.translator_training import train_translator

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

_WORKFLOWS = {
    "adapt": "adapting",
    "augment": "augmenting",
    "demo": "demo",
    "evaluate": "evaluating",
    "predict": "predicting",
    "train_model": "training",
    "train_translator": "translator_training",
    "export": "exporting",
    "info": "inspecting",
    "translate": "translating",
}


def __getattr__(name: str) -> Any:
    if name not in _WORKFLOWS:
        raise AttributeError(f"module 'cyca' has no attribute {name!r}")
    return getattr(importlib.import_module(f"cyca.workflows.{_WORKFLOWS[name]}"), name)
