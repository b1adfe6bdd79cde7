"""All that zoo knows about accelerators."""
