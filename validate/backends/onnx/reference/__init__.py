"""A graph in float64, as the standard."""
