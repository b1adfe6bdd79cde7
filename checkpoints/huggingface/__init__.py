"""The files and settings that transformers keeps beside weights."""
