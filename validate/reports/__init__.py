"""Renderers of reports. They only show what a report says."""
