"""The other ways to run a module."""
