"""ONNX to primitives."""
