"""Places a fault among ATen operators. Both sides are traced, and their values are paired by content."""
