"""ONNX's operators in float64, where `onnx.reference` is slow, narrower, or has none."""
