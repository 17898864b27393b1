"""Empirical lower bounds on ε. docs/audit.md describes the method."""
