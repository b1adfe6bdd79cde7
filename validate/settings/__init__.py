"""Compares what a model brings beside its weights: its config, tokenizer and chat template."""
