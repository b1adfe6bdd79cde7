"""Files to named tensors and back, without torch."""
