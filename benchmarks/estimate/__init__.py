"""Estimates GPU times from the `triton` backend's own schedule, with no GPU."""
