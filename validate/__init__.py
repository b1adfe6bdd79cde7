"""Runners, metrics, tolerances, verdicts and reports."""
