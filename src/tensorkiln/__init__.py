"""Compile an ONNX model into a fast, verified engine for a CPU or an NVIDIA GPU."""

import importlib
from typing import TYPE_CHECKING, Any

from tensorkiln.errors import Error, require_linux

if TYPE_CHECKING:
    from tensorkiln import custom
    from tensorkiln.api import Engine, build, export_quantized, load
    from tensorkiln.inference.predictor import Predictor
    from tensorkiln.precision_plan import PrecisionPlan

__all__ = ["Engine", "Error", "PrecisionPlan", "Predictor", "build", "custom", "export_quantized", "load"]
__version__ = "0.1.0.dev0"


def __getattr__(name: str) -> Any:
    """NumPy and the runtime are imported on first use, so that `tensorkiln --help` does not wait for them."""
    if name not in __all__:
        raise AttributeError(f"module 'tensorkiln' has no attribute {name!r}")
    require_linux()
    home = {"custom": "custom", "Predictor": "inference.predictor"}.get(name, "api")
    module = importlib.import_module(f"tensorkiln.{home}")
    return globals().setdefault(name, module if name == "custom" else getattr(module, name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
