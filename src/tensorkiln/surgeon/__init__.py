"""Edits from ONNX to ONNX."""
