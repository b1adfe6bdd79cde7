"""A package for each kind of subject, found through `table.py`."""
