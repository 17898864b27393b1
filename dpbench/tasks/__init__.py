"""Data, collation, per-example losses and metrics."""
