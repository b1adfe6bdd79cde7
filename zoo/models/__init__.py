"""Model names, the registry, downloads, building a module, and sample batches."""
