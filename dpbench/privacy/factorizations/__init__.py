"""Factorizations A = BC of what an optimiser computes, for noise that is correlated across steps."""
