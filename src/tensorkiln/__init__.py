"""Compile an ONNX model into a fast, verified engine for a CPU or an NVIDIA GPU."""

from tensorkiln import custom
from tensorkiln.api import build, load
from tensorkiln.errors import Error
from tensorkiln.runtime.engine import Engine

__all__ = ["Engine", "Error", "build", "custom", "load"]
__version__ = "0.1.0.dev0"
