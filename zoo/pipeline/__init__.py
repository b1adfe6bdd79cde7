"""Workflows that join checkpoints, models, converters and validation."""
