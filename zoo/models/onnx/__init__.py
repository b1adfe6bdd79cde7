"""What an ONNX file is as a model: its nodes, its inputs, and where it is found."""
