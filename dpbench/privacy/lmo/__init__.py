"""LMO-DP's noise (Yang et al., 2024): the family, its accountants and its searches. docs/lmo.md has the arguments."""
