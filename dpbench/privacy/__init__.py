"""Sampling, accounting and keys. NumPy and SciPy only."""
