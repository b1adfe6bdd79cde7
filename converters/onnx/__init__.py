"""Exports a module to ONNX, and makes smaller forms of the graph."""
