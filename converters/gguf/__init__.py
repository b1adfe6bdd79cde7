"""The types in which a GGUF file stores tensors."""
