"""Compile an ONNX model into a fast, verified engine for a CPU or an NVIDIA GPU."""

from tensorkiln import custom
from tensorkiln.api import Engine, build, export_quantized, load
from tensorkiln.errors import Error
from tensorkiln.precision_plan import PrecisionPlan

__all__ = ["Engine", "Error", "PrecisionPlan", "build", "custom", "export_quantized", "load"]
__version__ = "0.1.0.dev0"
