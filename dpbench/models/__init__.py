"""Loading, tuning and saving models."""
