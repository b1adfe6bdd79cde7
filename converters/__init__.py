"""Casting, quantizing and exporting to ONNX."""
