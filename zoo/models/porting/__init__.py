"""Matches weights from other frameworks to a torch module."""
