"""A runner runs a model on a batch and returns named tensors."""
