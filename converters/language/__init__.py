"""Runs, calibrates and measures the language models whose architecture zoo knows, straight from their files."""
