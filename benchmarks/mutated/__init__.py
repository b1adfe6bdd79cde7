"""Faults that nobody chose: one random edit, and an oracle that says whether the model changed."""
