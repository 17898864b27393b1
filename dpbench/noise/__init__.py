"""Draws the noise that a plan describes."""
