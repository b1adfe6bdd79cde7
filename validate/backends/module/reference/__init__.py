"""A module as the reference: in float64, whole and a layer at a time."""
