"""Fetches files from the hub and from URLs, into a cache."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HubFile:
    repo: str
    revision: str | None = None
    sha256: str | None = None
    filename: str = "model.safetensors"
