"""Fetches files from the hub and from URLs, into a cache."""
