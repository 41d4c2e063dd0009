"""Compares the backends with float64: on their first use, and for a report."""
