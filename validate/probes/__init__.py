"""Other batches, and other ways to call a model."""
