"""Changes weights one tensor at a time: casts, int8, int4 and LoRA merges."""
