"""The private step, and what drives it."""
